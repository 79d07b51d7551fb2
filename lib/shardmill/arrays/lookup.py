"""Finds the positions of values among known ones, such as categories or a vocabulary."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import arrays
from shardmill.arrays import Ints
from shardmill.kernels import keys

_STRINGS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def key_table(names: list[bytes], columns: int) -> tuple[Ints, pa.Buffer]:
    """Return a kernel's table with a row for each key, and the buffer of keys that it points into."""
    table, padded = np.zeros((len(names), columns), np.int64), pa.py_buffer(bytes(8) + b"".join(names))
    table[:, keys.KEY_SIZE] = list(map(len, names))
    table[:, keys.KEY] = padded.address + 8 + arrays.offsets_from(table[:, keys.KEY_SIZE])[:-1]
    return table, padded


def key_slots(table: Ints, count: int) -> Ints:
    """Return a hash table of the first `count` rows of a kernel's table, with room for all its rows."""
    slots = np.zeros(1 << (4 * len(table) + 512).bit_length(), np.int64)
    keys.fill_slots(arrays.address(slots), len(slots) - 1, arrays.address(table), count, 8 * table.shape[1])
    return slots


class Lookup:
    """Finds values among known ones. It hashes known strings once, where `index_in` would do so for each batch."""

    def __init__(self, known: pa.Array) -> None:
        self.known = known
        self._has_strings = known.type in _STRINGS and not known.null_count

    def __reduce__(self) -> tuple[Any, ...]:
        # The table holds addresses, which mean nothing in a copy.
        return Lookup, (self.known,)

    @cached_property
    def _hashed(self) -> tuple[Ints, Ints, pa.Buffer]:
        table, memory = key_table(self.known.cast(pa.large_binary()).to_pylist(), keys.KEY_STRIDE // 8)
        return key_slots(table, len(table)), table, memory

    def places(self, values: pa.Array) -> pa.Array:
        """Return each value's int32 index among the known ones, or null for a value that is null or unknown."""
        if not self._has_strings or values.type not in _STRINGS:
            return pc.index_in(values, self.known)
        slots, table, _memory = self._hashed
        offsets, found = arrays.offsets_of(values), np.empty(len(values) + 4, np.int32)
        strings = arrays.address(offsets), arrays.data_address(values), len(values)
        misses = keys.look_up(
            arrays.address(slots), len(slots) - 1, arrays.address(table), *strings, arrays.address(found)
        )
        found, valid = found[: len(values)], arrays.valid_mask(values)
        if misses:
            found, valid = np.maximum(found, 0), found >= 0 if valid is None else (found >= 0) & valid
        return arrays.from_numbers(found, valid)
