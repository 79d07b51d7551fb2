"""Finds where lines end."""

from shardmill.kernels.compiler import inline, kernel
from shardmill.kernels.memory import copy, count_bits, equal_mask, load8, store64, trailing_zeros

NEWLINE, RETURN = b"\n\r"


@inline
def find(at: int, end: int, byte: int) -> int:
    """Return the position of the first such byte, or `end` if there is none."""
    while end - at >= 64:
        found = equal_mask(at, byte)
        if found:
            return at + trailing_zeros(found)
        at += 64
    while at < end and load8(at, 0) != byte:
        at += 1
    return at


@kernel
def find_byte(start: int, size: int, byte: int) -> int:
    return find(start, start + size, byte) - start


@kernel
def count_lines(start: int, size: int) -> int:
    """Count the line feeds."""
    count = 0
    for index in range(0, size - 63, 64):
        count += count_bits(equal_mask(start + index, NEWLINE))
    for index in range(size & ~63, size):
        count += load8(start, index) == NEWLINE
    return count


@kernel
def split_lines(at: int, size: int, offsets: int, data: int) -> None:
    """Copy each line without its LF or CRLF."""
    end = at + size
    row = used = 0
    while at < end:
        stop = find(at, end, NEWLINE)
        length = stop - at - (at < stop < end and load8(stop, -1) == RETURN)
        copy(data + used, at, length)
        used += length
        row += 1
        store64(offsets, row, used)
        at = stop + 1


@kernel
def after_last_line(start: int, size: int) -> int:
    while size and load8(start, size - 1) != NEWLINE:
        size -= 1
    return size
