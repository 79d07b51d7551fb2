"""Reads a Parquet file's row groups in batches that stay small, whatever their rows hold."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from shardmill import arrays
from shardmill.errors import DataError
from shardmill.formats import base
from shardmill.formats.base import Section
from shardmill.formats.typed import opened
from shardmill.storage.files import File

_STRINGS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_MOST_BYTES_FOR_A_VALUE = 3  # a string that is written out takes at least four
_LARGE_BYTES, _CAUTIOUS_ROWS, _MOST_ROWS = 128 << 20, 64, 1 << 18
_MOST_BYTES = 4 << 20  # of a dictionary that is kept, since each batch copies it
_SHORT_BOUND = 64  # some writers cut the least and greatest values to this size


@contextmanager
def open_parquet(
    file: File, dictionaries: Callable[[Any], list[int]] | None = None, **options: Any
) -> Iterator[parquet.ParquetFile]:
    with opened(file, "Parquet") as stream:
        try:
            open_ = partial(parquet.ParquetFile, stream, pre_buffer=False, page_checksum_verification=True, **options)
            plain = open_()
            chosen = dictionaries and dictionaries(plain.metadata)
            yield open_(metadata=plain.metadata, read_dictionary=chosen) if chosen else plain
        except (pa.ArrowException, OSError) as error:
            if "too deeply nested" in str(error):
                raise DataError("it nests deeper than Arrow's limit for Parquet", "Flatten it.") from error
            raise


def batches_of(handle: parquet.ParquetFile, section: Section, columns: list[str]) -> Iterator[pa.RecordBatch]:
    """Read a section's batches. A footer does not say how large rows are in memory, so each batch sizes the next."""
    target, size, chosen = base.batch_bytes(len(columns)), 64, set(columns)
    leaves = [index for index, path in enumerate(handle.reader.column_paths) if path[0] in chosen]
    encoded = None
    for group in range(section.start, section.stop):  # one at a time, as Arrow cannot join nested dictionaries
        rows, stated, unread = 0, handle.metadata.row_group(group).num_rows, _size_if_large(handle, group, leaves)
        most = cache(partial(_most_rows, section.file, handle.metadata, group, leaves))
        if size > _CAUTIOUS_ROWS:
            size = _CAUTIOUS_ROWS if unread else min(size, most())
        for batch in handle.reader.iter_batches(size, [group], leaves, use_threads=False):
            rows += batch.num_rows
            if encoded is None:
                encoded = [index for index, column in enumerate(batch.columns) if list(_arrays(column))]
            shared, expanded = _checked_sizes(map(batch.column, encoded))
            yield batch
            if batch.num_rows == size:
                taken = max(batch.get_total_buffer_size() - shared + expanded, 1)
                fitting, unread = max(target, shared) * size // taken, unread - taken
                if unread > _LARGE_BYTES + 4 * taken * (stated - rows) // size:  # far larger rows lie somewhere ahead
                    fitting = min(fitting, _CAUTIOUS_ROWS)
                elif fitting > _CAUTIOUS_ROWS:
                    fitting = min(fitting, most())
                handle.reader.set_batch_size(size := max(1, min(fitting, 16 * size, _MOST_ROWS)))
        if leaves and rows != stated:
            raise miscounted(f"row group {group + 1} holds", rows, stated, section.file)


def _size_if_large(handle: parquet.ParquetFile, group: int, leaves: list[int]) -> int:
    """The uncompressed bytes of these columns in a row group, or 0 if even all of them would make a small batch."""
    described = handle.metadata.row_group(group)
    if described.total_byte_size <= _LARGE_BYTES:
        return 0
    return int(sum(described.column(leaf).total_uncompressed_size for leaf in leaves))


def _most_rows(file: File, metadata: parquet.FileMetaData, group: int, leaves: list[int]) -> int:
    """How many rows are a large batch if each repeats the longest value of the row group's dictionaries."""
    described = metadata.row_group(group)
    if described.total_byte_size * described.num_rows <= _LARGE_BYTES:
        return _MOST_ROWS
    strings = (leaf for leaf in leaves if metadata.schema.column(leaf).physical_type == "BYTE_ARRAY")
    if not (suspects := [leaf for leaf in strings if _may_repeat_long_values(described.column(leaf))]):
        return _MOST_ROWS
    with open_parquet(file, metadata=metadata, read_dictionary=suspects, buffer_size=1 << 16) as handle:
        first = next(handle.reader.iter_batches(1, [group], suspects, use_threads=False), None)
    found = (each.dictionary for column in (first.columns if first else ()) for each in _arrays(column))
    longest = sum(int(np.diff(arrays.offsets_of(values)).max(initial=0)) for values in found)
    return max(_LARGE_BYTES // (longest + 1), _CAUTIOUS_ROWS)


def _may_repeat_long_values(chunk: parquet.ColumnChunkMetaData) -> bool:
    """A look at a dictionary costs a request, so a column whose least and greatest values are short is trusted."""
    size = chunk.total_uncompressed_size
    if not (chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page):
        return False
    if not size <= _LARGE_BYTES < size * min(chunk.num_values, _MOST_ROWS):
        return False
    stated = chunk.statistics
    return not (stated and stated.has_min_max and max(len(stated.min_raw), len(stated.max_raw)) < _SHORT_BOUND)


def miscounted(subject: str, rows: int, stated: int, file: File) -> DataError:
    cause = f"it is damaged: {subject} {rows:,} rows, but its footer says {stated:,}"
    return DataError(cause, "Restore it from its source.", path=file.path)


def worth_keeping(
    schema: pa.Schema, columns: Iterable[str], groups: range, metadata: parquet.FileMetaData
) -> list[int]:
    """The strings that are mostly indices into a short dictionary, which Arrow reads twice as quickly as such."""
    names = {name for name in columns if schema.field(name).type in _STRINGS}
    leaves = map(metadata.schema.column, range(metadata.num_columns if names else 0))
    chosen = [index for index, leaf in enumerate(leaves) if leaf.name == leaf.path and leaf.name in names]
    for group in map(metadata.row_group, groups):
        most = min(_MOST_BYTES_FOR_A_VALUE * group.num_rows, _MOST_BYTES)
        chunks = zip(chosen, map(group.column, chosen), strict=True)
        chosen = [index for index, own in chunks if own.has_dictionary_page and own.total_uncompressed_size <= most]
    return chosen


def _checked_sizes(columns: Iterable[pa.Array]) -> tuple[int, int]:
    """Check the indices of dictionary columns, and return their dictionaries' bytes and their rows' expanded bytes."""
    shared = expanded = 0
    for array in (each for column in columns for each in _arrays(column)):
        values, indices = array.dictionary, array.indices
        # Arrow takes a damaged file's word for them. The quick test also sees what nulls have in their place.
        if len(indices) and arrays.numbers(indices, f"u{indices.type.byte_width}").max() >= len(values):
            pa.DictionaryArray.from_arrays(indices, values, safe=True)
        size = values.get_total_buffer_size()
        shared, expanded = shared + size, expanded + size * len(array) // max(len(values), 1)
    return shared, expanded


def _arrays(array: pa.Array) -> Iterator[pa.Array]:
    if isinstance(array, pa.DictionaryArray):
        yield array
    elif isinstance(array, pa.ExtensionArray):
        yield from _arrays(array.storage)
    elif isinstance(array, pa.StructArray):
        for index in range(array.type.num_fields):
            yield from _arrays(array.field(index))
    elif array.type.num_fields:
        yield from _arrays(array.values)
