"""Lines of CSV as a batch of strings, and what is refused in them."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrays.cells import Cells
from shardmill.cells.spelling import holds_byte
from shardmill.errors import DataError, refuse_any
from shardmill.formats.chunks import Chunk
from shardmill.formats.csv import dialects
from shardmill.formats.csv.rows import Row, rows
from shardmill.formats.line_rows import CR, LF, Lines, RowBounds, lines_before
from shardmill.formats.lines import BOM

_MEND = (
    "Mend the row or its quotes, or remove a footer. If the file was misjudged, pass --delimiter, --skip-rows, "
    "--quote or --escape."
)


def cut(dialect: dialects.Dialect, lines: Lines) -> Cells:
    if (cells := Cells(lines.data, dialect.syntax, len(dialect.names))).misfits.size:
        refuse_any(_misshapen(dialect, lines, cells))
    return cells


def strings(dialect: dialects.Dialect, lines: Lines, cells: Cells, names: Sequence[str]) -> pa.RecordBatch:
    """Some columns. A cell in quotes is never null."""
    places = [dialect.places[name] for name in names]
    columns = cells.columns(places, [*dialect.nulls, "NA"], [name in dialect.quotes_text for name in names])
    batch = pa.RecordBatch.from_arrays(columns, list(names))
    batch = _unspaced(batch, dialect) if dialect.is_spaced else batch
    _refuse_second_header(dialect, lines, batch)
    return batch


def _starts_line(text: bytes, data: bytes) -> bool:
    return data.startswith(text) or any(before + text in data for before in (b"\n", b"\r", BOM))


def _refuse_second_header(dialect: dialects.Dialect, lines: Lines, batch: pa.RecordBatch) -> None:
    """Joining files with `cat` leaves their headers among the rows."""
    if not dialect.header:
        return
    for index in range(min(batch.num_columns, 8)):  # a column of numbers tells at once that there is none
        name, cells = batch.field(index).name, batch.column(index)
        if name not in dialect.unnamed and not all(holds_byte(cells, bytes([byte])) for byte in name.encode()[:4]):
            return
    is_suspect = name in dialect.unnamed or pc.match_substring(cells, name).true_count
    if is_suspect and _starts_line(dialect.header, data := lines.data.to_pybytes()):
        for row in data_rows(dialect, lines):
            if data[row.start : row.stop].rstrip(b"\r\n").removeprefix(BOM) == dialect.header:
                remedy = (
                    "Remove it, or set it aside with --on-bad-rows. If it is data, pass `--header` or `--no-header`."
                )
                raise DataError("the header comes again, as where files were joined", remedy, row=row.line)


def refuse_dump_null(dialect: dialects.Dialect, name: str, cells: pa.Array, chunk: Chunk) -> None:
    """Databases write a bare \\N for null, and other programs for that text. So every such row is in doubt."""
    if not holds_byte(cells, b"\\") or chunk.original is None:
        return
    for row in pc.indices_nonzero(pc.equal(cells, dialects.DUMP_NULL)).to_pylist():
        if dialect.names.index(name) not in next(rows(chunk.original(row), dialect.syntax)).quoted:
            remedy = f"Pass `--null '\\N'` if it is null, or `--null ''` if it is text. {dialects.AS_DUMP}"
            raise DataError("\\N could be null or text", remedy, path=chunk.path, place=chunk.place(row))


def _unspaced(batch: pa.RecordBatch, dialect: dialects.Dialect) -> pa.RecordBatch:
    def unspaced(cells: pa.Array) -> pa.Array:
        return pc.replace_substring_regex(cells, "^ ", "", max_replacements=1)

    names = batch.schema.names
    columns = zip(names, batch.columns, strict=True)
    return pa.record_batch([cells if name == dialect.names[0] else unspaced(cells) for name, cells in columns], names)


def data_rows(dialect: dialects.Dialect, lines: Lines) -> Iterator[Row]:
    every = rows(lines.data.to_pybytes(), dialect.syntax)
    return (
        every if len(dialect.names) == 1 else (row for row in every if len(row.cells) > 1 or row.filled or row.quoted)
    )


def row_bounds(dialect: dialects.Dialect, lines: Lines) -> RowBounds:
    if not dialect.syntax.is_plain:  # its cells are cut from a copy
        return RowBounds.of([(row.line, row.start, row.stop) for row in data_rows(dialect, lines)])
    starts, ends = Cells(lines.data, dialect.syntax, len(dialect.names)).every_row().T
    text = np.frombuffer(lines.data, np.uint8)
    stops = ends + 1 + ((text.take(ends, mode="clip") == CR) & (text.take(ends + 1, mode="clip") == LF))
    return RowBounds(lines_before(lines.data, starts), starts, np.minimum(stops, len(text)))


def _misshapen(dialect: dialects.Dialect, lines: Lines, cells: Cells) -> Iterator[DataError]:
    width, text = len(dialect.names), memoryview(lines.data)
    found: Iterator[tuple[int, Row]]
    if dialect.syntax.is_plain:
        alone = rows(b"\n".join(text[start:stop] for start, stop in cells.misfits.tolist()), dialect.syntax)
        found = zip(lines_before(lines.data, cells.misfits[:, 0]).tolist(), alone, strict=False)
    else:
        found = ((row.line, row) for row in data_rows(dialect, lines) if max(len(row.cells), 1) != width)
    is_placed = False
    for line, row in found:
        is_placed = True
        yield DataError(f"the row has {len(row.cells)} cell(s), but the header has {width}", _MEND, row=line)
    if not is_placed:
        yield DataError(f"a row does not have the header's {width} cells", _MEND)
