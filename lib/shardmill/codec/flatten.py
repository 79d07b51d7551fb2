"""A feature's array as the leaves that the kernel writes.

A leaf's array holds int64, float32 or bytes: one value a row, a list a row, or a list of lists for a
feature list. A null row leaves the key out.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill import arrays
from shardmill.arrays import Ints, Mask
from shardmill.kernels.exact import xor_decimals, xor_doubles
from shardmill.schema import types
from shardmill.schema.layout import Kind, Leaf, Node

Leaves = Iterator[tuple[Leaf, pa.Array]]

# Types that the kernel takes as they are.
WIRE_TYPES = frozenset(
    type_.id for type_ in (pa.int64(), pa.float32(), pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
)


class Slots(NamedTuple):
    """How the slots of a node inside a list fall into rows."""

    offsets: Ints
    present: Mask | None

    def of(self, values: pa.Array) -> pa.Array:
        return arrays.make_list(pa.large_list(values.type), self.offsets, values, self.present)


def flatten_steps(node: Node, array: pa.Array) -> Leaves:
    offsets, steps = arrays.list_parts(array)
    if steps.type != node.type:
        steps = arrays.make_list(node.type, np.arange(len(steps) + 1), steps)
    for leaf, cells in flatten(node, steps, None):
        present = arrays.valid_mask(array)
        if leaf.is_companion and (needed := arrays.valid_mask(cells)) is not None:
            present = _any_in_rows(needed, offsets)
        yield leaf, Slots(offsets, present).of(cells)


def flatten(node: Node, array: pa.Array, rows: Slots | None) -> Leaves:
    if node.values:
        yield from _scalars(node, node.values, array, rows)
    elif types.is_list(node.type):
        yield from _list(node, array, rows)
    else:
        fields = array.flatten()
        for child, values in zip(node.children, fields, strict=True):
            yield from flatten(child, values, rows)
        if node.present and all(values.null_count for values in fields):
            hollow = np.ones(len(array), bool) if (valid := arrays.valid_mask(array)) is None else valid
            for values in fields:
                hollow = hollow & ~arrays.valid_mask(values)  # type: ignore[operator]
            yield from _companion(node.present, hollow.astype(np.int64), None)
    if node.nulls and (valid := arrays.valid_mask(array)) is not None:
        yield from _companion(node.nulls, (~valid).astype(np.int64), rows)


def _list(node: Node, array: pa.Array, rows: Slots | None) -> Leaves:
    offsets, values = arrays.list_parts(array)
    valid = arrays.valid_mask(array)
    if rows is None:
        inner = Slots(offsets, valid)
    elif node.lengths:
        inner = Slots(offsets[rows.offsets], rows.present)
    else:  # a null keeps its places, so that the shape holds
        size = node.type.list_size
        values = values if valid is None else arrays.spread(values, np.repeat(valid, size))
        inner = Slots(rows.offsets * size, rows.present)
    yield from flatten(node.children[0], values, inner)
    if rows and node.lengths:
        yield node.lengths, rows.of(arrays.from_numbers(np.diff(offsets)))


def _scalars(node: Node, leaf: Leaf, array: pa.Array, rows: Slots | None) -> Leaves:
    values = _wire_values(array, leaf.kind)
    if rows and values.null_count:
        width = node.type.byte_width if pa.types.is_fixed_size_binary(node.type) else 0
        values = values.fill_null({Kind.INT64: 0, Kind.FLOAT: np.nan, Kind.BYTES: "\0" * width}[leaf.kind])
    yield leaf, rows.of(values) if rows else values
    if node.rest:
        rest = _rest(array, arrays.numbers(values, np.float32), rows)
        yield from _companion(node.rest, *rest)


def _wire_values(array: pa.Array, kind: Kind) -> pa.Array:
    type_ = array.type
    if type_.id in WIRE_TYPES:
        return array
    if kind == Kind.BYTES:
        return array.cast(pa.large_binary())
    if kind == Kind.FLOAT:
        return (array.cast(pa.float64()) if pa.types.is_decimal(type_) else array).cast(pa.float32())
    if isinstance(type_, pa.StructType):  # one with no fields
        return arrays.from_numbers(np.zeros(len(array), np.int64), arrays.valid_mask(array))
    if type_ == pa.uint64() or pa.types.is_temporal(type_):
        array = array.view(pa.int64() if type_.bit_width == 64 else pa.int32())
    return array.cast(pa.int64())


def _rest(array: pa.Array, singles: NDArray[np.float32], rows: Slots | None) -> tuple[Ints, Slots | None, Any]:
    """What the float32s lack, how it falls into rows, and where a reader could not do without it."""
    count, words = len(array), array.type.byte_width // 8
    given, rest = arrays.numbers(array, np.int64, words), arrays.allocate(count * words, np.int64)
    places = arrays.address(singles), arrays.address(given), arrays.address(rest)
    if array.type == pa.float64():
        xor_doubles(*places, count)
        needed = rest != 0
    else:
        wild = np.empty(count, bool)
        xor_decimals(*places, count, words, array.type.scale, arrays.address(wild))
        needed = (rest != 0) | np.repeat(wild, words)
        rows = Slots((rows.offsets if rows else np.arange(count + 1)) * words, None)
    if (valid := arrays.valid_mask(array)) is not None:
        valid = np.repeat(valid, words)
        rest *= valid
        needed &= valid
    return rest, rows, needed


def _companion(leaf: Leaf, values: Ints, rows: Slots | None, needed: Mask | None = None) -> Leaves:
    """A value for each slot, written only in the rows that need any."""
    needed = values != 0 if needed is None else needed
    if not needed.any():
        return
    if rows is None:
        yield leaf, arrays.from_numbers(values, needed)
    else:
        yield leaf, Slots(rows.offsets, _any_in_rows(needed, rows.offsets)).of(arrays.from_numbers(values))


def _any_in_rows(flags: Mask, offsets: Ints) -> Mask:
    filled = offsets[1:] > offsets[:-1]
    result = np.zeros(len(filled), bool)
    result[filled] = np.logical_or.reduceat(flags, offsets[:-1][filled])
    return result
