"""The encoder's table, which has a row for each key, filled in from Arrow's C data interface."""

from shardmill.kernels.compiler import inline, kernel
from shardmill.kernels.memory import load8, load32, load64, store64
from shardmill.kernels.wire import BYTES, INT64, SCALAR, STEPS

# A cell is what one Feature holds: a row's values or, in a feature list, a step's.
FIELDS = (
    KEY,  # the entry's key field, ready-made, with 32 readable bytes after it
    KEY_SIZE,
    KIND,
    FORM,
    PRESENT,  # a bitmap over rows, or 0 where all are present
    PRESENT_SHIFT,
    INDICES,  # int32 indices from rows to a dictionary's values, or 0
    CELLS,  # int64 offsets from cells to values, or 0 for one value each
    VALUES,  # int64 or float32 values, or offsets into DATA
    WIDE_OFFSETS,  # whether those offsets are int64
    DATA,
    DATA_END,
    ROW_STEPS,  # int64 offsets from rows to cells
    CELL_PRESENT,  # a bitmap over steps, or 0
) = range(14)
STRIDE = 8 * len(FIELDS)

# Of Arrow's structs.
_LENGTH, _NULL_COUNT, _OFFSET, _, _CHILD_COUNT, _BUFFERS, _CHILDREN, _DICTIONARY = range(8)
_TYPE_FORMAT, _TYPE_CHILDREN, _TYPE_DICTIONARY = 0, 5, 6
_LARGE_BINARY, _LARGE_STRING = ord("Z"), ord("U")


@inline
def _buffer(array: int, index: int) -> int:
    return load64(load64(array, _BUFFERS), index)


@inline
def _bitmap(array: int) -> int:
    return _buffer(array, 0) if load64(array, _NULL_COUNT) else 0


@inline
def _child(type_: int, array: int, index: int) -> tuple[int, int]:
    return load64(load64(type_, _TYPE_CHILDREN), index), load64(load64(array, _CHILDREN), index)


@inline
def bytes_offset(leaf: int, index: int) -> int:
    offsets = load64(leaf, VALUES)
    return load64(offsets, index) if load64(leaf, WIDE_OFFSETS) else load32(offsets, index)


@kernel
def describe(leaves: int, batch_type: int, batch: int) -> None:
    """A row for each column of a batch, given its KEY, KIND and FORM.

    Lists are large ones, and not slices. A dictionary has int32 indices, and bytes values that are not null.
    """
    for index in range(load64(batch, _CHILD_COUNT)):
        leaf = leaves + index * STRIDE
        type_, array = _child(batch_type, batch, index)
        store64(leaf, PRESENT, _bitmap(array))
        store64(leaf, PRESENT_SHIFT, load64(array, _OFFSET))
        if load64(array, _DICTIONARY):
            store64(leaf, INDICES, _buffer(array, 1) + 4 * load64(array, _OFFSET))
            type_, array = load64(type_, _TYPE_DICTIONARY), load64(array, _DICTIONARY)
        if load64(leaf, FORM) == STEPS:
            store64(leaf, ROW_STEPS, _buffer(array, 1))
            type_, array = _child(type_, array, 0)
            store64(leaf, CELL_PRESENT, _bitmap(array))
        if load64(leaf, FORM) != SCALAR:
            store64(leaf, CELLS, _buffer(array, 1))
            type_, array = _child(type_, array, 0)
        letter, length = load8(load64(type_, _TYPE_FORMAT), 0), load64(array, _LENGTH)
        is_wide = letter == _LARGE_BINARY or letter == _LARGE_STRING
        width = 8 if is_wide or load64(leaf, KIND) == INT64 else 4
        store64(leaf, WIDE_OFFSETS, 1 if is_wide else 0)
        store64(leaf, VALUES, _buffer(array, 1) + width * load64(array, _OFFSET))
        if load64(leaf, KIND) != BYTES:
            store64(leaf, DATA_END, load64(leaf, VALUES) + width * length)
        elif length:
            store64(leaf, DATA, _buffer(array, 2))
            store64(leaf, DATA_END, _buffer(array, 2) + bytes_offset(leaf, length))
