"""Decides each column's way to the encoding kernel."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa

from shardmill import arrays
from shardmill.arrays.sparse import FEWEST_COLUMNS, is_sparse
from shardmill.codec.encoder import Encoder
from shardmill.codec.features import Conversion
from shardmill.codec.flatten import WIRE_TYPES
from shardmill.schema import types
from shardmill.schema.layout import Kind, Leaf, Node, kind_of
from shardmill.schema.model import Schema


class Routing(NamedTuple):
    """Which columns of an Arrow schema go straight to the kernel, as most do, and which features need Python."""

    schema: pa.Schema
    ready: list[int]  # the columns that are leaves as they are
    numbers: arrays.Ints  # the numbers of those leaves in the encoder's table
    required: list[int]  # the ready columns that must have no nulls
    dictionaries: list[int]  # the ready columns that are dictionaries
    others: list[str]  # the features that are left
    inputs: list[int]  # the columns that those features may read
    sparse: dict[str, int]  # the features whose columns are run-end encoded, and those columns
    exceptions: list[tuple[Leaf, int]]  # the columns of exceptions to JSON habits


class Router:
    def __init__(self, schema: Schema, nodes: Mapping[str, Node], written: Mapping[str, Conversion]) -> None:
        self._schema, self._nodes, self._written = schema, nodes, written

    @cached_property
    def dictionary_columns(self) -> frozenset[str]:
        """The text and binary columns that encoding would not expand, if they came as dictionaries."""
        taken: dict[str, bool] = {}
        for name in self._written:
            conversion, type_ = self._written[name], self._nodes[name].type
            is_taken = conversion.is_only_cast and type_.id in WIRE_TYPES and kind_of(type_) == Kind.BYTES
            taken |= {column: is_taken and taken.get(column, True) for column in conversion.columns}
        return frozenset(column for column, is_taken in taken.items() if is_taken)

    @cached_property
    def sparse_columns(self) -> frozenset[str]:
        """The columns that cost only their values if they are run-end encoded, since a null is a key left out."""
        taken: dict[str, bool] = {}
        is_wide = self._schema.record == "example" and len(self._nodes) >= FEWEST_COLUMNS
        for name, conversion in self._written.items() if is_wide else ():
            feature = conversion.feature
            is_taken = conversion.is_only_cast and conversion.is_direct and not self._nodes[name].exceptions
            is_taken &= not (feature.required or feature.derive)
            taken |= {column: is_taken and column not in taken for column in conversion.columns}
        return frozenset(column for column, is_taken in taken.items() if is_taken)

    def route(self, schema: pa.Schema, encoder: Encoder, *, takes_dictionaries: bool = True) -> Routing:
        places, given = {name: place for place, name in enumerate(schema.names)}, schema.types
        ready, others, sparse = {}, [], {}
        for name in self._written:
            conversion, node = self._written[name], self._nodes[name]
            place = places.get(conversion.columns[0]) if conversion.is_only_cast else None
            if place is not None and is_sparse(given[place]) and conversion.columns[0] in self.sparse_columns:
                sparse[name] = place
            elif (
                place is not None
                and is_wire_scalar(node)
                and (given[place] == node.type or (takes_dictionaries and _is_dictionary_of(given[place], node.type)))
            ):
                ready[name] = place
            else:
                others.append(name)
        wanted = {column for name in others for column in self._written[name].columns}
        return Routing(
            schema,
            list(ready.values()),
            encoder.numbers(next(self._nodes[name].leaves()) for name in ready),
            [place for name, place in ready.items() if self._schema.features[name].required],
            [place for place in ready.values() if isinstance(given[place], pa.DictionaryType)],
            others,
            # A feature that lacks its column may derive it from another, or name the nearest.
            [place for name, place in places.items() if name in wanted or not wanted <= places.keys()],
            sparse,
            [
                (leaf, places[column])
                for name in self._written
                for column, leaf in self._nodes[name].exceptions
                if column in places
            ],
        )


def is_wire_scalar(node: Node) -> bool:
    return node.type.id in WIRE_TYPES


def _is_dictionary_of(given: pa.DataType, stored: pa.DataType) -> bool:
    """Return whether the kernel can look up this dictionary's values itself, so that they need no copying out."""
    if not isinstance(given, pa.DictionaryType) or given.index_type != pa.int32():
        return False
    is_alike = any(is_kind(given.value_type) and is_kind(stored) for is_kind in (types.is_text, types.is_bytes))
    return is_alike and given.value_type.id in WIRE_TYPES
