"""One type or schema that holds the values of two, without loss."""

from collections.abc import Iterable

import pyarrow as pa

from shardmill.errors import SchemaError
from shardmill.schema import types
from shardmill.schema.habits import with_habits
from shardmill.schema.model import Feature, Schema


def merge_types(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """Return a type that holds the values of both, or None if there is none."""
    if first == second or second == pa.null():
        return first
    if first == pa.null():
        return second
    if types.differ_in_json(first, second):
        return None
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
    first = with_habits(first, first.habits, second.habits)
    required = first.required and second.required
    if first.value_type == second.value_type and first.categories == second.categories:
        same_columns = [field.name for field in first.columns("")] == [field.name for field in second.columns("")]
        return first.changed(required=required) if same_columns else None
    type_ = merge_types(first.value_type, second.value_type)
    if type_ is None or first.pack or second.pack or first.sparse or second.sparse:
        return None
    plain = Feature.from_arrow(pa.field("", types.plain(type_) if first.categories else type_))
    return first.changed(type=plain.type, shape=plain.shape, required=required, categories=None)
