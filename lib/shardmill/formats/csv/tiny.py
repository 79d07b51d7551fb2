"""Many tiny CSV files at the cost of few. Each gives the dialect, facts and rows that it would give by itself."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.arrays.text import utf8_prefix
from shardmill.cells.inference import CellFacts
from shardmill.errors import DataError
from shardmill.formats.base import Section
from shardmill.formats.csv import headers, parsing, quotes
from shardmill.formats.csv.dialects import DELIMITERS, DUMP_NULL, SPARKS_NAME, Dialect, usual_delimiter
from shardmill.formats.csv.facts import CsvFacts, FileFacts, Spellings, count_empty_rows, is_total
from shardmill.formats.line_rows import Lines
from shardmill.storage import many

_TINY_BYTES, _JOINED_BYTES, _MOST_JOINED = 1 << 16, 1 << 20, 1024
_MOST_NAMES = _MOST_HEADERS = 100


class Lookalikes:
    """Spares detecting the dialect of a file that has a known header, and below it nothing that detection looks for."""

    def __init__(self) -> None:
        self._known: dict[tuple[bytes, str, bool], tuple[re.Pattern[bytes], Dialect]] = {}

    def dialect(self, path: str, content: bytes, detect: Callable[[], Dialect | None]) -> Dialect | None:
        line = content[: content.find(b"\n") + 1]
        key = line, usual_delimiter(path), bool(SPARKS_NAME.search(path))
        if (known := self._known.get(key)) and known[0].fullmatch(content, len(line)):
            return known[1]
        dialect = detect()
        is_new = dialect and not known and len(self._known) < _MOST_HEADERS and dialect.data_start == len(line)
        if dialect and is_new and (rows := _plain_rows(dialect, line)) and rows.fullmatch(content, len(line)):
            self._known[key] = rows, dialect
        return dialect


def _plain_rows(dialect: Dialect, line: bytes) -> re.Pattern[bytes] | None:
    """Rows as wide as a plain header, without a quote, an escape, a rival delimiter or one of its names."""
    names, syntax = dialect.names, dialect.syntax
    marks = {*DELIMITERS, *'"\\\r\n', syntax.delimiter, *syntax.quote}
    is_plain = all(name and marks.isdisjoint(name) and not headers.is_value(name) for name in names)
    is_whole_line = syntax.delimiter.join(names).encode() == line.rstrip(b"\r\n")
    if not (is_plain and is_whole_line and syntax.is_plain and dialect.header and len(names) <= _MOST_NAMES):
        return None
    if any(name != name.strip() for name in names):
        return None
    delimiter, others = re.escape(syntax.delimiter), re.escape("".join(sorted(marks)))
    cell = f"(?!(?:{'|'.join(map(re.escape, names))})(?![^{delimiter}\r\n]))[^{others}]*+"
    return re.compile(f"(?:{cell}(?:{delimiter}{cell}){{{len(names) - 1}}}(?:\r?\n|\\Z))*+".encode())


class Joined(NamedTuple):
    """The rows of some files of one dialect."""

    sections: list[Section]
    batch: pa.RecordBatch  # of strings
    bounds: list[int]  # each file's first row, and the end

    def owner(self, row: int) -> tuple[Section, int]:
        """A row's file, and its number there."""
        index = bisect_right(self.bounds, row) - 1
        return self.sections[index], row - self.bounds[index]

    def paths(self) -> list[str]:
        own = np.array([section.file.path for section in self.sections], object)
        return list(own.repeat(np.diff(self.bounds)))


def runs(
    sections: Iterable[Section], may_join: Callable[[Section], bool]
) -> Iterator[tuple[list[Section], Joined | None]]:
    """Neighbours that are read alike, with their rows if they are tiny and nothing is wrong with them."""

    def kind(section: Section) -> object:
        dialect, file = section.detail, section.file
        is_tiny = file.size < _TINY_BYTES and len(dialect.names) > 1 and dialect.syntax.is_plain and may_join(section)
        # Steps look at a batch's split, and at the folder of its file.
        return (dialect, section.split, file.path.rpartition("/")[0]) if is_tiny else id(section)

    for _, group in groupby(sections, kind):
        own = list(group)
        count = min(_JOINED_BYTES // max(max(section.file.size for section in own), 1) or 1, _MOST_JOINED)
        for run in (own[start : start + count] for start in range(0, len(own), count)):
            yield run, _joined(run) if len(run) > 1 else None


def _joined(sections: list[Section]) -> Joined | None:
    dialect: Dialect = sections[0].detail
    bodies = [content[dialect.data_start :] for content in many.contents([section.file for section in sections])]
    text, quote = b"\n".join(bodies), dialect.syntax.quote.encode()
    lines = Lines(pa.py_buffer(text), int, 0)
    if utf8_prefix(lines.data) < len(text) or (dialect.doubts_null and DUMP_NULL.encode() in text):
        return None
    with suppress(DataError):
        for body in bodies:
            if body and (quote in body or dialect.doubts_quotes):
                quotes.whole_records(dialect, pa.py_buffer(body), True)
        cells = parsing.cut(dialect, lines)
        bounds = np.searchsorted(cells.starts, list(accumulate((len(body) + 1 for body in bodies), initial=0)))
        return Joined(sections, parsing.strings(dialect, lines, cells, dialect.names), bounds.tolist())
    return None


class Pool:
    """Gathers files' facts. A tiny file whose cells allow just what another's did adds nothing but its path."""

    def __init__(self) -> None:
        self.facts = CsvFacts()
        self._texts: set[str] = set()  # the columns that some file has shown to be text
        self._spellings: dict[tuple[Dialect, bytes], Spellings] = {}

    def add(self, joined: Joined) -> list[int]:
        """Return each file's count of rows."""
        (sections, batch, bounds), dialect = joined, joined.sections[0].detail
        allowed = np.stack([CellFacts.of_parts(cells, bounds) for cells in batch.columns], axis=1)
        lasts = arrays.from_numbers(np.maximum(np.array(bounds[1:]) - 1, 0))
        firsts = batch.column(0).take(lasts).to_pylist() if len(batch) else None
        self.facts.empty_rows += count_empty_rows(batch)
        seen, is_open = self._seen(dialect, allowed)
        for index, (section, (start, stop)) in enumerate(zip(sections, pairwise(bounds), strict=True)):
            path, key = section.file.path, (dialect, seen[index].tobytes())
            self.facts.totals += [path] * bool(firsts and start < stop and is_total(firsts[index]))
            if is_open[index] or (spellings := self._spellings.get(key)) is None:
                facts = FileFacts.blank(dialect.syntax.delimiter, dialect.names, self._texts)
                facts.add(batch.slice(start, stop - start))
                own = CsvFacts.of_whole(path, FileFacts(facts.delimiter, facts.columns))
                self.facts.merged(own)
                self._spellings[key] = next(iter(own.paths), ())
                if facts.texts() - self._texts:
                    self._texts |= facts.texts()
                    self._spellings.clear()
                    seen, is_open = self._seen(dialect, allowed)
            elif spellings:
                self.facts.paths[spellings].append(path)
        return list(np.diff(bounds).tolist())

    def _seen(self, dialect: Dialect, allowed: np.ndarray) -> tuple[np.ndarray, list[bool]]:
        """What each file's cells allow outside the columns of text, and whether it needs a look at their formats."""
        seen = allowed.compress([name not in self._texts for name in dialect.names], axis=1)
        return seen, (seen[:, :, 0] == 0).any(1).tolist()
