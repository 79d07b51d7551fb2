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
from shardmill.formats import without_codec
from shardmill.formats.lines import BOM
from shardmill.options.reading import ParseOptions

DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_SPECIAL = {*DELIMITERS, *'"\n\r'}
_SAMPLE_ROWS = 64
_NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*")
_DATE = re.compile(r"\s*\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([T ]\d.*)?\s*")
_EXCEL_HINT = re.compile(r'"?sep=([\t !#-~])"?\r?\n')


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    names: tuple[str, ...]
    unnamed: frozenset[str]  # columns under an empty header cell
    skipped: int  # rows above the header that were not empty
    data_start: int
    is_spaced: bool = False  # a space follows each delimiter


class Row(NamedTuple):
    cells: list[str]
    line: int  # from 0
    start: int
    stop: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def rows(data: bytes, delimiter: str, start: int = 0) -> Iterator[Row]:
    """Parse rows, with bytes as Latin-1. It is slow, so it is only for the top of a file and for finding an error."""
    csv.field_size_limit(2**31 - 1)
    text = io.StringIO(data.decode("latin-1"), newline="")
    text.seek(start)
    reader, line = csv.reader(text, delimiter=delimiter), 0
    for cells in reader:
        yield Row(cells, line, start, text.tell())
        line, start = reader.line_num, text.tell()


class _Reading(NamedTuple):
    delimiter: str
    above: list[Row]
    header: Row
    agreement: float  # the share of the rows below that are as wide as the header
    is_marked: bool  # by quotes, as the header
    is_spaced: bool
    next_cells: list[str]


def _is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or _DATE.fullmatch(cell))


def _quoted(cells: list[str], delimiter: str) -> str:
    return delimiter.join('"' + cell.replace('"', '""') + '"' for cell in cells)


def header_line(names: list[str], delimiter: str) -> str:
    """Spell a header. If one name could be misread, all are quoted, which tells a reader to take them as they are."""
    special = {*_SPECIAL, delimiter, *"\0\ufeff"}
    is_plain = all(name and name == name.strip() and special.isdisjoint(name) and not _is_value(name) for name in names)
    return (delimiter.join(names) if is_plain else _quoted(names, delimiter)) + "\n"


def _is_marked(sample: list[Row], head: bytes, delimiter: str) -> bool:
    """Whether the first row has every cell in quotes, in a file that otherwise quotes only where it must."""

    def is_all_quoted(row: Row) -> bool:
        return head[row.start : row.stop].rstrip(b"\r\n") == _quoted(row.cells, delimiter).encode("latin-1")

    if not sample or not sample[0].cells or not is_all_quoted(sample[0]):
        return False
    header, *below = sample
    if len(header.cells) == 1 and any(len(row.cells) > 1 for row in below):
        return False  # a title
    has_no_rival = len(header.cells) > 1 or not any(
        other.encode() in head[row.start : row.stop] and not is_all_quoted(row) for row in below for other in DELIMITERS
    )
    # A number with a decimal comma needs its quotes, so above others of its kind they mark nothing.
    has_decimal_comma = any("," in cell and _is_value(cell) for cell in header.cells)
    cells = (cell for row in below for cell in row.cells if cell)
    quotes_everything = all(row.cells and is_all_quoted(row) for row in below) and any(
        _SPECIAL.isdisjoint(cell) or (has_decimal_comma and _is_value(cell)) for cell in cells
    )
    return has_no_rival and not quotes_everything


def _is_spaced(table: list[Row], head: bytes, delimiter: str) -> bool:
    """Whether a space follows each delimiter, in the header and below it. A quoted cell may go without."""
    header = head[table[0].start : table[0].stop]
    if b'"' in header or delimiter.encode() not in header:
        return False
    lines = (re.sub(rb'"(?:[^"]|"")*"', b'"', head[row.start : row.stop]) for row in table)
    unspaced = re.compile(re.escape(delimiter.encode()) + rb'(?: "|[^ "\r\n])')
    return all(cell.startswith(" ") for cell in table[0].cells[1:]) and not any(map(unspaced.search, lines))


def _read_as(head: bytes, is_whole: bool, start: int, delimiter: str, options: ParseOptions) -> _Reading | None:
    skipped = options.skip_rows or 0
    sample = list(islice(rows(head, delimiter, start), skipped + _SAMPLE_ROWS))
    sample = [row for row in sample if is_whole or row.stop < len(head)]
    is_marked = _is_marked(sample[skipped:], head, delimiter)
    first = next((index for index, row in enumerate(sample) if index >= skipped and (row.filled or is_marked)), None)
    if first is None:
        return None
    if options.skip_rows is None and options.header is not False and not is_marked:
        first += _title_rows(sample[first:], delimiter)
    header, below = sample[first], [row for row in sample[first + 1 :] if row.filled]
    agreeing = sum(len(row.cells) == len(header.cells) for row in below)
    is_spaced = options.delimiter is None and _is_spaced([header, *below], head, delimiter)
    agreement, next_cells = (agreeing / len(below), below[0].cells) if below else (1.0, [])
    return _Reading(delimiter, sample[:first], header, agreement, is_marked, is_spaced, next_cells)


def _title_rows(sample: list[Row], delimiter: str) -> int:
    """How many rows stand above the table. Where that is not plain, none do."""
    width = Counter(len(row.cells) for row in reversed(sample) if row.filled).most_common(1)[0][0]
    title = list(takewhile(lambda row: row.filled <= max(1, (width - 1) // 3), sample))
    table = [row for row in sample[len(title) :] if row.filled]
    # The last row may be a footer, which gets an error of its own.
    if not title or len(table) < 2 or any(len(row.cells) != width for row in table[: max(2, len(table) - 1)]):
        return 0
    if len(title[0].cells) == 2 and not title[0].cells[0]:  # the header of an index and one column
        return 0
    header, body = table[0].cells, table[1:]
    if any(_NUMBER.fullmatch(cell) for cell in header) or not all(header[1:-1]):
        return 0
    has_numbers = any(_NUMBER.fullmatch(cell) for row in body for cell in row.cells)
    is_set_apart = not title[-1].filled or len(title[0].cells) == width
    return len(title) if has_numbers or (is_set_apart and (width > 2 or delimiter == ",")) else 0


def _choose(readings: list[_Reading], usual: str) -> _Reading:
    def rank(reading: _Reading) -> tuple[bool, bool, float, int, int]:
        width = len(reading.header.cells)
        if width == 1 or (reading.agreement < 0.5 and reading.delimiter != usual):
            return False, False, 0, 0, 0
        return True, reading.is_marked, reading.agreement, -reading.header.start, width

    best = max(readings, key=rank)  # the usual delimiter is first, so it wins where none makes a table
    rivals = [reading for reading in readings if rank(reading) == rank(best)]
    if len(rivals) > 1 and rank(best)[0] and usual == ",":
        raise DataError(
            f"its cells could be separated by {' or by '.join(DELIMITERS[rival.delimiter] for rival in rivals)}",
            "Say which with --delimiter.",
            place=f"line {best.header.line + 1}",
        )
    return best


def detect(head: bytes, is_whole: bool, path: str, options: ParseOptions) -> Dialect | None:
    """Detect a file's dialect from its first bytes, or return None if they hold no whole row."""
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
        return Dialect(reading.delimiter, tuple(positional), frozenset(), skipped, header.start, reading.is_spaced)
    try:
        cells = _names(reading, check=options.header is None)
    except DataError as error:
        error.place = f"line {header.line + 1 + bool(hint)}"
        raise
    names = list(cells)
    for index in [index for index, cell in enumerate(cells) if not cell] if cells.count("") > 1 else []:
        names[index] = positional[index]
        while names[index] in cells:
            names[index] += "_"
    unnamed = frozenset(name for name, cell in zip(names, cells, strict=True) if not cell)
    return Dialect(reading.delimiter, tuple(names), unnamed, skipped, header.stop, reading.is_spaced)


def _are_labels(numbers: list[str]) -> bool:
    """Whether they count up as columns often do: years, or positions from 0."""
    if len(numbers) < 2 or not all(cell.strip().isdigit() and len(cell) < 10 for cell in numbers):
        return False
    values = list(map(int, numbers))
    is_usual = (values[0] == 0 and len(values) > 2) or 1900 <= values[0] <= 2100
    return is_usual and all(b == a + 1 for a, b in pairwise(values))


def _looks_like_data(cells: list[str], next_cells: list[str]) -> bool:
    """Whether half of a row is numbers, or it has numbers and dates just where the next row has them."""
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    if _are_labels(numbers) or not any(map(_is_value, cells)):
        return False
    pairs = [(cell, below) for cell, below in zip(cells, next_cells, strict=False) if cell.strip() and below.strip()]
    is_alike = all(bool(kind.fullmatch(a)) == bool(kind.fullmatch(b)) for a, b in pairs for kind in (_NUMBER, _DATE))
    return (bool(pairs) and is_alike) or 2 * len(numbers) >= sum(bool(cell.strip()) for cell in cells)


def _names(reading: _Reading, *, check: bool) -> list[str]:
    try:
        cells = [cell.encode("latin-1").decode() for cell in reading.header.cells]
    except UnicodeDecodeError:
        raise DataError("it is not UTF-8 text", "Name its encoding with --encoding, such as cp1252.") from None
    if not reading.is_marked and any("\0" in cell for cell in cells):
        raise DataError("it is not UTF-8 text", "Name its encoding with --encoding, such as utf-16-le.")
    if check and not reading.is_marked and _looks_like_data(cells, reading.next_cells):
        raise DataError(
            f"the first row looks like data, not names: it holds {excerpt(next(filter(_is_value, cells)))}",
            "Pass `--no-header` if the file has no header, or `--header` if this is it.",
        )
    stripped = [cell.strip() for cell in cells]
    cells = stripped if not reading.is_marked and len(set(stripped)) == len(set(cells)) else cells
    for name, count in Counter(filter(None, cells)).items():
        if count > 1:
            raise DataError(f"the header names {excerpt(name)} {count} times", "Give each column its own name.")
    return cells
