"""TFRecord files, ours and anyone's. A split is a whole file, or the bytes between two of its marks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import crc32c
import pyarrow as pa

from shardmill.codec import Codec, records
from shardmill.codec.inference import RecordFacts, Surveyor
from shardmill.codec.records import Block
from shardmill.errors import DataError
from shardmill.formats import compression, stored_schemas
from shardmill.formats.base import Advance, Chunk, Reader, Split, Stored, batch_bytes, located
from shardmill.formats.names import Compression
from shardmill.formats.streams import Stream, whole_rows
from shardmill.schema.binding import Binding
from shardmill.schema.merging import merge_schemas
from shardmill.schema.model import Schema
from shardmill.storage import files
from shardmill.storage.files import File

_HEAD = 12
_MOST_CELLS = 1 << 24  # rows times features in a batch, however sparse the records are
_RESTORE = "Restore the file from its source, or write the dataset again."
PAYLOADS = Schema.of({"record": {"type": "binary", "required": True}}, record="bytes")


def _detect(raw: pa.NativeFile) -> Compression | None:
    """Told from the content, as names often lie. None where it cannot be a TFRecord file."""
    head = raw.read(_HEAD)
    raw.seek(0)
    if not head or records.starts_with_record(head):  # first, since a length may look like gzip's magic
        return "none"
    found = compression.of_header(head)
    return None if found == "none" else found


def compression_of(file: File) -> Compression:
    with files.open_read(file.path) as raw:
        return _detect(raw) or "none"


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
            stored=Stored(stored.schema, end, start),
        )
        for start, end in pairwise([stored.start, *stored.marks, stored.end])
    ]


def is_tfrecord(file: File) -> bool:
    with files.open_read(file.path) as raw:
        found = _detect(raw)
        if found in (None, "none"):
            return found == "none"
        head = bytearray(_HEAD)
        try:
            count = compression.Inflater(raw, found).readinto(memoryview(head))
        except DataError:
            return False
    return not count or records.starts_with_record(bytes(head[:count]))


class _Tally:
    """Passes a file's bytes on, and keeps their count and checksum."""

    def __init__(self, source: Stream, checksum: int | None) -> None:
        self._source, self._sums = source, checksum is not None
        self.size, self.crc32c = 0, checksum or 0

    def readinto(self, buffer: memoryview, /) -> int:
        count = self._source.readinto(buffer)
        self.size += count
        if self._sums:
            self.crc32c = crc32c.crc32c(buffer[:count], self.crc32c)
        return count


def _place(first: int, offset: int, data: pa.Buffer, is_compressed: bool, row: int) -> str:
    offset += records.whole_records(data, row).data.size
    return f"record {first + row + 1} at byte {offset}{' of the uncompressed data' if is_compressed else ''}"


def blocks(split: Split, size: int, most_rows: int = _MOST_CELLS) -> Iterator[Chunk]:
    """A file's records, with their lengths checked, and then the file checked against its manifest."""
    path, stored = split.file.path, split.stored
    offset, first, checksum = stored.start if stored else (0, 0, None)
    reported = 0
    block = Block(pa.py_buffer(b""), 0)
    unread = block.data

    def cut(buffer: pa.Buffer, is_last: bool) -> int:
        nonlocal block, unread
        unread = buffer
        block = records.whole_records(buffer, most_rows)
        if is_last and not block.rows:
            raise records.cut_short(0)
        return int(block.data.size)

    with files.reporting(path, "read"), files.open_read(path) as raw:
        found = "none" if raw.seek(offset) else _detect(raw)
        if found is None:
            cause = "it does not start with a record's length and checksum, so it is damaged or is not TFRecord"
            raise DataError(cause, "Check the path and --from.", path=path, place="byte 0")
        tally, is_compressed = _Tally(raw, checksum), found != "none"
        stream: Stream = compression.Inflater(tally, found) if is_compressed else tally
        limit = None if is_compressed else (raw.size() if split.stop < 0 else split.stop) - offset
        with located(path, lambda row: _place(first, offset, unread, is_compressed, row)):
            for data in whole_rows(stream, limit, size, cut):
                weight = tally.size - reported if is_compressed else data.size
                yield Chunk(block, weight, path, partial(_place, first, offset, data, is_compressed))
                first, offset, reported = first + block.rows, offset + data.size, tally.size
    if stored and first != stored.end.records:
        raise DataError(f"it has {first} records, but its manifest says {stored.end.records}", _RESTORE, path=path)
    if stored and tally.crc32c != stored.end.crc32c:
        raise DataError("its checksum is not the manifest's, so it was altered", _RESTORE, path=path)


class TFRecordReader(Reader):
    derives = False

    def split(self, file: File) -> list[Split]:
        return [Split(file, 0, -1, file.size)]

    def _reads_payloads(self, schema: Schema | None) -> bool:
        return (schema.record if schema else self.options.record_type) == "bytes"

    def glimpse(self, splits: list[Split]) -> RecordFacts | None:
        """The facts of the first records that have no manifest."""
        for split in splits:
            for chunk in blocks(split, batch_bytes(1)) if split.stored is None else ():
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
        for chunk in blocks(split, 1 << 20):
            with chunk.located():
                surveyor.add(chunk.data)
            rows += chunk.data.rows
            advance(chunk.weight)
        return rows, surveyor.facts(split.file.path)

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
            return Binding(found, [])
        if schema.record == "bytes":
            return Binding(schema, [])
        facts = facts or self.glimpse(splits)
        own = partial(self.found, splits, facts)
        return stored_schemas.bind(schema, self._keys(splits, facts), self._stored(splits), own, splits[0].file.path)

    def passes_through(self, splits: list[Split], schema: Schema) -> bool:
        """Whether the records, as they are, mean the same under the job's schema."""
        return schema.record == "bytes" or all(stored == schema for _, stored in self._stored(splits))

    def read_blocks(self, splits: list[Split]) -> Iterator[Chunk]:
        for split in splits:
            for chunk in blocks(split, batch_bytes(1)):
                with chunk.located():
                    records.check(chunk.data)
                yield chunk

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
            for chunk in blocks(split, batch_bytes(width), max(_MOST_CELLS // width, 1)):
                with chunk.located():
                    batch = decoders[id(stored)](chunk.data)
                yield chunk._replace(data=batch)
