"""How TensorFlow parses a schema's records. It depends on the schema alone, never on the data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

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
