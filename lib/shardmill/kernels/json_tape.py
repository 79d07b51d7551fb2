"""Parses JSON to a tape, which has one entry for each value, in order, and from which columns are gathered.

Numbers keep their spelling, so that the same rules type them as type CSV cells.
"""

import numpy as np

from shardmill.kernels.compiler import helper, inline, kernel
from shardmill.kernels.json_rows import is_space
from shardmill.kernels.memory import (
    at_least_mask,
    copy32,
    equal_mask,
    load8,
    load32,
    load64,
    out_of_line,
    store8,
    store32,
    store64,
    trailing_zeros,
)
from shardmill.kernels.wire import copy_value

NULL, BOOL, NUMBER, STRING, ARRAY, OBJECT = range(6)
VALID, SYNTAX, BAD_ESCAPE, TOO_DEEP, BLANK = range(5)
MOST_DEPTH = 64

# The tape's arrays. Value i's key is text 2i and its own text is 2i + 1, both without escapes.
# SPANS, unless it is 0, takes the addresses at which each value starts and ends in the source.
# AFTERS has the first value that is not inside each. While an array or an object is open, it has its parent.
KINDS, AFTERS, TEXT_OFFSETS, TEXT, SPANS, COUNT = range(6)
SLACK = 64  # after TEXT, for copies that overshoot

_QUOTE, _BACKSLASH, _COMMA, _COLON, _MINUS, _PLUS, _POINT, _ZERO, _U, _E, _Y = b'"\\,:-+.0uey'
_OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"


def _table(entries: dict[int, int]) -> np.ndarray:
    table = np.full(256, -1, np.int16)
    table[list(entries)] = list(entries.values())
    return table


_UNESCAPED = _table(dict(zip(b'"\\/bfnrt', b'"\\/\b\f\n\r\t', strict=True)))
_HEX = _table({digit: int(chr(digit), 16) for digit in b"0123456789abcdefABCDEF"})
_WORDS = {"null": NULL, "true": BOOL, "false": BOOL, "NaN": NUMBER, "Infinity": NUMBER, "-Infinity": NUMBER}
_INITY = len("inity")  # which a tape leaves off Infinity
_WORD_TEXT = np.array([list(word.encode().ljust(10, b"\0")) for word in _WORDS], np.uint8).ravel()
_WORD_KINDS = np.array(list(_WORDS.values()))


@inline
def _peek(at: int, end: int) -> int:
    return load8(at, 0) if at < end else 0


@inline
def _skip_space(at: int, end: int) -> int:
    while at < end and is_space(load8(at, 0)):
        at += 1
    return at


@inline
def _skip_digits(at: int, end: int) -> int:
    """Return the position after a run of digits, or 0 if there is no digit."""
    start = at
    while 0 <= _peek(at, end) - _ZERO <= 9:
        at += 1
    return at if at > start else 0


@helper
def _skip_literal(at: int, end: int) -> tuple[int, int]:
    """Return the kind and the end of a number or a word. The end is 0 if there is neither."""
    first = at + (_peek(at, end) == _MINUS)
    stop = first + 1 if _peek(first, end) == _ZERO else _skip_digits(first, end)
    if stop:
        if _peek(stop, end) == _POINT:
            stop = _skip_digits(stop + 1, end)
        if stop and _peek(stop, end) | 0x20 == _E:
            sign = _peek(stop + 1, end)
            stop = _skip_digits(stop + 1 + (sign == _MINUS or sign == _PLUS), end)
        return NUMBER, stop
    for word in range(len(_WORD_KINDS)):
        size = 0
        while _WORD_TEXT[10 * word + size] and _WORD_TEXT[10 * word + size] == _peek(at + size, end):
            size += 1
        if not _WORD_TEXT[10 * word + size]:
            return _WORD_KINDS[word], at + size
    return NULL, 0


@inline
def _code_unit(at: int, end: int) -> int:
    """Return the value of a \\uXXXX escape, or a negative number if there is none."""
    if end - at < 6 or load8(at, 0) != _BACKSLASH or load8(at, 1) != _U:
        return -1
    code = 0
    for index in range(2, 6):
        code = code << 4 | _HEX[load8(at, index)]
    return code


@inline
def _copy_string(at: int, end: int, limit: int, out: int) -> tuple[int, int, int]:
    """Unescape the string whose quote is at `at` into `out`. Return (status, next position, next output)."""
    if _peek(at, end) != _QUOTE:
        return SYNTAX, at, out
    at += 1
    while at + 64 <= limit:
        stops = equal_mask(at, _QUOTE) | equal_mask(at, _BACKSLASH) | ~at_least_mask(at, 32)
        size = min(trailing_zeros(stops), end - at)
        copy32(out, at)
        copy32(out + 32, at + 32)
        at, out = at + size, out + size
        if size < 64:
            break
    if _peek(at, end) == _QUOTE:
        return VALID, at + 1, out
    return _copy_rest(at, end, out)


@helper
def _copy_rest(at: int, end: int, out: int) -> tuple[int, int, int]:
    out_of_line()
    while True:
        byte = _peek(at, end)
        if byte == _QUOTE:
            return VALID, at + 1, out
        if byte < 32:
            return SYNTAX, at, out
        if byte != _BACKSLASH:
            store8(out, 0, byte)
            at, out = at + 1, out + 1
            continue
        code, size = int(_UNESCAPED[_peek(at + 1, end)]), 2
        if code < 0:
            code, size = _code_unit(at, end), 6
            low = _code_unit(at + 6, end)
            if 0xD800 <= code < 0xDC00 and 0xDC00 <= low < 0xE000:
                code, size = 0x10000 + ((code - 0xD800) << 10) + low - 0xDC00, 12
        if code < 0 or 0xD800 <= code < 0xE000:
            return BAD_ESCAPE, at, out
        tail = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
        store8(out, 0, (0xFF80 >> tail | code >> (6 * tail)) if tail else code)
        for index in range(1, tail + 1):
            store8(out, index, 0x80 | (code >> (6 * (tail - index))) & 0x3F)
        at, out = at + size, out + 1 + tail


@helper
def _read_document(at: int, end: int, limit: int, tape: int) -> tuple[int, int]:
    kinds, afters = load64(tape, KINDS), load64(tape, AFTERS)
    offsets, text = load64(tape, TEXT_OFFSETS), load64(tape, TEXT)
    count, spans = load64(tape, COUNT), load64(tape, SPANS)
    out = text + load64(offsets, 2 * count)
    parent = depth = 0  # a parent is stored as its index plus one
    at = _skip_space(at, end)
    if at == end:
        return BLANK, at
    while True:
        if parent and load8(kinds, parent - 1) == OBJECT:
            status, at, out = _copy_string(at, end, limit, out)
            at = _skip_space(at, end)
            if status or _peek(at, end) != _COLON:
                return max(status, SYNTAX), at
            at = _skip_space(at + 1, end)
        store64(offsets, 2 * count + 1, out - text)
        start, byte = at, _peek(at, end)
        if byte == _OPEN_ARRAY or byte == _OPEN_OBJECT:
            kind, at = ARRAY if byte == _OPEN_ARRAY else OBJECT, at + 1
        elif byte == _QUOTE:
            kind = STRING
            status, at, out = _copy_string(at, end, limit, out)
            if status:
                return status, at
        else:
            kind, stop = _skip_literal(at, end)
            if not stop:
                return SYNTAX, at
            size = stop - at - (_INITY if load8(stop, -1) == _Y else 0)
            copy_value(out, at, size, limit)
            out, at = out + size, stop
        store8(kinds, count, kind)
        store32(afters, count, parent if kind >= ARRAY else count + 1)
        store64(offsets, 2 * count + 2, out - text)
        if spans:
            store64(spans, 2 * count, start)
            store64(spans, 2 * count + 1, at)
        count += 1
        just_opened = kind >= ARRAY
        if just_opened:
            parent, depth = count, depth + 1
            if depth > MOST_DEPTH:
                return TOO_DEEP, at
        at = _skip_space(at, end)
        while parent and _peek(at, end) == (_CLOSE_ARRAY if load8(kinds, parent - 1) == ARRAY else _CLOSE_OBJECT):
            if spans:
                store64(spans, 2 * parent - 1, at + 1)
            closed, parent, depth, just_opened = parent - 1, load32(afters, parent - 1), depth - 1, False
            store32(afters, closed, count)
            at = _skip_space(at + 1, end)
        if not parent:
            store64(tape, COUNT, count)
            return VALID if at == end else SYNTAX, at
        if not just_opened:
            if _peek(at, end) != _COMMA:
                return SYNTAX, at
            at = _skip_space(at + 1, end)


@kernel
def read_documents(data: int, offsets: int, tape: int, roots: int, first: int, count: int) -> tuple[int, int, int]:
    """Read a document from each string from `first` on. Return (status, index, offset in it).

    A blank string's root is -1.
    A document of n bytes adds at most n / 2 + MOST_DEPTH + 1 values, and n bytes of text.
    """
    for index in range(first, count):
        start = data + load64(offsets, index)
        store64(roots, index, load64(tape, COUNT))
        status, at = _read_document(start, data + load64(offsets, index + 1), data + load64(offsets, count), tape)
        if status == BLANK:
            store64(roots, index, -1)
        elif status:
            return status, index, at - start
    return VALID, count, 0
