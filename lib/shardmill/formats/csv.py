"""CSV. Cells are read as strings and cast by the schema, since Arrow's own guesses change data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, islice, pairwise
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from shardmill.codec import spelling
from shardmill.codec.casting import parse_cells, spell_cells
from shardmill.codec.cell_types import CellFacts
from shardmill.codec.kernels import escapes
from shardmill.codec.kernels.lines import count_lines, scan_quotes
from shardmill.errors import DataError, SchemaError, in_column
from shardmill.formats import csv_dialect
from shardmill.formats.base import Advance, Chunk, Split, batch_bytes, batch_of, coalesced, located, source_readings
from shardmill.formats.csv_dialect import Dialect, Row
from shardmill.formats.lines import BOM, LineReader, Lines, LineStyle, LineWriter, line_start
from shardmill.formats.streams import whole_rows
from shardmill.schema.binding import needs_types
from shardmill.schema.model import Schema
from shardmill.storage.files import File


class Scan(NamedTuple):
    """What a range does if it starts outside quotes, or inside."""

    first_row: int | None  # the offset at which its first row starts
    ends_quoted: bool


@dataclass
class CsvFacts:
    columns: dict[str, CellFacts] = field(default_factory=dict)

    def merged(self, other: "CsvFacts") -> "CsvFacts":
        both = {name: facts.merged(self.columns.get(name, CellFacts())) for name, facts in other.columns.items()}
        return CsvFacts(self.columns | both)


class CsvReader(LineReader):
    def split(self, file: File) -> list[Split]:
        size = 1 << 16
        while True:
            head = self.head(file, size)
            is_whole = len(head) < size
            # Enough rows to judge by, unless they are very long.
            if is_whole or head.count(b"\n") > 4 + (self.options.skip_rows or 0) or size >= 1 << 24:
                with located(file.path):
                    dialect = csv_dialect.detect(head, is_whole, file.path, self.options)
                if dialect is not None:
                    return self.ranges(file, dialect.data_start, dialect)
                if is_whole:
                    return []
                if size >= 1 << 24:
                    raise DataError("its first 16 MB hold no whole row", "Look for an unclosed quote.", path=file.path)
            size *= 16

    def needs_scan(self, split: Split) -> bool:
        return split.stop >= 0 and (split.start, split.stop) != (split.detail.data_start, split.file.size)

    def scan(self, split: Split) -> tuple[Scan, Scan]:
        delimiter = ord(split.detail.delimiter)
        with self.opened(split.file) as stream:
            is_first = split.start == split.detail.data_start
            offset = split.start if is_first else line_start(stream, split.start)
            stop = line_start(stream, split.stop)
            scans = [Scan(offset if offset < stop else None, False), Scan(None, True)]
            for part in whole_rows(stream, stop - stream.seek(offset), 1 << 20, self.whole_lines):
                for index, scan in enumerate(scans):
                    first, _, opened = scan_quotes(part.address, part.size, delimiter, int(scan.ends_quoted))
                    is_new = scan.first_row is None and first
                    scans[index] = Scan(offset + first if is_new else scan.first_row, opened >= 0)
                offset += part.size
        return scans[0], scans[1]

    def align(self, splits: list[Split], scans: list[Any]) -> list[Split]:
        aligned, results = [], iter(scans)
        for _, group in groupby(splits, lambda split: id(split.file)):
            own = list(group)
            if not self.needs_scan(own[0]):
                aligned += own
                continue
            starts, quoted = [], False
            for _ in own:
                first_row, quoted = next(results)[quoted]
                starts += [] if first_row is None else [first_row]
            cuts = [*starts, own[0].file.size]
            aligned += [replace(own[0], start=a, stop=b, weight=b - a) for a, b in pairwise(cuts)]
        return aligned

    def bounds(self, stream: pa.NativeFile, split: Split) -> tuple[int, int]:
        return split.start, split.stop

    def _cells(self, split: Split, names: list[str]) -> Iterator[Chunk]:
        """Some of a split's columns, as strings. An empty cell is null, and `""` is empty."""
        dialect: Dialect = split.detail
        width = len(dialect.names)
        parsing = csv.ParseOptions(
            delimiter=dialect.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=width > 1,  # with one column, an empty line is a null
            invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
        )
        converting = csv.ConvertOptions(
            check_utf8=False,
            default_column_type=pa.string(),
            include_columns=names or dialect.names[:1],
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        )
        for lines in self.lines(split, batch_bytes(width), partial(_whole_records, dialect)):
            data = lines.data
            if data[:3].to_pybytes() == BOM:  # Arrow would drop it from this cell
                data = pa.py_buffer(BOM + data.to_pybytes())
            if data.size:
                reading = csv.ReadOptions(use_threads=False, block_size=data.size + 1, column_names=dialect.names)
                try:
                    table = csv.read_csv(data, reading, parsing, converting)
                except pa.ArrowInvalid as error:
                    raise _misshapen(split, lines, error) from error
                for batch in table.combine_chunks().to_batches():
                    yield Chunk(batch, lines.weight, split.file.path, partial(_place, dialect, lines))

    def needs_survey(self, splits: list[Split], schema: Schema | None) -> bool:
        return needs_types(schema)

    def survey(self, split: Split, advance: Advance) -> tuple[int, Any]:
        rows, facts = 0, dict.fromkeys(split.detail.names, CellFacts())
        for chunk in self._cells(split, list(facts)):
            for name, cells in zip(facts, chunk.data.columns, strict=True):
                if facts[name].readings:
                    facts[name] = facts[name].merged(CellFacts.of(cells))
            rows += chunk.data.num_rows
            advance(chunk.weight)
        return rows, CsvFacts(facts)

    def found(self, splits: list[Split], facts: Any, wanted: Callable[[str], bool]) -> Schema:
        dialects = dict.fromkeys(split.detail for split in splits)
        found = {name: pa.string() for dialect in dialects for name in dialect.names}
        if facts is not None:
            unnamed = {name for dialect in dialects for name in dialect.unnamed}
            found = {name: facts.columns[name].type() for name in found}
            # A spreadsheet's stray delimiters make columns with neither a name nor a value.
            found = {name: type_ for name, type_ in found.items() if name not in unnamed or type_ != pa.null()}
        return Schema.from_arrow(pa.schema(found))

    def renamed(self, found: Schema, schema: Schema) -> Schema:
        # Files may spell one column in several ways, so each spelling is matched by itself.
        sources = list(schema.sources())
        spellings = _spellings(sources)
        names = {name: name if name in sources else spellings.get(_folded(name), name) for name in found.features}
        return Schema.of({names[name]: feature for name, feature in found.features.items()})

    def notes(self, splits: list[Split], facts: Any) -> list[str]:
        dialects = {split.detail: split.file.path for split in reversed(splits)}
        notes = {
            f"Cells are separated by {csv_dialect.DELIMITERS.get(dialect.delimiter, repr(dialect.delimiter))}."
            for dialect in dialects
            if dialect.delimiter != ","
        }
        titled = [
            f"Skipped {dialect.skipped} row(s) above the header of {path}."
            for dialect, path in dialects.items()
            if dialect.skipped
        ]
        return sorted(notes) + titled[:3]

    def read(self, splits: list[Split], schema: Schema) -> Iterator[Chunk]:
        readings, wanted = source_readings(schema), list(schema.sources())
        spellings = _spellings(wanted)
        for split in coalesced(splits):
            names = _matched(split, readings.keys(), spellings)
            for chunk in self._cells(split, list(names.values())):
                columns = {}
                with chunk.located():
                    for name, cells in zip(names, chunk.data.columns, strict=False):
                        try:
                            columns[name] = parse_cells(cells, *readings[name])
                        except DataError as error:
                            error.column = name
                            raise
                yield chunk._replace(data=batch_of(columns, wanted, chunk.data.num_rows))


def _folded(name: str) -> str:
    return " ".join(name.casefold().split())


def _spellings(columns: list[str]) -> dict[str, str]:
    """The columns by their folded names, where those are distinct."""
    spellings: dict[str, str | None] = {}
    for column in columns:
        spellings[_folded(column)] = None if _folded(column) in spellings else column
    return {folded: column for folded, column in spellings.items() if column is not None}


def _matched(split: Split, wanted: Any, spellings: dict[str, str]) -> dict[str, str]:
    """Each wanted column that the file has, with the header's name for it."""
    exact = {name: name for name in split.detail.names if name in wanted}
    loose: dict[str, str] = {}
    for name in split.detail.names:
        column = spellings.get(_folded(name))
        if name not in exact and column is not None and column not in exact:
            if column in loose:
                cause = f"both {loose[column]!r} and {name!r} could be it"
                raise SchemaError(cause, "Name one exactly, with `from`.", path=split.file.path, column=column)
            loose[column] = name
    return exact | loose


def _whole_records(dialect: Dialect, buffer: pa.Buffer, is_last: bool) -> int:
    _, last, opened = scan_quotes(buffer.address, buffer.size, ord(dialect.delimiter), 0)
    if is_last and opened >= 0:
        raise DataError(
            "a quote opens here and never closes",
            'Close it. Inside a quoted cell, write a quote as "".',
            row=count_lines(buffer.address, opened),
        )
    return int(buffer.size if is_last else last)


def _rows(dialect: Dialect, lines: Lines) -> Iterator[Row]:
    every = csv_dialect.rows(lines.data.to_pybytes(), dialect.delimiter)
    return every if len(dialect.names) == 1 else (row for row in every if len(row.cells) > 1 or row.filled)


def _place(dialect: Dialect, lines: Lines, index: int) -> str:
    return f"line {lines.first_line() + next(islice(_rows(dialect, lines), index, None)).line}"


def _misshapen(split: Split, lines: Lines, error: Exception) -> DataError:
    width = len(split.detail.names)
    row = next((row for row in _rows(split.detail, lines) if max(len(row.cells), 1) != width), None)
    return DataError(
        f"the row has {len(row.cells)} cell(s), but the header has {width}" if row else f"it is not CSV: {error}",
        "Mend the row or its quotes. If the header was misjudged, pass --delimiter or --skip-rows.",
        path=split.file.path,
        place=f"line {lines.first_line() + row.line}" if row else None,
    )


class CsvWriter(LineWriter):
    def __init__(self, schema: Schema, style: LineStyle, delimiter: str) -> None:
        super().__init__(schema, style, delimiter)
        if not self.formats:
            raise SchemaError("there are no columns to write", "Check the input.")
        self._delimiter = delimiter
        # Any usual delimiter gets a name quoted, so that a reader cannot mistake the dialect.
        special = {*csv_dialect.DELIMITERS, delimiter, '"', "\n", "\r"}
        names = [
            name if name and special.isdisjoint(name) else '"' + name.replace('"', '""') + '"' for name in self.formats
        ]
        self.header = (delimiter.join(names) + "\n").encode()

    def lines(self, columns: dict[str, pa.Array], rows: int) -> pa.Array:
        cells = []
        for name, column in columns.items():
            with in_column(name):
                text = spell_cells(column, self.formats[name])
            is_bare = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
            cells.append(
                text if is_bare else spelling.respelt(partial(escapes.quote_csv, ord(self._delimiter)), text, 2)
            )
        return pc.binary_join_element_wise(*cells, spelling.literal(self._delimiter), null_handling="replace")
