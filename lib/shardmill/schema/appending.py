"""The schema under which new records can join a dataset's old ones."""

import pyarrow as pa

from shardmill.errors import SchemaError
from shardmill.schema import types
from shardmill.schema.layout import Node, lay_out
from shardmill.schema.merging import merge_types
from shardmill.schema.model import Feature, Schema

_REMEDY = "Give a schema that matches the dataset's, or write a new dataset."


def appended(old: Schema, new: Schema, path: str) -> Schema:
    """Return the schema after an append. Old records keep their meaning, and new ones parse as the old did."""
    adds_lists = (old.record, new.record) == ("example", "sequence_example")
    if adds_lists or (old.record == "bytes") != (new.record == "bytes"):
        raise SchemaError(f"it holds {old.record} records, not {new.record}", _REMEDY, path=path)
    features = dict(old.features)
    for name in old.features.keys() - new.features.keys():
        if features[name].required:
            raise SchemaError("the dataset requires it, but the input lacks it", _REMEDY, path=path, column=name)
    for name, feature in new.features.items():
        known = features.get(name)
        if known is None or known.value_type == pa.null():
            features[name] = feature.changed(required=False)
        elif (joined := _joined(known, feature)) is not None:
            features[name] = joined
        else:
            was, now = types.spell(known.value_type), types.spell(feature.value_type)
            cause = f"the dataset has it as {was}, and the input as {now}" + " in another layout" * (was == now)
            raise SchemaError(cause, _REMEDY, path=path, column=name)
    schema = Schema.of(features, record=old.record)
    after = lay_out(schema)
    for name, node in lay_out(old).items():
        if node.type != pa.null() and not _keys(node) <= _keys(after[name]):
            raise SchemaError("a new column would take one of its keys", "Rename that column.", path=path, column=name)
    return schema


def _keys(node: Node) -> set[str]:
    return {leaf.key for leaf in node.leaves()}


def _joined(old: Feature, new: Feature) -> Feature | None:
    if new.value_type == pa.null():
        return old
    layouts = [
        (each.encoding, each.sparse, each.key, [member.column for member in each.members]) for each in (old, new)
    ]
    if layouts[0] != layouts[1]:
        return None
    # How the input names and spells the column is the new feature's business.
    joined = new.changed(
        required=old.required, sequence=old.sequence, default=new.default if new.default is not None else old.default
    )
    if old.value_type == new.value_type:
        categories = tuple(dict.fromkeys([*old.categories, *(new.categories or ())])) if old.categories else None
        return joined.changed(categories=categories, shape=old.shape, type=old.type)
    if old.encoding or old.sparse or old.pack:
        return None
    if _fits(new.stored_type, old.stored_type, keeps_records=False):
        return joined.changed(type=old.type, shape=old.shape, categories=old.categories)
    both = merge_types(old.value_type, new.value_type)
    if both is None or not _fits(old.stored_type, types.plain(both), keeps_records=True):
        return None
    if not _fits(new.stored_type, types.plain(both), keeps_records=False):
        return None
    wider = Feature.from_arrow(pa.field("", both))
    return joined.changed(type=wider.type, shape=wider.shape, categories=None)


def _fits(narrow: pa.DataType, wide: pa.DataType, *, keeps_records: bool, in_list: bool = False) -> bool:
    """Whether every value fits the wider type with the same kind and, if asked, with the very same bytes."""
    if narrow == wide or (narrow == pa.null() and not (keeps_records and in_list)):
        return True
    if types.is_list(narrow) and types.is_list(wide):
        same_size = types.list_size(narrow) == types.list_size(wide)
        return same_size and _fits(narrow.value_type, wide.value_type, keeps_records=keeps_records, in_list=True)
    if isinstance(narrow, pa.StructType) and isinstance(wide, pa.StructType):
        if keeps_records and (not narrow.num_fields or (in_list and len(narrow) != len(wide))):
            return False
        return all(
            field.name in wide.names
            and _fits(field.type, wide.field(field.name).type, keeps_records=keeps_records, in_list=in_list)
            for field in narrow
        )
    if any(is_kind(narrow) and is_kind(wide) for is_kind in (types.is_text, types.is_bytes)):
        return types.is_text(wide) or not pa.types.is_fixed_size_binary(wide)
    others = [] if keeps_records else [pa.types.is_floating, pa.types.is_decimal, pa.types.is_timestamp]
    kinds = [pa.types.is_integer, *others]
    return any(is_kind(narrow) and is_kind(wide) for is_kind in kinds) and merge_types(narrow, wide) == wide
