"""Reads data that a Python program holds: Arrow, pandas, polars, NumPy arrays, or rows as dicts."""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from functools import reduce
from itertools import chain, islice
from operator import iadd, itemgetter
from typing import IO, Any

import numpy as np
import pyarrow as pa

from shardmill.arrays.python_lists import number_lists
from shardmill.arrays.soundness import refuse_unsound
from shardmill.errors import DataError, StorageError, UsageError
from shardmill.formats import base
from shardmill.formats.base import Advance, Reader, ReadSettings, Section, Wanted
from shardmill.formats.chunks import Chunk
from shardmill.formats.typed import Categories, size_of, slices
from shardmill.schema.binding import missing_column, needs_types, refuse_extra
from shardmill.schema.merging import merge_fields
from shardmill.schema.model import Schema
from shardmill.storage.files import File

NOWHERE = File("", 0)


class _MemoryReader(Reader):
    def __init__(self, settings: ReadSettings, schema: Schema) -> None:
        super().__init__(settings)
        self._found = schema

    def needs_survey(self, sections: list[Section], schema: Schema | None) -> bool:
        return False

    def survey(self, section: Section, advance: Advance) -> tuple[int, Any]:
        return section.rows or 0, None

    def found(self, sections: list[Section], facts: Any, wanted: Wanted) -> Schema:
        return self._found


class _TableReader(_MemoryReader):
    """A section is a range of rows, so that all cores share a table."""

    def __init__(self, settings: ReadSettings, table: pa.Table) -> None:
        categories = Categories()
        for batch in table.select(Categories.columns(table.schema)).to_batches():
            refuse_unsound(batch)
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


class StreamReader(_MemoryReader):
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
        refuse_unsound(chosen := base.with_columns(batch, wanted))
        yield Chunk(chosen, 0, None, base.rows_from(first))
        first += batch.num_rows


def named_columns(schema: Schema) -> Schema:
    """Return the columns that a stream is assumed to have until its end shows its real ones."""
    return Schema.of(dict.fromkeys(schema.sources(), "null"))


def spool_file(folder: str | None) -> IO[bytes]:
    """An empty file for `open_data`, which is gone once it is closed."""
    try:
        return tempfile.TemporaryFile(dir=folder and os.path.expanduser(folder))
    except OSError as error:
        remedy = "Give a --temp-dir that exists on this machine, and that you may write to."
        raise StorageError(f"cannot keep a temporary file here: {error.strerror}", remedy, path=folder) from None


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
            reader = StreamReader(settings, Schema.from_arrow(stream.schema), map(pa.table, stream))
    elif not isinstance(data, Iterable) or isinstance(data, str | bytes | np.ndarray):
        raise unwritable(data)
    elif schema is None or needs_types(schema):
        spooled = _Spool(tables_of(data, schema), spool)
        reader = StreamReader(settings, spooled.schema(), spooled)
    else:
        reader = StreamReader(settings, named_columns(schema), _watched(tables_of(data, schema), schema))
    if rereads and isinstance(reader, StreamReader) and not isinstance(reader.tables_given, _Spool):
        reader.tables_given = _Spool(reader.tables_given, spool)
    return reader, reader.sections(NOWHERE)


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
    return StreamReader(settings, categories.applied(Schema.from_arrow(schema)), chain([first], tables))


def _watched(tables: Iterable[pa.Table], schema: Schema) -> Iterator[pa.Table]:
    """Pass the tables on, and check their columns against the schema once the stream ends."""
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


_MOST_DICTS = 8192


def unwritable(data: Any) -> UsageError:
    return UsageError(
        f"cannot write a {type(data).__name__}",
        "Give Arrow data, a DataFrame, a dict of arrays, or an iterable of dicts. For files, call convert.",
    )


def is_pandas(data: Any) -> bool:
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


def table_of(data: Any) -> pa.Table:
    if not isinstance(data, Mapping):
        return data if isinstance(data, pa.Table) else pa.Table.from_batches([data])
    columns = {_name(key): _column(key, values) for key, values in data.items()}
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(column)}" for name, column in islice(columns.items(), 8))
        raise DataError(f"the columns differ in length: {lengths}", "Give each the same number of rows.")
    return pa.table(columns)


def _name(key: Any) -> str:
    if not isinstance(key, str):
        raise DataError(f"the key {key!r} is not a string", "Name columns with strings.")
    return key


def _column(name: str, values: Any, type_: pa.DataType = None) -> pa.Array:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    try:
        if not isinstance(values, np.ndarray):
            return _from_python(values, type_)
        flat = values.ravel()
        flat = flat if flat.dtype.isnative else flat.astype(flat.dtype.newbyteorder("="))
        # Arrow would end NumPy's fixed-width strings at their first NUL.
        array = _from_python(flat.tolist(), None) if flat.dtype.kind in "OSUT" else pa.array(flat)
        for axis in range(values.ndim - 1, 0, -1):
            count = int(np.prod(values.shape[:axis]))
            array = pa.Array.from_buffers(pa.list_(array.type, values.shape[axis]), count, [None], children=[array])
        return array
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise DataError(f"Arrow cannot hold its values: {error}", "Give them all one type.", column=name) from error


def _from_python(values: Any, type_: pa.DataType) -> pa.Array:
    if type_ is None and (lists := number_lists(values)) is not None:
        return lists
    try:
        array = pa.array(values, type_)
        _refuse_mixtures(values, array.type)
        return array
    except OverflowError:
        return pa.array(values, pa.uint64())
    except pa.ArrowInvalid:
        return pa.array([_unstacked(value) for value in values], type_)


def _refuse_mixtures(values: Any, type_: pa.DataType) -> None:
    """Arrow types a column by its first value, and would cut a later datetime to a date or shift its zone."""
    if "date" not in str(type_) and "timestamp" not in str(type_):
        return
    present = [value for value in values if value is not None]
    if isinstance(type_, pa.StructType):
        for field in type_:
            _refuse_mixtures([value.get(field.name) for value in present], field.type)
    elif isinstance(type_, pa.ListType):
        _refuse_mixtures(chain.from_iterable(present), type_.value_type)
    elif len({(isinstance(value, datetime), getattr(value, "tzinfo", None) is None) for value in present}) > 1:
        raise TypeError("it mixes dates, times with a zone, or times without")


def _unstacked(value: Any) -> Any:
    """Turn a NumPy array of several axes into nested lists, as Arrow takes only one axis."""
    return [_unstacked(row) for row in value] if isinstance(value, np.ndarray) and value.ndim > 1 else value


def _transposed(rows: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    keys = list(rows[0])
    # Rows that are alike are each visited once, which is twice as quick. Other mappings may invent a missing key.
    if len(keys) > 1 and set(map(len, rows)) == {len(keys)} and set(map(type, rows)) == {dict}:
        with suppress(KeyError):
            cells: list[Any] = reduce(iadd, map(itemgetter(*keys), rows), [])
            return ((key, cells[index :: len(keys)]) for index, key in enumerate(keys))
    return ((key, [row.get(key) for row in rows]) for key in dict.fromkeys(chain.from_iterable(rows)))


def tables_of(items: Iterable[Any], schema: Schema | None, count: int = 16) -> Iterator[pa.Table]:
    """`count` is how many dicts make the first table; later ones are sized by those before."""
    # Python's dicts would be taken for structs.
    maps = {field.name: field.type for field in (schema.to_arrow() if schema else ()) if "map<" in str(field.type)}
    remaining = iter(items)
    for first in remaining:
        if isinstance(first, pa.Table | pa.RecordBatch) or is_pandas(first):
            yield pa.table(first)
            continue
        rows = [first, *islice(remaining, count - 1)]
        if wrong := [row for row in rows if type(row) is not dict and not isinstance(row, Mapping)]:
            raise unwritable(wrong[0])
        table = pa.table({_name(key): _column(key, values, maps.get(key)) for key, values in _transposed(rows)})
        yield table if table.num_columns else pa.Table.from_struct_array(pa.array(rows, pa.struct([])))
        fitting = base.batch_bytes(table.num_columns) * len(rows) // max(table.get_total_buffer_size(), 1)
        count = max(1, min(_MOST_DICTS, 8 * count, fitting))
