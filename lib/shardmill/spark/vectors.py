"""ML vectors, which Arrow carries as structs, to flat lists and back."""

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.arrays import Ints

_SPARSE, _DENSE = 0, 1
LIST = pa.list_(pa.float64())


def sparse_flag(column: str) -> str:
    """The column that says which vectors were sparse."""
    return f"{column}#sparse"


def dense_sizes(vectors: pa.Array) -> Ints:
    """The lengths that densifying gives to sparse vectors, and 0 for the others."""
    sizes: Ints = vectors.flatten()[1].fill_null(0).to_numpy().astype(np.int64)
    return sizes


def densified(vectors: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The vectors as lists, and true where one was sparse."""
    kinds, _, indices, values = vectors.flatten()
    is_sparse = kinds.fill_null(_DENSE).to_numpy() == _SPARSE
    flags = arrays.from_numbers(is_sparse, is_sparse)
    if not is_sparse.any():
        return values, flags
    offsets, flat = arrays.list_parts(values)
    counts = np.diff(offsets)
    ends = arrays.offsets_from(np.where(is_sparse, dense_sizes(vectors), counts))
    places = np.arange(len(flat)) - np.repeat(offsets[:-1], counts)
    places[np.repeat(is_sparse, counts)] = arrays.list_parts(indices)[1].to_numpy()
    dense = np.zeros(ends[-1])
    dense[places + np.repeat(ends[:-1], counts)] = flat.to_numpy()
    return arrays.make_list(LIST, ends, arrays.from_numbers(dense), arrays.valid_mask(vectors)), flags


def restored(lists: pa.Array, flags: pa.Array | None, type_: pa.DataType) -> pa.Array:
    offsets, flat = arrays.list_parts(lists)
    values, counts = flat.to_numpy(False), np.diff(offsets)
    is_sparse = np.zeros(len(lists), bool) if flags is None else flags.fill_null(False).to_numpy(False)
    in_sparse, is_stored = np.repeat(is_sparse, counts), values.view(np.int64) != 0
    kept, indexed = np.flatnonzero(~in_sparse | is_stored), np.flatnonzero(in_sparse & is_stored)
    index_offsets = np.searchsorted(indexed, offsets)
    indices = (indexed - np.repeat(offsets[:-1], np.diff(index_offsets))).astype(np.int32)
    fields = [
        arrays.from_numbers(np.where(is_sparse, _SPARSE, _DENSE).astype(np.int8)),
        arrays.from_numbers(counts.astype(np.int32), is_sparse),
        arrays.make_list(type_[2].type, index_offsets, arrays.from_numbers(indices), is_sparse),
        arrays.make_list(type_[3].type, np.searchsorted(kept, offsets), arrays.from_numbers(values[kept])),
    ]
    return arrays.make_struct(type_, fields, len(lists), arrays.valid_mask(lists))
