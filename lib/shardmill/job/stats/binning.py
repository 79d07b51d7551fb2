"""Where a histogram's bins lie."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardmill.job.stats.sketches import Spread

_MOST_BINS = 32
_SHARES = np.arange(_MOST_BINS) / _MOST_BINS


def edges(spread: Spread, *, may_bend: bool) -> tuple[Literal["linear", "log"], NDArray[Any]]:
    """The scale, and each bin's start followed by the end of the last."""
    dtype = spread.points.dtype
    is_float = dtype.kind == "f"
    number: Any = float if is_float else int  # a decimal's ends are Decimals
    low, high = number(spread.low), number(spread.high)
    first, lower, upper, last = spread.quantiles((1, 25, 75, 99)).tolist()
    is_short = not is_float and high - low < _MOST_BINS  # each integer has its own bin
    # Three quarters of the values would lie in the first two bars.
    is_log = may_bend and not is_short and low >= 0 and 0 <= upper - low < (last - low) / 16
    if first < last and not (is_short or is_log):  # a far tail would squeeze the rest, so the end bin takes it
        low, high = (first if first - low > last - first else low), (last if high - last > last - first else high)
    starts: Any
    if is_log:
        unit = max(lower - low or (last - low) / 1000, (high - low) / 1e12) if is_float else 1
        steps = np.expm1(_SHARES * np.log1p((high - low) / unit)) * unit if unit else np.zeros(1)
        starts = low + steps if is_float else [low + int(step) for step in steps]
    elif is_float:
        starts = np.clip(low * (1 - _SHARES) + high * _SHARES, low, high)
    else:
        starts = range(low, high + 1, (high - low) // _MOST_BINS + 1)
    return "log" if is_log else "linear", np.append(np.unique(np.array(starts, dtype)), np.array(high, dtype))
