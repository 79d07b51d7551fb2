"""The values of dictionary columns, kept in the schema so that their codes and their order come back."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import pyarrow as pa

from shardmill.arrays.plain import to_plain
from shardmill.cells.spelling import to_text
from shardmill.schema import types
from shardmill.schema.model import Schema

_MOST_UNORDERED = 1024


def _texts(values: pa.Array) -> Iterator[str]:
    for value in to_text(to_plain(values)).drop_null():
        with suppress(UnicodeDecodeError):  # it is refused later, where a row that has it can be named
            yield value.as_py()


@dataclass
class Categories:
    """For each column, its values as text. None where they are too many to list."""

    values: dict[str, dict[str, None] | None] = field(default_factory=dict)
    ordered: set[str] = field(default_factory=set)

    @staticmethod
    def columns(schema: pa.Schema) -> list[str]:
        def is_listable(type_: pa.DataType) -> bool:
            return types.is_text(type_) or pa.types.is_integer(type_) or pa.types.is_floating(type_)

        dictionaries = (field for field in schema if pa.types.is_dictionary(field.type))
        return [field.name for field in dictionaries if is_listable(types.plain(field.type))]

    def add(self, batch: pa.RecordBatch) -> None:
        for name in self.columns(batch.schema):
            column = batch.column(name)
            if column.type.ordered:
                self.ordered.add(name)
            is_short = name in self.ordered or len(column.dictionary) <= _MOST_UNORDERED
            self._extend(name, dict.fromkeys(_texts(column.dictionary)) if is_short else None)

    def _extend(self, name: str, more: dict[str, None] | None) -> None:
        known = self.values.get(name, {})
        both = None if known is None or more is None else known | more
        self.values[name] = both if both is None or name in self.ordered or len(both) <= _MOST_UNORDERED else None

    def merged(self, other: "Categories") -> "Categories":
        both = Categories(dict(self.values), self.ordered | other.ordered)
        for name, values in other.values.items():
            both._extend(name, values)
        return both

    def applied(self, schema: Schema) -> Schema:
        features = dict(schema.features)
        for name, values in self.values.items():
            if values and pa.types.is_dictionary(features[name].value_type):
                features[name] = features[name].changed(categories=list(values))
        return Schema.of(features, record=schema.record)
