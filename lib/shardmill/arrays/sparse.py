"""Columns that are mostly null, at the cost of their values. In a batch they are Arrow's run-end encoded arrays."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.arrays import Ints
from shardmill.arrays.plain import to_plain

FEWEST_COLUMNS = 64  # in a narrower table, nulls cost too little to avoid


def is_sparse(type_: pa.DataType) -> bool:
    return isinstance(type_, pa.RunEndEncodedType) and type_.run_end_type == pa.int32()


class SparseColumn(NamedTuple):
    """A column's values, and the rising rows that have them."""

    values: pa.Array
    rows: Ints

    @classmethod
    def of(cls, array: pa.Array) -> "SparseColumn":
        """The values that are not null, of an array whose type `is_sparse`."""
        ends = arrays.numbers(array.run_ends, np.int32)
        cuts = np.zeros(len(ends) + 1, np.int64)
        np.minimum(np.maximum(ends - array.offset, 0), len(array), out=cuts[1:])
        values, counts = to_plain(array.values), cuts[1:] - cuts[:-1]
        if (valid := arrays.valid_mask(values)) is not None:
            counts *= valid[: len(counts)]
        runs = np.arange(len(counts)).repeat(counts)
        rows = np.arange(len(runs)) + (cuts[1:] - counts.cumsum())[runs]
        return cls(values.take(arrays.from_numbers(runs)), rows)


def columns(values: pa.Array, rows: Ints, bounds: Ints, length: int) -> list[pa.Array]:
    """Arrays of one length, each with the values and the rising rows between two bounds."""
    count, own = len(bounds) - 1, np.arange(len(rows))
    # A run of nulls stands before each value and after a column's last. The empty ones are then left out.
    places = 2 * own + np.arange(count).repeat(bounds[1:] - bounds[:-1])
    firsts = 2 * bounds + np.arange(count + 1)
    ends, picks = np.full(firsts[-1], length, np.int32), np.full(firsts[-1], -1, np.int32)
    ends[places], ends[places + 1], picks[places + 1] = rows, rows + 1, own
    starts = np.zeros_like(ends)
    starts[1:], starts[firsts[:-1]] = ends[:-1], 0
    kept = ends > starts
    counts = np.add.reduceat(kept, firsts[:-1], dtype=np.int64)
    picks, run_ends = picks[kept], arrays.from_numbers(ends[kept])
    runs, type_ = values.take(arrays.from_numbers(picks, picks >= 0)), pa.run_end_encoded(pa.int32(), values.type)
    return [
        pa.RunEndEncodedArray.from_buffers(
            type_, length, [None], children=[run_ends.slice(a, b - a), runs.slice(a, b - a)]
        )
        for a, b in pairwise(arrays.offsets_from(counts).tolist())
    ]


def spread(given: Sequence[SparseColumn], length: int) -> list[pa.Array]:
    """As `columns` gives them. Those of one type are made together, since each call has a fixed cost."""
    alike: dict[pa.DataType, list[int]] = {}
    for index, each in enumerate(given):
        alike.setdefault(each.values.type, []).append(index)
    made: dict[int, pa.Array] = {}
    for indices in alike.values():
        values, rows = zip(*(given[index] for index in indices), strict=True)
        bounds = arrays.offsets_from(np.array(list(map(len, rows))))
        made.update(zip(indices, columns(pa.concat_arrays(values), np.concatenate(rows), bounds, length), strict=True))
    return [made[index] for index in range(len(given))]


def cells_by_row(columns: Sequence[Ints | None], length: int) -> tuple[Ints, Ints]:
    """List each row's cells, given the rows that each column has, or None for all.

    Return offsets from rows to cells, and for each cell its column and its index there.
    """
    each = [np.arange(length) if rows is None else rows for rows in columns]
    rows, bounds = np.concatenate(each), arrays.offsets_from(np.array(list(map(len, each))))
    order = np.argsort(rows.astype(np.min_scalar_type(length)), kind="stable")
    owners = np.arange(len(each)).repeat(np.diff(bounds))[order]
    return arrays.offsets_from(np.bincount(rows, minlength=length)), np.column_stack([owners, order - bounds[owners]])
