"""Parses JSON text into plain arrays, and spells them as JSON again, without loss."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import arrays
from shardmill.arrays import Ints, Mask
from shardmill.cells import spelling
from shardmill.cells.inference import CellFacts
from shardmill.cells.spelling import TEXT, holds_byte, joined, literal, respelt, to_text
from shardmill.errors import BatchTooLongError, DataError, in_column
from shardmill.kernels import escapes, json_tape
from shardmill.kernels.json_tape import ARRAY, BOOL, NULL, NUMBER, OBJECT, STRING
from shardmill.schema import types
from shardmill.schema.model import MOST_COLUMNS

_MOST_CELLS = 1 << 24
KIND_NAMES = ("null", "a boolean", "a number", "a string", "an array", "an object")
_FAULTS = {
    json_tape.SYNTAX: "it is not valid JSON",
    json_tape.BAD_ESCAPE: "it has an escape that stands for no character",
    json_tape.TOO_DEEP: f"it nests more than {json_tape.MOST_DEPTH} deep",
}


@dataclass
class JsonFacts:
    """What has been seen at one path of the documents."""

    kinds: dict[int, object] = field(default_factory=dict)  # each kind of value, with where it was first seen
    numbers: CellFacts = field(default_factory=CellFacts)
    item: "JsonFacts | None" = None
    members: dict[str, "JsonFacts"] = field(default_factory=dict)
    is_too_wide: bool = False  # its objects have so many keys that they are not followed

    def merged(self, other: "JsonFacts") -> "JsonFacts":
        members = dict(self.members)
        for key, facts in other.members.items():
            members[key] = members[key].merged(facts) if key in members else facts
        item = self.item.merged(other.item) if self.item and other.item else self.item or other.item
        is_too_wide = self.is_too_wide or other.is_too_wide or len(members) > MOST_COLUMNS
        kinds, numbers = other.kinds | self.kinds, self.numbers.merged(other.numbers)
        return JsonFacts(kinds, numbers, item, {} if is_too_wide else members, is_too_wide)

    def type(self) -> pa.DataType:
        if len(self.kinds) > 1:
            raise DataError(
                "it holds " + " but ".join(f"{KIND_NAMES[kind]} at {place}" for kind, place in self.kinds.items()),
                "Give a schema that declares it as string, if all are scalars, or that leaves it out.",
            )
        if self.is_too_wide:
            cause = f"its objects have over {MOST_COLUMNS:,} different keys, the limit"
            raise DataError(cause, "Give a schema that declares it as a map, such as map<string, int64>.")
        kind = next(iter(self.kinds), NULL)
        if kind == OBJECT:
            return pa.struct({key: facts.type() for key, facts in self.members.items()})
        if self.item:
            return pa.list_(self.item.type())
        return {NULL: pa.null(), BOOL: pa.bool_(), STRING: pa.string()}.get(kind) or self.numbers.type(are_numbers=True)


class Documents:
    """The JSON documents parsed from an array of strings. A node is an index into the tape; -1 is a missing value."""

    def __init__(self, strings: pa.Array) -> None:
        offsets = arrays.offsets_of(strings)
        size = int(offsets[-1] - offsets[0])
        room = size // 2 + len(strings) + json_tape.MOST_DEPTH + 2
        kinds, parents = arrays.allocate(room, np.uint8), arrays.allocate(room, np.int32)
        text_offsets, text = arrays.allocate(2 * room + 1, np.int64), arrays.allocate(size + 1, np.uint8)
        text_offsets[0] = 0
        tape = np.array([*map(arrays.address, (kinds, parents, text_offsets, text)), 0])
        self.roots: Ints = np.empty(len(strings), np.int64)
        source = arrays.address(offsets), arrays.data_address(strings), len(strings)
        status, row, offset = json_tape.read_documents(*source, arrays.address(tape), arrays.address(self.roots))
        if status:
            near = strings[row].as_buffer()[offset : offset + 20].to_pybytes().decode(errors="replace")
            raise DataError(
                f"{_FAULTS[status]}, {f'from {near!r} on' if near else 'as it ends too soon'}",
                "Mend it. Each line or cell must hold one whole JSON value.",
                row=row,
            )
        count = int(tape[json_tape.COUNT])
        kinds[count] = NULL  # so that node -1, a missing value, reads as null
        self._kinds = kinds[: count + 1]
        self._texts = arrays.make_strings(spelling.TEXT, text_offsets[: 2 * count + 1], text)
        self._by_parent = np.argsort(parents[:count], kind="stable")
        self._children_start = arrays.offsets_from(np.bincount(parents[:count], minlength=count + 1))

    def _row(self, node: int) -> int:
        return int(np.flatnonzero((self.roots >= 0) & (self.roots <= node))[-1])

    def _text(self, nodes: Ints, valid: Mask | None = None, *, of_key: bool = False) -> pa.Array:
        return self._texts.take(arrays.from_numbers(2 * nodes + (not of_key), valid))

    def _children(self, nodes: Ints) -> tuple[Ints, Ints]:
        starts = self._children_start[nodes + 1]
        counts = (self._children_start[nodes + 2] - starts) * (nodes >= 0) if len(self._by_parent) else nodes * 0
        offsets = arrays.offsets_from(counts)
        return offsets, self._by_parent[np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])]

    def _members(self, nodes: Ints) -> Iterator[tuple[str, Ints, Ints]]:
        """Yield each key of some objects, with the indices of the objects that have it and the nodes of its values."""
        offsets, children = self._children(nodes)
        owners = np.repeat(np.arange(len(nodes)), np.diff(offsets))
        keys = self._text(children, of_key=True).dictionary_encode()
        codes = arrays.numbers(keys.indices, np.int32)
        order = np.argsort(codes.astype(np.min_scalar_type(len(keys.dictionary))), kind="stable")
        ends = arrays.offsets_from(np.bincount(codes))
        for index, key in enumerate(keys.dictionary.to_pylist()):
            group = order[ends[index] : ends[index + 1]]
            if (twice := np.flatnonzero(np.diff(owners[group]) == 0)).size:
                raise DataError(f"the key {key!r} is given twice", "Keep one.", row=int(owners[group[twice[0]]]))
            yield key, owners[group], children[group]

    def members(self, nodes: Ints, wanted: list[str]) -> list[Ints]:
        """Return, for each wanted key, the node of its value in each of the objects."""
        self._expect(nodes, (OBJECT,), "an object")
        if len(nodes) * len(wanted) > max(_MOST_CELLS, 16 * len(self._kinds)):
            raise BatchTooLongError("its objects leave too many of their fields out", "Declare it as a map.")
        values = {key: np.full(len(nodes), -1) for key in wanted}
        for key, owners, children in self._members(nodes):
            if key in values:
                values[key][owners] = children
        return [values[key] for key in wanted]

    def expect_objects(self) -> None:
        kinds = self._kinds[self.roots]
        arrays.refuse(
            (kinds != OBJECT) & (self.roots >= 0),
            lambda row: f"it holds {KIND_NAMES[kinds[row]]}, not an object",
            "Write one JSON object on each line.",
        )

    def _expect(self, nodes: Ints, allowed: tuple[int, ...], wanted: str) -> None:
        kinds = self._kinds[nodes]
        arrays.refuse(
            ~np.isin(kinds, (NULL, *allowed)),
            lambda row: f"it holds {KIND_NAMES[kinds[row]]} where {wanted} belongs",
            "Mend the value, or the feature's type and shape.",
        )

    def array(self, nodes: Ints, type_: pa.DataType, format: str | None = None) -> pa.Array:
        """Return the nodes' values as an array of a plain type."""
        kinds = self._kinds[nodes]
        valid = kinds != NULL
        if isinstance(type_, pa.StructType):
            members = self.members(nodes, type_.names)
            fields = [self.array(values, field.type) for values, field in zip(members, type_, strict=True)]
            return arrays.make_struct(type_, fields, len(nodes), valid)
        if not types.is_list(type_):
            self._expect(nodes, (STRING,) if types.is_bytes(type_) else (BOOL, NUMBER, STRING), types.spell(type_))
            if format is None or not types.is_number(type_):
                return spelling.from_text(self._text(nodes, valid), type_, format)
            # JSON's own numbers have one spelling, so only strings follow the format.
            quoted = spelling.from_text(self._text(nodes, kinds == STRING), type_, format)
            bare = spelling.from_text(self._text(nodes, valid & (kinds != STRING)), type_)
            rows = np.arange(len(nodes)) + len(nodes) * (kinds == STRING)
            return pa.concat_arrays([bare, quoted]).take(arrays.from_numbers(rows))
        item = type_.value_type
        is_map = isinstance(item, pa.StructType) and item.names == ["key", "value"] and (kinds == OBJECT).any()
        self._expect(nodes, (OBJECT if is_map else ARRAY,), "an object" if is_map else "an array")
        offsets, children = self._children(nodes)
        with arrays.inside_lists(offsets):
            if is_map:
                keys = spelling.from_text(self._text(children, of_key=True), item[0].type)
                values = arrays.make_struct(item, [keys, self.array(children, item[1].type)], len(keys), None)
            else:
                values = self.array(children, item)
        return arrays.make_list(type_, offsets, values, valid)

    def facts(self, nodes: Ints, place: Callable[[int], object], *, descends: bool = True) -> JsonFacts:
        """Gather the nodes' facts; `place` names a row. Unless it `descends`, objects give only their keys."""
        kinds = self._kinds[nodes]
        facts = JsonFacts()
        for kind in np.flatnonzero(np.bincount(kinds)).tolist():
            chosen = nodes[kinds == kind]
            if kind != NULL:
                facts.kinds[kind] = place(self._row(chosen[0]))
            if kind == NUMBER:
                facts.numbers = CellFacts.of(self._text(chosen), are_numbers=True)
            elif kind == ARRAY:
                facts.item = self.facts(self._children(chosen)[1], place)
            elif kind == OBJECT:
                try:
                    members = list(islice(self._members(chosen), MOST_COLUMNS + 1))
                except DataError as error:
                    error.row = self._row(chosen[error.row])
                    raise
                facts.is_too_wide = len(members) > MOST_COLUMNS
                for key, _, children in () if facts.is_too_wide else members:
                    with in_column(key):
                        facts.members[key] = self.facts(children, place) if descends else JsonFacts()
        return facts


def from_json(strings: pa.Array, type_: pa.DataType) -> pa.Array:
    """Parse the JSON document in each string, and return them as a plain array."""
    if strings.null_count:  # Arrow allows a null slot to hold anything
        strings = strings.fill_null("")
    documents = Documents(strings)
    return documents.array(documents.roots, type_)


def to_json(array: pa.Array, format: str | None = None) -> pa.Array:
    """Return a JSON document for each value, and null for a null."""
    type_ = array.type
    if isinstance(type_, pa.StructType):
        members = [to_json(child) for child in array.flatten()]
        return arrays.with_valid(json_objects(type_.names, members, len(array)), arrays.valid_mask(array))
    if types.is_list(type_):
        offsets, values = arrays.list_parts(array)
        with arrays.inside_lists(offsets):
            items = to_json(values).fill_null(literal("null"))
        lists = arrays.make_list(pa.large_list(TEXT), offsets, items, arrays.valid_mask(array))
        return joined("[", pc.binary_join(lists, literal(",")), "]")
    text = to_text(array, None if types.is_number(type_) else format)
    if pa.types.is_floating(type_) and holds_byte(text, b"n"):  # JSON has no word for these; Python's are usual
        return pc.replace_substring(pc.replace_substring(text, "nan", "NaN"), "inf", "Infinity")
    is_quoted = types.is_text(type_) or types.is_bytes(type_) or types.is_moment(type_)
    return respelt(escapes.quote_json, text, 6) if is_quoted else text


def json_objects(keys: list[str], members: list[pa.Array], count: int) -> pa.Array:
    if not keys:
        return arrays.make_strings(TEXT, np.arange(count + 1) * 2, b"{}" * count)
    parts: list[pa.Array | str] = []
    for key, member in zip(keys, members, strict=True):
        parts += [f"{',' if parts else '{'}{json.dumps(key, ensure_ascii=False)}:", member.fill_null(literal("null"))]
    return joined(*parts, "}")
