"""Copies JSON values out of a stream, each to a line of its own. It follows only quotes, brackets and commas."""

from shardmill.kernels.compiler import inline, kernel
from shardmill.kernels.memory import load8, load64, store8, store64

ONE, ITEMS, SERIES = range(3)  # what to take: one value, the rest of an array, or values up to the end
NEEDS_MORE, DONE, BROKEN = range(3)

# The state, which lasts from one buffer to the next and starts as zeros.
FIELDS = PHASE, DEPTH, LAST = range(3)
FIRST, AFTER_VALUE, AFTER_COMMA, IN_WORD, IN_BRACKETS, IN_STRING, IN_ESCAPE = range(7)

_QUOTE, _BACKSLASH, _COMMA, _COLON, _SPACE, _NEWLINE = b'"\\,: \n'
_OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"


@inline
def is_space(byte: int) -> bool:
    return byte <= _SPACE and (1 << byte) & 0x100002600 != 0


@inline
def _ends_word(byte: int) -> bool:
    return is_space(byte) or byte == _COMMA or byte == _COLON or byte == _CLOSE_ARRAY or byte == _CLOSE_OBJECT


@kernel
def take_values(data: int, size: int, out: int, state: int, wanted: int) -> tuple[int, int, int]:
    """Return (status, bytes read, bytes written). The output needs room for 2 * size + 1."""
    phase, depth, last = load64(state, PHASE), load64(state, DEPTH), load64(state, LAST)
    status, at, used = NEEDS_MORE, 0, 0
    while at < size and status == NEEDS_MORE:
        byte, is_past_word = load8(data, at), False
        if phase >= IN_STRING:
            if byte == _NEWLINE:
                return BROKEN, at, used
            if phase == IN_ESCAPE:
                phase = IN_STRING
            elif byte == _BACKSLASH:
                phase = IN_ESCAPE
            elif byte == _QUOTE:
                phase = IN_BRACKETS
        elif phase == IN_BRACKETS:
            if is_space(byte):
                byte = _SPACE
                if last == _SPACE:
                    at += 1
                    continue
            elif byte == _QUOTE:
                phase = IN_STRING
            elif byte == _OPEN_ARRAY or byte == _OPEN_OBJECT:
                depth += 1
            elif byte == _CLOSE_ARRAY or byte == _CLOSE_OBJECT:
                depth -= 1
        elif phase == IN_WORD:
            if _ends_word(byte):
                phase, is_past_word = IN_BRACKETS, True
        else:  # between values
            if wanted == ITEMS and byte == _CLOSE_ARRAY and phase != AFTER_COMMA:
                status = DONE
            elif wanted == ITEMS and byte == _COMMA and phase == AFTER_VALUE:
                phase = AFTER_COMMA
            elif not is_space(byte):
                if _ends_word(byte) or (wanted == ITEMS and phase == AFTER_VALUE):
                    return BROKEN, at, used
                phase = IN_BRACKETS if byte == _QUOTE or byte == _OPEN_ARRAY or byte == _OPEN_OBJECT else IN_WORD
                continue
            at += 1
            continue
        if not is_past_word:
            store8(out, used, byte)
            at, used, last = at + 1, used + 1, byte
        if phase == IN_BRACKETS and depth == 0:
            store8(out, used, _NEWLINE)
            phase, used = AFTER_VALUE, used + 1
            status = DONE if wanted == ONE else NEEDS_MORE
    store64(state, PHASE, phase)
    store64(state, DEPTH, depth)
    store64(state, LAST, last)
    return status, at, used
