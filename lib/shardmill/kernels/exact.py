"""Predicts a double or a decimal from its float32, so that a companion need hold only the difference.

Stored data depends on every bit of this. It uses only correctly rounded operations on exact powers of ten.
"""

import numpy as np

from shardmill.kernels.compiler import inline, kernel
from shardmill.kernels.memory import bits_of, load64, load_float, store8, store64

_POWERS = np.array([float(10**exponent) for exponent in range(23)])
_LEAST_EXPONENT = -17
_DECADES = np.array([float(f"1e{exponent}") for exponent in range(_LEAST_EXPONENT, 29)])
_QUIET_NAN = 0x7FF8000000000000


@inline
def _predict(single: float) -> float:
    """Round to six significant digits if that gives the same float32, and otherwise return the float32 itself."""
    size = abs(single)
    if not 1e-17 <= size < 1e27:
        return single
    exponent = (((bits_of(size) >> 52) - 1023) * 1233) >> 12  # about log10(2): right, or one too low
    exponent += size >= _DECADES[exponent + 1 - _LEAST_EXPONENT]
    if exponent <= 5:
        rounded = np.rint(single * _POWERS[5 - exponent]) / _POWERS[5 - exponent]
    else:
        rounded = np.rint(single / _POWERS[exponent - 5]) * _POWERS[exponent - 5]
    return float(rounded) if np.float32(rounded) == np.float32(single) else single


@kernel
def xor_doubles(singles: int, given: int, result: int, count: int) -> None:
    """XOR with each prediction, which turns doubles into companions and back. A `given` of 0 stands for zeros."""
    for index in range(count):
        single = load_float(singles, index)
        predicted = bits_of(_predict(single)) if single == single else _QUIET_NAN
        store64(result, index, predicted ^ load64(given, index) if given else predicted)


@kernel
def xor_decimals(singles: int, given: int, result: int, count: int, words: int, scale: int, wild: int) -> None:
    """Do as `xor_doubles` for decimals of `words` int64 words. `wild` gets a 1 for each that has no prediction."""
    for index in range(count):
        number = _predict(load_float(singles, index))
        scaled = np.rint(number * _POWERS[scale]) if 0 <= scale <= 22 else np.nan
        is_tame = abs(scaled) < 2.0**62
        predicted = int(scaled) if is_tame else 0
        store8(wild, index, 0 if is_tame else 1)
        for word in range(index * words, (index + 1) * words):
            store64(result, word, predicted ^ load64(given, word))
            predicted >>= 63
