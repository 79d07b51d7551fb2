"""Reading records through a schema other than the one that they were written with."""

from collections.abc import Callable

import pyarrow as pa

from shardmill.codec import Codec
from shardmill.codec.records import Block
from shardmill.schema import types
from shardmill.schema.binding import Binding, missing_column, refuse_extra
from shardmill.schema.layout import Form, lay_out
from shardmill.schema.model import Feature, Schema

Key = tuple[str, bool]  # and whether it is a feature list
Keys = dict[Key, None]


def _keys_by_feature(schema: Schema) -> dict[str, list[Key]]:
    return {
        name: [(leaf.key, leaf.form == Form.STEPS) for leaf in node.leaves() if not leaf.is_companion]
        for name, node in lay_out(schema).items()
    }


def keys(schema: Schema) -> Keys:
    return {key: None for own in _keys_by_feature(schema).values() for key in own}


def lacking(schema: Schema, present: Keys) -> list[str]:
    return [
        name
        for name, own in _keys_by_feature(schema).items()
        if schema.features[name].if_missing == "error" and not any(key in present for key in own)
    ]


def _by_key(schema: Schema) -> dict[Key, str]:
    return {(schema.key(name), feature.sequence): name for name, feature in schema.features.items()}


def bind(
    schema: Schema,
    present: Keys,
    stored: list[tuple[str, Schema]],
    found: Callable[[Callable[[str], bool]], Schema],
    path: str,
) -> Binding:
    """Fit a schema to records, whose features it names by their keys."""
    for name in lacking(schema, present) if present else ():
        error = missing_column(schema.key(name), [key for key, _ in present], path)
        if (schema.key(name), not schema.features[name].sequence) in present:
            error.remedy = "The records have it on the other side: add or remove `sequence: true`."
        raise error
    features = dict(schema.features)
    for _, written in stored[:1]:
        for key, name in _by_key(schema).items():
            own = written.features.get(_by_key(written).get(key, "")) if features[name].pack else None
            # The manifest knows the columns of a range, and their types.
            if own and own.pack and not any(member.type for member in features[name].members):
                given = [end for member in features[name].members for end in member.column.split("..")]
                if {member.column for member in own.members} >= set(given):
                    features[name] = features[name].changed(pack=own.pack)
    taken = {leaf.key for node in lay_out(schema).values() for leaf in node.leaves()}
    extra = [key for key, _ in present if key not in taken]
    if schema.extra_columns == "include":
        others = found(lambda key: key not in taken)
        asked = _by_key(schema)
        features |= {name: others.features[name] for key, name in _by_key(others).items() if key not in asked}
        record = "sequence_example" if others.record == "sequence_example" else schema.record
        return Binding(Schema.of(features, record=record), [])
    refuse_extra(schema, extra, path)
    return Binding(Schema.of(features, record=schema.record), extra)


def _is_plain(feature: Feature) -> bool:
    return not (feature.pack or feature.encoding or feature.sparse)


def decoder(stored: Schema, wanted: Schema, columns: list[str] | None) -> Callable[[Block], pa.RecordBatch]:
    """Decode each feature as it was written, then cast it, so that another unit or scale changes no value."""
    asked, written_keys = _by_key(wanted), _by_key(stored)
    features = {}
    # Every stored feature keeps its place, since made-up keys depend on those before them.
    for index, ((key, sequence), name) in enumerate(written_keys.items()):
        written, own = stored.features[name], asked.pop((key, sequence), None)
        if own is None and (key, not sequence) not in written_keys:  # lists of lists may lie on either side
            own = asked.pop((key, not sequence), None)
        if own is not None and not (_is_plain(wanted.features[own]) and _is_plain(written)):
            features[own] = wanted.features[own]
            continue
        column = f"\0{index}" if own is None else wanted.features[own].columns(own)[0].name
        as_written = {"type": types.spell(written.stored_type), "sequence": sequence, "key": key, "from": column}
        features[f"\0{index}" if own is None else own] = Feature.model_validate(as_written)
    features |= {name: wanted.features[name] for name in asked.values()}
    conforming = Codec(wanted, columns)
    record = "sequence_example" if "sequence_example" in (stored.record, wanted.record) else "example"
    decoding = Codec(Schema.of(features, record=record), list(wanted.givers()))
    return lambda block: conforming.conform(decoding.decode_block(block))
