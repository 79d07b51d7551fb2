"""The write stage: a task's splits to staged pieces."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from math import inf
from typing import Any, Protocol

import pyarrow as pa

from shardmill.dataset.pieces import Piece, StagedFile
from shardmill.dataset.shuffling import SpillWriter
from shardmill.dataset.writers import GroupWriter, PieceWriter
from shardmill.formats.base import Advance, BadRow, Chunk
from shardmill.job.converting import Converter, Outputs, Writing
from shardmill.job.lookahead import is_worth_a_thread, one_ahead
from shardmill.job.planning import WriteTask
from shardmill.job.quarantine import Quarantine
from shardmill.job.resume import Receipt
from shardmill.job.source import unchanged
from shardmill.job.spec import SizeRange
from shardmill.steps.splitting import refuse_too_many

_ROOMY_PIECES = 8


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
            self._sink = _BySplit(partial(_ParquetSink, writing.staging, self.converter.codec.arrow_schema))
        elif writing.shuffle_seed is not None:
            self._sink = SpillWriter(writing.staging)
        elif writing.partition_by:
            self._sink = GroupWriter(writing.staging, writing.compression, writing.block_bytes)
        else:
            self._sink = _BySplit(partial(piece_writer, writing, expected_bytes))

    def add(self, chunk: Chunk) -> None:
        self._stage(self.converter.outputs(chunk))

    def _stage(self, outputs: Outputs) -> None:
        for group, output in outputs:
            if isinstance(output, BadRow):
                self._quarantine.add(output)
            else:
                self._sink.add(group, output)

    def close(self) -> Receipt:
        converter, quarantine = self.converter, self._quarantine
        self._stage(converter.finish())
        share = converter.companion_share or 0
        return Receipt(self._sink.close(), share, quarantine.close(), quarantine.first, dict(converter.counts))


def write(writing: Writing, task: WriteTask, advance: Advance) -> Receipt:
    def work() -> Receipt:
        writer = TaskWriter(writing, task.first_row, task.expected_bytes)
        reading = one_ahead if task.has_spare_core and is_worth_a_thread(task.sections) else nullcontext
        with unchanged(task.sections), reading(writer.converter.chunks(task.sections)) as chunks:
            for chunk in chunks:
                writer.add(chunk)
                advance(chunk.weight)
        return writer.close()

    ranges = [(section.file, section.start, section.stop) for section in task.sections]
    receipt = writing.recalled([ranges, task.first_row, task.expected_bytes], work)
    advance(sum(section.weight for section in task.sections) * receipt.was_resumed)
    return receipt


def piece_writer(writing: Writing, expected_bytes: int | None) -> PieceWriter:
    limits = _piece_limits(writing.sizes, expected_bytes)
    return PieceWriter(
        writing.staging,
        writing.compression,
        writing.header,
        writing.block_bytes,
        writing.sizes or (0, inf),
        limits,
        are_records=writing.format == "tfrecord",
    )


def _piece_limits(sizes: SizeRange | None, expected: int | None) -> Iterator[float]:
    """Equal pieces of the expected bytes, the last of which may run on, so that each is already a shard."""
    if sizes is None:
        return repeat(inf)
    if expected is None:
        # While the stream may yet prove short, each piece leaves room for any end that is too small by itself.
        return chain(repeat(min(sizes.middle, sizes.most - sizes.least), _ROOMY_PIECES), repeat(sizes.middle))
    count = max(1, round(expected / sizes.middle), -(-expected // sizes.most))
    return chain(repeat(expected / count, count - 1), [sizes.most], repeat(sizes.middle))


class _BySplit:
    """Each split has files of its own, so that the largest is written only once."""

    def __init__(self, open_sink: Callable[[], Sink]) -> None:
        self._open = open_sink
        self._sinks: dict[str, Sink] = {}

    def add(self, group: str, output: Any) -> None:
        if group not in self._sinks:
            refuse_too_many(len(self._sinks) + 1)
            self._sinks[group] = self._open()
        self._sinks[group].add(group, output)

    def close(self) -> list[Piece]:
        sinks = self._sinks or {"": self._open()}  # an empty Parquet file still has its columns
        return [replace(piece, group=group) for group, sink in sinks.items() for piece in sink.close()]


class _ParquetSink:
    def __init__(self, staging: str, schema: pa.Schema) -> None:
        from shardmill.formats.parquet.writer import ParquetWriter

        self._file, self._rows = StagedFile(staging), 0
        self._writer = ParquetWriter(self._file, schema)

    def add(self, _: str, batch: pa.RecordBatch) -> None:
        self._writer.write(batch)
        self._rows += batch.num_rows

    def close(self) -> list[Piece]:
        self._writer.close()
        return [self._file.close(self._rows)]
