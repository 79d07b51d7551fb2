"""Parquet's dictionaries: which columns to read as they are stored, and what a batch of them holds."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
from pyarrow import parquet

from shardmill.codec import arrays

_STRINGS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_MOST_BYTES_FOR_A_VALUE = 3  # a string that is written out takes at least four
_MOST_BYTES = 4 << 20  # which bounds what each batch copies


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


def columns_with_any(batch: pa.RecordBatch) -> list[int]:
    return [index for index, column in enumerate(batch.columns) if list(_arrays(column))]


def checked_sizes(columns: Iterable[pa.Array]) -> tuple[int, int]:
    """The bytes of their dictionaries, which every batch has whole, and about what their rows would take of them."""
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
