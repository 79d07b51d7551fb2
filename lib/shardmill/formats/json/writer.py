"""Writes JSON Lines."""

import numpy as np
import pyarrow as pa

from shardmill.arrays.sparse import SparseColumn, is_sparse
from shardmill.cells.json_text import Omissions, json_objects, member
from shardmill.codec import Codec
from shardmill.errors import DataError
from shardmill.formats.base import LineStyle
from shardmill.formats.lines import LineWriter
from shardmill.schema import habits


class JsonWriter(LineWriter):
    takes_exceptions = True

    def __init__(self, codec: Codec, path: str, style: LineStyle) -> None:
        super().__init__(codec, path, style)
        self._givers, features = codec.schema.givers(), codec.schema.features
        self.sparse_columns = codec.router.sparse_columns.intersection(
            column
            for column, (_, name) in self._givers.items()
            if (features[name].habits or {}).get(habits.OWN) == habits.OMITTED
        )

    def lines(self, columns: dict[str, pa.Array], rows: int) -> pa.Array:
        schema, members, ends = self.codec.schema, {}, np.arange(rows + 1)
        for column, (field, name) in self._givers.items():
            feature, omissions = schema.features[name], None
            values, owners = SparseColumn.of(own) if is_sparse((own := columns[column]).type) else (own, None)
            if feature.habits:
                exceptions = {path: columns[each] for path, each in habits.exceptions(name, feature) if each in columns}
                omissions = Omissions(feature.habits, exceptions, ends[: len(values) + 1])
            try:
                members[column] = member(values, self.formats[column], field.type, omissions)._replace(rows=owners)
            except DataError as error:
                error.column = column
                error.move(int if owners is None else owners.item)
                raise
        return json_objects(members, rows, "\n")
