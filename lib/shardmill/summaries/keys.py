"""A batch as one summary for each key that holds values."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardmill import arrays
from shardmill.arrays.plain import to_plain
from shardmill.codec.features import Conversion
from shardmill.codec.flatten import Slots, flatten, flatten_steps
from shardmill.errors import in_column
from shardmill.schema import types
from shardmill.schema.layout import Form, Kind, Leaf, Node, kind_of, lay_out
from shardmill.schema.model import Schema
from shardmill.summaries.sketches import Commonest, Spread, distinct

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
        both: list[Any] = [own + more if isinstance(own, int) else own and own.merged(more) for own, more in pairs]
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
        """`batch` is the table that the schema gives back."""
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        keys: list[KeySummary] = []
        for name, conversion in self._conversions.items():
            feature, given = conversion.feature, [columns[column] for column in conversion.columns]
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
    """With a tag and a length before each."""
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
    """`array` is the leaf's, as `flatten` gives it."""
    if leaf.form == Form.STEPS:
        offsets, steps = arrays.list_parts(array)
        sizes = _sums(_field(_unless_null(_features(leaf.kind, steps, True), steps)), offsets)
    else:
        sizes = _features(leaf.kind, array, leaf.form == Form.LIST)
    entries = _field(_field(np.array([len(leaf.key.encode())])) + _field(sizes))
    return int(_unless_null(entries, array).sum())
