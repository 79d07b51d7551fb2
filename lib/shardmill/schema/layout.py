"""The keys that a schema's features take in a record.

Every feature is a tree of structs, lists and scalars. Scalars hold the values. What an Example cannot
say goes into companions, whose keys are the feature's key, `#` and a word.
"""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

import pyarrow as pa

from shardmill.schema import habits, types
from shardmill.schema.model import Schema


class Kind(IntEnum):
    """The kinds of Feature, by their field numbers."""

    BYTES = 1
    FLOAT = 2
    INT64 = 3

    def __str__(self) -> str:
        return f"{self.name.lower()}_list"


class Form(IntEnum):
    SCALAR = 0  # at most one value in a record
    LIST = 1
    STEPS = 2  # a feature list


@dataclass(frozen=True, slots=True, eq=False)
class Leaf:
    """One key in a record, with the kind and the form of its values."""

    key: str
    kind: Kind
    form: Form
    is_companion: bool = False


@dataclass(frozen=True, slots=True)
class Node:
    type: pa.DataType
    nullable: bool
    repeated: bool  # inside a list, so that an absent key cannot stand for a null
    children: tuple["Node", ...] = ()
    values: Leaf | None = None
    lengths: Leaf | None = None  # of a ragged list inside a list
    nulls: Leaf | None = None  # 1 for each null, where repeated
    rest: Leaf | None = None  # what float32 loses of a double or decimal
    present: Leaf | None = None  # a struct that is not null although all its fields are
    bare: Leaf | None = None  # only read: a struct as it was written before an append gave it fields
    exceptions: tuple[tuple[str, Leaf], ...] = ()  # to a whole feature's habits, each after its column

    def leaves_read(self) -> Iterator[Leaf]:
        yield from self.leaves()
        level = [self]
        while level:
            yield from (node.bare for node in level if node.bare)
            level = [child for node in level for child in node.children]

    @property
    def has_rest(self) -> bool:
        return self.rest is not None or any(child.has_rest for child in self.children)

    def leaves(self) -> Iterator[Leaf]:
        yield from filter(None, [self.values])
        for child in self.children:
            yield from child.leaves()
        yield from filter(None, [self.lengths, self.nulls, self.rest, self.present])


def kind_of(type_: pa.DataType) -> Kind:
    if types.is_text(type_) or types.is_bytes(type_):
        return Kind.BYTES
    return Kind.FLOAT if pa.types.is_floating(type_) or pa.types.is_decimal(type_) else Kind.INT64


def step_type(type_: pa.DataType) -> pa.DataType:
    """Return the type of one step of a feature list. It is always a list, so that a null keeps its place."""
    step = type_.value_type
    return step if types.is_list(step) and types.list_size(step) is None else pa.list_(type_.value_field, 1)


def lay_out(schema: Schema) -> dict[str, Node]:
    """Return each feature's tree of nodes. For a feature list, it is the tree of one step."""
    keys = _KeyClaims(schema.key(name) for name in schema.features)
    nodes = {}
    for name, feature in schema.features.items():
        type_ = step_type(feature.stored_type) if feature.sequence else feature.stored_type
        nodes[name] = keys.node(pa.field("", type_), schema.key(name), 0, feature.sequence)
    for name, feature in schema.features.items():  # last, so that habits change no other key
        own = [(column, keys.exceptions(schema.key(name), path)) for path, column in habits.exceptions(name, feature)]
        nodes[name] = replace(nodes[name], exceptions=tuple(own)) if own else nodes[name]
    return nodes


def stores_alike(narrower: Schema, wider: Schema) -> bool:
    """Whether rows that fit one schema give the same records under another, which may have more features."""

    def typed(schema: Schema, names: Container[str]) -> list[object]:
        nodes = lay_out(schema)
        described = (
            (name, each.changed(habits=None), [leaf.key for leaf in nodes[name].leaves()])
            for name, each in schema.features.items()
            if name in names or each.required or each.derive or each.pack or each.fill is not None
        )
        exceptions = [(column, leaf.key) for node in nodes.values() for column, leaf in node.exceptions]
        return [schema.record, any(node.has_rest for node in nodes.values()), exceptions, *described]

    with_values = {name for name, each in narrower.features.items() if each.value_type != pa.null()}
    return typed(narrower, with_values) == typed(wider, with_values)


class _KeyClaims:
    """Hands out keys. A column keeps its own name; a made-up key that is taken gains a `#`."""

    def __init__(self, names: Iterable[str]) -> None:
        self._taken = set(names)

    def _claim(self, key: str) -> str:
        while key in self._taken:
            key += "#"
        self._taken.add(key)
        return key

    def exceptions(self, key: str, path: str) -> Leaf:
        key = self._claim(f"{key}{path.removeprefix(habits.OWN)}#exceptions")
        return Leaf(key, Kind.INT64, Form.LIST, is_companion=True)

    def node(self, field: pa.Field, path: str, depth: int, in_steps: bool) -> Node:
        type_, repeated = field.type, depth > 0
        form = Form.STEPS if in_steps else Form.LIST if repeated else Form.SCALAR

        def companion(word: str, form: Form = form) -> Leaf:
            return Leaf(self._claim(f"{path}#{word}"), Kind.INT64, form, is_companion=True)

        children: tuple[Node, ...] = ()
        values = lengths = rest = present = bare = None
        if types.is_list(type_):
            children = (self.node(type_.value_field, path, depth + 1, in_steps),)
            if repeated and not types.list_size(type_):
                lengths = Leaf(self._claim(f"{path}#lengths{depth}"), Kind.INT64, form)
        elif type_.num_fields:
            children = tuple(self.node(child, self._claim(f"{path}/{child.name}"), depth, in_steps) for child in type_)
            present = None if repeated else companion("present")
            bare = Leaf(path, Kind.INT64, form)
        else:
            values = Leaf(path, kind_of(type_), form)
            if type_ == pa.float64():
                rest = companion("rest")
            elif pa.types.is_decimal(type_):
                rest = companion("digits", max(form, Form.LIST))
        nulls = companion(f"nulls{depth}") if repeated else None
        return Node(type_, field.nullable, repeated, children, values, lengths, nulls, rest, present, bare)
