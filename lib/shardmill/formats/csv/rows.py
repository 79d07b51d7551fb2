"""Rows, one at a time. This is slow, so it is only for the top of a file and for finding an error."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from shardmill.arrays.delimited import Syntax
from shardmill.schema.dialect import WHITESPACE

CONTROLS = dict(zip("bfnrtv", "\b\f\n\r\t\v", strict=True))  # what letters mean after a backslash, without quotes
_LINE, _LINE_END = re.compile(r"[^\r\n]*"), re.compile(r"\r\n?|\n|\Z")


class Row(NamedTuple):
    cells: list[str]  # with bytes as Latin-1
    quoted: frozenset[int]  # the cells that were in quotes
    line: int  # from 0
    start: int
    stop: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def is_all_quoted(self) -> bool:
        return 0 < len(self.quoted) == len(self.cells)


def _patterns(syntax: Syntax, is_whole: bool) -> tuple[str, str]:
    """A regex for a cell, whose groups are its content with quotes and without, and one for an escaped character."""
    quote, escape = re.escape(syntax.quote), re.escape(syntax.escape)
    ends, padding = (r" \t", r"[ \t]*") if syntax.delimiter == WHITESPACE else (re.escape(syntax.delimiter), "")
    escaped = f"|{escape}.?" if escape else ""
    if not quote:
        return rf"{padding}(?:(?!)()|((?:[^{ends}{escape}\r\n]++{escaped})*+)){padding}", f"{escape}."
    closed = rf"{quote}(?![^{ends}\r\n])" + ("" if is_whole else r"|\Z")
    enclosed = f"{quote}((?:[^{quote}{escape}]++|{quote * 2}{escaped})*+)(?:{closed})"
    pairs = quote * 2 + (f"|{escape}[{quote}{escape}]" if escape else "")
    return rf"{padding}(?:{enclosed}|([^{ends}\r\n]*)){padding}", pairs


def rows(data: bytes, syntax: Syntax, start: int = 0, *, is_whole: bool = True) -> Iterator[Row]:
    """A cell whose quotes do not enclose it is taken as it stands, since the dialect may be another."""
    text, line = data.decode("latin-1"), 0
    delimiter, quote, escape = syntax
    cell, pair = (re.compile(pattern, re.DOTALL) for pattern in _patterns(syntax, is_whole))
    letters = CONTROLS if escape == "\\" else {}

    def plain(found: re.Match[str]) -> str:
        return letters.get(found[0][1], found[0][1])

    while start < len(text):
        own = found[0] if (found := _LINE.match(text, start)) else ""
        cells, quoted, at = own.split(delimiter), set(), start + len(own)
        if not syntax.is_plain or (quote and quote in own):
            cells, at = [], start
            while found := cell.match(text, at):
                quoted |= set() if found[1] is None else {len(cells)}
                content = found[2] if found[1] is None else found[1]
                cells.append(pair.sub(plain, content) if found[1] or (escape and not quote) else content)
                if _LINE_END.match(text, at := found.end()):
                    break
                at += delimiter != WHITESPACE
        stop = found.end() if (found := _LINE_END.match(text, at)) else at
        yield Row(cells, frozenset(quoted), line, start, stop)
        line += 1 + (len(re.findall(r"\r\n?|\n", text[start:at])) if at > start + len(own) else 0)
        start = stop
