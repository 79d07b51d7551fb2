"""Converts Python's lists of numbers to an Arrow array in one pass, where Arrow would visit each number twice."""

from typing import Any

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.kernels.python_lists import read_lists

_LONG_LIST = 16


def number_lists(values: Any) -> pa.Array | None:
    """Convert long lists of only ints or only floats, such as token ids. Return None for anything else."""
    first: Any = values[0] if type(values) is list and values else None
    number_type = type(first[0]) if type(first) is list and len(first) >= _LONG_LIST else None
    if number_type not in (int, float) or set(map(type, values)) != {list}:
        return None
    offsets, overflow = arrays.offsets_from(np.array(list(map(len, values)))), np.zeros(1, np.int32)
    out = arrays.allocate(offsets[-1], np.float64 if number_type is float else np.int64)
    memory = arrays.address(out), len(out), arrays.address(overflow)
    if read_lists(id(values), id(list), id(number_type), int(number_type is float), *memory) != len(out):
        return None
    numbers = arrays.from_numbers(out)
    return arrays.make_list(pa.list_(numbers.type), offsets, numbers)
