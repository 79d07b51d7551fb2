"""Flattens a feature's array into the leaves that the kernel writes, and assembles decoded leaves again.

A leaf's array holds int64, float32 or bytes: one value a row, a list a row, or a list of lists for a
feature list. A null row leaves the key out.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardmill import arrays
from shardmill.arrays import Ints, Mask
from shardmill.arrays.refusals import checked
from shardmill.arrays.text import first_not_utf8
from shardmill.cells.casting import cast
from shardmill.errors import DataError
from shardmill.kernels.exact import xor_decimals, xor_doubles
from shardmill.schema import types
from shardmill.schema.layout import Kind, Leaf, Node

Leaves = Iterator[tuple[Leaf, pa.Array]]

# Types that the kernel takes as they are.
WIRE_TYPES = frozenset(
    type_.id for type_ in (pa.int64(), pa.float32(), pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
)
_DOUBLE = pa.float64()
_MISFIT = "Check the feature's type and shape against the records."


class Slots(NamedTuple):
    """Which of a nested node's values belong to each row, and which rows are present."""

    offsets: Ints
    present: Mask | None

    def of(self, values: pa.Array) -> pa.Array:
        return arrays.make_list(pa.large_list(values.type), self.offsets, values, self.present)


def flatten_steps(node: Node, array: pa.Array) -> Leaves:
    offsets, steps = arrays.list_parts(array)
    if steps.type != node.type:
        steps = arrays.make_list(node.type, np.arange(len(steps) + 1), steps)
    for leaf, cells in flatten(node, steps, None):
        present = arrays.valid_mask(array)
        if leaf.is_companion and (needed := arrays.valid_mask(cells)) is not None:
            present = _any_in_rows(needed, offsets)
        yield leaf, Slots(offsets, present).of(cells)


def flatten(node: Node, array: pa.Array, rows: Slots | None) -> Leaves:
    if node.values:
        yield from _scalars(node, node.values, array, rows)
    elif types.is_list(node.type):
        yield from _list(node, array, rows)
    else:
        fields = array.flatten()
        for child, values in zip(node.children, fields, strict=True):
            yield from flatten(child, values, rows)
        if node.present and all(values.null_count for values in fields):
            hollow = np.ones(len(array), bool) if (valid := arrays.valid_mask(array)) is None else valid
            for values in fields:
                hollow = hollow & ~arrays.valid_mask(values)  # type: ignore[operator]
            yield from _companion(node.present, hollow.astype(np.int64), None)
    if node.nulls and (valid := arrays.valid_mask(array)) is not None:
        yield from _companion(node.nulls, (~valid).astype(np.int64), rows)


def _list(node: Node, array: pa.Array, rows: Slots | None) -> Leaves:
    offsets, values = arrays.list_parts(array)
    valid = arrays.valid_mask(array)
    if rows is None:
        inner = Slots(offsets, valid)
    elif node.lengths:
        inner = Slots(offsets[rows.offsets], rows.present)
    else:  # a null keeps its places, so that the shape holds
        size = node.type.list_size
        values = values if valid is None else arrays.spread(values, np.repeat(valid, size))
        inner = Slots(rows.offsets * size, rows.present)
    yield from flatten(node.children[0], values, inner)
    if rows and node.lengths:
        yield node.lengths, rows.of(arrays.from_numbers(np.diff(offsets)))


def _scalars(node: Node, leaf: Leaf, array: pa.Array, rows: Slots | None) -> Leaves:
    values = _wire_values(array, leaf.kind)
    if rows and values.null_count:
        width = node.type.byte_width if pa.types.is_fixed_size_binary(node.type) else 0
        values = values.fill_null({Kind.INT64: 0, Kind.FLOAT: np.nan, Kind.BYTES: "\0" * width}[leaf.kind])
    yield leaf, rows.of(values) if rows else values
    if node.rest:
        rest = _rest(array, arrays.numbers(values, np.float32), rows)
        yield from _companion(node.rest, *rest)


def _wire_values(array: pa.Array, kind: Kind) -> pa.Array:
    type_ = array.type
    if type_.id in WIRE_TYPES:
        return array
    if kind == Kind.BYTES:
        return array.cast(pa.large_binary())
    if kind == Kind.FLOAT:
        return (array.cast(pa.float64()) if pa.types.is_decimal(type_) else array).cast(pa.float32())
    if isinstance(type_, pa.StructType):  # one with no fields
        return arrays.from_numbers(np.zeros(len(array), np.int64), arrays.valid_mask(array))
    if type_ == pa.uint64() or pa.types.is_temporal(type_):
        array = array.view(pa.int64() if type_.bit_width == 64 else pa.int32())
    return array.cast(pa.int64())


def _rest(array: pa.Array, singles: NDArray[np.float32], rows: Slots | None) -> tuple[Ints, Slots | None, Any]:
    """Return what the float32s lack, how it divides into rows, and a mask of where a reader needs it."""
    count, words = len(array), array.type.byte_width // 8
    given, rest = arrays.numbers(array, np.int64, words), arrays.allocate(count * words, np.int64)
    places = arrays.address(singles), arrays.address(given), arrays.address(rest)
    if array.type == _DOUBLE:
        xor_doubles(*places, count)
        needed = rest != 0
    else:
        wild = np.empty(count, bool)
        xor_decimals(*places, count, words, array.type.scale, arrays.address(wild))
        needed = (rest != 0) | np.repeat(wild, words)
        rows = Slots((rows.offsets if rows else np.arange(count + 1)) * words, None)
    if (valid := arrays.valid_mask(array)) is not None:
        valid = np.repeat(valid, words)
        rest *= valid
        needed &= valid
    return rest, rows, needed


def _companion(leaf: Leaf, values: Ints, rows: Slots | None, needed: Mask | None = None) -> Leaves:
    """Yield a companion with a value for each slot, which is null in the rows that need none."""
    needed = values != 0 if needed is None else needed
    if not needed.any():
        return
    if rows is None:
        yield leaf, arrays.from_numbers(values, needed)
    else:
        yield leaf, Slots(rows.offsets, _any_in_rows(needed, rows.offsets)).of(arrays.from_numbers(values))


def _any_in_rows(flags: Mask, offsets: Ints) -> Mask:
    filled = offsets[1:] > offsets[:-1]
    result = np.zeros(len(filled), bool)
    result[filled] = np.logical_or.reduceat(flags, offsets[:-1][filled])
    return result


def _slots_and_values(lists: pa.Array) -> tuple[Slots, pa.Array]:
    """Split a decoded list array, relying on its offsets to start at 0 and its null lists to be empty."""
    return Slots(arrays.offsets_of(lists), arrays.valid_mask(lists)), lists.values


class Assembler:
    """Undoes `flatten`. The leaves come from untrusted records, so every length is checked."""

    def __init__(self, leaves: Mapping[Leaf, pa.Array], marked: Mask) -> None:
        self._leaves = leaves
        self._marked = marked  # the rows that Shardmill wrote
        self._are_all_ours = bool(marked.all())

    def steps(self, node: Node, type_: pa.DataType) -> pa.Array:
        parts = {leaf: _slots_and_values(self._leaves[leaf]) for leaf in node.leaves_read()}
        rows = _widest([own for leaf, (own, _) in parts.items() if not leaf.is_companion])
        counts = np.diff(rows.offsets)
        cells = {}
        for leaf, (own, steps) in parts.items():
            own_counts = np.diff(own.offsets)
            omitted = (own_counts == 0) & (leaf.is_companion or (own.present is not None and ~own.present))
            arrays.refuse((own_counts != counts) & ~omitted, f"{leaf.key!r} has another number of steps", _MISFIT)
            cells[leaf] = steps if len(steps) == rows.offsets[-1] else arrays.spread(steps, np.repeat(~omitted, counts))
        with arrays.inside_lists(rows.offsets):
            steps = Assembler(cells, np.repeat(self._marked, counts)).feature(node)
        if steps.type != type_.value_type:
            steps = steps.values
        return _outer_list(type_, rows, steps)

    def feature(self, node: Node) -> pa.Array:
        """Assemble the array of a node that is not inside a list, and so has one value for each row."""
        if node.values:
            return self._scalars(node, self._leaves[node.values], None)
        if types.is_list(node.type):
            return _outer_list(node.type, *self._repeated(node.children[0]))
        fields = [self.feature(child) for child in node.children]
        marks = [self._leaves[leaf] for leaf in (node.present, node.bare) if leaf]
        masks = [arrays.valid_mask(array) for array in (*fields, *marks)]
        valid = None if any(mask is None for mask in masks) else np.logical_or.reduce(masks)  # type: ignore[arg-type]
        return arrays.make_struct(node.type, fields, len(self._marked), valid)

    def _repeated(self, node: Node) -> tuple[Slots, pa.Array]:
        if node.values:
            rows, values = _slots_and_values(self._leaves[node.values])
            array = self._scalars(node, values, rows)
        elif types.is_list(node.type):
            rows, array = self._inner_lists(node)
        else:
            parts = [self._repeated(child) for child in node.children]
            bare = [_slots_and_values(self._leaves[node.bare])] if node.bare else []
            rows = _widest([own for own, _ in parts + bare])
            fields = [_padded(*part, rows, child) for part, child in zip(parts, node.children, strict=True)]
            array = pa.Array.from_buffers(node.type, len(fields[0]), [None], children=fields)
        nulls = self._companion(node.nulls, rows)
        if nulls is not None and node.nullable:
            array = arrays.with_valid(array, np.frombuffer(nulls, np.int64, len(array)) == 0)
        return rows, array

    def _inner_lists(self, node: Node) -> tuple[Slots, pa.Array]:
        inner, values = self._repeated(node.children[0])
        if node.lengths is None:
            size, counts = node.type.list_size, np.diff(inner.offsets)
            arrays.refuse(counts % size != 0, lambda row: f"its {counts[row]} values do not fill the shape", _MISFIT)
            array = pa.Array.from_buffers(node.type, len(values) // size, [None], children=[values])
            return Slots(inner.offsets // size, inner.present), array
        rows, stored = _slots_and_values(self._leaves[node.lengths])
        lengths = arrays.numbers(stored, np.int64)
        cause = f"the row lengths in {node.lengths.key!r} do not add up to its values"
        with arrays.inside_lists(rows.offsets):
            arrays.refuse((lengths < 0) | (lengths > len(values)), cause, _MISFIT)
        offsets = arrays.offsets_from(lengths)
        arrays.refuse((offsets[rows.offsets] != inner.offsets)[1:], cause, _MISFIT)
        with arrays.inside_lists(rows.offsets):
            return rows, arrays.make_list(node.type, offsets, values)

    def _companion(self, leaf: Leaf | None, rows: Slots | None) -> pa.Buffer | None:
        """Return a companion's int64 for each slot, zero where its key is absent, or None if no row has it."""
        stored = self._leaves[leaf] if leaf else None
        if leaf is None or stored is None or stored.null_count == len(stored):
            return None
        if rows is None:
            return stored.buffers()[1]
        own, values = _slots_and_values(stored)
        counts = np.diff(rows.offsets)
        expected = counts if own.present is None else counts * own.present
        arrays.refuse(np.diff(own.offsets) != expected, f"{leaf.key!r} has another length than its feature", _MISFIT)
        if len(values) == rows.offsets[-1]:
            return pa.py_buffer(arrays.numbers(values, np.int64))
        dense = np.zeros(rows.offsets[-1], np.int64)
        filled = np.flatnonzero(expected)
        shifts = np.repeat(rows.offsets[filled] - own.offsets[filled], counts[filled])
        dense[np.arange(len(values)) + shifts] = arrays.numbers(values, np.int64)
        return pa.py_buffer(dense)

    def _scalars(self, node: Node, values: pa.Array, rows: Slots | None) -> pa.Array:
        if values.type == node.type:
            return values
        if node.rest:
            return self._exact(node, values, rows)
        with arrays.inside_lists(rows.offsets if rows else None):
            return _from_wire(values, node)

    def _exact(self, node: Node, singles: pa.Array, rows: Slots | None) -> pa.Array:
        """Restore doubles or decimals: by prediction and companion in rows that we wrote, and by a cast in others."""
        type_, count = node.type, len(singles)
        words = type_.byte_width // 8
        is_double = type_ == _DOUBLE
        slots = rows if is_double else Slots((rows.offsets if rows else np.arange(count + 1)) * words, None)
        rest, result = self._companion(node.rest, slots), pa.allocate_buffer(8 * count * words)
        bitmap, source = singles.buffers()
        if is_double:
            xor_doubles(source.address, 0 if rest is None else rest.address, result.address, count)
        else:
            rest, wild = pa.py_buffer(bytes(result.size)) if rest is None else rest, pa.allocate_buffer(count)
            xor_decimals(source.address, rest.address, result.address, count, words, type_.scale, wild.address)
        array = pa.Array.from_buffers(type_, count, [bitmap, result])
        if is_double and self._are_all_ours:
            return array
        ours = self._marked | self._leaves[node.rest].is_valid().to_numpy(False)  # type: ignore[index]
        with arrays.inside_lists(rows.offsets if rows else None):
            if not ours.all():
                foreign = arrays.from_numbers(np.repeat(~ours, np.diff(rows.offsets)) if rows else ~ours)
                theirs = pc.if_else(foreign, singles, None)
                if rows and not is_double:  # a NaN among decimals is the placeholder of a null
                    theirs = pc.if_else(pc.is_nan(theirs), None, theirs)
                array = pc.if_else(foreign, cast(theirs, type_), array)
            return array if is_double else checked(_validated, array, type_, _MISFIT)


def _widest(parts: list[Slots]) -> Slots:
    """The slots of a struct, given those of its fields. Records from before a field was added lack its keys."""
    first = parts[0]
    if first.present is None or all(np.array_equal(part.present, first.present) for part in parts[1:]):  # type: ignore[arg-type]
        return first
    counts = np.maximum.reduce([np.diff(part.offsets) for part in parts])
    masks = [part.present for part in parts if part.present is not None]
    return Slots(arrays.offsets_from(counts), np.logical_or.reduce(masks) if len(masks) == len(parts) else None)


def _padded(own: Slots, values: pa.Array, rows: Slots, node: Node) -> pa.Array:
    """A field's values, with nulls for the rows that lack its keys."""
    if np.array_equal(own.offsets, rows.offsets):
        return values
    counts = np.diff(rows.offsets)
    present = np.ones(len(counts), bool) if own.present is None or not node.nullable else own.present
    arrays.refuse(np.diff(own.offsets) != counts * present, "its fields differ in length", _MISFIT)
    return arrays.spread(values, np.repeat(present, counts))


def _outer_list(type_: pa.DataType, rows: Slots, values: pa.Array) -> pa.Array:
    present = rows.present
    if types.list_size(type_):  # other writers spell null as an empty list
        present = np.diff(rows.offsets) > 0
    return arrays.make_list(type_, rows.offsets, values, present)


def _validated(array: pa.Array) -> pa.Array:
    array.validate(full=True)
    return array


def _from_wire(values: pa.Array, node: Node) -> pa.Array:
    type_ = node.type
    if types.is_text(type_):
        if (row := first_not_utf8(values)) >= 0:
            raise DataError(f"{arrays.shown(values, row)} is not UTF-8 text", "Declare it as binary.", row=row)
        text = values.view(pa.string())
        return text if type_ == text.type else text.cast(type_)
    if isinstance(type_, pa.StructType):
        return arrays.make_struct(type_, [], len(values), arrays.valid_mask(values))
    if node.repeated and type_ == pa.null():
        return pa.nulls(len(values))
    if type_ == pa.uint64():
        return values.view(type_)
    if pa.types.is_temporal(type_):
        stored = cast(values, pa.int64() if type_.bit_width == 64 else pa.int32()).view(type_)
        return checked(_validated, stored, type_, _MISFIT) if pa.types.is_time(type_) else stored
    if type_ == pa.null():
        arrays.refuse(
            values.is_valid().to_numpy(False), "it holds a value, but its type is null", "Declare its real type."
        )
    return cast(values, type_)
