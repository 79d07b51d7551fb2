"""Respells lists as Python and NumPy print them, such as ['a', None] and [0.5 1. ], as JSON."""

import numpy as np

from shardmill.kernels.compiler import inline, kernel
from shardmill.kernels.memory import load8, load64, store8, store64

_QUOTE, _APOSTROPHE, _BACKSLASH, _COMMA, _COLON, _POINT, _SPACE, _ZERO, _NINE = b"\"'\\,:. 09"
_LIST, _LIST_END, _DICT, _DICT_END, _CALL, _CALL_END, _SMALL_X, _SMALL_U, _BIG_U, _NOT_JSON = b"[]{}()xuU!"
_WORDS = {"None": "null", "True": "true", "False": "false", "nan": "NaN", "inf": "Infinity"}
_PRINTED, _IN_JSON = (
    np.array([int.from_bytes(word.encode(), "little") for word in words]) for words in (_WORDS, _WORDS.values())
)
_NUMPY = int.from_bytes(b"np.", "little")


@inline
def _put(out: int, byte: int) -> int:
    store8(out, 0, byte)
    return out + 1


@inline
def _packed(at: int, stop: int) -> int:
    word = 0
    for index in range(min(stop - at, 7)):
        word |= load8(at, index) << (8 * index)
    return word


@inline
def _hexadecimal(at: int, count: int) -> int:
    value = 0
    for index in range(count):
        digit = load8(at, index) | 0x20
        if not (_ZERO <= digit <= _NINE or 0x61 <= digit <= 0x66):
            return -1
        value = value * 16 + (digit & 15) + 9 * (digit > _NINE)
    return value


@inline
def _put_unit(out: int, unit: int) -> int:
    out = _put(_put(out, _BACKSLASH), _SMALL_U)
    for shift in range(12, -4, -4):
        digit = unit >> shift & 15
        out = _put(out, digit + (_ZERO if digit < 10 else 0x57))
    return out


@inline
def _string(at: int, end: int, out: int) -> tuple[int, int]:
    quote = load8(at, 0)
    at, out = at + 1, _put(out, _QUOTE)
    while at < end and load8(at, 0) != quote:
        byte = load8(at, 0)
        if byte != _BACKSLASH or at + 1 == end:
            at, out = at + 1, _put(_put(out, _BACKSLASH) if byte == _QUOTE else out, byte)
            continue
        kind = load8(at, 1)
        digits = 2 if kind == _SMALL_X else 8 if kind == _BIG_U else 0
        code = _hexadecimal(at + 2, digits) if digits and at + 2 + digits <= end else -1
        if 0 <= code <= 0x10FFFF:
            if code > 0xFFFF:
                out, code = _put_unit(out, 0xD7C0 + (code >> 10)), 0xDC00 | code & 0x3FF
            at, out = at + 2 + digits, _put_unit(out, code)
        else:
            at, out = at + 2, _put(out if kind == _APOSTROPHE else _put(out, _BACKSLASH), kind)
    return at + 1, _put(out, _QUOTE) if at < end else out


@inline
def _is_in_word(byte: int) -> bool:
    return 0x61 <= byte | 0x20 <= 0x7A or _ZERO <= byte <= _NINE or byte == _POINT or byte == 0x5F


@inline
def _word(at: int, stop: int, out: int) -> int:
    for index in range(len(_PRINTED)):
        if _packed(at, stop) == _PRINTED[index]:
            spelling = _IN_JSON[index]
            while spelling:
                out, spelling = _put(out, spelling & 0xFF), spelling >> 8
            return out
    for position in range(at, stop):
        out = _put(out, load8(position, 0))
        if load8(position, 0) == _POINT and (position + 1 == stop or load8(position, 1) > _NINE):
            out = _put(out, _ZERO)
    return out


@inline
def _respell(at: int, end: int, out: int) -> int:
    has_commas = has_gaps = after_value = after_gap = in_call = False
    while at < end:
        byte = load8(at, 0)
        if byte <= _SPACE:
            at, out, after_gap = at + 1, _put(out, byte), after_value
            continue
        if after_gap and byte != _COMMA and byte != _COLON and byte != _LIST_END and byte != _DICT_END:
            out, has_gaps = _put(out, _COMMA), True
        has_commas |= byte == _COMMA
        after_value, after_gap = byte != _COMMA and byte != _COLON and byte != _LIST and byte != _DICT, False
        stop = at
        while stop < end and _is_in_word(load8(stop, 0)):
            stop += 1
        if byte == _QUOTE or byte == _APOSTROPHE:
            at, out = _string(at, end, out)
        elif stop < end and load8(stop, 0) == _CALL and _packed(at, stop) & 0xFFFFFF == _NUMPY:  # np.float64(0.5)
            at, in_call = stop + 1, True
        elif stop > at:
            at, out = stop, _word(at, stop, out)
        elif byte == _CALL_END and in_call:
            at, in_call = at + 1, False
        else:
            at, out = at + 1, _put(out, byte)
    # In [1 000, 2 000] the gaps separate nothing.
    return _put(out, _NOT_JSON) if has_commas and has_gaps else out


@kernel
def to_json(offsets: int, data: int, count: int, new_offsets: int, out: int) -> int:
    """JSON keeps its meaning, and what is neither stays invalid. A value of n bytes needs room for 3n + 2."""
    at = out
    for index in range(count):
        at = _respell(data + load64(offsets, index), data + load64(offsets, index + 1), at)
        store64(new_offsets, index + 1, at - out)
    return -1
