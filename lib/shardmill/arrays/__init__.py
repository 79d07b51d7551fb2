"""Takes Arrow arrays apart into NumPy offsets and masks, and puts them together again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from shardmill.errors import DataError, excerpt
from shardmill.schema import types

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

_WIDE_OFFSETS = pa.large_list(pa.null()).id, pa.large_string().id, pa.large_binary().id


def address(values: NDArray[Any]) -> int:
    return int(pa.py_buffer(values).address)  # ten times as quick as asking NumPy


def allocate(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """Return an uninitialised array from Arrow's pool, which reuses pages: fresh ones cost more than filling them."""
    return np.frombuffer(pa.allocate_buffer(count * np.dtype(dtype).itemsize), dtype)


def valid_mask(array: pa.Array) -> Mask | None:
    """Return a mask of the values that are not null, or None if no value is null."""
    if not array.null_count:
        return None
    if array.type == pa.null():
        return np.zeros(len(array), bool)
    first, shift = divmod(array.offset, 8)
    bits = np.unpackbits(
        np.frombuffer(array.buffers()[0], np.uint8)[first:], count=shift + len(array), bitorder="little"
    )
    return bits[shift:].view(bool)


def true_mask(flags: pa.Array) -> Mask:
    """Return a mask of the booleans that are true, and so not null. Arrow's own way would import pandas."""
    mask, valid = numbers(flags.cast(pa.int8()), bool), valid_mask(flags)
    return mask.copy() if valid is None else mask & valid


def bitmap(mask: Mask | None) -> pa.Buffer | None:
    return None if mask is None or mask.all() else pa.py_buffer(np.packbits(mask, bitorder="little"))


def numbers(array: pa.Array, dtype: DTypeLike, per_value: int = 1) -> NDArray[Any]:
    """Return a NumPy view of a fixed-width array's slots, null ones included."""
    if not len(array):
        return np.empty(0, dtype)
    skipped = array.offset * per_value * np.dtype(dtype).itemsize
    return np.frombuffer(array.buffers()[1], dtype, len(array) * per_value, skipped)


def from_numbers(values: NDArray[Any], valid: Mask | None = None, type_: pa.DataType = None) -> pa.Array:
    type_ = pa.from_numpy_dtype(values.dtype) if type_ is None else type_
    content = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    return pa.Array.from_buffers(type_, len(values), [bitmap(valid), pa.py_buffer(content)])


def offsets_of(array: pa.Array) -> Ints:
    """Return the offsets of a list, string or binary array as int64. Those of a slice need not start at 0."""
    if not len(array):
        return np.zeros(1, np.int64)
    dtype = np.dtype(np.int64 if array.type.id in _WIDE_OFFSETS else np.int32)
    stored = np.frombuffer(array.buffers()[1], dtype, len(array) + 1, array.offset * dtype.itemsize)
    return stored.astype(np.int64, copy=False)


def offsets_from(lengths: NDArray[Any]) -> Ints:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def data_address(array: pa.Array) -> int:
    """Return the address from which the offsets of a string or binary array count."""
    data = array.buffers()[2]
    return 0 if data is None else int(data.address)


def addresses(array: pa.Array) -> tuple[int, int, int, int]:
    """For a kernel: a flat array's values or offsets, whether those are wide, its data, and its bitmap or 0."""
    valid, values, data, *_ = (0 if each is None else each.address for each in (*array.buffers(), None))
    return values, int(array.type.id in _WIDE_OFFSETS), data, valid if array.null_count else 0


def span(array: pa.Array) -> tuple[int, int]:
    """Return the first and the last offset of a string or binary array."""
    if not len(array):
        return 0, 0
    dtype = np.int64 if array.type.id in _WIDE_OFFSETS else np.int32
    stored = np.frombuffer(array.buffers()[1], dtype, array.offset + len(array) + 1)
    return stored.item(array.offset), stored.item(-1)


def content(array: pa.Array) -> pa.Buffer:
    """Return the bytes of a string or binary array's values, end to end."""
    start, stop = span(array)
    return array.buffers()[2].slice(start, stop - start) if stop > start else pa.py_buffer(b"")


def make_strings(type_: pa.DataType, offsets: Ints, data: Any, valid: Mask | None = None) -> pa.Array:
    buffers = [bitmap(valid), _offset_buffer(type_, offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(type_, len(offsets) - 1, buffers)


def _offset_buffer(type_: pa.DataType, offsets: Ints) -> pa.Buffer:
    if type_.id in _WIDE_OFFSETS:
        return pa.py_buffer(np.ascontiguousarray(offsets))
    if offsets[-1] >= 2**31:
        raise DataError(f"one batch holds too much for {types.spell(type_)}", "Declare its large_ form.")
    return pa.py_buffer(offsets.astype(np.int32))


def list_parts(array: pa.Array) -> tuple[Ints, pa.Array]:
    """Split any kind of list array into offsets from 0 and values. A null list has no values."""
    if not array.null_count and isinstance(array.type, pa.ListType | pa.LargeListType):
        offsets = offsets_of(array)
        return offsets - offsets[0], array.values.slice(offsets[0], offsets[-1] - offsets[0])
    lengths = numbers(pc.list_value_length(array).cast(pa.int64()), np.int64)
    valid = valid_mask(array)
    return offsets_from(lengths if valid is None else lengths * valid), array.flatten()


def make_list(type_: pa.DataType, offsets: Ints, values: pa.Array, valid: Mask | None = None) -> pa.Array:
    """Build a list array from what `list_parts` returns. For a fixed size, check each list's length."""
    size = types.list_size(type_)
    if size is None:
        buffers = [bitmap(valid), _offset_buffer(type_, offsets)]
        return pa.Array.from_buffers(type_, len(offsets) - 1, buffers, children=[values])
    lengths = np.diff(offsets)
    refuse(
        lengths != (size if valid is None else size * valid),
        lambda row: f"it has {lengths[row]} values where the shape takes {size}",
        "Make that axis null in the shape if lengths vary.",
    )
    if valid is not None and not valid.all():
        values = spread(values, np.repeat(valid, size))
        values = values if type_.value_field.nullable else with_valid(values, None)
    return pa.Array.from_buffers(type_, len(lengths), [bitmap(valid)], children=[values])


def make_struct(type_: pa.DataType, children: list[pa.Array], length: int, valid: Mask | None) -> pa.Array:
    # Under a null struct, a field that may not be null holds a placeholder.
    for field, child in zip(type_, children, strict=True):
        if not field.nullable and (known := valid_mask(child)) is not None:
            cause = f"its field {field.name!r} is required, but is null"
            refuse(~known if valid is None else valid & ~known, cause, "Remove `required` from its type.")
    children = [
        child if field.nullable else with_valid(child, None) for field, child in zip(type_, children, strict=True)
    ]
    return pa.Array.from_buffers(type_, length, [bitmap(valid)], children=children)


def with_valid(array: pa.Array, valid: Mask | None) -> pa.Array:
    """Return a plain array with `valid` as its mask of values that are not null. None means that all are valid."""
    type_ = array.type
    if type_ == pa.null() or (valid is None and not array.null_count):
        return array
    if isinstance(type_, pa.StructType):
        fields = [array.field(index) for index in range(type_.num_fields)]
        return pa.Array.from_buffers(type_, len(array), [bitmap(valid)], children=fields)
    if valid is not None and array.offset:
        valid = np.concatenate([np.ones(array.offset, bool), valid])
    buffers = [bitmap(valid), *array.buffers()[1 : type_.num_buffers]]
    children = [array.values] if types.is_list(type_) else None
    return pa.Array.from_buffers(type_, len(array), buffers, offset=array.offset, children=children)


def spread(values: pa.Array, where: Mask) -> pa.Array:
    """Return an array that has the values, in order, where the mask is set, and nulls elsewhere."""
    return values.take(from_numbers(np.cumsum(where) - 1, where))


def make_batch(columns: list[pa.Array], schema: pa.Schema, rows: int) -> pa.RecordBatch:
    if columns:
        return pa.RecordBatch.from_arrays(columns, schema=schema)
    return pa.RecordBatch.from_struct_array(make_struct(pa.struct([]), [], rows, None))


def one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def refuse(wrong: Mask, cause: str | Callable[[int], str], remedy: str) -> None:
    """Raise DataError for the first row that is wrong, if any is."""

    def error(row: int) -> DataError:
        return DataError(cause if isinstance(cause, str) else cause(row), remedy, row=row)

    if wrong.any():
        raise error(int(wrong.argmax())).with_others(lambda: map(error, np.flatnonzero(wrong)[1:].tolist()))


def refuse_nulls(array: pa.Array, cause: str, remedy: str) -> None:
    if (valid := valid_mask(array)) is not None:
        refuse(~valid, cause, remedy)


def shown(array: pa.Array, row: int) -> str:
    """Spell one value of an array for an error message."""
    value = array[row]
    try:
        return excerpt(value.as_py())
    except (ValueError, OverflowError):  # beyond what Python's own types hold
        if types.is_text(array.type):
            return excerpt(value.as_buffer().to_pybytes())
        return excerpt(value.value) if pa.types.is_temporal(array.type) else "the value"


@contextmanager
def inside_lists(offsets: Ints | None) -> Iterator[None]:
    """Change the row of a DataError from an index among the lists' values to the index of the list."""
    try:
        yield
    except DataError as error:
        if offsets is not None:
            error.move(lambda row: int(offsets.searchsorted(row, "right")) - 1)
        raise
