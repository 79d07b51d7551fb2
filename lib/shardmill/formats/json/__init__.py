"""Reads JSON Lines, arrays of objects and objects that span lines."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import arrays
from shardmill.arrays import Ints as Ints
from shardmill.arrays.text import split_lines as split_lines
from shardmill.cells.joining import joined_type
from shardmill.cells.json_facts import JsonFacts
from shardmill.cells.json_sparse import rare_members
from shardmill.cells.json_text import Omissions as Omissions
from shardmill.cells.json_text import json_objects as json_objects
from shardmill.cells.json_text import member as member
from shardmill.cells.json_values import Documents as Documents
from shardmill.errors import DataError, in_column, listing
from shardmill.formats import folder_columns, without_codec
from shardmill.formats.base import (
    Advance,
    LineStyle,
    Section,
    Surveying,
    Wanted,
    batch_bytes,
    batch_of,
    counted,
    one_by_one,
)
from shardmill.formats.chunks import Chunk
from shardmill.formats.chunks import located as located
from shardmill.formats.compression import Stream
from shardmill.formats.json.objects import JsonSurvey, Objects
from shardmill.formats.json.wrapping import WHOLE, Unwrapped, Wrapping
from shardmill.formats.line_rows import Lines, RowBounds
from shardmill.formats.lines import InferringReader, Readings, with_readings
from shardmill.formats.lines import LineWriter as LineWriter
from shardmill.formats.sifting import by_column, converted
from shardmill.schema import habits, types
from shardmill.schema.binding import Binding, needs_types, no_columns
from shardmill.schema.model import MOST_COLUMNS, Feature, Schema
from shardmill.storage.files import File

_MOST_BATCH_BYTES = 16 << 20  # a tape takes several times as much


class JsonReader(InferringReader):
    def sections(self, file: File) -> list[Section]:
        head = self.head(file, 1 << 16)
        if wrapping := Wrapping.of(head, self.options.json_field):
            return [Section(file, 0, -1, file.size, detail=wrapping)]
        return self.ranges(file, 0, LineStyle(cr=self.has_only_cr(file, head)))

    def can_expand(self, section: Section) -> bool:
        return super().can_expand(section) and not isinstance(section.detail, Wrapping)

    def as_lines(self, stream: pa.NativeFile, section: Section) -> tuple[Stream, str]:
        if isinstance(section.detail, Wrapping):
            return Unwrapped(stream, section.detail), "row"
        return super().as_lines(stream, section)

    def needs_survey(self, sections: list[Section], schema: Schema | None) -> bool:
        return True  # a key may first appear on the last line

    def row_bounds(self, section: Section, lines: Lines) -> RowBounds:
        """Find the rows, which are the lines that are not blank."""
        every = super().row_bounds(section, lines)
        texts = arrays.make_strings(pa.large_binary(), np.append(every.starts, lines.data.size), lines.data)
        is_filled = pc.match_substring_regex(texts, r"^[ \t\r\n]*[^ \t\r\n]")
        return every.taken(np.flatnonzero(arrays.true_mask(is_filled)))

    def surveyor(self, schema: Schema | None) -> Surveying:
        return partial(one_by_one, partial(self.survey, schema=schema))

    def _guides(self, schema: Schema | None) -> dict[str, pa.DataType]:
        """The types that columns have whatever the input holds."""
        known = {name: feature.value_type for name, feature in self.known_features.items()}
        return known | {column: feature.value_type for column, (_, feature) in _whole_columns(schema).items()}

    def _objects(self, section: Section, columns: int = 1) -> Iterator[Chunk]:
        size = min(batch_bytes(columns), _MOST_BATCH_BYTES)
        return self.parsed(section, partial(Objects.of, is_checked=self.sifts), size)

    def open_survey(self, schema: Schema | None) -> JsonSurvey:
        return JsonSurvey(self._guides(schema), infers=needs_types(schema))

    def survey(self, section: Section, advance: Advance, schema: Schema | None = None) -> tuple[int, Any]:
        survey = self.open_survey(schema)
        return counted(survey.follow(section.file.path, self._objects(section)), advance)[0], survey.facts

    def found(self, sections: list[Section], facts: Any, wanted: Wanted) -> Schema:
        fields, known = {}, self._guides(None)
        Schema.refuse_width(MOST_COLUMNS + bool(facts and facts.pool))
        for key, own in facts.members.items() if facts else ():
            with in_column(key):
                fields[key] = joined_type(known.get(key, pa.null()), own) if wanted(key) else pa.null()
        return Schema.from_arrow(pa.schema(fields))

    def resolve(self, sections: list[Section], facts: Any, schema: Schema | None) -> Binding:
        if not ((facts and facts.objects) or any(section.rows for section in sections)):
            if schema is None:
                raise no_columns(sections[0].file.path)
            return Binding(schema, [])  # with no objects, no key is missing
        if schema is None and self.options.json_field is None:
            self._refuse_wrapped(sections, facts)
        bound, left_out = super().resolve(sections, facts, schema)
        if bound.record == "bytes":
            return Binding(bound, left_out)
        features, in_folders = dict(bound.features), {*folder_columns.names(sections)} - facts.members.keys()
        if schema is None:  # the way back must know that these rows lacked the dataset's other keys
            lacked = {
                name: feature
                for name, feature in self.known_features.items()
                if not (feature.required or name in in_folders or (feature.sequence and bound.record == "example"))
            }
            order = dict.fromkeys([*(self.known.schema.features if self.known else ()), *features])
            features = {
                name: features.get(name) or lacked[name] for name in order if name in features or name in lacked
            }
        old = pa.struct(self._guides(None)) if self.known else None
        for column, (name, feature) in _whole_columns(Schema.of(features, record=bound.record)).items():
            if column not in in_folders:
                is_inferred = schema is None or name not in schema.features
                found = facts.habits_of(column, feature.value_type, old if is_inferred else None)
                features[name] = habits.with_habits(feature, feature.habits, found)
        return Binding(Schema.of(features, record=bound.record), left_out)

    def _refuse_wrapped(self, sections: list[Section], facts: JsonFacts) -> None:
        """Refuse .json files of one object each, in which an array of objects may as well be the rows."""
        paths = {section.file.path for section in sections}
        are_documents = all(without_codec(path)[0].endswith(".json") for path in paths)
        is_array = any(isinstance(each.detail, Wrapping) and each.detail.is_array for each in sections)
        keys = [key for key, own in facts.members.items() if own.item and own.item.objects]
        if are_documents and not is_array and facts.objects <= len(paths) and {*keys} - self.known_features.keys():
            raise DataError(
                f"it is one object, with an array of objects under {listing(keys)}",
                f"Choose the rows, as with `--json-field {keys[0]}`. With `--json-field {WHOLE}` each file is one row.",
                path=sections[0].file.path,
            )

    def read(self, sections: list[Section], schema: Schema) -> Iterator[Chunk]:
        wanted, whole = list(schema.sources()), _whole_columns(schema)
        exceptions = {
            column: (key, path, (feature.habits or {})[path])
            for key, (name, feature) in whole.items()
            for path, column in habits.exceptions(name, feature)
        }
        sparse = self.compact.sparse.intersection(wanted).difference(key for key, _, _ in exceptions.values())

        def typed(readings: Readings, chunk: Chunk) -> pa.RecordBatch:
            documents, nodes = chunk.data.documents, chunk.data.nodes
            columns = rare_members(documents, nodes, {key: readings[key] for key in sparse})
            dense = [key for key in wanted if key not in columns]
            members = dict(zip(dense, documents.members(nodes, dense), strict=True))
            columns |= by_column(dense, lambda key: documents.array(members[key], *readings[key]))
            for column, (key, path, habit) in exceptions.items():
                columns[column] = documents.exceptions(members[key], readings[key][0], path, habit)
            return batch_of(columns, [*wanted, *exceptions], chunk.length)

        for section, plain in with_readings(sections, schema):
            readings = dict(plain)
            for key, (_, feature) in whole.items():  # a plain type hides which values are json
                if plain[key][0] == types.plain(feature.value_type) and not (
                    section.stored and section.stored.quotes_json
                ):
                    readings[key] = feature.value_type, plain[key][1]
            chunks = self._objects(section, len(sparse))
            chunks = section.survey.follow(section.file.path, chunks) if section.survey else chunks
            yield from converted(chunks, partial(typed, readings), sifts=self.sifts)


def _whole_columns(schema: Schema | None) -> dict[str, tuple[str, Feature]]:
    """The columns that one feature gives back by itself, each with that feature and its name."""
    features = (
        {column: (name, schema.features[name]) for column, (_, name) in schema.givers().items()} if schema else {}
    )
    return {
        column: (name, feature)
        for column, (name, feature) in features.items()
        if not (feature.derive or feature.pack or isinstance(feature.sparse, tuple))
    }
