"""Parses JSON text into plain arrays, without loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TypeVar, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill import arrays
from shardmill.arrays import Ints, Mask
from shardmill.cells import spelling
from shardmill.cells.json_entries import Entries
from shardmill.cells.json_facts import KIND_NAMES, named
from shardmill.cells.spelling import TEXT
from shardmill.errors import BatchTooLongError, DataError, refuse_any
from shardmill.kernels import json_members, json_rows, json_tape
from shardmill.kernels.json_tape import ARRAY, BOOL, NULL, NUMBER, OBJECT, STRING
from shardmill.schema import habits, types

Found = TypeVar("Found")

_MOST_CELLS, _KEY_NODES, _MANY_PARTS = 1 << 24, 16, 32
_FAULTS = {
    json_tape.SYNTAX: "it is not valid JSON",
    json_tape.BAD_ESCAPE: "it has an escape that stands for no character",
    json_tape.TOO_DEEP: f"it nests more than {json_tape.MOST_DEPTH} deep",
}


class Values:
    """Takes values from a stream of JSON, buffer by buffer, and puts each on a line."""

    ONE, ITEMS, SERIES = json_rows.ONE, json_rows.ITEMS, json_rows.SERIES

    def __init__(self, wanted: int) -> None:
        self._wanted, self._state = wanted, np.zeros(len(json_rows.FIELDS), np.int64)
        self.is_done = self.is_broken = False

    @property
    def may_end(self) -> bool:
        return self._wanted == self.SERIES and bool(self._state[json_rows.PHASE] <= json_rows.AFTER_VALUE)

    def take(self, data: memoryview) -> tuple[int, memoryview]:
        """Return how many of the bytes were read, and the lines that they gave, of which the last may be open."""
        source, out = pa.py_buffer(data), arrays.allocate(2 * len(data) + 1, np.uint8)
        places = arrays.address(out), arrays.address(self._state)
        status, count, size = json_rows.take_values(source.address, source.size, *places, self._wanted)
        self.is_done, self.is_broken = status == json_rows.DONE, status == json_rows.BROKEN
        return count, out[:size].data


def _kept(find: Callable[["Documents", Ints], Found]) -> Callable[["Documents", Ints], Found]:
    """Keep what a method finds for some nodes, as a survey and the conversion of the same rows both ask for it."""

    def recalled(documents: "Documents", nodes: Ints) -> Found:
        key = find.__name__, len(nodes), nodes[:_KEY_NODES].tobytes()
        known = documents.known.get(key)
        if known is None or not (known[0] is nodes or np.array_equal(known[0], nodes)):
            known = documents.known[key] = nodes, find(documents, nodes)
        return cast(Found, known[1])

    return recalled


class Documents:
    """The JSON documents parsed from an array of strings. A node is an index into the tape; -1 is a missing value."""

    def __init__(self, strings: pa.Array) -> None:
        self._strings = strings
        self.known: dict[object, tuple[Ints, object]] = {}
        self.roots: Ints = np.empty(len(strings), np.int64)
        self.kinds, self._afters, self._texts = self._parse(0)

    def _parse(self, spans: int) -> tuple[NDArray[np.uint8], NDArray[np.int32], pa.Array]:
        strings = self._strings
        offsets = arrays.offsets_of(strings)
        size = int(offsets[-1] - offsets[0])
        room = size // 2 + len(strings) + json_tape.MOST_DEPTH + 2
        kinds, afters = arrays.allocate(room, np.uint8), arrays.allocate(room, np.int32)
        text_offsets, text = (
            arrays.allocate(2 * room + 1, np.int64),
            arrays.allocate(8 + size + json_tape.SLACK, np.uint8),
        )
        text_offsets[0] = 8  # as the table of keys reads the word that ends with a key
        tape = np.array([*map(arrays.address, (kinds, afters, text_offsets, text)), spans, 0])
        at = arrays.address
        buffers = offsets, tape, self.roots, kinds, afters, text_offsets, text  # `faults` keeps them alive

        def faults() -> Iterator[DataError]:
            first = 0
            addresses = arrays.data_address(strings), at(buffers[0]), at(buffers[1]), at(buffers[2])
            while True:
                status, row, offset = json_tape.read_documents(*addresses, first, len(strings))
                if not status:
                    return
                near = strings[row].as_buffer()[offset : offset + 20].to_pybytes().decode(errors="replace")
                yield DataError(
                    f"{_FAULTS[status]}, {f'from {near!r} on' if near else 'as it ends too soon'}",
                    "Mend it. Each line or cell must hold one whole JSON value.",
                    row=row,
                )
                first = row + 1

        refuse_any(faults())
        count = int(tape[json_tape.COUNT])
        kinds[count] = NULL  # so that node -1, a missing value, reads as null
        return kinds[: count + 1], afters[:count], arrays.make_strings(TEXT, text_offsets[: 2 * count + 1], text)

    @cached_property
    def _spans(self) -> Ints:
        """Where each node starts and ends in the source. Few inputs need this, so it takes a second parse."""
        spans = np.zeros((len(self.kinds), 2), np.int64)
        self._parse(arrays.address(spans))
        return spans - arrays.data_address(self._strings)

    def _source(self, nodes: Ints, valid: Mask) -> pa.Array:
        """The JSON text of some nodes, which are in the order of the documents."""
        if not valid.any():
            return pa.nulls(len(nodes), TEXT)
        with_gaps = arrays.make_strings(TEXT, self._spans[nodes[valid]].ravel(), self._strings.buffers()[2])
        return with_gaps.take(arrays.from_numbers(2 * np.cumsum(valid) - 2, valid))

    def row(self, node: int) -> int:
        rows, roots = self.filled
        return int(rows[np.searchsorted(roots, node, "right") - 1])

    @cached_property
    def filled(self) -> tuple[Ints, Ints]:
        """The rows that are not blank, and their roots."""
        rows = np.flatnonzero(self.roots >= 0)
        return rows, self.roots[rows]

    def _are_many(self, are_there: Mask) -> bool:
        """Whether so many nodes may take room for the whole tape, which spares a pass to measure them."""
        return _MANY_PARTS * int(np.count_nonzero(are_there)) > len(self.kinds)

    def kinds_of(self, nodes: Ints) -> tuple[NDArray[np.uint8], int]:
        """Each node's kind, and a bit for each kind that is among them."""
        nodes, kinds, at = np.ascontiguousarray(nodes, np.int64), np.empty(len(nodes), np.uint8), arrays.address
        return kinds, json_members.gather_kinds(at(self.kinds), at(nodes), len(nodes), at(kinds))

    def text(self, nodes: Ints, valid: Mask | None = None, *, of_key: bool = False) -> pa.Array:
        if valid is not None and not valid.all():
            return arrays.with_valid(self.text(np.where(valid, nodes, -1), of_key=of_key), valid)
        return self._gathered(nodes, of_key=True) if of_key else self._values(nodes)

    @_kept
    def _values(self, nodes: Ints) -> pa.Array:
        return self._gathered(nodes, of_key=False)

    def _gathered(self, nodes: Ints, *, of_key: bool) -> pa.Array:
        nodes, (_, text_offsets, text) = np.ascontiguousarray(nodes, np.int64), self._texts.buffers()
        offsets, at = np.zeros(len(nodes) + 1, np.int32), arrays.address
        source = text_offsets.address, text.address, int(of_key), at(nodes), len(nodes), at(offsets)
        is_large = self._are_many(nodes >= 0)
        data = pa.allocate_buffer((text.size if is_large else json_members.gather_texts(*source, 0)) + json_tape.SLACK)
        size = json_members.gather_texts(*source, data.address)
        return pa.Array.from_buffers(pa.string(), len(nodes), [None, pa.py_buffer(offsets), data[:size]])

    @_kept
    def children(self, nodes: Ints) -> tuple[Ints, Ints]:
        nodes, offsets = np.ascontiguousarray(nodes, np.int64), np.zeros(len(nodes) + 1, np.int64)
        most = len(self.kinds)
        if not self._are_many(is_there := nodes >= 0):
            most = int((self._afters[nodes[is_there]] - nodes[is_there]).sum())
        children, at = arrays.allocate(most + 1, np.int64), arrays.address
        json_members.list_children(at(nodes), len(nodes), at(self._afters), at(offsets), at(children))
        return offsets, children[: offsets[-1]]

    @_kept
    def entries(self, nodes: Ints) -> "Entries":
        (offsets, children), at = self.children(nodes), arrays.address
        objects, codes = (at(offsets), len(nodes), at(children)), np.empty(len(children), np.int32)
        texts = self._texts.buffers()[1].address, arrays.data_address(self._texts)
        count, size = -1, 1 << 6
        while count < 0:
            slots, rows = np.zeros(size := 16 * size, np.int64), np.empty((size // 2 + 1, 3), np.int64)
            count = json_members.number_keys(*objects, *texts, at(slots), size - 1, at(rows), at(codes))
        bounds, places = np.zeros((2, count + 1), np.int64)
        owners, by_key = arrays.allocate(2 * len(children), np.int64).reshape(2, len(children))
        repeat = json_members.sort_by_key(*objects, at(codes), count, at(bounds), at(places), at(owners), at(by_key))
        keys, twice = self.text(by_key[bounds[:-1]], of_key=True), None
        if repeat >= 0:
            twice = keys[codes[repeat]].as_py(), int(np.searchsorted(offsets, repeat, "right")) - 1
        return Entries(keys, children, bounds, owners, by_key, twice)

    def members(self, nodes: Ints, wanted: list[str]) -> list[Ints]:
        """Return, for each wanted key, the node of its value in each of the objects."""
        self._expect(nodes, (OBJECT,), "an object")
        if len(nodes) * len(wanted) > max(_MOST_CELLS, 16 * len(self.kinds)):
            raise BatchTooLongError("its objects leave too many of their fields out", "Declare it as a map.")
        entries = self.entries(nodes)
        entries.refuse_repeats()

        def values(key: str) -> Ints:
            owners, children = entries.of(entries.places[key]) if key in entries.places else (nodes[:0], nodes[:0])
            if len(owners) == len(nodes):
                return children
            every = np.full(len(nodes), -1)
            every[owners] = children
            return every

        return list(map(values, wanted))

    def expect_objects(self, remedy: str) -> None:
        kinds = self.kinds[self.roots]
        arrays.refuse(
            (kinds != OBJECT) & (self.roots >= 0),
            lambda row: f"it holds {KIND_NAMES[kinds[row]]}, not an object",
            remedy,
        )

    def _expect(self, nodes: Ints, allowed: tuple[int, ...], wanted: str) -> NDArray[np.uint8]:
        """Return the nodes' kinds, if each is null or allowed."""
        kinds, seen = self.kinds_of(nodes)
        if seen & ~sum(1 << kind for kind in (NULL, *allowed)):
            arrays.refuse(
                ~np.isin(kinds, (NULL, *allowed)),
                lambda row: f"it holds {KIND_NAMES[kinds[row]]} where {wanted} belongs",
                "Mend the value, or the feature's type and shape.",
            )
        return kinds

    def array(self, nodes: Ints, declared: pa.DataType, format: str | None = None, inside: str = "") -> pa.Array:
        """Return the nodes' values as an array of the declared type's plain form. `inside` is their path."""
        declared, type_ = types.outer(declared), types.plain(declared)
        if not (types.is_json(declared) or isinstance(type_, pa.StructType) or types.is_list(type_)):
            with _at(inside):
                return self._scalars(nodes, type_, format)
        kinds, seen = self.kinds_of(nodes)
        valid = kinds != NULL
        if types.is_json(declared):
            return self._source(nodes, valid).cast(type_)
        if isinstance(type_, pa.StructType):
            with _at(inside):
                members = self.members(nodes, type_.names)
            pairs = zip(members, declared, strict=True)
            fields = [self.array(values, each.type, None, f"{inside}.{each.name}") for values, each in pairs]
            return arrays.make_struct(type_, fields, len(nodes), valid)
        item, own = type_.value_type, declared.field(0).type
        is_object = isinstance(item, pa.StructType) and item.names == ["key", "value"] and seen >> OBJECT & 1
        with _at(inside):
            self._expect(nodes, (OBJECT if is_object else ARRAY,), "an object" if is_object else "an array")
        offsets, children = self.children(nodes)
        with arrays.inside_lists(offsets):
            if is_object:
                keys = spelling.from_text(self.text(children, of_key=True), item[0].type)
                values = self.array(children, types.outer(own)[1].type, None, f"{inside}.*")
                values = arrays.make_struct(item, [keys, values], len(keys), None)
            else:
                values = self.array(children, own, None, f"{inside}[]")
        with _at(inside):
            return arrays.make_list(type_, offsets, values, valid)

    def _scalars(self, nodes: Ints, type_: pa.DataType, format: str | None) -> pa.Array:
        kinds = self._expect(nodes, (STRING,) if types.is_bytes(type_) else (BOOL, NUMBER, STRING), types.spell(type_))
        valid = kinds != NULL
        if format is None or not types.is_number(type_):
            return spelling.from_text(self.text(nodes, valid), type_, format)
        # JSON's own numbers have one spelling, so only strings follow the format.
        quoted = spelling.from_text(self.text(nodes, kinds == STRING), type_, format)
        bare = spelling.from_text(self.text(nodes, valid & (kinds != STRING)), type_)
        rows = np.arange(len(nodes)) + len(nodes) * (kinds == STRING)
        return pa.concat_arrays([bare, quoted]).take(arrays.from_numbers(rows))

    def exceptions(self, values: Ints, type_: pa.DataType, path: str, habit: str) -> pa.Array:
        """For each row of a column, list the objects in which the key at a path breaks its habit."""
        offsets, nodes, has_key = np.arange(len(values) + 1), values, np.ones(len(values), bool)
        for key in habits.keys_of(path):
            while (type_ := types.outer(type_)).num_fields and not isinstance(type_, pa.StructType):
                inner, nodes = self.children(nodes)
                offsets, type_ = inner[offsets], type_.item_type if isinstance(type_, pa.MapType) else type_.value_type
            if not isinstance(type_, pa.StructType) or key not in type_.names:  # the habit is from another type
                return pa.nulls(len(values), pa.large_list(pa.int64()))
            has_key, type_ = self.kinds[nodes] == OBJECT, type_.field(key).type
            (nodes,) = self.members(np.where(has_key, nodes, -1), [key])
        found = np.flatnonzero(has_key & (self.kinds[nodes] == NULL) & ((nodes >= 0) == habits.omits(habit)))
        ends = np.searchsorted(found, offsets)
        indices = arrays.from_numbers(found - np.repeat(offsets[:-1], np.diff(ends)))
        return arrays.make_list(pa.large_list(pa.int64()), ends, indices, np.diff(ends) > 0)


@contextmanager
def _at(inside: str) -> Iterator[None]:
    """Name the path below the column in an error."""
    try:
        yield
    except DataError as error:
        if inside.strip("[]"):
            error.amend(lambda each: setattr(each, "cause", f"in {named(inside)}, {each.cause}"))
        raise


def from_json(strings: pa.Array, type_: pa.DataType) -> pa.Array:
    """Parse the JSON document in each string, and return them as a plain array."""
    if strings.null_count:  # Arrow allows a null slot to hold anything
        strings = strings.fill_null("")
    documents = Documents(strings)
    return documents.array(documents.roots, type_)
