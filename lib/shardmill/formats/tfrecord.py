"""TFRecord files, ours and anyone's. A split is a whole file, or the bytes between two of its marks."""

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
from shardmill.formats import stored_schemas
from shardmill.formats.base import Advance, BadRow, Chunk, Reader, Split, batch_bytes, counted, located
from shardmill.formats.record_files import blocks
from shardmill.formats.sifting import converted, within_limit
from shardmill.schema.binding import Binding
from shardmill.schema.merging import merge_schemas
from shardmill.schema.model import Schema
from shardmill.storage.files import File

_MOST_CELLS = 1 << 24  # rows times features in a batch, however sparse the records are
PAYLOADS = Schema.of({"record": {"type": "binary", "required": True}}, record="bytes")


def divided(split: Split) -> list[Split]:
    """A shard of ours, cut at its marks."""
    stored = split.stored
    if stored is None or not stored.marks:
        return [split]
    return [
        replace(
            split,
            start=start.offset,
            stop=end.offset,
            weight=end.offset - start.offset,
            stored=replace(stored, start=start, end=end, marks=()),
        )
        for start, end in pairwise([stored.start, *stored.marks, stored.end])
    ]


class TFRecordReader(Reader):
    derives = False

    def split(self, file: File) -> list[Split]:
        return [Split(file, 0, -1, file.size)]

    def _reads_payloads(self, schema: Schema | None) -> bool:
        return (schema.record if schema else self.options.record_type) == "bytes"

    def _blocks(self, split: Split, size: int, most_rows: int = _MOST_CELLS, *, are_examples: bool) -> Iterator[Chunk]:
        chunks = blocks(split, size, most_rows, salvages=self.sifts)
        # Every pass must set aside the same records, though a decoder looks at only some of each.
        is_checked = self.sifts and are_examples and not split.stored
        chunks = converted(chunks, _well_formed, sifts=True) if is_checked else chunks
        return within_limit(chunks, self.options.most_bad_rows)

    def glimpse(self, splits: list[Split]) -> RecordFacts | None:
        """The facts of the first records that have no manifest."""
        for split in splits:
            for chunk in self._blocks(split, batch_bytes(1), are_examples=True) if split.stored is None else ():
                if isinstance(chunk.data, BadRow):
                    continue
                surveyor = Surveyor()
                with chunk.located():
                    surveyor.add(chunk.data)
                return surveyor.facts(split.file.path)
        return None

    def needs_survey(self, splits: list[Split], schema: Schema | None) -> bool:
        if self._reads_payloads(schema) or all(split.stored for split in splits):
            return False
        if schema is None or schema.extra_columns != "ignore":
            return True
        return bool(stored_schemas.lacking(schema, self.keys_seen(splits)))

    def keys_seen(self, splits: list[Split]) -> stored_schemas.Keys:
        """The keys that the manifests and the first records show."""
        return self._keys(splits, self.glimpse(splits))

    def survey(self, split: Split, advance: Advance) -> tuple[int, Any]:
        if split.stored:
            advance(split.weight)
            return split.stored.records, None
        rows, surveyor = 0, Surveyor()
        for chunk in self._blocks(split, 1 << 20, are_examples=True):
            if isinstance(chunk.data, BadRow):
                surveyor.skip(chunk.rows)
            else:
                with chunk.located():
                    surveyor.add(chunk.data)
            rows += chunk.rows
            advance(chunk.weight)
        with located(split.file.path):
            return rows, surveyor.facts(split.file.path)

    def count(self, split: Split, advance: Advance) -> tuple[int, None]:
        if split.stored:
            return self.survey(split, advance)[0], None
        return counted(self._blocks(split, batch_bytes(1), are_examples=False), advance)

    def _stored(self, splits: list[Split]) -> list[tuple[str, Schema]]:
        distinct: dict[int, tuple[str, Schema]] = {}
        for split in splits:
            if split.stored:
                distinct.setdefault(id(split.stored.schema), (split.file.path, split.stored.schema))
        return list(distinct.values())

    def _keys(self, splits: list[Split], facts: RecordFacts | None) -> dict[tuple[str, bool], None]:
        keys = dict.fromkeys(facts.keys if facts else ())
        for _, stored in self._stored(splits):
            keys |= stored_schemas.keys(stored)
        return keys

    def found(self, splits: list[Split], facts: Any, wanted: Callable[[str], bool]) -> Schema:
        schemas = self._stored(splits)
        if facts is not None and (facts.keys or not schemas):
            schemas.append((next(split.file.path for split in splits if not split.stored), facts.schema(wanted)))
        return merge_schemas(schemas)

    def resolve(self, splits: list[Split], facts: Any, schema: Schema | None) -> Binding:
        if schema is None:
            record = self.options.record_type
            if record == "bytes":
                stored = [own for _, own in self._stored(splits) if own.record == "bytes"]
                return Binding(stored[0] if stored else PAYLOADS, [])
            found = self.found(splits, facts, lambda _: True)
            if record == "example" and any(feature.sequence for feature in found.features.values()):
                cause = "its records are SequenceExamples, and reading them as Examples would drop their feature lists"
                raise DataError(cause, "Leave out --record-type.", path=splits[0].file.path)
            return Binding(found.as_record(record or found.record), [])
        if schema.record == "bytes":
            return Binding(schema, [])
        facts = facts or self.glimpse(splits)
        own = partial(self.found, splits, facts)
        return stored_schemas.bind(schema, self._keys(splits, facts), self._stored(splits), own, splits[0].file.path)

    def passes_through(self, splits: list[Split], schema: Schema) -> bool:
        """Whether the records, as they are, mean the same under the job's schema."""
        return schema.record == "bytes" or all(stored == schema for _, stored in self._stored(splits))

    def read_blocks(self, splits: list[Split], schema: Schema) -> Iterator[Chunk]:
        for split in splits:
            chunks = self._blocks(split, batch_bytes(1), are_examples=schema.record != "bytes")
            yield from converted(chunks, _intact, sifts=self.sifts)

    def tables(
        self, splits: list[Split], schema: Schema, columns: list[str] | None, first_row: int = 0
    ) -> Iterator[pa.RecordBatch]:
        return (chunk.data for chunk in self.read(splits, schema, columns))

    def read(self, splits: list[Split], schema: Schema, columns: list[str] | None = None) -> Iterator[Chunk]:
        decoders: dict[int, Callable[[Block], pa.RecordBatch]] = {}
        width = max(len(schema.features), 1)
        for split in splits:
            stored = split.stored.schema if split.stored and schema.record != "bytes" else schema
            if id(stored) not in decoders:
                same = stored is schema or stored == schema
                decoders[id(stored)] = (
                    Codec(schema, columns).decode_block if same else stored_schemas.decoder(stored, schema, columns)
                )
            most_rows = max(_MOST_CELLS // width, 1)
            chunks = self._blocks(split, batch_bytes(width), most_rows, are_examples=schema.record != "bytes")
            yield from converted(chunks, partial(_decoded, decoders[id(stored)]), sifts=self.sifts)


def _decoded(decode: Callable[[Block], pa.RecordBatch], chunk: Chunk) -> pa.RecordBatch:
    return decode(chunk.data)


def _intact(chunk: Chunk) -> Any:
    records.check(chunk.data)
    return chunk.data


def _well_formed(chunk: Chunk) -> Any:
    Surveyor().add(chunk.data)
    return chunk.data
