"""Walks a row's cells: one of each column or, where most are null, those that a list names."""

from shardmill.kernels.compiler import inline
from shardmill.kernels.memory import load64


@inline
def cells_of(row: int, columns: int, offsets: int) -> tuple[int, int]:
    """The range of a row's cells. `offsets` is 0 where there is no list."""
    return (load64(offsets, row), load64(offsets, row + 1)) if offsets else (0, columns)


@inline
def cell_at(cell: int, row: int, cells: int) -> tuple[int, int]:
    """A cell's column, and its index in that column."""
    return (load64(cells, 2 * cell), load64(cells, 2 * cell + 1)) if cells else (cell, row)
