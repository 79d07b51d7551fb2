"""A schema in other tools' terms: TensorFlow's parse spec, as calls to print or to make, and Spark's StructType."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

import pyarrow as pa

from shardmill.errors import SchemaError
from shardmill.schema import types
from shardmill.schema.layout import Kind, Node, lay_out
from shardmill.schema.model import Feature, Schema, scalar

Default = int | float | bytes
Axis = int | str  # a fixed size, or the key of a ragged axis's row lengths

_STAND_INS: dict[Kind, Default] = {Kind.INT64: 0, Kind.FLOAT: math.nan, Kind.BYTES: b""}


@dataclass(frozen=True)
class Tensor:
    """One entry of a parse spec: dense where it has a shape, sparse where it has indices, and else ragged."""

    name: str
    kind: Kind
    values_key: str
    in_steps: bool = False
    shape: tuple[int, ...] | None = None
    default: Default | None = None
    is_stand_in: bool = False  # the default is not the schema's, but what a dense tensor needs for a null
    inner_axes: tuple[Axis, ...] = ()
    indices_key: str | None = None
    size: int = 0


def tensors(schema: Schema) -> list[Tensor]:
    if schema.record == "bytes":
        raise SchemaError("records of bytes are not Examples", "Use them as TFRecordDataset gives them.")
    found = []
    for name, node in lay_out(schema).items():
        feature = schema.features[name]
        if feature.sparse:
            (_, indices, _, _), (kind, values, _, _) = _scalars(node, (), False)
            size = feature.declared_type.list_size
            found.append(Tensor(schema.key(name), kind, values, indices_key=indices, size=size))
        else:
            found += _dense_or_ragged(feature, node)
    return found


def _scalars(node: Node, axes: tuple[Axis, ...], nullable: bool) -> Iterator[tuple[Kind, str, tuple[Axis, ...], bool]]:
    """Yield each scalar's kind, key and axes, and whether a null struct field can leave its key out."""
    if node.values and not (node.type == pa.null() and not axes):
        yield node.values.kind, node.values.key, axes, nullable
    if types.is_list(node.type):
        axes = (*axes, node.lengths.key if node.lengths else types.list_size(node.type) or "")
    for child in node.children:
        yield from _scalars(child, axes, nullable or (child.nullable and not child.repeated))


def _dense_or_ragged(feature: Feature, node: Node) -> Iterator[Tensor]:
    for kind, key, axes, nullable in _scalars(node, (), False):
        if feature.sequence and axes[0] == 1:  # the list of one around a step
            axes = axes[1:]
        shape = tuple(axis for axis in axes if isinstance(axis, int))
        if len(shape) < len(axes):
            yield Tensor(key, kind, key, feature.sequence, inner_axes=axes[1:])
        elif feature.sequence:
            yield Tensor(key, kind, key, in_steps=True, shape=shape)
        else:
            shape = (1,) if feature.shape == (1,) and not feature.encoding else shape
            is_filled = feature.fill is not None or feature.pack or feature.derive == "row_number"
            stands_in = feature.default is None and (nullable or not (feature.required or is_filled))
            default = _STAND_INS[kind] if stands_in else _stored_default(feature, kind)
            yield Tensor(key, kind, key, shape=shape, default=default, is_stand_in=stands_in)


def _stored_default(feature: Feature, kind: Kind) -> Default | None:
    if feature.default is None:
        return None
    if kind == Kind.BYTES:
        return str(feature.default).encode()
    if kind == Kind.FLOAT:
        return float(feature.default)
    element, _ = types.axes(feature.stored_type)
    value = scalar(feature.default, element)
    number = int(value.value if pa.types.is_temporal(element) else value.as_py())
    return number - 2**64 if number >= 2**63 else number


_DTYPES = {Kind.BYTES: "string", Kind.FLOAT: "float32", Kind.INT64: "int64"}


class Symbol(NamedTuple):
    """A name under `tf.`, which is called if it has arguments."""

    path: str
    arguments: dict[str, Any] | None = None


class Repeated(NamedTuple):
    value: Any
    times: int


def call(tensor: Tensor) -> Symbol:
    dtype = Symbol(_DTYPES[tensor.kind])
    if tensor.indices_key is not None:
        keys = {"index_key": tensor.indices_key, "value_key": tensor.values_key}
        return Symbol("io.SparseFeature", {**keys, "dtype": dtype, "size": tensor.size})
    if tensor.shape is None:
        partitions = [
            Symbol("io.RaggedFeature.RowLengths", {"key": axis})
            if isinstance(axis, str)
            else Symbol("io.RaggedFeature.UniformRowLength", {"length": axis})
            for axis in tensor.inner_axes
        ]
        nested = {"value_key": tensor.values_key, "partitions": partitions} if partitions else {}
        return Symbol("io.RaggedFeature", {"dtype": dtype, **nested})
    arguments: dict[str, Any] = {"shape": list(tensor.shape), "dtype": dtype}
    if tensor.in_steps:
        return Symbol("io.FixedLenSequenceFeature", {**arguments, "allow_missing": True})
    if tensor.default is not None:
        arguments["default_value"] = (
            Repeated(tensor.default, math.prod(tensor.shape)) if tensor.shape else tensor.default
        )
    return Symbol("io.FixedLenFeature", arguments)


def _printed(value: Any) -> str:
    if isinstance(value, Symbol):
        if value.arguments is None:
            return f"tf.{value.path}"
        return f"tf.{value.path}({', '.join(f'{name}={_printed(each)}' for name, each in value.arguments.items())})"
    if isinstance(value, Repeated):
        return f"[{_printed(value.value)}] * {value.times}"
    if isinstance(value, list):
        return f"[{', '.join(map(_printed, value))}]"
    return f"float({str(value)!r})" if isinstance(value, float) and not math.isfinite(value) else repr(value)


def tensor_layout(feature: Feature) -> tuple[str, list[int | None]]:
    """The dtype and the shape of a feature with `encoding: tensor`."""
    element, shape = types.axes(types.plain(feature.value_type))
    return types.tensor_dtype(element), list(shape)


def to_python(schema: Schema) -> str:
    """Return Python source that parses the records, for a trainer that does not have Shardmill."""
    every = tensors(schema)

    def spec(name: str, in_steps: bool) -> str:
        entries = [
            f"    {tensor.name!r}: {_printed(call(tensor))},{'  # null parses as this default' * tensor.is_stand_in}\n"
            for tensor in every
            if tensor.in_steps == in_steps
        ]
        return f"{name} = {{\n{''.join(entries)}}}\n"

    if schema.record == "example":
        specs, parser = spec("FEATURES", False), "parse_example(records, FEATURES)"
    else:
        specs = f"{spec('CONTEXT_FEATURES', False)}\n{spec('SEQUENCE_FEATURES', True)}"
        parser = "parse_sequence_example(records, CONTEXT_FEATURES, SEQUENCE_FEATURES)"
    body, found = f"    return tf.io.{parser}\n", "parsed" if schema.record == "example" else "parsed[0]"
    if encoded := {schema.key(name): each for name, each in schema.features.items() if each.encoding == "tensor"}:
        source = (resources.files("shardmill") / "tensorflow" / "serialized.py").read_text("utf-8")
        specs += f"\n\n{source[source.index('def ') :]}"
        undoing = (
            f"    {found}[{key!r}] = parse_tensors({found}[{key!r}], {', '.join(map(repr, tensor_layout(feature)))})\n"
            for key, feature in encoded.items()
        )
        body = f"    parsed = tf.io.{parser}\n{''.join(undoing)}    return parsed\n"
    function = f'def parse(records):\n    """Takes a batch of records."""\n{body}'
    return f"import tensorflow as tf\n\n{specs}\n\n{function}"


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
