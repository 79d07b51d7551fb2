"""Data that a Python program holds: Arrow, pandas, polars, NumPy arrays, or rows as dicts."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.errors import DataError
from shardmill.formats.base import Advance, Chunk, Reader, ReadSettings, Section, rows_from, with_columns
from shardmill.formats.objects import is_pandas, table_of, tables_of, unwritable
from shardmill.formats.typed import Categories, size_of, slices
from shardmill.schema.binding import missing_column, needs_types, refuse_extra
from shardmill.schema.merging import merge_fields
from shardmill.schema.model import Schema
from shardmill.storage.files import File

_NOWHERE = File("", 0)


class _MemoryReader(Reader):
    def __init__(self, settings: ReadSettings, schema: Schema) -> None:
        super().__init__(settings)
        self._found = schema

    def needs_survey(self, sections: list[Section], schema: Schema | None) -> bool:
        return False

    def survey(self, section: Section, advance: Advance) -> tuple[int, Any]:
        return section.rows or 0, None

    def found(self, sections: list[Section], facts: Any, wanted: Callable[[str], bool]) -> Schema:
        return self._found


class _TableReader(_MemoryReader):
    """A section is a range of rows, so that all cores share a table."""

    def __init__(self, settings: ReadSettings, table: pa.Table) -> None:
        categories = Categories()
        for batch in table.select(Categories.columns(table.schema)).to_batches():
            categories.add(batch)
        super().__init__(settings, categories.applied(Schema.from_arrow(table.schema)))
        self._table = table

    def sections(self, file: File) -> list[Section]:
        rows, size = self._table.num_rows, max(size_of(self._table), self._table.num_rows, 1)
        step = max(1, self.section_bytes * rows // size)
        bounds = [(start, min(start + step, rows)) for start in range(0, rows, step)]
        return [Section(file, start, stop, (stop - start) * size // rows, stop - start) for start, stop in bounds]

    def read(self, sections: list[Section], schema: Schema) -> Iterator[Chunk]:
        start, stop = sections[0].start, sections[-1].stop
        weight = sum(section.weight for section in sections) / (stop - start)
        for chunk in chunks([self._table.slice(start, stop - start)], list(schema.sources()), start):
            yield chunk._replace(weight=int(weight * chunk.data.num_rows))


class _StreamReader(_MemoryReader):
    can_reread = False

    def __init__(self, settings: ReadSettings, schema: Schema, tables: Iterable[pa.Table]) -> None:
        super().__init__(settings, schema)
        self.tables_given = tables

    def sections(self, file: File) -> list[Section]:
        return [Section(file, 0, -1, 0, rows=0)]

    def read(self, sections: list[Section], schema: Schema) -> Iterator[Chunk]:
        return chunks(self.tables_given, list(schema.sources()), 0)


def chunks(tables: Iterable[pa.Table | pa.RecordBatch], wanted: list[str], first: int) -> Iterator[Chunk]:
    for batch in chain.from_iterable(map(slices, tables)):
        yield Chunk(with_columns(batch, wanted), 0, None, rows_from(first))
        first += batch.num_rows


def open_stream(found: Schema, tables: Iterable[pa.Table], settings: ReadSettings) -> tuple[Reader, list[Section]]:
    reader = _StreamReader(settings, found, tables)
    return reader, reader.sections(_NOWHERE)


def named_columns(schema: Schema) -> Schema:
    """What a stream is taken to have, until its end shows what it did have."""
    return Schema.of(dict.fromkeys(schema.sources(), "null"))


def open_data(
    data: Any, schema: Schema | None, settings: ReadSettings, spool: Any, *, rereads: bool
) -> tuple[Reader, list[Section]]:
    """`spool` is an empty binary file, for a one-shot input that must be typed first, or that a job `rereads`."""
    reader: Reader
    if isinstance(data, pa.Table | pa.RecordBatch | Mapping):
        reader = _TableReader(settings, table_of(data))
    elif is_pandas(data):
        reader = _pandas_reader(data, settings)
    elif hasattr(data, "__arrow_c_stream__"):
        stream = data if isinstance(data, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(data)
        if hasattr(data, "__len__"):  # it is in memory already
            reader = _TableReader(settings, stream.read_all())
        else:
            reader = _StreamReader(settings, Schema.from_arrow(stream.schema), map(pa.table, stream))
    elif not isinstance(data, Iterable) or isinstance(data, str | bytes | np.ndarray):
        raise unwritable(data)
    elif schema is None or needs_types(schema):
        spooled = _Spool(tables_of(data, schema), spool)
        reader = _StreamReader(settings, spooled.schema(), spooled)
    else:
        reader = _StreamReader(settings, named_columns(schema), _watched(tables_of(data, schema), schema))
    if rereads and isinstance(reader, _StreamReader) and not isinstance(reader.tables_given, _Spool):
        reader.tables_given = _Spool(reader.tables_given, spool)
    return reader, reader.sections(_NOWHERE)


def _pandas_reader(frame: Any, settings: ReadSettings) -> Reader:
    """A named index is data. Slices are converted one at a time, so that the frame is never copied whole."""
    frame = frame.reset_index() if any(name is not None for name in frame.index.names) else frame
    try:
        schema = pa.Schema.from_pandas(frame, preserve_index=False)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise DataError(f"Arrow cannot hold this DataFrame: {error}", "Give each column one type and name.") from error
    frame = frame.set_axis(schema.names, axis=1)
    step = max(1024, (1 << 20) // max(len(schema), 1))
    starts = range(0, max(len(frame), 1), step)
    tables = (pa.Table.from_pandas(frame.iloc[start : start + step], schema, preserve_index=False) for start in starts)
    first, categories = next(tables), Categories()
    for batch in first.to_batches():
        categories.add(batch)
    return _StreamReader(settings, categories.applied(Schema.from_arrow(schema)), chain([first], tables))


def _watched(tables: Iterable[pa.Table], schema: Schema) -> Iterator[pa.Table]:
    """Only the end of a stream shows which columns it has."""
    seen: dict[str, None] = {}
    for table in tables:
        seen |= dict.fromkeys(table.schema.names)
        yield table
    check_columns(schema, list(seen))


def check_columns(schema: Schema, seen: list[str]) -> None:
    sources = schema.sources()
    for column, name in sources.items():
        if seen and column not in seen and schema.features[name].if_missing == "error":
            raise missing_column(column, seen, None)
    refuse_extra(schema, [column for column in seen if column not in sources], None)


class _Spool:
    """Tables in a file, which can be read any number of times, though not at once."""

    def __init__(self, tables: Iterable[pa.Table], file: Any) -> None:
        self._file, self._count, rows = file, 0, 0
        self._kinds: dict[pa.Schema, str] = {}
        for table in tables:
            self._kinds.setdefault(table.schema.remove_metadata(), f"the rows from {rows + 1}")
            with pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)
            self._count, rows = self._count + 1, rows + table.num_rows

    def schema(self) -> Schema:
        return Schema.from_arrow(pa.schema(merge_fields((where, fields) for fields, where in self._kinds.items())))

    def __iter__(self) -> Iterator[pa.Table]:
        self._file.seek(0)
        return (pa.ipc.open_stream(self._file).read_all() for _ in range(self._count))
