"""A parse spec as calls into `tf.io`, which are either printed as Python or made for real."""

import math
from typing import Any, NamedTuple

from shardmill.schema.layout import Kind
from shardmill.schema.model import Schema
from shardmill.schema.parsing import Tensor, tensors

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


def _source(value: Any) -> str:
    if isinstance(value, Symbol):
        if value.arguments is None:
            return f"tf.{value.path}"
        return f"tf.{value.path}({', '.join(f'{name}={_source(each)}' for name, each in value.arguments.items())})"
    if isinstance(value, Repeated):
        return f"[{_source(value.value)}] * {value.times}"
    if isinstance(value, list):
        return f"[{', '.join(map(_source, value))}]"
    return f"float({str(value)!r})" if isinstance(value, float) and not math.isfinite(value) else repr(value)


def to_python(schema: Schema) -> str:
    """Return Python source that parses the records, for a trainer that does not have Shardmill."""
    every = tensors(schema)

    def spec(name: str, in_steps: bool) -> str:
        entries = [
            f"    {tensor.name!r}: {_source(call(tensor))},{'  # null parses as this default' * tensor.is_stand_in}\n"
            for tensor in every
            if tensor.in_steps == in_steps
        ]
        return f"{name} = {{\n{''.join(entries)}}}\n"

    if schema.record == "example":
        specs, parser = spec("FEATURES", False), "parse_example(records, FEATURES)"
    else:
        specs = f"{spec('CONTEXT_FEATURES', False)}\n{spec('SEQUENCE_FEATURES', True)}"
        parser = "parse_sequence_example(records, CONTEXT_FEATURES, SEQUENCE_FEATURES)"
    function = f'def parse(records):\n    """Takes a batch of records."""\n    return tf.io.{parser}\n'
    return f"import tensorflow as tf\n\n{specs}\n\n{function}"
