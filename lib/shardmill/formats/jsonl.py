"""JSON Lines: an object on each line."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.codec.arrays import Ints
from shardmill.codec.json_reading import Documents, JsonFacts
from shardmill.codec.json_writing import json_objects, to_json
from shardmill.errors import DataError, in_column
from shardmill.formats.base import Advance, Chunk, Split, batch_bytes, batch_of, located
from shardmill.formats.lines import (
    BOM,
    LineReader,
    Lines,
    LineStyle,
    LineWriter,
    line_place,
    split_lines,
    with_readings,
)
from shardmill.schema.binding import Binding
from shardmill.schema.model import Schema
from shardmill.storage.files import File

_WHOLE_DOCUMENT = re.compile(rb"\s*(?:\[\s*\{|[\[{][ \t]*\r?\n)")


class JsonReader(LineReader):
    def split(self, file: File) -> list[Split]:
        head = self.head(file, 1 << 16)
        if _WHOLE_DOCUMENT.match(head.removeprefix(BOM)):
            raise DataError(
                "it is a JSON array or an indented document, not JSON Lines",
                "Write one object on each line: jq -c '.[]' does so for an array, and jq -c . for objects.",
                path=file.path,
                place="line 1",
            )
        return self.ranges(file, 0, LineStyle(cr=self.has_only_cr(file, head)))

    def needs_survey(self, splits: list[Split], schema: Schema | None) -> bool:
        return True  # a key may first appear on the last line

    def _objects(self, split: Split) -> Iterator[tuple[Lines, Documents, Ints, Callable[[int], str]]]:
        """Each part of a split, with its objects and their places. Blank lines hold none."""
        for lines in self.lines(split, batch_bytes(1)):
            on_line = line_place(lines)
            with located(split.file.path, on_line):
                documents = Documents(split_lines(lines.data))
                documents.expect_objects()
            filled = np.flatnonzero(documents.roots >= 0)
            yield lines, documents, documents.roots[filled], _among(filled, on_line)

    def survey(self, split: Split, advance: Advance) -> tuple[int, Any]:
        rows, facts = 0, JsonFacts()
        for lines, documents, objects, _ in self._objects(split):
            with located(split.file.path, line_place(lines)):
                facts = facts.merged(documents.facts(objects, _Place(split.file.path, lines.first_line)))
            rows += len(objects)
            advance(lines.weight)
        return rows, facts

    def found(self, splits: list[Split], facts: Any, wanted: Callable[[str], bool]) -> Schema:
        fields = {}
        for key, member in facts.members.items() if facts else ():
            with in_column(key):
                fields[key] = member.type() if wanted(key) else pa.null()
        return Schema.from_arrow(pa.schema(fields))

    def resolve(self, splits: list[Split], facts: Any, schema: Schema | None) -> Binding:
        if not any(split.rows for split in splits):
            if schema is None:
                raise DataError(
                    "it is empty, so it has no columns", "Check the path, or give a schema.", path=splits[0].file.path
                )
            return Binding(schema, [])  # with no objects, no key is missing
        return super().resolve(splits, facts, schema)

    def read(self, splits: list[Split], schema: Schema) -> Iterator[Chunk]:
        wanted = list(schema.sources())
        for split, readings in with_readings(splits, schema):
            for lines, documents, objects, place in self._objects(split):
                columns = {}
                with located(split.file.path, place):
                    for key, values in zip(wanted, documents.members(objects, wanted), strict=True):
                        with in_column(key):
                            columns[key] = documents.array(values, *readings[key])
                yield Chunk(batch_of(columns, wanted, len(objects)), lines.weight, split.file.path, place)


def _among(rows: Ints, place: Callable[[int], str]) -> Callable[[int], str]:
    return lambda row: place(int(rows[row]))


class _Place:
    """Names a line of a file, but counts the lines before it only if it is ever shown."""

    def __init__(self, path: str, first_line: Callable[[], int], row: int = 0) -> None:
        self._path, self._first_line, self._row = path, first_line, row

    def __call__(self, row: int) -> "_Place":
        return _Place(self._path, self._first_line, row)

    def __str__(self) -> str:
        return f"{self._path}, line {self._first_line() + self._row}"


class JsonWriter(LineWriter):
    def lines(self, columns: dict[str, pa.Array], rows: int) -> pa.Array:
        members = []
        for name, column in columns.items():
            with in_column(name):
                members.append(to_json(column, self.formats[name]))
        return json_objects(list(columns), members, rows)
