"""Summaries as plain values that JSON can hold."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill import arrays
from shardmill.cells.spelling import to_text
from shardmill.errors import DataError
from shardmill.schema import types
from shardmill.summaries.keys import Key, KeySummary, Summary
from shardmill.summaries.sketches import Commonest, Spread

PERCENTS = (1, 5, 25, 50, 75, 95, 99)
_MOST_COMMON = 10
_SPREADS = ("values", "lengths", "byte_lengths")


def describe(keys: list[Key], whole: Summary, splits: Mapping[str, Summary]) -> list[dict[str, Any]]:
    features: list[dict[str, Any]] = [
        {"key": key.name, "type": types.spell(key.type), "shape": list(key.shape)} for key in keys
    ]
    axes = [_axes(key, summary) for key, summary in zip(keys, whole.keys, strict=True)]

    def figures(part: Summary) -> list[dict[str, Any]]:
        size = sum(summary.bytes for summary in part.keys)
        return [_figures(*each, part.records, size) for each in zip(keys, part.keys, axes, strict=True)]

    by_split = {name: figures(part) for name, part in splits.items()}
    for index, (feature, own) in enumerate(zip(features, figures(whole), strict=True)):
        feature |= own | {"splits": {name: each[index] for name, each in by_split.items()}}
    return features


def _figures(key: Key, summary: KeySummary, axes: Mapping[str, "_Axis"], records: int, size: int) -> dict[str, Any]:
    tally, finite = summary.tally, summary.count - summary.nan - summary.infinite
    return {
        "present": summary.present,
        "missing": records - summary.present,
        "count": summary.count,
        "nulls": summary.nulls,
        "nan": summary.nan,
        "infinite": summary.infinite,
        "bytes": summary.bytes,
        "byte_share": summary.bytes / max(size, 1),
        "distinct": len(tally.counts) if tally and tally.counts.sum() == finite else None,
        "commonest": _commonest(tally, key.type) if tally else [],
        "count_error": tally.error if tally else 0,
        **{name: axes[name].describe(getattr(summary, name)) if name in axes else None for name in _SPREADS},
    }


def _commonest(tally: Commonest, type_: pa.DataType) -> list[dict[str, Any]]:
    values, counts = tally.top(_MOST_COMMON)
    is_numbers = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    shown = _spelt(values.to_numpy(), type_) if is_numbers else _shown(values)
    return [{"value": value, "count": count} for value, count in zip(shown, counts.tolist(), strict=True)]


def _axes(key: Key, whole: KeySummary) -> dict[str, "_Axis"]:
    return {
        name: _Axis(spread, key.type if name == "values" else pa.int64())
        for name in _SPREADS
        if (spread := getattr(whole, name)) and spread.count
    }


class _Axis:
    """The bins that a key's splits share."""

    def __init__(self, whole: Spread, type_: pa.DataType) -> None:
        self._type = type_
        self._scale, self._edges = edges(whole, may_bend=not _is_moment(type_))
        self._shown_edges = _spelt(self._edges, type_)

    def describe(self, spread: Spread) -> dict[str, Any] | None:
        if not spread.count:
            return None
        type_, dtype = self._type, spread.points.dtype
        ends = [spread.low, spread.high]
        low, high = (
            _shown(pa.array(ends, type_)) if pa.types.is_decimal(type_) else _spelt(np.array(ends, dtype), type_)
        )
        counts = spread.histogram(self._edges[1:-1])
        mean = min(max(spread.total / spread.count, Fraction(spread.low)), Fraction(spread.high))
        return {
            "min": low,
            "max": high,
            "mean": _spelt(np.array([round(mean)]), type_)[0] if _is_moment(type_) else float(mean),
            "quantiles": dict(zip(map(str, PERCENTS), _spelt(spread.quantiles(PERCENTS), type_), strict=True)),
            "rank_error": spread.error / spread.count,
            "histogram": {"scale": self._scale, "edges": self._shown_edges, "counts": counts.tolist()},
        }


def _is_moment(type_: pa.DataType) -> bool:
    return bool(pa.types.is_temporal(type_) and not pa.types.is_duration(type_))


def _spelt(numbers: NDArray[Any], type_: pa.DataType) -> list[Any]:
    """A sketch's numbers as values of the type that they stand for."""
    if _is_moment(type_):
        return _shown(arrays.from_numbers(numbers.astype(f"i{type_.byte_width}"), type_=type_))
    if numbers.dtype == np.float32:  # 5.1, where widening gives 5.099999904632568
        return [float(str(number)) for number in numbers]
    return list((numbers.astype(bool) if type_ == pa.bool_() else numbers).tolist())


def _shown(values: pa.Array) -> list[Any]:
    try:
        return list(to_text(values).to_pylist())
    except DataError:  # a date that text cannot spell stays a count of its unit
        return [values[0].value] if len(values) == 1 else [_shown(values[at : at + 1])[0] for at in range(len(values))]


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
