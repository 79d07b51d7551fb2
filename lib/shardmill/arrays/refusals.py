"""Finds which of an array's values a conversion refuses."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.arrays import Mask
from shardmill.errors import DataError
from shardmill.schema import types

Convert = Callable[[pa.Array], pa.Array]


def checked(
    convert: Convert,
    array: pa.Array,
    target: pa.DataType,
    remedy: str | Callable[[int], str],
    surely_refused: Callable[[], Mask | None] = lambda: None,
) -> pa.Array:
    """Convert an array. Where that raises ValueError, raise DataError for the first value that it refuses.

    `surely_refused` spares the search for the values that it marks.
    """
    with suppress(ValueError):
        return convert(array)
    spelt, sure = types.spell(target), surely_refused()

    def error(row: int) -> DataError:
        cause = f"{arrays.shown(array, row)} is not a valid {spelt}"
        return DataError(cause, remedy if isinstance(remedy, str) else remedy(row), row=row)

    rows = np.arange(len(array)) if sure is None else np.flatnonzero(~sure)
    doubtful = array if sure is None else array.take(arrays.from_numbers(rows))
    wrong = np.zeros(len(array), bool) if sure is None else sure
    if (first := next(_refused(convert, doubtful), None)) is not None:
        wrong[rows[first]] = True

    def others() -> Iterator[DataError]:
        if first is not None:
            wrong[rows] |= _all_refused(convert, doubtful)
        return map(error, np.flatnonzero(wrong)[1:].tolist())

    raise error(int(wrong.argmax())).with_others(others)


def _refused(convert: Convert, array: pa.Array, first: int = 0) -> Iterator[int]:
    """Halve the array down to the values that cannot be converted."""
    with suppress(ValueError):
        convert(array)
        return
    if (half := len(array) // 2) == 0:
        yield from [first] * len(array)
        return
    yield from _refused(convert, array.slice(0, half), first)
    yield from _refused(convert, array.slice(half), first + half)


def _all_refused(convert: Convert, array: pa.Array) -> Mask:
    """Bad values mostly repeat, so each is tried once. Nested values cannot be told apart, and none is marked."""
    try:
        encoded = array.dictionary_encode(null_encoding="encode")
    except pa.ArrowNotImplementedError:
        return np.zeros(len(array), bool)
    wrong = np.zeros(len(encoded.dictionary), bool)
    wrong[list(_refused(convert, encoded.dictionary))] = True
    return wrong.take(arrays.numbers(encoded.indices, np.int32))
