"""Hashes that are the same on every machine and in every release."""

import hashlib

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill import arrays
from shardmill.arrays import Ints
from shardmill.kernels.fingerprint import fingerprints

Hashes = NDArray[np.uint64]


def of_ranges(offsets: Ints, data: int, head: int = 0, tail: int = 0) -> Hashes:
    results = np.empty(len(offsets) - 1, np.uint64)
    fingerprints(arrays.address(offsets), data, len(results), head, tail, arrays.address(results))
    return results


def of_strings(strings: pa.Array) -> Hashes:
    """Return FarmHash's Fingerprint64 of each string."""
    return of_ranges(arrays.offsets_of(strings), arrays.data_address(strings))


def of_numbers(numbers: Ints, salt: str) -> Hashes:
    """Hash each number with SplitMix64, from a start that the salt gives. Different numbers never collide."""
    start = np.uint64(int.from_bytes(hashlib.sha256(salt.encode()).digest()[:8], "little"))
    state: Hashes = numbers.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + start
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
    state ^= state >> np.uint64(31)
    return state
