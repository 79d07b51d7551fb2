"""Summarises each key's values in a fixed space. No sketch uses randomness, and each knows how wrong it can be."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from decimal import Context
from fractions import Fraction
from functools import reduce
from math import ceil, frexp
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardmill import arrays
from shardmill.arrays import Ints
from shardmill.arrays.plain import to_plain
from shardmill.arrays.sparse import SparseColumn, is_sparse
from shardmill.codec.features import Conversion
from shardmill.codec.flatten import Slots, flatten, flatten_steps
from shardmill.errors import in_column
from shardmill.formats.base import Facts
from shardmill.schema import types
from shardmill.schema.layout import Form, Kind, Leaf, Node, kind_of, lay_out
from shardmill.schema.model import Schema

SIZE = 1024  # how many values a sketch keeps

F = TypeVar("F", bound=Facts)


def merge_all(parts: Iterable[F]) -> F:
    """Merge the parts as a balanced tree, since error grows with the depth. It holds one part for each level."""
    stack: list[F] = []
    for count, part in enumerate(parts, 1):
        while count % 2 == 0:
            part, count = stack.pop().merged(part), count // 2
        stack.append(part)
    return reduce(lambda later, earlier: earlier.merged(later), reversed(stack))


def _new_value_starts(ordered: NDArray[Any]) -> Ints:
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
    starts = _new_value_starts(ordered)
    return ordered[starts], np.diff(starts, append=len(ordered))


def _sums_of(values: NDArray[Any], counts: Ints) -> tuple[Fraction, Fraction]:
    """The sum of sorted values, and of their squares. Only their distances from the median are ever rounded."""
    ranks = np.cumsum(counts)
    count, middle, scale = int(ranks[-1]), int(np.searchsorted(ranks, ranks[-1] / 2)), Fraction(1)
    if values.dtype.kind == "f":
        # Scaling by a power of two is exact, and keeps the squares within a double's range.
        exponent = frexp(max(-float(values[0]), float(values[-1])))[1]
        gaps, scale = np.ldexp(values.astype(np.float64, copy=False), -exponent), Fraction(2) ** exponent
        gaps -= gaps[middle]
    else:  # as unsigned numbers, in which even the widest gap fits
        bits = values.view(np.uint64)
        below, above = bits[middle] - bits[:middle], bits[middle:] - bits[middle]
        gaps = np.concatenate([-below.astype(np.float64), above.astype(np.float64)])
    median, weighted = Fraction(values[middle].item()), gaps * counts
    first, second = Fraction(float(weighted.sum())) * scale, Fraction(float((weighted * gaps).sum())) * scale**2
    return count * median + first, (count * median + 2 * first) * median + second


@dataclass(frozen=True, slots=True)
class Spread:
    """How finite numbers are spread: some of them in order, each standing for `weights` of them."""

    points: NDArray[Any]
    weights: Ints
    count: int = 0
    total: Fraction = Fraction(0)
    squares: Fraction = Fraction(0)
    low: Any = None
    high: Any = None
    error: int = 0  # the most by which the count of values below any number is off

    @classmethod
    def of(cls, values: NDArray[Any], counts: Ints) -> Self:
        """Sketch the sorted values and counts that `distinct` gives."""
        if not len(values):
            return cls(values.copy(), counts.copy())
        points, weights, error = _thinned(values, counts)
        low, high = values[0].item(), values[-1].item()
        return cls(points, weights, int(counts.sum()), *_sums_of(values, counts), low, high, error)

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
            self.squares + other.squares,
            min(self.low, other.low),
            max(self.high, other.high),
            self.error + other.error + error,
        )

    @property
    def deviation(self) -> float:
        """The standard deviation of the values themselves, which NumPy's `std` gives."""
        variance, digits = self.squares / self.count - (self.total / self.count) ** 2, Context(30)
        return float(digits.sqrt(digits.divide(max(variance.numerator, 0), variance.denominator)))

    def quantiles(self, percents: Iterable[int]) -> NDArray[Any]:
        """For each share, the least value that so many values do not exceed."""
        ranks = [ceil(Fraction(percent * self.count, 100)) for percent in percents]
        return self.points[np.searchsorted(np.cumsum(self.weights), ranks)]

    def histogram(self, cuts: NDArray[Any]) -> Ints:
        """How many values lie below the first cut, from each cut to the next, and from the last on."""
        below = arrays.offsets_from(self.weights)[np.searchsorted(self.points, cuts)]
        return np.diff(below, prepend=0, append=self.count)


def _summed(ordered: NDArray[Any], weights: Ints) -> tuple[NDArray[Any], Ints]:
    starts = _new_value_starts(ordered)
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
        """Sketch distinct values and their counts."""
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
        """Return the commonest values and their counts, without counts that the error could outweigh."""
        order = np.argsort(-self.counts, kind="stable")[:most]
        order = order[self.counts[order] > self.error]
        return self.values.take(arrays.from_numbers(order)), self.counts[order]


LONGEST_TALLIED = 256  # in bytes: keeping longer values would leave memory unbounded


class Key(NamedTuple):
    name: str
    type: pa.DataType  # of its values
    shape: tuple[int | None, ...]


@dataclass(slots=True)
class KeySummary:
    present: int = 0  # records
    count: int = 0  # values
    nulls: int = 0  # inside lists
    nan: int = 0
    infinite: int = 0
    bytes: int = 0
    values: Spread | None = None
    lengths: Spread | None = None
    byte_lengths: Spread | None = None
    tally: Commonest | None = None

    def merged(self, other: Self) -> Self:
        pairs = ((getattr(self, field.name), getattr(other, field.name)) for field in fields(self))
        both: list[Any] = [
            own + more if isinstance(own, int) else own.merged(more) if own and more else own or more
            for own, more in pairs
        ]
        return type(self)(*both)


class Summary(NamedTuple):
    records: int
    keys: list[KeySummary]

    def merged(self, other: "Summary") -> "Summary":
        keys = [own.merged(more) for own, more in zip(self.keys, other.keys, strict=True)]
        return Summary(self.records + other.records, keys)


class Summariser:
    def __init__(self, schema: Schema) -> None:
        self._schema, self._nodes = schema, lay_out(schema)
        self._conversions = {name: Conversion(name, feature) for name, feature in schema.features.items()}
        self.keys: list[Key] = []
        self._payers: dict[Leaf, int] = {}  # a companion's bytes go to the values before it
        for name, node in self._nodes.items():
            feature, holders = schema.features[name], set(_value_leaves(node))
            shapes = _shapes(types.plain(feature.value_type) if feature.encoding == "raw" else feature.stored_type)
            for leaf in node.leaves():
                if leaf in holders:
                    self.keys.append(Key(leaf.key, *next(shapes)))
                self._payers[leaf] = len(self.keys) - 1

    def summary(self, batch: pa.RecordBatch) -> Summary:
        """Summarise a batch of the table that the schema gives back."""
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        keys: list[KeySummary] = []
        for name, conversion in self._conversions.items():
            feature, given = conversion.feature, [columns[column] for column in conversion.columns]
            if is_sparse(given[0].type) and conversion.is_direct:  # a null adds to no figure
                given = [SparseColumn.of(given[0]).values]
            with in_column(name):
                stored = conversion.store(given)
            # The numbers in a raw tensor say more than its bytes do.
            keys += _summaries(to_plain(given[0]) if feature.encoding == "raw" else stored, None)
            node = self._nodes[name]
            for leaf, array in flatten_steps(node, stored) if feature.sequence else flatten(node, stored, None):
                is_whole_record = self._schema.record == "bytes"
                keys[self._payers[leaf]].bytes += (
                    arrays.content(array).size if is_whole_record else key_bytes(leaf, array)
                )
        return Summary(batch.num_rows, keys)

    def empty(self) -> Summary:
        columns = self._schema.to_arrow()
        return self.summary(arrays.make_batch([pa.nulls(0, field.type) for field in columns], columns, 0))


def _value_leaves(node: Node) -> Iterator[Leaf]:
    yield from filter(None, [node.values])
    for child in node.children:
        yield from _value_leaves(child)


def _shapes(type_: pa.DataType, outer: tuple[int | None, ...] = ()) -> Iterator[tuple[pa.DataType, Any]]:
    element, shape = types.axes(type_)
    if not element.num_fields:
        yield element, outer + shape
    for index in range(element.num_fields):
        yield from _shapes(element.field(index).type, outer + shape)


def _summaries(array: pa.Array, rows: Slots | None) -> Iterator[KeySummary]:
    if types.is_list(array.type):
        offsets, values = arrays.list_parts(array)
        inner = Slots(offsets[rows.offsets], rows.present) if rows else Slots(offsets, arrays.valid_mask(array))
        yield from _summaries(values, inner)
    elif array.type.num_fields:
        for child in array.flatten():
            yield from _summaries(child, rows)
    else:
        summary = _of_values(array)
        if rows:
            lengths = np.diff(rows.offsets) if rows.present is None else np.diff(rows.offsets)[rows.present]
            summary.present, summary.nulls = len(lengths), array.null_count
            summary.lengths = Spread.of(*distinct(lengths))
        yield summary


def _of_values(array: pa.Array) -> KeySummary:
    type_, count = array.type, len(array) - array.null_count
    summary = KeySummary(present=count, count=count)
    if type_ == pa.null() or isinstance(type_, pa.StructType):
        return summary
    if kind_of(type_) == Kind.BYTES:
        lengths = pc.binary_length(array)
        sizes = summary.byte_lengths = Spread.of(*distinct(_numbers(lengths)))
        is_long = sizes.count and sizes.high > LONGEST_TALLIED
        summary.tally = _tally(array.filter(pc.less_equal(lengths, LONGEST_TALLIED)) if is_long else array)
    elif pa.types.is_decimal(type_):
        low, high = (end.as_py() for end in pc.min_max(array).values())
        summary.values = replace(Spread.of(*distinct(_numbers(array.cast(pa.float64())))), low=low, high=high)
        summary.tally = _tally(array)
    else:
        numbers = _numbers(array)
        if numbers.dtype.kind == "f":
            if not (finite := np.isfinite(numbers)).all():
                summary.nan = int(np.count_nonzero(np.isnan(numbers)))
                numbers = numbers[finite]
                summary.infinite = count - summary.nan - len(numbers)
            numbers = numbers + 0  # which makes -0.0 and 0.0 one value
        values, counts = distinct(numbers)
        summary.values, summary.tally = Spread.of(values, counts), Commonest.of(arrays.from_numbers(values), counts)
    return summary


def _numbers(array: pa.Array) -> NDArray[Any]:
    """The values that are not null, as floats or as 64-bit integers."""
    array = array.cast(pa.int8()) if array.type == pa.bool_() else array
    type_, valid = array.type, arrays.valid_mask(array)
    kind = "f" if pa.types.is_floating(type_) else "u" if pa.types.is_unsigned_integer(type_) else "i"
    values = arrays.numbers(array, f"{kind}{type_.byte_width}")
    values = values if valid is None else values.compress(valid)
    return values if type_.byte_width == 8 else values.astype(np.float32 if kind == "f" else np.int64, copy=False)


def _tally(array: pa.Array) -> Commonest:
    encoded = array.dictionary_encode()
    return Commonest.of(encoded.dictionary, np.bincount(_numbers(encoded.indices)))


def _varint_sizes(values: NDArray[np.int64]) -> NDArray[np.uint8]:
    bits, sizes = values.view(np.uint64), np.ones(len(values), np.uint8)
    for shift in range(7, int(bits.max(initial=0)).bit_length(), 7):
        sizes += (bits >= 1 << shift).view(np.uint8)
    return sizes


def _field(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Add the bytes of a protobuf tag and length to each size."""
    return sizes + (_varint_sizes(sizes) + 1)


def _sums(sizes: NDArray[Any], offsets: arrays.Ints) -> arrays.Ints:
    return np.diff(arrays.offsets_from(sizes)[offsets])


def _unless_null(sizes: arrays.Ints, array: pa.Array) -> arrays.Ints:
    valid = arrays.valid_mask(array)
    return sizes if valid is None else sizes * valid


def _features(kind: Kind, cells: pa.Array, is_list: bool) -> arrays.Ints:
    """The size of each cell's Feature message."""
    offsets, values = arrays.list_parts(cells) if is_list else (None, cells)
    if kind == Kind.FLOAT:
        sizes = np.full(len(cells), 4) if offsets is None else 4 * np.diff(offsets)
    else:
        is_bytes = kind == Kind.BYTES
        each = _field(np.diff(arrays.offsets_of(values))) if is_bytes else _varint_sizes(arrays.numbers(values, "i8"))
        sizes = each.astype(np.int64, copy=False) if offsets is None else _sums(each, offsets)
    return _field(sizes if kind == Kind.BYTES else _field(sizes) * (sizes > 0))  # numbers are packed, if any


def key_bytes(leaf: Leaf, array: pa.Array) -> int:
    """Return the bytes that a leaf takes in the records. `array` is as `flatten` gives it."""
    if leaf.form == Form.STEPS:
        offsets, steps = arrays.list_parts(array)
        sizes = _sums(_field(_unless_null(_features(leaf.kind, steps, True), steps)), offsets)
    else:
        sizes = _features(leaf.kind, array, leaf.form == Form.LIST)
    entries = _field(_field(np.array([len(leaf.key.encode())])) + _field(sizes))
    return int(_unless_null(entries, array).sum())
