"""Joins columns into a string for each row: a line of CSV, or a JSON object."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.arrays import sparse
from shardmill.cells.spelling import TEXT
from shardmill.kernels import rows as kernel
from shardmill.kernels.rows import BARE, CSV_STRINGS, INTEGERS, JSON_STRINGS

__all__ = ["BARE", "CSV_STRINGS", "JSON_STRINGS", "Spelt", "as_integers", "spelt_rows"]

_LONGEST_INTEGER = 20
_GROWTH = {INTEGERS: 0, BARE: 1, JSON_STRINGS: 6, CSV_STRINGS: 2}


class Spelt(NamedTuple):
    """A column's values, and how a row spells them."""

    values: pa.Array
    style: int = BARE
    key: str = ""  # stands before each value
    left_out: arrays.Mask | None = None  # the rows that have neither
    rows: arrays.Ints | None = None  # those that the values belong to, where all the others are left out


def as_integers(array: pa.Array) -> Spelt | None:
    """Integers are spelt as they are joined, which spares making strings of them first."""
    fits = pa.types.is_integer(array.type) and array.type != pa.uint64()
    return Spelt(array if array.type == pa.int64() else array.cast(pa.int64()), INTEGERS) if fits else None


def spelt_rows(
    columns: Sequence[Spelt], rows: int, delimiter: str = ",", opening: str = "", closing: str = "", null: str = ""
) -> pa.Array:
    texts = [each.encode() for each in (opening, closing, null, *(column.key for column in columns))]
    joined, sizes = pa.py_buffer(b"".join(texts) + bytes(kernel.SLACK)), np.array(list(map(len, texts)))
    places = np.column_stack([joined.address + arrays.offsets_from(sizes)[:-1], sizes])
    table = []
    room = kernel.SLACK + rows * (len(texts[kernel.OPENING]) + len(texts[kernel.CLOSING]))
    for (array, style, _, left_out, _), (key, key_size) in zip(columns, places[3:].tolist(), strict=True):
        present = len(array) if left_out is None else len(array) - int(np.count_nonzero(left_out))
        room += present * (key_size + 3 + len(texts[kernel.NULL]) + _LONGEST_INTEGER * (style == INTEGERS))
        buffers, (first, end) = arrays.addresses(array), (0, 0) if style == INTEGERS else arrays.span(array)
        room += _GROWTH[style] * (end - first)
        omitted = 0 if left_out is None else arrays.address(left_out)
        table.append((style, *buffers, array.offset, buffers[2] + end, omitted, key, key_size, 0))
    described, offsets, out = np.array(table, np.int64), np.zeros(rows + 1, np.int64), arrays.allocate(room, np.uint8)
    owners = [column.rows for column in columns]
    listed = sparse.cells_by_row(owners, rows) if any(each is not None for each in owners) else None
    bounds, cells = map(arrays.address, listed) if listed else (0, 0)
    kernel.spell_rows(
        arrays.address(described),
        len(table),
        bounds,
        cells,
        rows,
        ord(delimiter),
        *map(arrays.address, (places, offsets, out)),
    )
    return arrays.make_strings(TEXT, offsets, out)
