"""A buffer of lines, and the rows in it: where each lies, and how to do without some."""

from bisect import bisect_right
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.arrays import Ints

LF, CR = b"\n\r"


class Lines(NamedTuple):
    data: pa.Buffer
    section_line: Callable[[], int]  # slow: it counts from the start of the file
    passed: int  # lines of the section before these
    unit: str = "line"  # what messages call one
    as_read: Callable[[int], int] = int  # a line's index before any were taken out

    def place(self, line: int) -> str:
        return f"{self.unit} {self.section_line() + self.passed + self.as_read(line)}"


class RowBounds(NamedTuple):
    """Each row's first line, and its bytes."""

    lines: Ints
    starts: Ints
    stops: Ints

    @classmethod
    def of(cls, rows: list[tuple[int, int, int]]) -> "RowBounds":
        return cls(*np.array(rows, np.int64).reshape(-1, 3).T)

    def taken(self, which: Ints | slice) -> "RowBounds":
        return RowBounds(*(each[which] for each in self))


class LineRows:
    """Lines from which rows can be taken. Where those lie is found only when it is asked."""

    def __init__(self, lines: Lines, find: Callable[[Lines], RowBounds]) -> None:
        self.lines, self._find = lines, find

    @cached_property
    def bounds(self) -> RowBounds:
        return self._find(self.lines)

    def __len__(self) -> int:
        return len(self.bounds.lines)

    def __getitem__(self, part: slice) -> "LineRows":
        (lines, starts, stops), as_read = self.bounds.taken(part), self.lines.as_read
        line, start = lines.item(0), starts.item(0)
        own = self.lines._replace(data=self.lines.data[start : stops[-1]], as_read=lambda each: as_read(line + each))
        rows = LineRows(own, self._find)
        rows.bounds = RowBounds(lines - line, starts - start, stops - start)
        return rows

    def take(self, kept: Ints) -> "LineRows":
        """Only these rows, which are in order, with whatever lay between rows."""
        data, gone = self.lines.data, self.bounds.taken(np.delete(np.arange(len(self)), kept))
        text, inner = np.frombuffer(data, np.uint8), gone.stops < data.size
        if (text[gone.starts - 1] == CR).any() and (text[gone.stops[inner]] == LF).any():  # two ends would become one
            raise NotImplementedError
        cuts = np.concatenate([[0], np.column_stack([gone.starts, gone.stops]).ravel(), [data.size]])
        rest = arrays.make_strings(pa.large_binary(), cuts, data).take(arrays.from_numbers(np.arange(0, len(cuts), 2)))
        left = LineRows(self.lines._replace(data=arrays.content(rest)), self._find)

        def as_read(line: int) -> int:
            row = left.row_at(line)
            return self.lines.as_read(self.bounds.lines.item(kept[row]) + line - left.bounds.lines.item(row))

        return LineRows(left.lines._replace(as_read=as_read), self._find)

    def row_at(self, line: int) -> int:
        # NumPy's search would give up the GIL for each bad row, and wait to have it back.
        return max(bisect_right(self.bounds.lines.data, line) - 1, 0)

    def place(self, row: int) -> str:
        return self.lines.place(self.bounds.lines.item(row))

    def original(self, row: int) -> bytes:
        _, starts, stops = self.bounds
        return bytes(memoryview(self.lines.data)[starts.item(row) : stops.item(row)]).rstrip(b"\r\n")


def lines_before(data: pa.Buffer, offsets: Ints) -> Ints:
    """How many lines end before each offset, with LF, CRLF or CR."""
    text = np.frombuffer(data, np.uint8)
    feeds, returns = np.flatnonzero(text == LF), np.flatnonzero(text == CR)
    return np.searchsorted(feeds, offsets) + np.searchsorted(
        returns[text.take(returns + 1, mode="clip") != LF], offsets
    )
