"""TFRecord files, ours and anyone's. A section is a whole file, or the bytes between two of its marks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import pyarrow as pa

from shardmill.codec import Codec, records
from shardmill.codec.inference import RecordFacts, Surveyor
from shardmill.codec.records import Block
from shardmill.errors import DataError
from shardmill.formats.base import Advance, BadRow, Chunk, Reader, Section, batch_bytes, counted, located
from shardmill.formats.sifting import converted, within_limit
from shardmill.formats.tfrecord import stored_schemas
from shardmill.formats.tfrecord.framing import blocks
from shardmill.schema.binding import Binding
from shardmill.schema.merging import merge_schemas
from shardmill.schema.model import Schema
from shardmill.storage.files import File

_MOST_CELLS = 1 << 24  # rows times features in a batch, however sparse the records are
PAYLOADS = Schema.of({"record": {"type": "binary", "required": True}}, record="bytes")


class TFRecordReader(Reader):
    derives = False

    def sections(self, file: File) -> list[Section]:
        return [Section(file, 0, -1, file.size)]

    def divided(self, section: Section) -> list[Section]:
        stored = section.stored
        if stored is None or not stored.marks or self.sifts:  # damage can move the records away from their marks
            return [section]
        return [
            replace(
                section,
                start=start.offset,
                stop=end.offset,
                weight=end.offset - start.offset,
                stored=replace(stored, start=start, end=end, marks=()),
            )
            for start, end in pairwise([stored.start, *stored.marks, stored.end])
        ]

    def _reads_payloads(self, schema: Schema | None) -> bool:
        return (schema.record if schema else self.options.record_type) == "bytes"

    def _blocks(
        self, section: Section, size: int, most_rows: int = _MOST_CELLS, *, are_examples: bool
    ) -> Iterator[Chunk]:
        chunks = blocks(section, size, most_rows, salvages=self.sifts)
        # Every pass must set aside the same records, though a decoder looks at only some of each.
        is_checked = self.sifts and are_examples and not section.stored
        chunks = converted(chunks, _well_formed, sifts=True) if is_checked else chunks
        return within_limit(chunks, self.most_bad_rows)

    def glimpse(self, sections: list[Section]) -> RecordFacts | None:
        """The facts of the first records that have no manifest."""
        for section in sections:
            for chunk in self._blocks(section, batch_bytes(1), are_examples=True) if section.stored is None else ():
                if isinstance(chunk.data, BadRow):
                    continue
                surveyor = Surveyor()
                with chunk.located():
                    surveyor.add(chunk.data)
                return surveyor.facts(section.file.path)
        return None

    def needs_survey(self, sections: list[Section], schema: Schema | None) -> bool:
        if self._reads_payloads(schema) or all(section.stored for section in sections):
            return False
        if schema is None or schema.extra_columns != "ignore":
            return True
        return bool(stored_schemas.lacking(schema, self.keys_seen(sections)))

    def keys_seen(self, sections: list[Section]) -> stored_schemas.Keys:
        return self._keys(sections, self.glimpse(sections))

    def survey(self, section: Section, advance: Advance) -> tuple[int, Any]:
        if section.stored:
            advance(section.weight)
            return section.stored.records, None
        rows, surveyor = 0, Surveyor()
        for chunk in self._blocks(section, 1 << 20, are_examples=True):
            if isinstance(chunk.data, BadRow):
                surveyor.skip(chunk.rows)
            else:
                with chunk.located():
                    surveyor.add(chunk.data)
            rows += chunk.rows
            advance(chunk.weight)
        with located(section.file.path):
            return rows, surveyor.facts(section.file.path)

    def count(self, section: Section, advance: Advance) -> tuple[int, None]:
        if section.stored:
            return self.survey(section, advance)[0], None
        return counted(self._blocks(section, batch_bytes(1), are_examples=False), advance)

    def _stored(self, sections: list[Section]) -> list[tuple[str, Schema]]:
        distinct: dict[int, tuple[str, Schema]] = {}
        for section in sections:
            if section.stored:
                distinct.setdefault(id(section.stored.schema), (section.file.path, section.stored.schema))
        return list(distinct.values())

    def _keys(self, sections: list[Section], facts: RecordFacts | None) -> dict[tuple[str, bool], None]:
        keys = dict.fromkeys(facts.keys if facts else ())
        for _, stored in self._stored(sections):
            keys |= stored_schemas.keys(stored)
        return keys

    def found(self, sections: list[Section], facts: Any, wanted: Callable[[str], bool]) -> Schema:
        schemas = self._stored(sections)
        if facts is not None and (facts.keys or not schemas):
            schemas.append(
                (next(section.file.path for section in sections if not section.stored), facts.schema(wanted))
            )
        return merge_schemas(schemas)

    def resolve(self, sections: list[Section], facts: Any, schema: Schema | None) -> Binding:
        if schema is None:
            record = self.options.record_type
            if record == "bytes":
                stored = [own for _, own in self._stored(sections) if own.record == "bytes"]
                return Binding(stored[0] if stored else PAYLOADS, [])
            found = self.found(sections, facts, lambda _: True)
            if record == "example" and any(feature.sequence for feature in found.features.values()):
                cause = "its records are SequenceExamples, and reading them as Examples would drop their feature lists"
                raise DataError(cause, "Leave out --record-type.", path=sections[0].file.path)
            return Binding(found.as_record(record or found.record), [])
        if schema.record == "bytes":
            return Binding(schema, [])
        facts = facts or self.glimpse(sections)
        own = partial(self.found, sections, facts)
        return stored_schemas.bind(
            schema, self._keys(sections, facts), self._stored(sections), own, sections[0].file.path
        )

    def passes_through(self, sections: list[Section], schema: Schema) -> bool:
        return schema.record == "bytes" or all(stored == schema for _, stored in self._stored(sections))

    def read_blocks(self, sections: list[Section], schema: Schema) -> Iterator[Chunk]:
        for section in sections:
            chunks = self._blocks(section, batch_bytes(1), are_examples=schema.record != "bytes")
            yield from converted(chunks, _intact, sifts=self.sifts)

    def tables(
        self, sections: list[Section], schema: Schema, columns: list[str] | None, first_row: int = 0
    ) -> Iterator[pa.RecordBatch]:
        return (chunk.data for chunk in self.read(sections, schema, columns))

    def read(self, sections: list[Section], schema: Schema, columns: list[str] | None = None) -> Iterator[Chunk]:
        decoders: dict[int, Callable[[Block], pa.RecordBatch]] = {}
        width = max(len(schema.features), 1)
        for section in sections:
            stored = section.stored.schema if section.stored and schema.record != "bytes" else schema
            if id(stored) not in decoders:
                same = stored is schema or stored == schema
                decoders[id(stored)] = (
                    Codec(schema, columns).decode_block if same else stored_schemas.decoder(stored, schema, columns)
                )
            most_rows = max(_MOST_CELLS // width, 1)
            chunks = self._blocks(section, batch_bytes(width), most_rows, are_examples=schema.record != "bytes")
            yield from converted(chunks, partial(_decoded, decoders[id(stored)]), sifts=self.sifts)


def _decoded(decode: Callable[[Block], pa.RecordBatch], chunk: Chunk) -> pa.RecordBatch:
    return decode(chunk.data)


def _intact(chunk: Chunk) -> Any:
    records.check(chunk.data)
    return chunk.data


def _well_formed(chunk: Chunk) -> Any:
    Surveyor().add(chunk.data)
    return chunk.data
