"""The write stage: a task's splits to staged pieces."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat
from math import inf
from typing import NamedTuple

import pyarrow as pa

from shardmill.codec import Codec, records
from shardmill.codec.records import Block
from shardmill.dataset import partitions
from shardmill.dataset.pieces import GroupWriter, Piece, PieceWriter, StagedFile
from shardmill.formats.base import Advance, Batches, Chunk, Split
from shardmill.formats.lines import LineStyle, LineWriter
from shardmill.formats.names import Compression, Format
from shardmill.formats.registry import line_writer_class
from shardmill.formats.tfrecord import TFRecordReader
from shardmill.job.spec import SizeRange
from shardmill.schema.model import Schema

_BLOCK_BYTES = 1_000_000
_COMPANION_SAMPLE_ROWS = 512


@dataclass(frozen=True)
class Writing:
    """What all of a job's write and pack tasks share."""

    reader: Batches
    source_schema: Schema  # under which the input is read
    schema: Schema  # of the output
    staging: str
    format: Format
    compression: Compression
    sizes: SizeRange | None  # None where the size range does not govern the output
    copies_records: bool
    line_style: LineStyle
    delimiter: str
    partition_by: tuple[str, ...]

    @property
    def block_bytes(self) -> int:
        return (
            max(1, min(_BLOCK_BYTES, self.sizes.least // 100 or self.sizes.most // 200)) if self.sizes else _BLOCK_BYTES
        )

    @cached_property
    def lines(self) -> LineWriter | None:
        if self.format in ("tfrecord", "parquet"):
            return None
        return line_writer_class(self.format)(self.schema, self.line_style, self.delimiter)

    @property
    def header(self) -> bytes:
        return self.lines.header if self.lines else b""


class WriteTask(NamedTuple):
    splits: list[Split]
    first_row: int = 0
    expected_bytes: int | None = None


class Receipt(NamedTuple):
    pieces: list[Piece]
    companion_share: float = 0  # of the first records' bytes


class Converter:
    """Turns one task's chunks into what the output holds."""

    def __init__(self, writing: Writing, first_row: int) -> None:
        self._writing = writing
        self._row = first_row
        # An append lacks some of its dataset's features.
        lacking = writing.schema.features.keys() - writing.source_schema.features.keys()
        self.codec = Codec(writing.schema, absent=lacking)
        self._keys = Codec(writing.source_schema, writing.partition_by) if writing.partition_by else None
        self.companion_share: float | None = None

    def chunks(self, splits: list[Split]) -> Iterator[Chunk]:
        reader = self._writing.reader
        if not splits:
            return iter(())
        if self._writing.copies_records and isinstance(reader, TFRecordReader):
            return reader.read_blocks(splits)
        return reader.read(splits, self._writing.source_schema)

    def table(self, chunk: Chunk) -> pa.RecordBatch:
        first, self._row = self._row, self._row + chunk.data.num_rows
        with chunk.located():
            return self.codec.conform(chunk.data, first) if self._writing.reader.derives else chunk.data

    def blocks(self, chunk: Chunk) -> Iterator[Block]:
        writing = self._writing
        with chunk.located():
            if writing.copies_records:
                yield from records.split(chunk.data, writing.block_bytes)
            elif writing.lines:
                yield from writing.lines.blocks(self.table(chunk))
            else:
                first, self._row = self._row, self._row + chunk.data.num_rows
                yield from self.codec.encode_blocks(chunk.data, writing.block_bytes, first)
                self._sample_companions(chunk.data)

    def partitions(self, chunk: Chunk) -> Iterable[tuple[str, Block]]:
        """The records of each folder."""
        batch = chunk.data
        if self._keys is None or not batch.num_rows:
            return ()
        first, self._row = self._row, self._row + batch.num_rows
        with chunk.located():
            folders, groups = partitions.folders_of(self._keys.conform(batch, first))
            block = Block(self.codec.encode(batch, first), batch.num_rows)
        self._sample_companions(batch)
        return zip(folders, records.grouped(block, groups), strict=True)

    def _sample_companions(self, batch: pa.RecordBatch) -> None:
        if self.companion_share is None and batch.num_rows:
            self.companion_share = self.codec.companion_share(batch.slice(0, _COMPANION_SAMPLE_ROWS))


class TaskWriter:
    """Takes a task's chunks one by one, and stages them."""

    def __init__(self, writing: Writing, first_row: int = 0, expected_bytes: int | None = None) -> None:
        self.converter = Converter(writing, first_row)
        self._sink: PieceWriter | GroupWriter
        if writing.partition_by:
            self._sink = GroupWriter(writing.staging, writing.compression, writing.block_bytes)
        else:
            limits = _piece_limits(writing.sizes, expected_bytes)
            self._sink = PieceWriter(writing.staging, writing.compression, writing.header, writing.block_bytes, limits)

    def add(self, chunk: Chunk) -> None:
        if isinstance(self._sink, GroupWriter):
            self._sink.add(self.converter.partitions(chunk))
        else:
            for block in self.converter.blocks(chunk):
                self._sink.add(block)

    def close(self) -> Receipt:
        return Receipt(self._sink.close(), self.converter.companion_share or 0)


def write(writing: Writing, task: WriteTask, advance: Advance) -> Receipt:
    writer = TaskWriter(writing, task.first_row, task.expected_bytes)
    converter = writer.converter

    def chunks() -> Iterator[Chunk]:
        for chunk in converter.chunks(task.splits):
            yield chunk
            advance(chunk.weight)

    if writing.format == "parquet":
        return Receipt([_write_parquet(map(converter.table, chunks()), converter.codec.arrow_schema, writing.staging)])
    for chunk in chunks():
        writer.add(chunk)
    return writer.close()


def _piece_limits(sizes: SizeRange | None, expected: int | None) -> Iterator[float]:
    """Equal pieces of the expected bytes, the last of which may run on, so that each is already a shard."""
    if sizes is None:
        return repeat(inf)
    if expected is None:
        return repeat(sizes.middle)
    count = max(1, round(expected / sizes.middle), -(-expected // sizes.most))
    return chain(repeat(expected / count, count - 1), [sizes.most], repeat(sizes.middle))


def _write_parquet(batches: Iterator[pa.RecordBatch], schema: pa.Schema, staging: str) -> Piece:
    from shardmill.formats.parquet import ParquetWriter

    file, rows = StagedFile(staging), 0
    with ParquetWriter(file, schema) as writer:
        for batch in batches:
            writer.write(batch)
            rows += batch.num_rows
    return file.close(rows)
