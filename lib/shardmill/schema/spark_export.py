"""A schema's table as a Spark StructType, in the JSON that `StructType.fromJson` takes."""

import json
from typing import Any

import pyarrow as pa

from shardmill.schema import types
from shardmill.schema.model import Schema

# Where Spark lacks a type, the next wider one stands in.
_WIDER = {
    "uint8": pa.int16(),
    "uint16": pa.int32(),
    "uint32": pa.int64(),
    "uint64": pa.decimal128(20, 0),
    "float16": pa.float32(),
    "date64": pa.date32(),
}
_NAMES = {
    "null": "void",
    "bool": "boolean",
    "int8": "byte",
    "int16": "short",
    "int32": "integer",
    "int64": "long",
    "float32": "float",
    "float64": "double",
    "duration(us)": "interval day to second",
    "timestamp(us)": "timestamp_ntz",
    "timestamp(us, UTC)": "timestamp",
}


def _scalar(type_: pa.DataType) -> pa.DataType:
    if types.is_text(type_) or types.is_bytes(type_):
        return pa.string() if types.is_text(type_) else pa.binary()
    if pa.types.is_decimal(type_):
        fits = 0 <= type_.scale <= type_.precision <= 38
        return pa.decimal128(type_.precision, type_.scale) if fits else pa.string()
    if pa.types.is_timestamp(type_):
        return pa.timestamp("us", "UTC" if type_.tz else None)
    if pa.types.is_time(type_):
        return pa.string()
    return pa.duration("us") if pa.types.is_duration(type_) else _WIDER.get(types.spell(type_), type_)


def field_json(field: pa.Field) -> dict[str, Any]:
    return {"name": field.name, "type": _type(field.type), "nullable": field.nullable, "metadata": {}}


def _struct(fields: Any) -> dict[str, Any]:
    return {"type": "struct", "fields": list(map(field_json, fields))}


def _type(type_: pa.DataType) -> Any:
    if isinstance(type_, pa.MapType):
        key, value = _type(type_.key_type), _type(type_.item_type)
        return {"type": "map", "keyType": key, "valueType": value, "valueContainsNull": type_.item_field.nullable}
    if not types.is_nested(type_):
        type_ = types.plain(type_)
    if isinstance(type_, pa.StructType):
        return _struct(type_)
    if types.is_list(type_):
        return {"type": "array", "elementType": _type(type_.value_type), "containsNull": type_.value_field.nullable}
    name = types.spell(_scalar(type_))
    return _NAMES.get(name, name.replace(" ", ""))


def to_spark_json(schema: Schema) -> str:
    return json.dumps(_struct(schema.to_arrow()), indent=1, ensure_ascii=False) + "\n"
