"""Cuts plain CSV into cells, and gathers those of some columns as strings."""

from shardmill.kernels.compiler import inline, kernel
from shardmill.kernels.lines import NEWLINE, RETURN
from shardmill.kernels.memory import drop_lowest_bit, equal_mask, load8, load32, load64, store8, store32, trailing_zeros
from shardmill.kernels.wire import copy_value

# A wanted column: its place in a row, how many of the words mean null in it, and its buffers.
FIELDS = PLACE, NULL_WORDS, OFFSETS, DATA, VALID = range(5)
SLACK = 32  # after DATA, for copies that overshoot
_STRIDE = 8 * len(FIELDS)
_TILE_CELLS = 4096  # whose text stays in the CPU's cache while each column takes its share


@inline
def _marks(at: int, end: int, delimiter: int, quote: int) -> int:
    """A bit for each of up to 64 bytes that can end a cell, or is a quote."""
    if end - at >= 64:
        return equal_mask(at, delimiter) | equal_mask(at, quote) | equal_mask(at, NEWLINE) | equal_mask(at, RETURN)
    marks = 0
    for index in range(end - at):
        byte = load8(at, index)
        marks |= (byte == delimiter or byte == quote or byte == NEWLINE or byte == RETURN) << index
    return marks


@kernel
def find_cells(
    start: int, size: int, delimiter: int, quote: int, width: int, starts: int, ends: int, misfits: int
) -> tuple[int, int]:
    """Note where each row of `width` cells starts and each of its cells ends, and the ranges of the other rows.

    Return the counts of both kinds. A quote opens a cell only at its start. For no quote, give the delimiter.
    """
    rows = others = count = row = cell = 0
    closed, is_quoted = -2, False
    for window in range(0, size + 1, 64):
        marks = _marks(start + window, start + size, delimiter, quote)
        if size - window < 64:  # the end of the text ends a line too
            marks |= 1 << (size - window)
        while marks:
            at, marks = window + trailing_zeros(marks), drop_lowest_bit(marks)
            byte = load8(start, at) if at < size else NEWLINE
            if is_quoted and at < size:
                if byte == quote:
                    is_quoted, closed = False, at
            elif byte == delimiter:
                store32(ends, count, at)
                count, cell = count + 1, at + 1
            elif byte == quote:
                is_quoted = at == cell or at == closed + 1
            else:
                # With one column, an empty line is a row.
                is_half = byte == NEWLINE and at > 0 and load8(start, at - 1) == RETURN
                if at > row or (width == 1 and at < size and not is_half):
                    store32(ends, count, at)
                    if count + 1 == (rows + 1) * width:
                        store32(starts, rows, row)
                        rows += 1
                    else:
                        store32(misfits, 2 * others, row)
                        store32(misfits, 2 * others + 1, at)
                        others += 1
                count, row, cell = rows * width, at + 1, at + 1
    return rows, others


@kernel
def sum_ends(ends: int, rows: int, width: int, sums: int) -> None:
    """Add up each column's ends, in 32 bits that wrap around. NumPy takes five times as long over short rows."""
    for row in range(rows):
        for place in range(width):
            store32(sums, place, load32(sums, place) + load32(ends, row * width + place))


@inline
def _unquoted(at: int, end: int, quote: int, out: int) -> int:
    """Copy a quoted cell's content. Return its size."""
    size = 0
    while at < end:
        if load8(at, 0) == quote:
            at += 1
            if at == end:
                break
        store8(out, size, load8(at, 0))
        at, size = at + 1, size + 1
    return size


@inline
def _is_word(at: int, size: int, offsets: int, words: int, count: int) -> bool:
    for word in range(count):
        first = load64(offsets, word)
        if load64(offsets, word + 1) - first == size:
            same = 0
            while same < size and load8(at, same) == load8(words + first, same):
                same += 1
            if same == size:
                return True
    return False


@kernel
def gather_cells(
    start: int,
    size: int,
    quote: int,
    width: int,
    rows: int,
    starts: int,
    ends: int,
    columns: int,
    count: int,
    word_offsets: int,
    words: int,
    longest_word: int,
) -> None:
    """Fill each column's buffers, whose first offset is 0. A cell in quotes is never null."""
    tile = max(_TILE_CELLS // width, 16)
    for first in range(0, rows, tile):
        for column in range(columns, columns + count * _STRIDE, _STRIDE):
            place, offsets, data = load64(column, PLACE), load64(column, OFFSETS), load64(column, DATA)
            valid, null_words, used = load64(column, VALID), load64(column, NULL_WORDS), load32(offsets, first)
            is_usual = null_words == 1 and not longest_word
            for row in range(first, min(first + tile, rows)):
                at = start + (load32(ends, row * width + place - 1) + 1 if place else load32(starts, row))
                length = start + load32(ends, row * width + place) - at
                if at < start + size and load8(at, 0) == quote:
                    length, is_valid = _unquoted(at + 1, at + length, quote, data + used), True
                else:
                    copy_value(data + used, at, length, start + size)
                    if is_usual:
                        is_valid = length > 0
                    else:
                        is_valid = length > longest_word or not _is_word(at, length, word_offsets, words, null_words)
                used += length * is_valid
                store32(offsets, row + 1, used)
                store8(valid, row, int(is_valid))
