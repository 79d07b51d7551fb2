"""Follows the quotes and escapes of delimited text.

Each kernel starts at the start of a line, which may lie inside a cell. Its results are offsets, or -1 for none.
"""

from shardmill.kernels.compiler import inline, kernel
from shardmill.kernels.lines import NEWLINE, RETURN, find
from shardmill.kernels.memory import copy, load8, store8

NONE = -1  # as the quote or the escape
BLANKS = -2  # as the delimiter: any run of spaces and tabs
_QUOTE, _BACKSLASH, _SPACE, _TAB, _N = b'"\\ \tN'
_LETTERS, _CONTROLS = tuple(b"bfnrtv"), tuple(b"\b\f\n\r\t\v")


@inline
def _ends_line(byte: int) -> bool:
    return byte == NEWLINE or byte == RETURN


@inline
def _separates(byte: int, delimiter: int) -> bool:
    return byte == delimiter or (delimiter == BLANKS and (byte == _SPACE or byte == _TAB))


@inline
def _after_line_end(at: int, end: int) -> int:
    return at + 1 + (load8(at, 0) == RETURN and at + 1 < end and load8(at, 1) == NEWLINE)


@inline
def _first_misfit(at: int, stop: int, end: int, delimiter: int, width: int) -> int:
    """Return the first line that starts before `stop` and is neither blank nor `width` cells wide, or 0."""
    while at < stop:
        line, cells, spaces = at, 1, 0
        while at < end and not _ends_line(load8(at, 0)):
            cells += load8(at, 0) == delimiter
            spaces += load8(at, 0) == _SPACE
            at += 1
        if cells != width and at - line > spaces:
            return line
        at += 1
    return 0


@kernel
def first_misfit(start: int, size: int, delimiter: int, width: int) -> int:
    line = _first_misfit(start, start + size, start + size, delimiter, width)
    return line - start if line else -1


@kernel
def has_escaped_quote(at: int, size: int) -> int:
    """Whether any quote follows another, or a backslash."""
    end = at + size
    at = find(at + 1, end, _QUOTE)
    while at < end and load8(at, -1) != _QUOTE and load8(at, -1) != _BACKSLASH:
        at = find(at + 1, end, _QUOTE)
    return int(at < end)


@inline
def _spans_rows(start: int, opened: int, closed: int, end: int, delimiter: int, width: int) -> bool:
    """Whether a quoted cell has several lines, each of which would be a row by itself."""
    reach = min(closed + 64, end)  # so that even a short cell is searched a vector at a time
    if min(find(opened, reach, NEWLINE), find(opened, reach, RETURN)) >= closed:
        return False
    while opened > start and not _ends_line(load8(opened, -1)):
        opened -= 1
    return not _first_misfit(opened, closed + 1, end, delimiter, width)


@kernel
def scan_quotes(
    start: int, size: int, delimiter: int, mark: int, quoted: int, width: int
) -> tuple[int, int, int, int, int]:
    """Leap from quote to quote, in text without escapes. Return the fields of `Quoting`.

    As in Python and Arrow, a quote opens a cell only at its start. Without a `width`, no cell counts as spanning rows.
    """
    at, end = start, start + size
    first = last = misclosed = spanning = 0
    opened = start if quoted else 0
    while at < end:
        quote = end if mark == NONE else find(at, end, mark)
        if opened:
            is_doubled = quote + 1 < end and load8(quote, 1) == mark
            if quote < end and not is_doubled:
                if quote + 1 < end and load8(quote, 1) != delimiter and not _ends_line(load8(quote, 1)):
                    misclosed = misclosed or opened
                elif width and not spanning and _spans_rows(start, opened, quote, end, delimiter, width):
                    spanning = opened
                opened = 0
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
            first = first or _after_line_end(at, end) - start
        if quote < end and (quote == start or load8(quote, -1) == delimiter or _ends_line(load8(quote, -1))):
            opened = quote
        at = quote + 1
    return first, last, max(opened - start, -1), max(misclosed - start, -1), max(spanning - start, -1)


@inline
def _put(out: int, byte: int) -> int:
    store8(out, 0, byte)
    return out + 1


@inline
def _put_in_quotes(out: int, byte: int, quote: int) -> int:
    return _put(_put(out, byte) if byte == quote else out, byte)


@inline
def _skip_blanks(at: int, end: int, delimiter: int) -> int:
    while delimiter == BLANKS and at < end and _separates(load8(at, 0), BLANKS):
        at += 1
    return at


@inline
def _cell_end(at: int, end: int, delimiter: int, escape: int) -> int:
    """Return the end of a cell without quotes. It is beyond `end` if an escape carries the cell on."""
    while at < end and not _separates(load8(at, 0), delimiter) and not _ends_line(load8(at, 0)):
        if load8(at, 0) == escape:
            at += 1
            if at == end or (at + 1 == end and load8(at, 0) == NEWLINE):
                return end + 1
        at += 1
    return at


@inline
def _restate_quoted(at: int, end: int, quote: int, escape: int, out: int) -> tuple[int, int]:
    """Copy a cell's content. Return its closing quote, or `end`."""
    out = _put(out, quote)
    while at < end:
        byte, following = load8(at, 0), load8(at, 1) if at + 1 < end else 0
        if (byte == escape and following == escape) or ((byte == escape or byte == quote) and following == quote):
            at += 1
        elif byte == quote:
            break
        out = _put_in_quotes(out, load8(at, 0), quote)
        at += 1
    return at, _put(out, quote)


@inline
def _restate_escaped(at: int, stop: int, escape: int, out: int) -> int:
    """Copy a cell of a dialect without quotes. Any escape but the mark of a null puts it in quotes."""
    is_null = stop - at == 2 and load8(at, 0) == escape and load8(at, 1) == _N
    if is_null or at == stop or (load8(at, 0) != _QUOTE and (escape == NONE or find(at, stop, escape) == stop)):
        copy(out, at, stop - at)
        return out + stop - at
    out = _put(out, _QUOTE)
    while at < stop:
        byte = load8(at, 0)
        if byte == escape:
            at += 1
            byte = load8(at, 0)
            for index in range(len(_LETTERS) * (escape == _BACKSLASH)):
                byte = _CONTROLS[index] if byte == _LETTERS[index] else byte
        out = _put_in_quotes(out, byte, _QUOTE)
        at += 1
    return _put(out, _QUOTE)


@kernel
def restate(
    start: int, size: int, delimiter: int, quote: int, escape: int, quoted: int, target: int
) -> tuple[int, int, int, int, int]:
    """Copy text without its escapes and runs of blanks, as plain CSV of at most 4 * size + 8 bytes.

    Return the first four fields of `Quoting`, and the size of the copy.
    """
    at, end, out = start, start + size, target
    first = last = opened = misclosed = 0
    while at < end:
        cell = at = at if quoted else _skip_blanks(at, end, delimiter)
        if quote == NONE:
            at = _cell_end(at, end, delimiter, escape)
            out = _restate_escaped(cell, at, escape, out) if at <= end else out
        elif quoted or (at < end and load8(at, 0) == quote):
            closing, out = _restate_quoted(at + 1 - quoted, end, quote, escape, out)
            at = _cell_end(closing + 1, end, delimiter, NONE)
            misclosed = misclosed or (cell if at > closing + 1 else 0)
        else:
            at = _cell_end(at, end, delimiter, NONE)
            for position in range(cell, at):
                if position > cell and load8(position, 0) == quote and load8(position, -1) == escape:
                    misclosed = misclosed or cell  # its writer escapes outside quotes too, and so means other values
                out = _put(out, load8(position, 0))
        opened = cell if at > end else 0
        at, quoted = _skip_blanks(at, end, delimiter), 0
        if at < end and _ends_line(load8(at, 0)):
            at, out = _after_line_end(at, end), _put(out, NEWLINE)
            first = first or at - start
            last = at - start if at < end or load8(at, -1) == NEWLINE else last
        elif at < end:
            out = _put(out, _SPACE if delimiter == BLANKS else delimiter)
            at += delimiter != BLANKS
    return first, last, max(opened - start, -1), max(misclosed - start, -1), out - target
