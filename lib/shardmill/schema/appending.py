"""The schema under which new records can join a dataset's old ones."""

import pyarrow as pa

from shardmill.errors import SchemaError
from shardmill.schema import types
from shardmill.schema.habits import with_habits
from shardmill.schema.layout import Kind, Node, kind_of, lay_out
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
        if features[name].required or features[name].derive:
            raise SchemaError("the dataset requires it, but the input lacks it", _REMEDY, path=path, column=name)
    for name, feature in new.features.items():
        known = features.get(name)
        _check_values(name, known, feature, path)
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
        if not _keeps_keys(node, after[name]):
            raise SchemaError("a new column would take one of its keys", "Rename that column.", path=path, column=name)
    return schema


def _check_values(name: str, old: Feature | None, new: Feature, path: str) -> None:
    """Refuse settings under which the old rows would have got other values."""
    if new.value_type == pa.null():
        return
    for setting in ("derive", "fill", "delimiter") if old else ("derive",):
        if (was := getattr(old, setting, None)) != (now := getattr(new, setting)):
            was, now = ("not set" if value is None else repr(value) for value in (was, now))
            cause = f"its `{setting}` is {was} in the dataset, and {now} for the input"
            raise SchemaError(cause, _REMEDY, path=path, column=name)


def _keeps_keys(old: Node, new: Node) -> bool:
    """Whether each of the old keys stands for what it did."""
    if old.type == pa.null() and not old.repeated:  # it was never written
        return True
    for role in ("values", "lengths", "nulls", "rest", "present"):
        now = new.bare if role == "values" and new.bare else getattr(new, role)
        if (was := getattr(old, role)) and was.key != getattr(now, "key", None):
            return False
    return all(map(_keeps_keys, old.children, new.children))


def _joined(old: Feature, new: Feature) -> Feature | None:
    if new.value_type == pa.null():
        return with_habits(old, old.habits, new.habits)
    layouts = [
        (each.encoding, each.sparse, each.key, [member.column for member in each.members]) for each in (old, new)
    ]
    if layouts[0] != layouts[1] or types.differ_in_json(old.value_type, new.value_type):
        return None
    # How the input names and spells the column is the new feature's business.
    joined = with_habits(new, old.habits, new.habits).changed(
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
    if narrow == wide:
        return True
    if narrow == pa.null():  # a list of nulls is written as integers
        return not (keeps_records and in_list) or (not types.is_list(wide) and kind_of(wide) == Kind.INT64)
    if types.is_list(narrow) and types.is_list(wide):
        same_size = types.list_size(narrow) == types.list_size(wide)
        return same_size and _fits(narrow.value_type, wide.value_type, keeps_records=keeps_records, in_list=True)
    if isinstance(narrow, pa.StructType) and isinstance(wide, pa.StructType):
        return all(
            field.name in wide.names
            and _fits(field.type, wide.field(field.name).type, keeps_records=keeps_records, in_list=in_list)
            for field in narrow
        )
    if any(is_kind(narrow) and is_kind(wide) for is_kind in (types.is_text, types.is_bytes)):
        return types.is_text(wide) or not pa.types.is_fixed_size_binary(wide)
    if pa.types.is_integer(narrow) and wide == pa.float64():  # the cast is checked
        return not keeps_records
    others = [] if keeps_records else [pa.types.is_floating, pa.types.is_decimal, pa.types.is_timestamp]
    kinds = [pa.types.is_integer, *others]
    return any(is_kind(narrow) and is_kind(wide) for is_kind in kinds) and merge_types(narrow, wide) == wide
