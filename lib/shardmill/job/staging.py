"""What a task writes to its staging folder: pieces of the output."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from math import inf
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from shardmill.arrays import Ints
from shardmill.codec import records
from shardmill.codec.records import Block
from shardmill.dataset.packing import Span, read_spans
from shardmill.dataset.pieces import Piece, PieceFile, StagedFile, staged_bytes, stored_form
from shardmill.dataset.shuffling import SpillWriter
from shardmill.formats.base import Advance
from shardmill.formats.chunks import Chunk
from shardmill.job.converting import Converter, Mixed, Outputs, Writing
from shardmill.job.quarantine import Quarantine
from shardmill.job.resume import Receipt
from shardmill.options.writing import Compression, SizeRange
from shardmill.steps.splitting import refuse_too_many
from shardmill.storage import files

_ROOMY_PIECES = 8


class Sink(Protocol):
    def add(self, group: str, output: Any, /) -> None: ...

    def close(self) -> list[Piece]: ...


class TaskWriter:
    def __init__(self, writing: Writing, first_row: int = 0, expected_bytes: int | None = None) -> None:
        self.converter = Converter(writing, first_row)
        self._quarantine = Quarantine(writing.staging, writing.most_bad_rows or 0)
        self._sink: Sink
        if writing.format.takes_any_file:
            self._sink = _FileSink(writing.staging)
        elif not writing.format.has_blocks:
            self._sink = _BySplit(partial(_TableSink, writing))
        elif writing.shuffle_seed is not None:
            self._sink = SpillWriter(writing.staging)
        elif writing.output.partition_by:
            self._sink = GroupWriter(writing.staging, writing.compression, writing.block_bytes)
        else:
            self._sink = _BySplit(partial(PieceWriter, writing, expected_bytes))

    def add(self, chunks: Iterable[Chunk], advance: Advance = lambda _: None) -> None:
        self._stage(self.converter.outputs(chunks, advance))

    def _stage(self, outputs: Outputs) -> None:
        for group, output in outputs:
            if isinstance(output, list):
                self._quarantine.add(output)
            else:
                self._sink.add(group, output)

    def close(self) -> Receipt:
        converter, quarantine = self.converter, self._quarantine
        self._stage(converter.finish())
        share = converter.companion_share or 0
        partitions = {path: sorted(own) for path, own in converter.partitions.items()}
        told = quarantine.first, dict(converter.counts), converter.rows_read, partitions
        return Receipt(self._sink.close(), share, quarantine.close(), *told)


def _piece_limits(sizes: SizeRange | None, expected: int | None) -> Iterator[float]:
    """The size at which to end each piece, chosen so that each is already a shard. The last may run on."""
    if sizes is None:
        return repeat(inf)
    if expected is None:
        # While the stream may yet prove short, each piece leaves room for any end that is too small by itself.
        return chain(repeat(min(sizes.middle, sizes.most - sizes.least), _ROOMY_PIECES), repeat(sizes.middle))
    count = max(1, round(expected / sizes.middle), -(-expected // sizes.most))
    return chain(repeat(expected / count, count - 1), [sizes.most], repeat(sizes.middle))


class _BySplit:
    """Sends each split to a sink of its own, so that the largest is written only once."""

    def __init__(self, open_sink: Callable[[], Sink]) -> None:
        self._open = open_sink
        self._sinks: dict[str, Sink] = {}

    def add(self, group: str, output: Any) -> None:
        if group not in self._sinks:
            refuse_too_many(len(self._sinks) + 1)
            self._sinks[group] = self._open()
        self._sinks[group].add(group, output)

    def close(self) -> list[Piece]:
        sinks = self._sinks or {"": self._open()}  # a table without rows still has its columns
        return [replace(piece, group=group) for group, sink in sinks.items() for piece in sink.close()]


class _TableSink:
    def __init__(self, writing: Writing) -> None:
        self._file, self._rows = StagedFile(writing.staging), 0
        self._writer = writing.writer.open(self._file)

    def add(self, _: str, batch: pa.RecordBatch) -> None:
        self._writer.write(batch)
        self._rows += batch.num_rows

    def close(self) -> list[Piece]:
        self._writer.close()
        return [self._file.close(self._rows)]


class _FileSink:
    """Stages a file for each row, with its path as its group. On a store, many are on their way at once."""

    def __init__(self, staging: str) -> None:
        self._staging = staging
        self._held: list[tuple[str, Block]] = []
        self._held_bytes = 0
        self._pieces: list[Piece] = []

    def add(self, path: str, block: Block) -> None:
        self._held.append((path, block))
        self._held_bytes += block.data.size + _BLOCK_OVERHEAD
        if self._held_bytes >= _HELD_BYTES // 2 or "://" not in self._staging:
            self._flush()

    def _flush(self) -> None:
        def staged(row: tuple[str, Block]) -> Piece:
            return replace(staged_bytes(self._staging, row[1].data), rows=1, group=row[0])

        self._pieces += files.in_parallel(staged, self._held)
        self._held, self._held_bytes = [], 0

    def close(self) -> list[Piece]:
        self._flush()
        return self._pieces


_HELD_BYTES = 128 << 20
_BLOCK_OVERHEAD = 65_536  # the least that an encoding allocates
_RECORD_OVERHEAD = 48  # what sorting one takes


class _Joiner:
    """Passes on small neighbours as one block, so that tiny inputs compress well and keep the index short."""

    def __init__(self, size: int, emit: Callable[[Block], None]) -> None:
        self._size, self._emit = size, emit
        self._held, self._rows = bytearray(), 0

    def add(self, block: Block) -> None:
        is_large = 8 * block.data.size > self._size
        if is_large or len(self._held) + block.data.size > self._size:
            self.flush()
        if is_large:
            self._emit(block)
        else:
            self._held += memoryview(block.data)
            self._rows += block.rows

    def flush(self) -> None:
        if self._held:
            self._emit(Block(pa.py_buffer(self._held), self._rows))
            self._held, self._rows = bytearray(), 0


class PieceWriter:
    """Starts a new piece wherever a block would take the current one past its limit.

    A piece stays open until the next is large enough for a shard, so that a short end can still join it.
    """

    def __init__(self, writing: Writing, expected_bytes: int | None) -> None:
        self._most_block_bytes = writing.block_bytes if writing.format.has_records else 2**62  # lines are not cut
        self._open = partial(PieceFile, writing.staging, writing.compression, writing.writer.header)
        self._compression, self._limits = writing.compression, _piece_limits(writing.sizes, expected_bytes)
        self._joiner = _Joiner(writing.block_bytes, self._write)
        sizes: tuple[float, float] = writing.sizes or (0, inf)
        self._least, self._most = sizes
        self._previous: PieceFile | None = None
        self._current: PieceFile | None = None
        self._limit = 0.0
        self._pieces: list[Piece] = []

    def add(self, _: str, block: Block) -> None:
        for part in records.smaller_blocks(block, self._most_block_bytes):
            self._joiner.add(part)

    def _write(self, block: Block) -> None:
        stored, entries = stored_form(block, self._compression)
        current = self._current
        if current is None or current.size + len(stored) > (self._limit if current.size >= self._least else self._most):
            self._close_previous()
            self._previous, current, self._limit = current, self._open(), next(self._limits)
            self._current = current
        current.add(stored, entries)
        if current.size >= self._least:
            self._close_previous()

    def _close_previous(self) -> None:
        if self._previous is not None:
            self._pieces.append(self._previous.close())
            self._previous = None

    def close(self) -> list[Piece]:
        self._joiner.flush()
        ends = [] if self._current is None else [self._current.close()]
        if self._previous is not None and self._previous.size + ends[0].size <= self._most:
            end = ends.pop()
            for _, stored, entries in read_spans([Span(end.path, end.start, end.blocks)]):
                self._previous.add(stored, entries)
        self._close_previous()
        return self._pieces + ends


class GroupWriter:
    """Writes the records of any number of groups to one file, a long stretch of each at a time.

    It sorts them only then, since each group costs Python time.
    """

    def __init__(self, staging: str, compression: Compression, block_bytes: int) -> None:
        self._staging, self._compression, self._block_bytes = staging, compression, block_bytes
        self._file: StagedFile | None = None
        self._numbers: dict[str, int] = {}
        self._held: list[tuple[Block, Ints]] = []
        self._held_bytes = 0
        self._pieces: list[Piece] = []

    def add(self, _: str, mixed: Mixed) -> None:
        numbers = np.array([self._numbers.setdefault(name, len(self._numbers)) for name in mixed.names])
        self._held.append((mixed.block, numbers[mixed.groups]))
        self._held_bytes += mixed.block.data.size + _RECORD_OVERHEAD * mixed.block.rows + _BLOCK_OVERHEAD
        if self._held_bytes >= _HELD_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._held:
            blocks, groups = zip(*self._held, strict=True)
            self._file, names = self._file or StagedFile(self._staging), list(self._numbers)
            for group, block, _ in records.grouped(list(blocks), np.concatenate(groups)):
                self._pieces.append(self._stretch(self._file, names[group], block))
        self._numbers, self._held, self._held_bytes = {}, [], 0

    def _stretch(self, file: StagedFile, group: str, block: Block) -> Piece:
        start, index = file.size, []
        for part in records.smaller_blocks(block, self._block_bytes):
            stored, entries = stored_form(part, self._compression)
            file.write(stored)
            index += entries
        return Piece(file.path, file.size - start, 0, block.rows, start, np.array(index), group=group, is_shard=False)

    def close(self) -> list[Piece]:
        self._flush()
        if self._file:
            self._file.close()
        return self._pieces
