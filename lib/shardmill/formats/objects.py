"""Python's and NumPy's values as Arrow tables."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from functools import reduce
from itertools import chain, islice
from operator import iadd, itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrays.python_lists import number_lists
from shardmill.errors import DataError, UsageError
from shardmill.formats.base import batch_bytes
from shardmill.schema.model import Schema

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
    """Arrow takes NumPy arrays of only one axis."""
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
    source = iter(items)
    for first in source:
        if isinstance(first, pa.Table | pa.RecordBatch) or is_pandas(first):
            yield pa.table(first)
            continue
        rows = [first, *islice(source, count - 1)]
        if wrong := [row for row in rows if type(row) is not dict and not isinstance(row, Mapping)]:
            raise unwritable(wrong[0])
        table = pa.table({_name(key): _column(key, values, maps.get(key)) for key, values in _transposed(rows)})
        yield table if table.num_columns else pa.Table.from_struct_array(pa.array(rows, pa.struct([])))
        fitting = batch_bytes(table.num_columns) * len(rows) // max(table.get_total_buffer_size(), 1)
        count = max(1, min(_MOST_DICTS, 8 * count, fitting))
