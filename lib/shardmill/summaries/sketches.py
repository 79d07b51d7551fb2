"""Summaries of many values in a fixed space. They use no randomness, and each knows how wrong it can be."""

from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from math import ceil
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill import arrays
from shardmill.arrays import Ints
from shardmill.formats.base import Facts

SIZE = 1024  # how many values a sketch keeps

F = TypeVar("F", bound=Facts)


def merge_all(parts: Iterable[F]) -> F:
    """As a balanced tree, since error grows with the depth of merging. It holds one part for each level."""
    stack: list[F] = []
    for count, part in enumerate(parts, 1):
        while count % 2 == 0:
            part, count = stack.pop().merged(part), count // 2
        stack.append(part)
    return reduce(lambda later, earlier: earlier.merged(later), reversed(stack))


def _run_starts(ordered: NDArray[Any]) -> Ints:
    is_new = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_new[1:])
    return np.flatnonzero(is_new)


def distinct(values: NDArray[Any]) -> tuple[NDArray[Any], Ints]:
    """Each value once, in order, and how often it occurs."""
    if values.dtype.kind == "i" and len(values):
        low = values.min()
        if int(values.max()) - int(low) < len(values):  # counting beats sorting
            counts = np.bincount(values - low)
            seen = np.flatnonzero(counts)
            return seen + low, counts[seen]
    ordered = np.sort(values)
    starts = _run_starts(ordered)
    return ordered[starts], np.diff(starts, append=len(ordered))


def _total(values: NDArray[Any], counts: Ints) -> Fraction:
    # Huge doubles are scaled by a power of two, which is exact, so that their sum stays finite.
    scale = 2**64 if max(-float(values[0]), float(values[-1])) > 1e280 else 1
    terms = np.multiply(values if scale == 1 else values / float(scale), counts, dtype=np.float64)
    return Fraction(float(terms.sum())) * scale


@dataclass(frozen=True, slots=True)
class Spread:
    """How finite numbers are spread: some of them in order, each standing for `weights` of them."""

    points: NDArray[Any]
    weights: Ints
    count: int = 0
    total: Fraction = Fraction(0)
    low: Any = None
    high: Any = None
    error: int = 0  # the most by which the count of values below any number is off

    @classmethod
    def of(cls, values: NDArray[Any], counts: Ints) -> Self:
        """Takes what `distinct` gives."""
        if not len(values):
            return cls(values.copy(), counts.copy())
        points, weights, error = _thinned(values, counts)
        low, high = values[0].item(), values[-1].item()
        return cls(points, weights, int(counts.sum()), _total(values, counts), low, high, error)

    def merged(self, other: Self) -> Self:
        if not (self.count and other.count):
            return self if self.count else other
        points = np.concatenate([self.points, other.points])
        order = np.argsort(points, kind="stable")
        points, weights, error = _thinned(*_summed(points[order], np.concatenate([self.weights, other.weights])[order]))
        return type(self)(
            points,
            weights,
            self.count + other.count,
            self.total + other.total,
            min(self.low, other.low),
            max(self.high, other.high),
            self.error + other.error + error,
        )

    def quantiles(self, percents: Iterable[int]) -> NDArray[Any]:
        """For each share, the least value that so many values do not exceed."""
        ranks = [ceil(Fraction(percent * self.count, 100)) for percent in percents]
        return self.points[np.searchsorted(np.cumsum(self.weights), ranks)]

    def histogram(self, cuts: NDArray[Any]) -> Ints:
        """How many values lie below the first cut, from each cut to the next, and from the last on."""
        below = arrays.offsets_from(self.weights)[np.searchsorted(self.points, cuts)]
        return np.diff(below, prepend=0, append=self.count)


def _summed(ordered: NDArray[Any], weights: Ints) -> tuple[NDArray[Any], Ints]:
    starts = _run_starts(ordered)
    return ordered[starts], np.add.reduceat(weights, starts)


def _thinned(points: NDArray[Any], weights: Ints) -> tuple[NDArray[Any], Ints, int]:
    """Cuts the ranks into equal stretches, and lets the middle value of each stand for it."""
    if len(points) <= SIZE:
        return points.copy(), weights.copy(), 0  # a view would keep its whole batch alive
    ranks = np.cumsum(weights)
    edges = np.arange(SIZE + 1) * ranks[-1] // SIZE
    widths = np.diff(edges)
    middles = points[np.searchsorted(ranks, edges[:-1] + widths // 2, "right")]
    return *_summed(middles, widths), int(widths.max()) // 2


@dataclass(frozen=True, slots=True)
class Commonest:
    """The commonest values, as Misra and Gries count them: with too many, every count drops by the same."""

    values: pa.Array
    counts: Ints
    error: int  # the most by which a count is too low, which is under 1/SIZE of all the values

    @classmethod
    def of(cls, values: pa.Array, counts: Ints, error: int = 0) -> Self:
        """`values` are distinct."""
        # Sorting, as `partition` is slow where most counts are the same.
        drop = int(np.sort(counts)[-SIZE - 1]) if len(counts) > SIZE else 0
        kept = np.flatnonzero(counts > drop)
        return cls(values.take(arrays.from_numbers(kept)), counts[kept] - drop, error + drop)

    def merged(self, other: Self) -> Self:
        error = self.error + other.error
        if not (len(self.counts) and len(other.counts)):
            only = self if len(self.counts) else other
            return type(self)(only.values, only.counts, error)
        both = pa.concat_arrays([self.values, other.values]).dictionary_encode()
        counts = np.zeros(len(both.dictionary), np.int64)
        np.add.at(counts, arrays.numbers(both.indices, np.int32), np.concatenate([self.counts, other.counts]))
        return self.of(both.dictionary, counts, error)

    def top(self, most: int) -> tuple[pa.Array, Ints]:
        """Leaves out counts that the error could outweigh."""
        order = np.argsort(-self.counts, kind="stable")[:most]
        order = order[self.counts[order] > self.error]
        return self.values.take(arrays.from_numbers(order)), self.counts[order]
