"""How many bytes a key takes in its records, worked out without encoding them."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.codec import arrays
from shardmill.schema.layout import Form, Kind, Leaf


def _varint_sizes(values: NDArray[np.int64]) -> NDArray[np.uint8]:
    bits, sizes = values.view(np.uint64), np.ones(len(values), np.uint8)
    for shift in range(7, int(bits.max(initial=0)).bit_length(), 7):
        sizes += (bits >= 1 << shift).view(np.uint8)
    return sizes


def _field(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """With a tag and a length before each."""
    return sizes + (_varint_sizes(sizes) + 1)


def _sums(sizes: NDArray[Any], offsets: arrays.Ints) -> arrays.Ints:
    return np.diff(arrays.offsets_from(sizes)[offsets])


def _unless_null(sizes: arrays.Ints, array: pa.Array) -> arrays.Ints:
    valid = arrays.valid_mask(array)
    return sizes if valid is None else sizes * valid


def _features(kind: Kind, cells: pa.Array, is_list: bool) -> arrays.Ints:
    """The size of each cell's Feature message."""
    offsets, values = arrays.list_parts(cells) if is_list else (None, cells)
    if kind == Kind.FLOAT:
        sizes = np.full(len(cells), 4) if offsets is None else 4 * np.diff(offsets)
    else:
        is_bytes = kind == Kind.BYTES
        each = _field(np.diff(arrays.offsets_of(values))) if is_bytes else _varint_sizes(arrays.numbers(values, "i8"))
        sizes = each.astype(np.int64, copy=False) if offsets is None else _sums(each, offsets)
    return _field(sizes if kind == Kind.BYTES else _field(sizes) * (sizes > 0))  # numbers are packed, if any


def key_bytes(leaf: Leaf, array: pa.Array) -> int:
    """`array` is the leaf's, as `flatten` gives it."""
    if leaf.form == Form.STEPS:
        offsets, steps = arrays.list_parts(array)
        sizes = _sums(_field(_unless_null(_features(leaf.kind, steps, True), steps)), offsets)
    else:
        sizes = _features(leaf.kind, array, leaf.form == Form.LIST)
    entries = _field(_field(np.array([len(leaf.key.encode())])) + _field(sizes))
    return int(_unless_null(entries, array).sum())
