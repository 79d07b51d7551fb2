"""The delimiter and the header of a CSV file, told from its first rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise, takewhile
from typing import NamedTuple

from shardmill.errors import DataError, excerpt
from shardmill.formats.base import ReadOptions
from shardmill.formats.lines import BOM
from shardmill.formats.names import without_codec

DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_SAMPLE_ROWS = 64
_NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*")
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\r?\n')


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    names: tuple[str, ...]
    unnamed: frozenset[str]  # columns under an empty header cell
    skipped: int  # rows above the header that were not empty
    data_start: int


class Row(NamedTuple):
    cells: list[str]
    line: int  # from 0
    start: int
    stop: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def rows(data: bytes, delimiter: str, start: int = 0) -> Iterator[Row]:
    """Slow, so only for the top of a file and for finding an error. Cells are bytes, as Latin-1."""
    csv.field_size_limit(2**31 - 1)
    source = io.StringIO(data.decode("latin-1"), newline="")
    source.seek(start)
    reader, line = csv.reader(source, delimiter=delimiter), 0
    for cells in reader:
        yield Row(cells, line, start, source.tell())
        line, start = reader.line_num, source.tell()


class _Reading(NamedTuple):
    delimiter: str
    above: list[Row]
    header: Row
    agreement: float  # the share of the rows below that are as wide as the header


def _read_as(head: bytes, is_whole: bool, start: int, delimiter: str, options: ReadOptions) -> _Reading | None:
    skipped = options.skip_rows or 0
    sample = list(islice(rows(head, delimiter, start), skipped + _SAMPLE_ROWS))
    sample = [row for row in sample if is_whole or row.stop < len(head)]
    first = next((index for index, row in enumerate(sample) if index >= skipped and row.filled), None)
    if first is None:
        return None
    if options.skip_rows is None and options.header is not False:
        first += _title_rows(sample[first:], delimiter)
    header, below = sample[first], [row for row in sample[first + 1 :] if row.filled]
    agreeing = sum(len(row.cells) == len(header.cells) for row in below)
    return _Reading(delimiter, sample[:first], header, agreeing / len(below) if below else 1.0)


def _title_rows(sample: list[Row], delimiter: str) -> int:
    """How many rows stand above the table. Where that is not plain, none do."""
    width = Counter(len(row.cells) for row in reversed(sample) if row.filled).most_common(1)[0][0]
    title = list(takewhile(lambda row: row.filled <= max(1, (width - 1) // 3), sample))
    table = [row for row in sample[len(title) :] if row.filled]
    if not title or len(table) < 2 or any(len(row.cells) != width for row in table):
        return 0
    header, body = table[0].cells, table[1:]
    if any(_NUMBER.fullmatch(cell) for cell in header) or not all(header[1:-1]):
        return 0
    has_numbers = any(_NUMBER.fullmatch(cell) for row in body for cell in row.cells)
    is_set_apart = not title[-1].filled or len(title[0].cells) == width
    return len(title) if has_numbers or (is_set_apart and (width > 2 or delimiter == ",")) else 0


def _choose(readings: list[_Reading], usual: str) -> _Reading:
    def rank(reading: _Reading) -> tuple[bool, float, int, int]:
        width = len(reading.header.cells)
        is_table = width > 1 and (reading.agreement >= 0.5 or reading.delimiter == usual)
        return (is_table, reading.agreement if is_table else 0, -reading.header.start * is_table, width * is_table)

    best = max(readings, key=rank)  # the usual delimiter is first, so it wins where none makes a table
    rivals = [reading for reading in readings if rank(reading) == rank(best)]
    if len(rivals) > 1 and rank(best)[0] and usual == ",":
        raise DataError(
            f"its cells could be separated by {' or by '.join(DELIMITERS[rival.delimiter] for rival in rivals)}",
            "Say which with --delimiter.",
            place=f"line {best.header.line + 1}",
        )
    return best


def detect(head: bytes, is_whole: bool, path: str, options: ReadOptions) -> Dialect | None:
    """None where `head` holds no whole row."""
    start = len(BOM) if head.startswith(BOM) else 0
    delimiter = options.delimiter
    if hint := _EXCEL_HINT.match(head[start : start + 12].decode("latin-1")):
        delimiter, start = delimiter or hint[1], start + hint.end()
    name, _ = without_codec(path)
    usual = delimiter or ("\t" if name.endswith((".tsv", ".tab")) else "|" if name.endswith(".psv") else ",")
    others = [] if delimiter else [other for other in DELIMITERS if other != usual and other.encode() in head]
    readings = [_read_as(head, is_whole, start, each, options) for each in (usual, *others)]
    if not any(readings):
        return None
    reading = _choose([reading for reading in readings if reading], usual)
    header, skipped = reading.header, sum(row.filled > 0 for row in reading.above)
    positional = [f"column_{index + 1}" for index in range(len(header.cells))]
    if options.header is False:
        return Dialect(reading.delimiter, tuple(positional), frozenset(), skipped, header.start)
    try:
        cells = _names(header, check=options.header is None)
    except DataError as error:
        error.place = f"line {header.line + 1 + bool(hint)}"
        raise
    names = [cell or other for cell, other in zip(cells, positional, strict=True)] if cells.count("") > 1 else cells
    unnamed = frozenset(name for name, cell in zip(names, cells, strict=True) if not cell)
    return Dialect(reading.delimiter, tuple(names), unnamed, skipped, header.stop)


def _names(header: Row, *, check: bool) -> list[str]:
    try:
        cells = [cell.encode("latin-1").decode() for cell in header.cells]
    except UnicodeDecodeError:
        raise DataError("it is not UTF-8 text", "Name its encoding with --encoding, such as cp1252.") from None
    if any("\0" in cell for cell in cells):
        raise DataError("it is not UTF-8 text", "Name its encoding with --encoding, such as utf-16-le.")
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    is_counting = all(cell.isdigit() for cell in numbers) and len(numbers) > 1
    is_counting = is_counting and all(int(b) == int(a) + 1 for a, b in pairwise(numbers))
    if check and numbers and 2 * len(numbers) >= header.filled and not is_counting:
        raise DataError(
            f"the first row looks like data, not names: it holds {excerpt(numbers[0])}",
            "Pass --no-header if the file has no header, or --header if this is it.",
        )
    stripped = [cell.strip() for cell in cells]
    cells = stripped if len(set(stripped)) == len(set(cells)) else cells
    for name, count in Counter(filter(None, cells)).items():
        if count > 1:
            raise DataError(f"the header names {excerpt(name)} {count} times", "Give each column its own name.")
    return cells
