"""Spells rows of CSV or JSON in one pass over their columns."""

import numpy as np

from shardmill.kernels.compiler import helper, inline, kernel
from shardmill.kernels.integers import offset_at
from shardmill.kernels.lines import NEWLINE, RETURN
from shardmill.kernels.memory import (
    NEAR,
    at_least_mask,
    equal_mask,
    load8,
    load64,
    prefetch,
    store8,
    store64,
    trailing_zeros,
)
from shardmill.kernels.sparse import cell_at, cells_of
from shardmill.kernels.wire import copy_value

# How a column's values are spelt: int64s, or strings as they are, as JSON has them, or in quotes where CSV needs that.
INTEGERS, BARE, JSON_STRINGS, CSV_STRINGS = range(4)
# VALUES has the integers or the strings' offsets, and VALID is 0 or a bitmap. Both start SHIFT rows early, as in Arrow.
# LEFT_OUT is 0, or has a byte for each row. IS_PLAIN is filled in here: no string has a special byte.
FIELDS = STYLE, VALUES, WIDE_OFFSETS, DATA, VALID, SHIFT, DATA_END, LEFT_OUT, KEY, KEY_SIZE, IS_PLAIN = range(11)
# The texts that a row has besides its cells.
OPENING, CLOSING, NULL = range(3)
SLACK = 64  # after the output and the texts, for copies that overshoot
_STRIDE = 8 * len(FIELDS)

_QUOTE, _BACKSLASH, _MINUS, _N = b'"\\-N'
_EIGHT_DIGITS, _ZEROS = 10**8, 0x3030303030303030

# Each byte's spelling in a JSON string, with its size in the top byte.
_SHORT = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
_SPELLINGS = [_SHORT.get(chr(byte), f"\\u{byte:04x}" if byte < 32 else chr(byte)) for byte in range(256)]
_IN_JSON = np.array([int.from_bytes(text.encode("latin-1"), "little") | len(text) << 56 for text in _SPELLINGS])


@inline
def _put(out: int, at: int, size: int, limit: int) -> int:
    copy_value(out, at, size, limit)
    return out + size


@inline
def _digits(value: int) -> int:
    """The eight digits of a value below 10^8, a byte each, with the first in the lowest."""
    upper = value * 109_951_163 >> 40  # divided by 10,000, without the care for a sign that `//` takes
    fours = upper | (value - 10_000 * upper) << 32
    high = (fours * 10_486 >> 20) & 0x7F0000007F
    twos = (fours - 100 * high) << 16 | high
    tens = (twos * 103 >> 10) & 0x000F000F000F000F
    return (twos - 10 * tens) << 8 | tens


@inline
def _put_short(out: int, value: int) -> int:
    digits = _digits(value)
    zeros = trailing_zeros(digits | 1 << 56) >> 3
    store64(out, 0, (digits | _ZEROS) >> 8 * zeros)
    return out + 8 - zeros


@inline
def _put_integer(out: int, value: int) -> int:
    store8(out, 0, _MINUS)
    out += value < 0
    if -_EIGHT_DIGITS < value < _EIGHT_DIGITS:
        return _put_short(out, abs(value))
    size, eight = np.uint64(0) - np.uint64(value) if value < 0 else np.uint64(value), np.uint64(_EIGHT_DIGITS)
    high, low = int(np.int64(size // eight)), int(np.int64(size % eight))
    if high < _EIGHT_DIGITS:
        out = _put_short(out, high)
    else:
        out = _put_short(out, high // _EIGHT_DIGITS) + 8
        store64(out, -1, _digits(high % _EIGHT_DIGITS) | _ZEROS)
    store64(out, 0, _digits(low) | _ZEROS)
    return out + 8


@inline
def _may_be_special(at: int, end: int, limit: int, mark: int) -> bool:
    """Whether a string may have a quote, a control character or this mark."""
    while at < end and at + 64 <= limit:
        found = equal_mask(at, _QUOTE) | equal_mask(at, mark) | ~at_least_mask(at, 32)
        if found and at + trailing_zeros(found) < end:
            return True
        at += 64
    return at < end


@helper
def _put_escaped(out: int, at: int, end: int) -> int:
    for position in range(at, end):
        spelling = _IN_JSON[load8(position, 0)]
        store64(out, 0, spelling)
        out += spelling >> 56
    return out


@inline
def _could_be_null(at: int, end: int) -> bool:
    """Whether a string is empty, or is what databases write for null."""
    return at == end or (end - at == 2 and load8(at, 0) == _BACKSLASH and load8(at, 1) == _N)


@helper
def _put_cell(out: int, at: int, end: int, delimiter: int) -> int:
    """Quote a string if it needs that."""
    quoted = _could_be_null(at, end)
    for position in range(at, end):
        byte = load8(position, 0)
        quoted |= (byte == _QUOTE) | (byte == delimiter) | (byte == NEWLINE) | (byte == RETURN)
    store8(out, 0, _QUOTE)
    out += quoted
    for position in range(at, end):
        store8(out, 0, load8(position, 0))
        store8(out, 1, _QUOTE)
        out += 1 + (load8(position, 0) == _QUOTE)
    store8(out, 0, _QUOTE)
    return out + quoted


@inline
def _mark(column: int, delimiter: int) -> int:
    return _BACKSLASH if load64(column, STYLE) == JSON_STRINGS else delimiter


@inline
def _note_if_plain(column: int, delimiter: int) -> None:
    """One look at a column's text spares one at each of its strings."""
    first, end = (
        offset_at(load64(column, VALUES), load64(column, WIDE_OFFSETS), load64(column, SHIFT)),
        load64(column, DATA_END),
    )
    at, mark = load64(column, DATA) + first, _mark(column, delimiter)
    is_plain = end - at >= 64 and not _may_be_special(end - 64, end, end, mark)
    store64(column, IS_PLAIN, is_plain and not _may_be_special(at, end - 63, end, mark))


@inline
def _put_value(out: int, column: int, row: int, delimiter: int) -> int:
    style, values = load64(column, STYLE), load64(column, VALUES)
    if style == INTEGERS:
        prefetch(values + 8 * row + NEAR)
        return _put_integer(out, load64(values, row))
    data, limit = load64(column, DATA), load64(column, DATA_END)
    are_wide = load64(column, WIDE_OFFSETS)
    at, end = data + offset_at(values, are_wide, row), data + offset_at(values, are_wide, row + 1)
    prefetch(at + NEAR)
    is_plain = (
        style == BARE or load64(column, IS_PLAIN) or not _may_be_special(at, end, limit, _mark(column, delimiter))
    )
    if style == JSON_STRINGS:
        store8(out, 0, _QUOTE)
        out = _put(out + 1, at, end - at, limit) if is_plain else _put_escaped(out + 1, at, end)
        store8(out, 0, _QUOTE)
        return out + 1
    if style == CSV_STRINGS and (_could_be_null(at, end) or not is_plain):
        return _put_cell(out, at, end, delimiter)
    return _put(out, at, end - at, limit)


@inline
def _put_text(out: int, texts: int, which: int) -> int:
    at, size = load64(texts, 2 * which), load64(texts, 2 * which + 1)
    return _put(out, at, size, at + size + SLACK)


@kernel
def spell_rows(
    columns: int, count: int, bounds: int, cells: int, rows: int, delimiter: int, texts: int, offsets: int, start: int
) -> None:
    """Write each row as a string. `bounds` and `cells` list each row's cells, or are 0.

    `texts` has the address and the size of each text.
    """
    for column in range(columns, columns + count * _STRIDE, _STRIDE):
        if load64(column, STYLE) >= JSON_STRINGS and load64(column, DATA_END) > load64(column, DATA):
            _note_if_plain(column, delimiter)
    out = start
    for row in range(rows):
        out, has_cells = _put_text(out, texts, OPENING), False
        first, stop = cells_of(row, count, bounds)
        for cell in range(first, stop):
            number, index = cell_at(cell, row, cells)
            column = columns + number * _STRIDE
            if load64(column, LEFT_OUT) and load8(load64(column, LEFT_OUT), index):
                continue
            store8(out, 0, delimiter)
            key, size = load64(column, KEY), load64(column, KEY_SIZE)
            out, has_cells = out + has_cells, True
            if size:
                out = _put(out, key, size, key + size + SLACK)
            index += load64(column, SHIFT)
            if load64(column, VALID) and not load8(load64(column, VALID), index >> 3) >> (index & 7) & 1:
                out = _put_text(out, texts, NULL)
            else:
                out = _put_value(out, column, index, delimiter)
        out = _put_text(out, texts, CLOSING)
        store64(offsets, row + 1, out - start)
