"""Finds the schema that holds the values of several others without loss, or under which rows can be appended."""

from collections.abc import Iterable, Mapping

import pyarrow as pa

from shardmill.errors import SchemaError
from shardmill.schema import types
from shardmill.schema.layout import Node, lay_out
from shardmill.schema.model import Feature, Schema


def merge_types(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """Return a type that holds the values of both, or None if there is none."""
    if first == second or second == pa.null():
        return first
    if first == pa.null():
        return second
    if isinstance(first, pa.MapType) and isinstance(second, pa.MapType):
        key, item = (merge_types(first.key_type, second.key_type), merge_types(first.item_type, second.item_type))
        return None if key is None or item is None else pa.map_(key, item)
    first, second = (type_ if types.is_nested(type_) else types.plain(type_) for type_ in (first, second))
    if types.is_list(first) and types.is_list(second):
        item = merge_types(first.value_type, second.value_type)
        if item is None:
            return None
        same_kind = (first.id, types.list_size(first)) == (second.id, types.list_size(second))
        return types.list_like(first, pa.field("item", item)) if same_kind else pa.list_(item)
    if isinstance(first, pa.StructType) and isinstance(second, pa.StructType):
        try:
            return pa.struct(merge_fields([("", first), ("", second)]))
        except SchemaError:
            return None
    return _merge_scalars(first, second)


def _merge_scalars(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    pair = (first, second)
    if any(map(pa.types.is_floating, pair)) and any(map(pa.types.is_decimal, pair)):
        return None
    if any(map(pa.types.is_floating, pair)) and any(map(pa.types.is_integer, pair)):
        return pa.float64()  # the cast is checked, so an integer beyond 2^53 is an error
    if pa.uint64() in pair and any(map(pa.types.is_signed_integer, pair)):
        return pa.decimal128(20, 0)
    try:
        schemas = [pa.schema([("", type_)]) for type_ in pair]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pa.ArrowTypeError, pa.ArrowInvalid):
        return None


def _conflict(name: str, first: tuple[str, str], second: tuple[str, str]) -> SchemaError:
    other = "laid out otherwise" if first[1] == second[1] else second[1]
    return SchemaError(
        f"it is {first[1]} in {first[0]} but {other} in {second[0]}",
        "Give it one type with --schema, or convert these inputs apart.",
        column=name,
    )


def merge_fields(tables: Iterable[tuple[str, Iterable[pa.Field]]]) -> list[pa.Field]:
    """Merge the columns of several (path, fields) pairs by name, in order of first appearance."""
    merged: dict[str, pa.Field] = {}
    origins: dict[str, str] = {}
    for index, (path, fields) in enumerate(tables):
        lacking = set(merged)
        for field in fields:
            lacking.discard(field.name)
            known = merged.get(field.name)
            if known is None:
                merged[field.name], origins[field.name] = (field.with_nullable(field.nullable or index > 0), path)
            elif known != field:
                type_ = merge_types(known.type, field.type)
                if type_ is None:
                    first = origins[field.name], types.spell(known.type)
                    raise _conflict(field.name, first, (path, types.spell(field.type)))
                merged[field.name] = pa.field(field.name, type_, known.nullable or field.nullable)
        for name in lacking:
            merged[name] = merged[name].with_nullable(True)
    return list(merged.values())


def merge_schemas(schemas: list[tuple[str, Schema]]) -> Schema:
    """Return the schema under which several (path, schema) pairs can be read as one dataset."""
    first_path, first = schemas[0]
    features: dict[str, Feature] = dict(first.features)
    origins = dict.fromkeys(features, first_path)
    record = first.record
    for path, schema in schemas[1:]:
        if schema is first:
            continue
        if schema.record != record:
            if "bytes" in (record, schema.record):
                raise SchemaError(
                    f"{first_path} holds {record} records, but {path} holds {schema.record} records",
                    "Convert them apart.",
                )
            record = "sequence_example"
        for name in features.keys() - schema.features.keys():
            features[name] = _optional(features[name])
        for name, feature in schema.features.items():
            if name not in features:
                features[name], origins[name] = _optional(feature), path
            elif (merged := _merge_features(features[name], feature)) is not None:
                features[name] = merged
            else:
                known = origins[name], types.spell(features[name].value_type)
                raise _conflict(name, known, (path, types.spell(feature.value_type)))
    return Schema.of(features, record=record)


def _optional(feature: Feature) -> Feature:
    return feature.changed(required=False, fill=None)


def _merge_features(first: Feature, second: Feature) -> Feature | None:
    if (first.encoding, first.sparse, first.key) != (second.encoding, second.sparse, second.key):
        return None
    first = first if first.fill == second.fill else first.changed(fill=None)
    required = first.required and second.required
    if first.value_type == second.value_type and first.categories == second.categories:
        same_columns = [field.name for field in first.columns("")] == [field.name for field in second.columns("")]
        return first.changed(required=required) if same_columns else None
    type_ = merge_types(first.value_type, second.value_type)
    if type_ is None or first.pack or second.pack or first.sparse or second.sparse:
        return None
    plain = Feature.from_arrow(pa.field("", types.plain(type_) if first.categories else type_))
    return first.changed(type=plain.type, shape=plain.shape, required=required, categories=None)


_REMEDY = "Give a schema that matches the dataset's, or write a new dataset."


def for_text(old: Schema, before_steps: Mapping[str, Feature | None]) -> Schema:
    """Text has no types of its own, so its columns take the dataset's, as they were before any row step."""
    features = {
        name: feature if feature.required else feature.changed(if_missing="absent")
        for name, feature in {**old.features, **before_steps}.items()
        if feature and feature.value_type != pa.null()
    }
    return Schema.of(features, record=old.record, extra_columns="include")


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
