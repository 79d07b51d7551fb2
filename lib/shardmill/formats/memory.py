"""Data that a Python program holds: Arrow, pandas, polars, NumPy arrays, or rows as dicts."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.errors import DataError, UsageError
from shardmill.formats.base import Advance, Chunk, Reader, ReadOptions, Split, batch_bytes, batch_of, rows_from
from shardmill.formats.categories import Categories
from shardmill.schema.binding import missing_column, needs_types, refuse_extra
from shardmill.schema.merging import merge_fields
from shardmill.schema.model import Schema
from shardmill.storage.files import File

_NOWHERE = File("", 0)
_MOST_DICTS = 8192


def _slices(table: pa.Table) -> Iterator[pa.RecordBatch]:
    """Batches of a useful size, however the table is chunked."""
    target = batch_bytes(table.num_columns)
    is_small = table.get_total_buffer_size() <= target  # which is far quicker to ask than its exact size
    step = max(1, table.num_rows if is_small else target * table.num_rows // max(_size(table), 1))
    for start in range(0, table.num_rows, step):
        part = table.slice(start, step)
        # Joined, the chunks could overflow a narrow index or run end.
        is_encoded = "dictionary<" in (types := str(part.schema.types)) or "run_end_encoded<" in types
        yield from (part if is_encoded else part.combine_chunks()).to_batches()


def _size(table: pa.Table) -> int:
    try:
        return int(table.nbytes)
    except pa.ArrowTypeError:  # which does not count views
        return int(table.get_total_buffer_size())


class _MemoryReader(Reader):
    def __init__(self, options: ReadOptions, schema: Schema) -> None:
        super().__init__(options)
        self._found = schema

    def needs_survey(self, splits: list[Split], schema: Schema | None) -> bool:
        return False

    def survey(self, split: Split, advance: Advance) -> tuple[int, Any]:
        return split.rows or 0, None

    def found(self, splits: list[Split], facts: Any, wanted: Callable[[str], bool]) -> Schema:
        return self._found


class _TableReader(_MemoryReader):
    """A split is a range of rows, so that all cores share a table."""

    def __init__(self, options: ReadOptions, table: pa.Table) -> None:
        categories = Categories()
        for batch in table.select(Categories.columns(table.schema)).to_batches():
            categories.add(batch)
        super().__init__(options, categories.applied(Schema.from_arrow(table.schema)))
        self._table = table

    def split(self, file: File) -> list[Split]:
        rows, size = self._table.num_rows, max(_size(self._table), self._table.num_rows, 1)
        step = max(1, self.options.split_bytes * rows // size)
        spans = [(start, min(start + step, rows)) for start in range(0, rows, step)]
        return [Split(file, start, stop, (stop - start) * size // rows, stop - start) for start, stop in spans]

    def read(self, splits: list[Split], schema: Schema) -> Iterator[Chunk]:
        start, stop = splits[0].start, splits[-1].stop
        weight = sum(split.weight for split in splits) / (stop - start)
        for chunk in chunks([self._table.slice(start, stop - start)], schema, start):
            yield chunk._replace(weight=int(weight * chunk.data.num_rows))


class _StreamReader(_MemoryReader):
    can_reread = False

    def __init__(self, options: ReadOptions, schema: Schema, tables: Iterable[pa.Table]) -> None:
        super().__init__(options, schema)
        self.tables_given = tables

    def split(self, file: File) -> list[Split]:
        return [Split(file, 0, -1, 0, rows=0)]

    def read(self, splits: list[Split], schema: Schema) -> Iterator[Chunk]:
        return chunks(self.tables_given, schema, 0)


def chunks(tables: Iterable[pa.Table], schema: Schema, first: int) -> Iterator[Chunk]:
    wanted = list(schema.sources())
    for batch in chain.from_iterable(map(_slices, tables)):
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        yield Chunk(batch_of(columns, wanted, batch.num_rows), 0, None, rows_from(first))
        first += batch.num_rows


def open_stream(found: Schema, tables: Iterable[pa.Table], options: ReadOptions) -> tuple[Reader, list[Split]]:
    reader = _StreamReader(options, found, tables)
    return reader, reader.split(_NOWHERE)


def named_columns(schema: Schema) -> Schema:
    """What a stream is taken to have, until its end shows what it did have."""
    return Schema.of(dict.fromkeys(schema.sources(), "null"))


def open_data(
    data: Any, schema: Schema | None, options: ReadOptions, spool: Any, *, rereads: bool
) -> tuple[Reader, list[Split]]:
    """`spool` is an empty binary file, for a one-shot input that must be typed first, or that a job `rereads`."""
    reader: Reader
    if isinstance(data, pa.Table | pa.RecordBatch | Mapping):
        reader = _TableReader(options, _table(data))
    elif _is_pandas(data):
        reader = _pandas_reader(data, options)
    elif hasattr(data, "__arrow_c_stream__"):
        stream = data if isinstance(data, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(data)
        if hasattr(data, "__len__"):  # it is in memory already
            reader = _TableReader(options, stream.read_all())
        else:
            reader = _StreamReader(options, Schema.from_arrow(stream.schema), map(pa.table, stream))
    elif not isinstance(data, Iterable) or isinstance(data, str | bytes | np.ndarray):
        raise _unknown(data)
    elif schema is None or needs_types(schema):
        spooled = _Spool(tables_of(data, schema), spool)
        reader = _StreamReader(options, spooled.schema(), spooled)
    else:
        reader = _StreamReader(options, named_columns(schema), _watched(tables_of(data, schema), schema))
    if rereads and isinstance(reader, _StreamReader) and not isinstance(reader.tables_given, _Spool):
        reader.tables_given = _Spool(reader.tables_given, spool)
    return reader, reader.split(_NOWHERE)


def _unknown(data: Any) -> UsageError:
    return UsageError(
        f"cannot write a {type(data).__name__}",
        "Give Arrow data, a DataFrame, a dict of arrays, or an iterable of dicts. For files, call convert.",
    )


def _is_pandas(data: Any) -> bool:
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


def _pandas_reader(frame: Any, options: ReadOptions) -> Reader:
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
    return _StreamReader(options, categories.applied(Schema.from_arrow(schema)), chain([first], tables))


def _table(data: Any) -> pa.Table:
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
    """Arrow takes NumPy arrays of only one axis."""
    return [_unstacked(row) for row in value] if isinstance(value, np.ndarray) and value.ndim > 1 else value


def tables_of(items: Iterable[Any], schema: Schema | None, count: int = 16) -> Iterator[pa.Table]:
    """`count` is how many dicts make the first table; later ones are sized by those before."""
    # Python's dicts would be taken for structs.
    maps = {field.name: field.type for field in (schema.to_arrow() if schema else ()) if "map<" in str(field.type)}
    source = iter(items)
    for first in source:
        if isinstance(first, pa.Table | pa.RecordBatch) or _is_pandas(first):
            yield pa.table(first)
            continue
        rows = [first, *islice(source, count - 1)]
        if wrong := [row for row in rows if not isinstance(row, Mapping)]:
            raise _unknown(wrong[0])
        keys = dict.fromkeys(chain.from_iterable(rows))
        table = pa.table({_name(key): _column(key, [row.get(key) for row in rows], maps.get(key)) for key in keys})
        yield table if keys else pa.Table.from_struct_array(pa.array(rows, pa.struct([])))
        count = max(1, min(_MOST_DICTS, 8 * count, batch_bytes(len(keys)) * len(rows) // max(table.nbytes, 1)))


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
