"""Encodes Arrow buffers as framed Examples.

The caller passes a table with a row of FIELDS for each key, and `leaf` is the address of one such row.
"""

from shardmill.kernels import memory, wire
from shardmill.kernels.compiler import helper, inline, kernel
from shardmill.kernels.framing import FOOTER, HEADER, seal
from shardmill.kernels.integers import offset_at
from shardmill.kernels.memory import load8, load32, load64, out_of_line, prefetch, short_loop, store8, store32, store64
from shardmill.kernels.sparse import cell_at, cells_of
from shardmill.kernels.wire import BYTES, FLOAT, INT64, delimited_size, varint_size, write_header, write_varint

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

# The fields of the ArrowArray and ArrowSchema structs.
_LENGTH, _NULL_COUNT, _OFFSET, _, _CHILD_COUNT, _BUFFERS, _CHILDREN, _DICTIONARY = range(8)
_TYPE_FORMAT, _TYPE_CHILDREN, _TYPE_DICTIONARY = 0, 5, 6
_LARGE_BINARY, _LARGE_STRING = ord("Z"), ord("U")

# `encode_rows` keeps this many bytes free after its `end`. An entry's content is checked against `end`, but not its tag
# and length (6 bytes at most), and `copy32` may spoil 32 more: 38 in all. What closes a record needs less than that.
SLACK = 128

# In a short entry every length takes one byte. The longest length is the entry's own, which counts the key's field,
# three headers of two bytes (the entry's value, the list, and the value in it) and the value.
_MOST_SHORT_LENGTH = 127
_INNER_HEADERS = 3 * 2
_LONGEST_NUMBER = 10  # a negative int64

# Parsers take at most five bytes for a length, so one from here on has no room for the mark.
_LEAST_UNMARKABLE = 1 << 28
_EMPTY_MARKED_MAP = 3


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
def _bytes_offset(leaf: int, index: int) -> int:
    return offset_at(load64(leaf, VALUES), load64(leaf, WIDE_OFFSETS), index)


@kernel
def describe(leaves: int, batch_type: int, batch: int) -> None:
    """Fill in each leaf's row, given its KEY, KIND and FORM, from a batch in Arrow's C data interface.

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
        if load64(leaf, FORM) == wire.STEPS:
            store64(leaf, ROW_STEPS, _buffer(array, 1))
            type_, array = _child(type_, array, 0)
            store64(leaf, CELL_PRESENT, _bitmap(array))
        if load64(leaf, FORM) != wire.SCALAR:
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
            store64(leaf, DATA_END, _buffer(array, 2) + _bytes_offset(leaf, length))


@inline
def _is_set(bitmap: int, index: int) -> bool:
    return not bitmap or (load8(bitmap, index >> 3) >> (index & 7)) & 1 == 1


@inline
def _copy_bytes(leaf: int, at: int, source: int, size: int) -> int:
    wire.copy_value(at, source, size, load64(leaf, DATA_END))
    return at + size


@inline
def _content_size(leaf: int, cell: int) -> int:
    """Return the size of a cell's packed numbers, or of all its bytes fields."""
    cells, kind = load64(leaf, CELLS), load64(leaf, KIND)
    first, stop = (load64(cells, cell), load64(cells, cell + 1)) if cells else (cell, cell + 1)
    if kind == FLOAT:
        return 4 * (stop - first)
    size = 0
    if kind == INT64:
        values = load64(leaf, VALUES)
        for index in range(first, stop):
            size += varint_size(load64(values, index))
    else:
        for index in range(first, stop):
            size += delimited_size(_bytes_offset(leaf, index + 1) - _bytes_offset(leaf, index))
    return size


@inline
def _list_size(leaf: int, content: int) -> int:
    return delimited_size(content) if content and load64(leaf, KIND) != BYTES else content


@inline
def _write_feature(leaf: int, cell: int, content: int, at: int) -> int:
    cells, kind, values = load64(leaf, CELLS), load64(leaf, KIND), load64(leaf, VALUES)
    first, stop = (load64(cells, cell), load64(cells, cell + 1)) if cells else (cell, cell + 1)
    at = write_header(at, kind << 3 | wire.DELIMITED, _list_size(leaf, content))
    if kind == BYTES:
        for index in range(first, stop):
            start = _bytes_offset(leaf, index)
            size = _bytes_offset(leaf, index + 1) - start
            at = _copy_bytes(leaf, write_header(at, wire.VALUE, size), load64(leaf, DATA) + start, size)
    elif content:
        at = write_header(at, wire.VALUE, content)
        if kind == FLOAT:
            for line in range(0, min(content, memory.AHEAD), 64):
                prefetch(values + 4 * first + memory.AHEAD + line)
            return _copy_bytes(leaf, at, values + 4 * first, content)
        for index in range(first, stop):
            at = write_varint(at, load64(values, index))
    return at


@inline
def _write_key(leaf: int, at: int) -> int:
    key, size = load64(leaf, KEY), load64(leaf, KEY_SIZE)
    memory.copy32(at, key)
    if size > 32:
        memory.copy(at, key, size)
    return at + size


@inline
def _open_entry(leaf: int, value_size: int, at: int, end: int) -> int:
    """Write an entry up to its value's content. Return the next position, or 0 if the entry does not fit."""
    size = load64(leaf, KEY_SIZE) + delimited_size(value_size)
    if size > end - at:
        return 0
    return write_header(_write_key(leaf, write_header(at, wire.ENTRY, size)), wire.ENTRY_VALUE, value_size)


@helper
def _write_entry(leaf: int, row: int, at: int, end: int) -> int:
    out_of_line()
    content = _content_size(leaf, row)
    at = _open_entry(leaf, delimited_size(_list_size(leaf, content)), at, end)
    return _write_feature(leaf, row, content, at) if at else 0


@inline
def _open_short_entry(leaf: int, list_size: int, at: int) -> int:
    """Write an entry whose lengths all take one byte, up to its single value. Return the value's position."""
    store8(at, 0, wire.ENTRY)
    store8(at, 1, load64(leaf, KEY_SIZE) + 4 + list_size)
    at = _write_key(leaf, at + 2)
    kind_tag = load64(leaf, KIND) << 3 | wire.DELIMITED
    store32(at, 0, wire.ENTRY_VALUE | (list_size + 2) << 8 | kind_tag << 16 | list_size << 24)
    store8(at, 4, wire.VALUE)
    store8(at, 5, list_size - 2)
    return at + 6


@inline
def _write_scalar_entry(leaf: int, row: int, at: int, end: int) -> int:
    """Write an entry of one value, by a quicker way if it is short, as most entries of most tables are."""
    kind, values, indices = load64(leaf, KIND), load64(leaf, VALUES), load64(leaf, INDICES)
    if indices:
        prefetch(indices + 4 * row + memory.NEAR)
        row = load32(indices, row)
    most = _MOST_SHORT_LENGTH - _INNER_HEADERS - load64(leaf, KEY_SIZE)
    # With this much room, any short entry would pass the check in `_open_entry`, so it needs none of its own.
    if most >= _LONGEST_NUMBER and end - at > _MOST_SHORT_LENGTH:
        if kind == FLOAT:
            at = _open_short_entry(leaf, 2 + 4, at)
            store32(at, 0, load32(values, row))
            return at + 4
        if kind == INT64:
            prefetch(values + 8 * row + memory.NEAR)
            value = load64(values, row)
            return write_varint(_open_short_entry(leaf, 2 + varint_size(value), at), value)
        start = _bytes_offset(leaf, row)
        size = _bytes_offset(leaf, row + 1) - start
        if not indices:
            prefetch(values + 4 * row + memory.NEAR)
            prefetch(load64(leaf, DATA) + start + memory.NEAR)
        if size <= most:
            return _copy_bytes(leaf, _open_short_entry(leaf, 2 + size, at), load64(leaf, DATA) + start, size)
    return _write_entry(leaf, row, at, end)


@helper
def _write_feature_list(leaf: int, row: int, at: int, end: int) -> int:
    out_of_line()
    steps, present = load64(leaf, ROW_STEPS), load64(leaf, CELL_PRESENT)
    first, stop = load64(steps, row), load64(steps, row + 1)
    size = 0
    for step in range(first, stop):
        feature = delimited_size(_list_size(leaf, _content_size(leaf, step))) if _is_set(present, step) else 0
        size += delimited_size(feature)
    at = _open_entry(leaf, size, at, end)
    if not at:
        return 0
    for step in range(first, stop):
        if _is_set(present, step):
            content = _content_size(leaf, step)
            at = write_header(at, wire.STEP, delimited_size(_list_size(leaf, content)))
            at = _write_feature(leaf, step, content, at)
        else:
            at = write_header(at, wire.STEP, 0)
    return at


@inline
def _close_map(field: int, tag: int, guess: int, stop: int, marked: int) -> tuple[int, int]:
    """Put a header before a map that was written `guess` bytes after `field`. Return (stop, header size)."""
    size = stop - field - guess
    # A map that is too long to mark comes after an empty one that is marked. Parsers merge the two.
    before = _EMPTY_MARKED_MAP if marked and size >= _LEAST_UNMARKABLE else 0
    header = 1 + varint_size(size) + (before if before else marked)
    if header != guess:
        memory.copy(field + header, field + guess, size)
    if before:
        store32(field, 0, tag | 128 << 8)
    store8(field, before, tag)
    # A marked length has one byte more than it needs: a final zero, which parsers accept.
    for index in range(1, header - before):
        short_loop()
        store8(field + before, index, (size >> (7 * index - 7)) & 127 | (128 if index < header - before - 1 else 0))
    return field + header + size, header


@inline
def _write_features(leaves: int, count: int, offsets: int, cells: int, row: int, at: int, end: int) -> int:
    first, stop = cells_of(row, count, offsets)
    for cell in range(first, stop):
        number, index = cell_at(cell, row, cells)
        leaf = leaves + number * STRIDE
        if _is_set(load64(leaf, PRESENT), index + load64(leaf, PRESENT_SHIFT)):
            if not load64(leaf, CELLS):
                at = _write_scalar_entry(leaf, index, at, end)
            elif load64(leaf, ROW_STEPS):
                at = _write_feature_list(leaf, index, at, end)
            else:
                at = _write_entry(leaf, index, at, end)
            if not at:
                break
    return at


@kernel
def encode_rows(
    leaves: int,
    features: int,
    feature_lists: int,
    marked: int,
    offsets: int,
    cells: int,
    row: int,
    rows: int,
    at: int,
    end: int,
) -> tuple[int, int]:
    """Write records until one does not fit. Return (next row, position). `feature_lists` is -1 for Examples.

    `offsets` and `cells` list each row's features, or are 0.
    """
    end -= SLACK
    lists = leaves + features * STRIDE
    features_header = lists_header = 3  # guesses, from the record before
    unsealed = at
    while row < rows and at <= end:
        stop = _write_features(leaves, features, offsets, cells, row, at + HEADER + features_header, end)
        if not stop:
            break
        stop, features_header = _close_map(at + HEADER, wire.FEATURES, features_header, stop, marked)
        if feature_lists >= 0:
            field, stop = stop, _write_features(lists, feature_lists, 0, 0, row, stop + lists_header, end)
            if not stop:
                break
            stop, lists_header = _close_map(field, wire.FEATURE_LISTS, lists_header, stop, 0)
        # One record behind, as a CPU is slow to read back what it has only just written.
        if unsealed < at:
            seal(unsealed, at - FOOTER)
        unsealed, at, row = at, stop + FOOTER, row + 1
    if unsealed < at:
        seal(unsealed, at - FOOTER)
    return row, at
