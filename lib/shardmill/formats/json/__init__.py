"""Reads and writes JSON Lines: an object on each line."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from shardmill.arrays import Ints
from shardmill.arrays.text import split_lines
from shardmill.cells.joining import joined_type
from shardmill.cells.json_values import Documents, JsonFacts, json_objects, to_json
from shardmill.errors import DataError, in_column
from shardmill.formats.base import Advance, Chunk, LineStyle, Section, Surveying, Wanted, batch_of, converted, located
from shardmill.formats.lines import BOM, InferringReader, Lines, LineWriter, Readings, RowBounds, with_readings
from shardmill.schema.binding import Binding, needs_types, no_columns
from shardmill.schema.model import MOST_COLUMNS, Schema
from shardmill.storage.files import File

_WHOLE_DOCUMENT = re.compile(rb"\s*(?:\[\s*\{|[\[{][ \t]*\r?\n)")


class JsonReader(InferringReader):
    def sections(self, file: File) -> list[Section]:
        head = self.head(file, 1 << 16)
        if _WHOLE_DOCUMENT.match(head.removeprefix(BOM)):
            raise DataError(
                "it is a JSON array or an indented document, not JSON Lines",
                "Write one object on each line: jq -c '.[]' does so for an array, and jq -c . for objects.",
                path=file.path,
                place="line 1",
            )
        return self.ranges(file, 0, LineStyle(cr=self.has_only_cr(file, head)))

    def needs_survey(self, sections: list[Section], schema: Schema | None) -> bool:
        return True  # a key may first appear on the last line

    def row_bounds(self, section: Section, lines: Lines) -> list[RowBounds]:
        """Find the rows, which are the lines that are not blank."""
        text = lines.data.to_pybytes()
        return [row for row in super().row_bounds(section, lines) if text[row.start : row.stop].strip(b" \t\r\n")]

    def surveyor(self, schema: Schema | None) -> Surveying:
        return partial(self.survey, finds_types=needs_types(schema))

    def survey(self, section: Section, advance: Advance, *, finds_types: bool = True) -> tuple[int, Any]:
        rows, facts = 0, JsonFacts()
        for chunk in self.parsed(section, partial(_Objects.of, is_checked=self.sifts)):
            if isinstance(objects := chunk.data, _Objects):
                place = _Place(section.file.path, objects.lines.first_line)
                with located(section.file.path, lambda row, place=place: f"line {place(row).line}"):  # type: ignore[misc]
                    facts = facts.merged(objects.documents.facts(objects.nodes, place, descends=finds_types))
                    Schema.refuse_width(MOST_COLUMNS + facts.is_too_wide)
            rows += chunk.rows
            advance(chunk.weight)
        return rows, facts

    def found(self, sections: list[Section], facts: Any, wanted: Wanted) -> Schema:
        fields, known = {}, {name: feature.value_type for name, feature in self.known_features.items()}
        Schema.refuse_width(MOST_COLUMNS + bool(facts and facts.is_too_wide))
        for key, member in facts.members.items() if facts else ():
            with in_column(key):
                fields[key] = joined_type(known.get(key, pa.null()), member) if wanted(key) else pa.null()
        return Schema.from_arrow(pa.schema(fields))

    def resolve(self, sections: list[Section], facts: Any, schema: Schema | None) -> Binding:
        if not any(section.rows for section in sections):
            if schema is None:
                raise no_columns(sections[0].file.path)
            return Binding(schema, [])  # with no objects, no key is missing
        return super().resolve(sections, facts, schema)

    def read(self, sections: list[Section], schema: Schema) -> Iterator[Chunk]:
        wanted = list(schema.sources())

        def typed(readings: Readings, chunk: Chunk) -> pa.RecordBatch:
            documents, columns = chunk.data.documents, {}
            for key, values in zip(wanted, documents.members(chunk.data.nodes, wanted), strict=True):
                with in_column(key):
                    columns[key] = documents.array(values, *readings[key])
            return batch_of(columns, wanted, chunk.rows)

        for section, readings in with_readings(sections, schema):
            objects = self.parsed(section, partial(_Objects.of, is_checked=self.sifts))
            yield from converted(objects, partial(typed, readings), sifts=self.sifts)


@dataclass(frozen=True)
class _Objects:
    lines: Lines
    documents: Documents
    nodes: Ints

    @classmethod
    def of(cls, lines: Lines, *, is_checked: bool) -> "_Objects":
        """`is_checked` finds now what a survey would refuse, so that every pass sets aside the same rows."""
        documents = Documents(split_lines(lines.data))
        documents.expect_objects()
        nodes = documents.roots[documents.roots >= 0]
        if is_checked:
            documents.facts(nodes, lambda row: row)
        return cls(lines, documents, nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, part: slice) -> "_Objects":
        return replace(self, nodes=self.nodes[part])


class _Place:
    """Names a line of a file, but counts the lines before it only if it is ever shown."""

    def __init__(self, path: str, first_line: Callable[[], int], row: int = 0) -> None:
        self._path, self._first_line, self._row = path, first_line, row

    def __call__(self, row: int) -> "_Place":
        return _Place(self._path, self._first_line, row)

    @property
    def line(self) -> int:
        return self._first_line() + self._row

    def __str__(self) -> str:
        return f"{self._path}, line {self.line}"


class JsonWriter(LineWriter):
    def lines(self, columns: dict[str, pa.Array], rows: int) -> pa.Array:
        members = []
        for name, column in columns.items():
            with in_column(name):
                members.append(to_json(column, self.formats[name]))
        return json_objects(list(columns), members, rows)
