"""Staged files. Each is a valid shard made of indexed blocks, so it can be renamed or cut and joined."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import crc32c
import numpy as np
import pyarrow as pa

from shardmill.codec import records
from shardmill.codec.arrays import Ints
from shardmill.codec.records import Block
from shardmill.formats import compression as deflating
from shardmill.formats.base import Mark
from shardmill.formats.names import Compression
from shardmill.storage import files

# The columns of a block index. A block's checksum is the kind that its stream's trailer takes.
ROWS, SIZE, RAW_SIZE, CHECKSUM = range(4)

MARK_BYTES = 32_000_000
_HELD_BYTES = 128 << 20
_BLOCK_OVERHEAD = 65_536  # the least that an encoding allocates
_RECORD_OVERHEAD = 48  # what sorting one takes


@dataclass(frozen=True, eq=False)
class Piece:
    path: str
    size: int
    crc32c: int
    rows: int
    start: int  # of the first block
    blocks: Ints
    marks: tuple[Mark, ...] = ()
    group: str = ""  # its folder in the dataset
    is_shard: bool = True  # or else only a stretch of its file


class StagedFile:
    """A new file that keeps its own size and checksum. No two attempts at a task share a name."""

    def __init__(self, staging: str) -> None:
        self.path = files.join(staging, f"{uuid.uuid4().hex}.tmp")
        self.size = self.crc32c = 0
        self._stream = files.open_write(self.path)

    @property
    def closed(self) -> bool:
        return bool(self._stream.closed)

    def write(self, data: Any) -> None:
        self.crc32c = crc32c.crc32c(data, self.crc32c)
        with files.reporting(self.path, "write"):
            self.size += self._stream.write(data)

    def close(self, rows: int = 0, start: int = 0, blocks: Iterable[Iterable[int]] = ()) -> Piece:
        with files.reporting(self.path, "write"):
            self._stream.close()
        return Piece(self.path, self.size, self.crc32c, rows, start, np.array(blocks, np.int64).reshape(-1, 4))


def staged_bytes(staging: str, content: bytes) -> Piece:
    file = StagedFile(staging)
    file.write(content)
    return file.close()


class PieceFile:
    def __init__(self, staging: str, compression: Compression, header: bytes) -> None:
        self._file = StagedFile(staging)
        self._compression = compression
        self._trailer = deflating.Trailer(compression)
        self._blocks: list[Any] = []
        self._rows = 0
        self._marks: list[Mark] = []
        self._file.write(deflating.HEADERS[compression])
        if header:
            self.add(*stored_form(Block(pa.py_buffer(header), 0), compression))
            self._blocks.clear()
        self._start = self._file.size

    @property
    def size(self) -> int:
        """If it were closed now."""
        return self._file.size + len(bytes(self._trailer))

    def add(self, stored: Any, entries: list[list[int]]) -> None:
        """Blocks in their stored form, with their index."""
        file, last = self._file, self._marks[-1].offset if self._marks else 0
        if self._compression == "none" and file.size - last >= MARK_BYTES:
            self._marks.append(Mark(file.size, self._rows, file.crc32c))
        file.write(stored)
        self._blocks += entries
        for entry in entries:
            self._rows += entry[ROWS]
            self._trailer.add(entry[CHECKSUM], entry[RAW_SIZE])

    def close(self) -> Piece:
        self._file.write(bytes(self._trailer))
        return replace(self._file.close(self._rows, self._start, self._blocks), marks=tuple(self._marks))


def stored_form(block: Block, compression: Compression) -> tuple[Any, list[list[int]]]:
    stored = block.data if compression == "none" else deflating.deflate(block.data)
    return stored, [[block.rows, len(stored), block.data.size, deflating.Trailer(compression).checksum(block.data)]]


class Joiner:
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
    """Starts a new piece wherever a block would take the current one past its limit."""

    def __init__(
        self,
        staging: str,
        compression: Compression,
        header: bytes,
        block_bytes: int,
        limits: Iterator[float],
        *,
        are_records: bool,
    ) -> None:
        self._most_block_bytes = block_bytes if are_records else 2**62  # lines are not cut
        self._open = partial(PieceFile, staging, compression, header)
        self._compression, self._limits = compression, limits
        self._joiner = Joiner(block_bytes, self._write)
        self._current: PieceFile | None = None
        self._limit = 0.0
        self._pieces: list[Piece] = []

    def add(self, _: str, block: Block) -> None:
        for part in records.split(block, self._most_block_bytes):
            self._joiner.add(part)

    def _write(self, block: Block) -> None:
        stored, entries = stored_form(block, self._compression)
        if self._current is not None and self._current.size + len(stored) > self._limit:
            self._pieces.append(self._current.close())
            self._current = None
        if self._current is None:
            self._current, self._limit = self._open(), next(self._limits)
        self._current.add(stored, entries)

    def close(self) -> list[Piece]:
        self._joiner.flush()
        return self._pieces if self._current is None else [*self._pieces, self._current.close()]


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
        for part in records.split(block, self._block_bytes):
            stored, entries = stored_form(part, self._compression)
            file.write(stored)
            index += entries
        return Piece(file.path, file.size - start, 0, block.rows, start, np.array(index), group=group, is_shard=False)

    def close(self) -> list[Piece]:
        self._flush()
        if self._file:
            self._file.close()
        return self._pieces
