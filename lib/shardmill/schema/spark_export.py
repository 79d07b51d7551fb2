"""A schema's table as a Spark StructType, in the JSON that `StructType.fromJson` takes."""

import json
from typing import Any

import pyarrow as pa

from shardmill.schema import types
from shardmill.schema.model import Schema

# Where Spark lacks a type, the next wider one stands in.
_NAMES = {
    "null": "void",
    "bool": "boolean",
    "int8": "byte",
    "int16": "short",
    "int32": "integer",
    "int64": "long",
    "uint8": "short",
    "uint16": "integer",
    "uint32": "long",
    "uint64": "decimal(20,0)",
    "float16": "float",
    "float32": "float",
    "float64": "double",
    "date": "date",
    "date64": "date",
}


def _struct(fields: Any) -> dict[str, Any]:
    described = [
        {"name": field.name, "type": _type(field.type), "nullable": field.nullable, "metadata": {}} for field in fields
    ]
    return {"type": "struct", "fields": described}


def _type(type_: pa.DataType) -> Any:
    if isinstance(type_, pa.MapType):
        key, value = _type(type_.key_type), _type(type_.item_type)
        return {"type": "map", "keyType": key, "valueType": value, "valueContainsNull": type_.item_field.nullable}
    if not (types.is_list(type_) or isinstance(type_, pa.StructType)):
        type_ = types.plain(type_)
    if isinstance(type_, pa.StructType):
        return _struct(type_)
    if types.is_list(type_):
        return {"type": "array", "elementType": _type(type_.value_type), "containsNull": type_.value_field.nullable}
    if types.is_text(type_) or types.is_bytes(type_):
        return "string" if types.is_text(type_) else "binary"
    if pa.types.is_decimal(type_):
        fits = 0 <= type_.scale <= type_.precision <= 38
        return f"decimal({type_.precision},{type_.scale})" if fits else "string"
    if pa.types.is_time(type_) or getattr(type_, "unit", None) == "ns":
        return "long"  # a count of its unit
    if pa.types.is_timestamp(type_):
        return "timestamp" if type_.tz else "timestamp_ntz"
    return "interval day to second" if pa.types.is_duration(type_) else _NAMES[types.spell(type_)]


def to_spark_json(schema: Schema) -> str:
    return json.dumps(_struct(schema.to_arrow()), indent=1, ensure_ascii=False) + "\n"
