"""A user's function from batch to batch."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.arrays import hashing
from shardmill.codec import Codec
from shardmill.errors import DataError, UsageError, listing
from shardmill.options.steps import Portable
from shardmill.schema.model import Schema
from shardmill.steps.base import Context, Rows, Step


class Transform(Step):
    def __init__(self, schema: Schema, function: Portable, first: Rows) -> None:
        """What it makes of the first rows gives the schema. A feature whose columns keep their types stays."""
        super().__init__(schema, step="transform", function=function.name)
        self._given, self._function = schema, function
        made, given = self._call(first).schema, schema.to_arrow()
        self._made = made
        same = {
            field.name for field in made if field.name in given.names and field.type == given.field(field.name).type
        }
        staying: dict[str, dict[str, Any]] = {}
        for name, feature in schema.features.items():
            if (columns := [field.name for field in feature.columns(name)]) and same.issuperset(columns):
                staying.setdefault(columns[0], {})[name] = feature
                staying |= {column: {} for column in columns if column not in staying}
        features: dict[str, Any] = {}
        for name, feature in Schema.from_arrow(made).features.items():
            features |= staying.get(name, {name: feature})
        self.schema = Schema.of(features, record=schema.record)

    @classmethod
    def made(cls, context: Context) -> Iterator[Step]:
        if context.options.transform:
            yield cls(context.schema, context.options.transform, context.first_rows())

    def _call(self, rows: Rows) -> pa.RecordBatch:
        result = self._function.function(Codec(self._given).conform(rows.batch))
        if not isinstance(result, pa.RecordBatch | pa.Table):
            raise UsageError(f"the transform returned a {type(result).__name__}", "Return a RecordBatch or a Table.")
        return arrays.make_batch(list(map(arrays.one_array, result.columns)), result.schema, result.num_rows)

    def apply(self, rows: Rows) -> Rows:
        if not len(rows):
            return replace(rows, batch=pa.RecordBatch.from_pylist([], self._made))
        batch = self._call(rows)
        if odd := set(self._made.names).symmetric_difference(batch.schema.names):
            cause = f"the transform gave {listing(sorted(odd))} for some batches and not for others"
            raise DataError(cause, "Return the same columns for every batch.")
        if batch.num_rows == len(rows):
            return replace(rows, batch=batch)
        numbers = hashing.of_numbers(rows.numbers[:1], "transform").view(np.int64) + np.arange(batch.num_rows)
        return replace(rows, batch=batch, numbers=numbers, is_traceable=False)
