"""The write stage: a task's splits to staged pieces."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat
from math import inf
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from shardmill.codec import Codec, records
from shardmill.codec.records import Block
from shardmill.dataset import partitions
from shardmill.dataset.pieces import GroupWriter, Piece, PieceWriter, StagedFile
from shardmill.formats.base import Advance, BadRow, Batches, Chunk, Split
from shardmill.formats.lines import LineStyle, LineWriter
from shardmill.formats.names import Compression, Format
from shardmill.formats.registry import line_writer_class
from shardmill.formats.sifting import converted
from shardmill.formats.tfrecord import TFRecordReader
from shardmill.job.quarantine import Quarantine
from shardmill.job.reading import unchanged
from shardmill.job.resuming import Receipt, Receipts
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
    most_bad_rows: int | None
    receipts: Receipts | None  # None where the job cannot resume

    def recalled(self, task: Any, work: Callable[[], Receipt]) -> Receipt:
        return self.receipts.recalled(task, work) if self.receipts else work()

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


class Converter:
    """Turns one task's chunks into what the output holds: blocks or, for Parquet, batches."""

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
            return reader.read_blocks(splits, self._writing.schema)
        return reader.read(splits, self._writing.source_schema)

    def outputs(self, chunk: Chunk) -> Iterator[tuple[str, Any]]:
        """Each with its folder. A BadRow keeps its row's number, as a survey has counted it."""
        chunk, self._row = chunk._replace(first_row=self._row), self._row + chunk.rows
        for part in converted([chunk], self._converted, sifts=self._writing.most_bad_rows is not None):
            with part.located():
                yield from [("", part.data)] if isinstance(part.data, BadRow) else part.data

    def _converted(self, chunk: Chunk) -> Iterable[tuple[str, Any]]:
        writing, batch, first = self._writing, chunk.data, chunk.first_row
        outputs: Iterable[Any]
        if writing.copies_records:
            outputs = records.split(chunk.data, writing.block_bytes)
        elif writing.format != "tfrecord":
            table = self.codec.conform(batch, first) if writing.reader.derives else batch
            outputs = list(writing.lines.blocks(table)) if writing.lines else [table]
        elif self._keys is not None and batch.num_rows:
            folders, groups = partitions.folders_of(self._keys.conform(batch, first))
            block = Block(self.codec.encode(batch, first), batch.num_rows)
            self._sample_companions(batch)
            return zip(folders, records.grouped(block, groups), strict=True)
        else:
            outputs = self.codec.encode_blocks(batch, writing.block_bytes, first)
            self._sample_companions(batch)
        return zip(repeat(""), outputs)

    def _sample_companions(self, batch: pa.RecordBatch) -> None:
        if self.companion_share is None and batch.num_rows:
            self.companion_share = self.codec.companion_share(batch.slice(0, _COMPANION_SAMPLE_ROWS))


class Sink(Protocol):
    def add(self, group: str, output: Any, /) -> None: ...

    def close(self) -> list[Piece]: ...


class TaskWriter:
    """Takes a task's chunks one by one, and stages them."""

    def __init__(self, writing: Writing, first_row: int = 0, expected_bytes: int | None = None) -> None:
        self.converter = Converter(writing, first_row)
        self._quarantine = Quarantine(writing.staging, writing.most_bad_rows or 0)
        self._sink: Sink
        if writing.format == "parquet":
            self._sink = _ParquetSink(writing.staging, self.converter.codec.arrow_schema)
        elif writing.partition_by:
            self._sink = GroupWriter(writing.staging, writing.compression, writing.block_bytes)
        else:
            limits = _piece_limits(writing.sizes, expected_bytes)
            self._sink = PieceWriter(writing.staging, writing.compression, writing.header, writing.block_bytes, limits)

    def add(self, chunk: Chunk) -> None:
        for group, output in self.converter.outputs(chunk):
            if isinstance(output, BadRow):
                self._quarantine.add(output)
            else:
                self._sink.add(group, output)

    def close(self) -> Receipt:
        quarantine = self._quarantine
        return Receipt(self._sink.close(), self.converter.companion_share or 0, quarantine.close(), quarantine.first)


def write(writing: Writing, task: WriteTask, advance: Advance) -> Receipt:
    def work() -> Receipt:
        writer = TaskWriter(writing, task.first_row, task.expected_bytes)
        with unchanged(task.splits):
            for chunk in writer.converter.chunks(task.splits):
                writer.add(chunk)
                advance(chunk.weight)
        return writer.close()

    ranges = [(split.file, split.start, split.stop) for split in task.splits]
    receipt = writing.recalled([ranges, task.first_row, task.expected_bytes], work)
    advance(sum(split.weight for split in task.splits) * receipt.was_resumed)
    return receipt


def _piece_limits(sizes: SizeRange | None, expected: int | None) -> Iterator[float]:
    """Equal pieces of the expected bytes, the last of which may run on, so that each is already a shard."""
    if sizes is None:
        return repeat(inf)
    if expected is None:
        return repeat(sizes.middle)
    count = max(1, round(expected / sizes.middle), -(-expected // sizes.most))
    return chain(repeat(expected / count, count - 1), [sizes.most], repeat(sizes.middle))


class _ParquetSink:
    def __init__(self, staging: str, schema: pa.Schema) -> None:
        from shardmill.formats.parquet import ParquetWriter

        self._file, self._rows = StagedFile(staging), 0
        self._writer = ParquetWriter(self._file, schema)

    def add(self, _: str, batch: pa.RecordBatch) -> None:
        self._writer.write(batch)
        self._rows += batch.num_rows

    def close(self) -> list[Piece]:
        self._writer.close()
        return [self._file.close(self._rows)]
