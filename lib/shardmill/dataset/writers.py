"""A task's blocks to staged pieces."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.arrays import Ints
from shardmill.codec import records
from shardmill.codec.records import Block
from shardmill.dataset.packing import Span, read_spans
from shardmill.dataset.pieces import Piece, PieceFile, StagedFile, stored_form
from shardmill.options.writing import Compression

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

    def __init__(
        self,
        staging: str,
        compression: Compression,
        header: bytes,
        block_bytes: int,
        sizes: tuple[float, float],
        limits: Iterator[float],
        *,
        are_records: bool,
    ) -> None:
        self._most_block_bytes = block_bytes if are_records else 2**62  # lines are not cut
        self._open = partial(PieceFile, staging, compression, header)
        self._compression, self._limits = compression, limits
        self._joiner = _Joiner(block_bytes, self._write)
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


class Mixed(NamedTuple):
    """Records of several groups, in memory of their own."""

    block: Block
    names: list[str]
    groups: Ints  # an index into the names for each record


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
