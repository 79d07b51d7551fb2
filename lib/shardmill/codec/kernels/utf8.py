"""UTF-8 validation, 64 bytes at a time."""

from shardmill.codec.kernels.compiler import helper, inline, kernel
from shardmill.codec.kernels.memory import at_least_mask, equal_mask, load8, load32, shift_right


@inline
def _is_continuation(byte: int) -> bool:
    return byte & 0xC0 == 0x80


@inline
def _is_bad_block(at: int) -> bool:
    """Whether any of 64 bytes breaks a rule, given the three bytes before each."""
    expected = at_least_mask(at - 1, 0xC0) | at_least_mask(at - 2, 0xE0) | at_least_mask(at - 3, 0xF0)
    leading = at_least_mask(at, 0xC0)
    bad = expected ^ (at_least_mask(at, 0x80) & ~leading)
    bad |= (leading & ~at_least_mask(at, 0xC2)) | at_least_mask(at, 0xF5)
    upper, past_first_plane = at_least_mask(at, 0xA0), at_least_mask(at, 0x90)
    bad |= (equal_mask(at - 1, 0xE0) & ~upper) | (equal_mask(at - 1, 0xED) & upper)  # overlong; surrogate
    bad |= (equal_mask(at - 1, 0xF0) & ~past_first_plane) | (equal_mask(at - 1, 0xF4) & past_first_plane)
    return bad != 0


@inline
def _character_size(at: int, end: int) -> int:
    """0 where no valid character starts."""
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


@helper
def valid_until(start: int, end: int) -> int:
    """The position of the first byte that is not valid UTF-8, or `end`."""
    at = start
    skimmed = False
    while at < end:
        if not skimmed and at - start >= 3:
            skimmed = True
            skim = at
            while end - skim >= 64 and not _is_bad_block(skim):
                skim += 64
            if skim > at:  # go on from the start of the character that the last block may have cut
                at = skim - 1
                while _is_continuation(load8(at, 0)):
                    at -= 1
            continue
        size = _character_size(at, end)
        if not size:
            break
        at += size
    return at


@kernel
def valid_prefix(start: int, size: int) -> int:
    return valid_until(start, start + size) - start


@kernel
def first_invalid_string(offsets: int, count: int, data: int) -> int:
    """The index of the first of `count` strings that is not UTF-8, or -1."""
    size = load32(offsets, count)
    suspect = valid_until(data, data + size) != data + size
    for index in range(count):  # valid as a whole is not enough: no character may span two strings
        start = load32(offsets, index)
        suspect |= start < size and _is_continuation(load8(data, start))
    if suspect:
        for index in range(count):
            stop = data + load32(offsets, index + 1)
            if valid_until(data + load32(offsets, index), stop) != stop:
                return index
    return -1
