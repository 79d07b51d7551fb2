"""Finds where lines and CSV records end."""

from shardmill.kernels.compiler import inline, kernel
from shardmill.kernels.memory import copy, equal_mask, load8, store64, trailing_zeros

QUOTE, NEWLINE, RETURN, _BACKSLASH = b'"\n\r\\'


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
    for index in range(size):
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


@inline
def _ends_line(byte: int) -> bool:
    return byte == NEWLINE or byte == RETURN


@kernel
def scan_quotes(start: int, size: int, delimiter: int, quoted: int) -> tuple[int, int, int, int]:
    """Follow CSV quoting from the start of a line, which may lie inside quotes.

    Returns the offsets after the first and the last line end outside quotes (0 for none), of the
    quote that is still open at the end, and of the first that closes by accident (-1 for none): inside
    a cell, on a later line or after a backslash. As in Python and Arrow, a quote opens a cell only at
    its start.
    """
    at, end = start, start + size
    first = last = misclosed = 0
    opened = start if quoted else 0
    while at < end:
        quote = find(at, end, QUOTE)
        if opened:
            is_doubled = quote + 1 < end and load8(quote, 1) == QUOTE
            if quote + 1 < end and not (is_doubled or misclosed):
                is_inside = load8(quote, 1) != delimiter and not _ends_line(load8(quote, 1)) and quote > opened
                if is_inside and (load8(quote, -1) == _BACKSLASH or find(opened, quote, NEWLINE) < quote):
                    misclosed = opened
            opened = opened if is_doubled or quote == end else 0
            at = quote + 1 + is_doubled
            continue
        stop = quote
        while stop > at and not _ends_line(load8(stop, -1)):
            stop -= 1
        if stop > at:
            # A CR that ends the data may be half of a CRLF.
            last = stop - start if stop < end or load8(stop, -1) == NEWLINE else last
            while not first and not _ends_line(load8(at, 0)):
                at += 1
            if not first:
                first = at + 1 - start + (load8(at, 0) == RETURN and at + 1 < end and load8(at, 1) == NEWLINE)
        if quote < end and (quote == start or load8(quote, -1) == delimiter or _ends_line(load8(quote, -1))):
            opened = quote
        at = quote + 1
    return first, last, opened - start if opened else -1, misclosed - start if misclosed else -1


@kernel
def after_last_line(start: int, size: int) -> int:
    while size and load8(start, size - 1) != NEWLINE:
        size -= 1
    return size
