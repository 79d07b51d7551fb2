"""UTF-8 validation, 64 bytes at a time."""

from shardmill.kernels.compiler import helper, inline, kernel
from shardmill.kernels.memory import at_least_mask, equal_mask, load8, load32, out_of_line, shift_right


@inline
def _is_continuation(byte: int) -> bool:
    return byte & 0xC0 == 0x80


@inline
def _first_bits(count: int) -> int:
    return -1 if count >= 64 else ~(-1 << count)


@inline
def _bad_bytes(at: int, outside: int) -> int:
    """Return a bit for each of 64 bytes, set where it is invalid. An `outside` of 0b111 ignores the three before."""
    inside = ~(outside >> 2)
    expected = (at_least_mask(at - 1, 0xC0) & inside) | (at_least_mask(at - 2, 0xE0) & ~(outside >> 1))
    expected |= at_least_mask(at - 3, 0xF0) & ~outside
    leading = at_least_mask(at, 0xC0)
    bad = expected ^ (at_least_mask(at, 0x80) & ~leading)
    bad |= (leading & ~at_least_mask(at, 0xC2)) | at_least_mask(at, 0xF5)
    # Overlong forms, surrogates, and what lies past the last plane.
    upper, past_first_plane = at_least_mask(at, 0xA0), at_least_mask(at, 0x90)
    banned = (equal_mask(at - 1, 0xE0) & ~upper) | (equal_mask(at - 1, 0xED) & upper)
    banned |= (equal_mask(at - 1, 0xF0) & ~past_first_plane) | (equal_mask(at - 1, 0xF4) & past_first_plane)
    return bad | (banned & inside)


@inline
def _character_size(at: int, end: int) -> int:
    """Return the size of the character at `at`, or 0 if no valid one starts there."""
    first = load8(at, 0)
    if first < 0x80:
        return 1
    size = 2 if first < 0xE0 else 3 if first < 0xF0 else 4
    if not 0xC2 <= first <= 0xF4 or size > end - at:
        return 0
    code = first & shift_right(0x7F, size)
    for index in range(1, size):
        if not _is_continuation(load8(at, index)):
            return 0
        code = code << 6 | (load8(at, index) & 0x3F)
    least = 0x80 if size == 2 else 0x800 if size == 3 else 0x10000
    return size if least <= code <= 0x10FFFF and not 0xD800 <= code <= 0xDFFF else 0


@inline
def _walk(at: int, stop: int, end: int) -> int:
    """Step over valid characters until `stop`, and return the position reached."""
    while at < stop:
        size = _character_size(at, end)
        if not size:
            break
        at += size
    return at


@inline
def _after_ascii(at: int, end: int) -> int:
    """Return a position up to which all is ASCII. It is `end` if all of at least 64 bytes are."""
    while end - at >= 64 and not at_least_mask(at, 0x80):
        at += 64
        if end - at < 64 and not at_least_mask(end - 64, 0x80):
            return end
    return at


@helper
def valid_until(start: int, end: int) -> int:
    """Return the position of the first byte that is not valid UTF-8, or `end`."""
    out_of_line()
    at = _walk(start, min(start + 3, end), end)
    if at - start >= 3 and end - start >= 67:
        skim = at
        while skim < end and not _bad_bytes(min(skim, end - 64), 0):  # the last block overlaps the one before
            skim += 64
        if skim > at:  # go on from the start of the character that the blocks may have cut
            at = min(skim, end) - 1
            while _is_continuation(load8(at, 0)):
                at -= 1
    return _walk(at, end, end)


@inline
def is_text(start: int, end: int, limit: int) -> bool:
    """Return whether a string is UTF-8. The three bytes before it, and all up to `limit`, must be readable."""
    if end - start < 3 or end + 64 > limit:
        return valid_until(start, end) == end
    # The bytes before the string are no part of it, so they must not lead a character.
    bad = _bad_bytes(start, 0b111) & _first_bits(end - start)
    for block in range(start + 64, end, 64):
        bad |= _bad_bytes(block, 0) & _first_bits(end - block)
    return not bad and load8(end, -1) < 0xC0 and load8(end, -2) < 0xE0 and load8(end, -3) < 0xF0


@kernel
def valid_prefix(start: int, size: int) -> int:
    return valid_until(_after_ascii(start, start + size), start + size) - start


@kernel
def first_invalid_string(offsets: int, count: int, data: int) -> int:
    """Return the index of the first of `count` strings that is not UTF-8, or -1."""
    size = load32(offsets, count)
    plain = _after_ascii(data, data + size)
    if plain == data + size:
        return -1
    suspect = valid_until(plain, data + size) != data + size
    for index in range(count):  # valid as a whole is not enough: no character may span two strings
        start = load32(offsets, index)
        suspect |= start < size and _is_continuation(load8(data, start))
    if suspect:
        for index in range(count):
            stop = data + load32(offsets, index + 1)
            if valid_until(data + load32(offsets, index), stop) != stop:
                return index
    return -1
