"""A shuffle as a sort by random keys, on disk.

Write tasks stage runs, whose records lie in buckets by the first bits of their keys. A load is some neighbouring
buckets from every run, and is sorted in memory. Where one bucket is too large, it is first spread over finer ones.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.codec import arrays
from shardmill.codec.arrays import Ints, offsets_from
from shardmill.codec.hashing import Hashes
from shardmill.codec.kernels import ordering
from shardmill.codec.records import Block, Pending
from shardmill.dataset import cutting, packing
from shardmill.dataset.packing import Span
from shardmill.dataset.pieces import CHECKSUM, ROWS, SIZE, Piece, StagedFile

BUCKET_BITS = 9
RUN_BYTES = 96 << 20
LOAD_BYTES = 200 << 20
BUCKET = CHECKSUM  # a run's index has a row for each bucket, with its number in this column

_BLOCK_BYTES = 1 << 20
_RECORD_OVERHEAD = 64  # what sorting spends on each

Load = list[Span]


class Keyed(NamedTuple):
    block: Block
    keys: Hashes


class _Located(NamedTuple):
    """Records that carry their keys."""

    buffers: list[pa.Buffer]  # which the addresses lie in
    addresses: Ints
    sizes: Ints
    keys: Hashes

    @classmethod
    def of(cls, block: Block, path: str) -> "_Located":
        """Called at once for each block, while that is in the CPU's cache."""
        (data, rows), start = block, block.data.address
        addresses, keys = np.full(rows + 1, start + data.size), np.empty(rows, np.uint64)
        if not ordering.find_keys(start, start + data.size, rows, arrays.address(addresses), arrays.address(keys)):
            raise packing.missing_piece(path)
        return cls([data], addresses[:-1], addresses[1:] - addresses[:-1], keys)

    @classmethod
    def joined(cls, parts: list["_Located"]) -> "_Located":
        _, *columns = zip(*parts, strict=True)
        return cls([buffer for part in parts for buffer in part.buffers], *map(np.concatenate, columns))

    def blocks(self, order: Ints, size: int, *, keeps_keys: bool) -> Iterator[Block]:
        addresses = self.addresses[order]
        write = partial(ordering.gather, arrays.address(addresses), int(keeps_keys))
        yield from Pending(len(order), write).blocks(size)


class RunWriter:
    def __init__(self, staging: str, depth: int = 1) -> None:
        self._staging, self._shift = staging, np.uint64(64 - depth * BUCKET_BITS)
        self._file: StagedFile | None = None
        self._held: dict[str, list[_Located]] = {}
        self._held_bytes = 0
        self._runs: list[Piece] = []

    def add(self, group: str, keyed: Keyed) -> None:
        (data, rows), keys = keyed
        copy = pa.allocate_buffer(data.size)
        ordering.copy_with_keys(data.address, data.size, rows, arrays.address(keys), copy.address)
        self.hold(group, Block(copy, rows))

    def hold(self, group: str, block: Block) -> None:
        """Records that have their keys, in memory of their own."""
        self._held.setdefault(group, []).append(_Located.of(block, self._staging))
        self._held_bytes += block.data.size + _RECORD_OVERHEAD * (block.rows + 16)
        if self._held_bytes >= RUN_BYTES:
            self._flush()

    def _flush(self) -> None:
        for group, parts in self._held.items():
            file = self._file = self._file or StagedFile(self._staging)
            located, start = _Located.joined(parts), file.size
            buckets = (located.keys >> self._shift).astype(np.int64)
            lowest = int(buckets.min())
            buckets -= lowest
            order = np.argsort(buckets.astype(np.min_scalar_type(buckets.max())), kind="stable")
            for block in located.blocks(order, _BLOCK_BYTES, keeps_keys=True):
                file.write(block.data)
            rows, sizes = np.bincount(buckets), np.bincount(buckets, located.sizes).astype(np.int64)
            index = np.stack([rows, sizes, sizes, lowest + np.arange(len(rows))], 1)[rows > 0]
            self._runs.append(
                Piece(file.path, file.size - start, 0, len(order), start, index, group=group, is_shard=False)
            )
        self._held, self._held_bytes = {}, 0

    def close(self) -> list[Piece]:
        self._flush()
        if self._file:
            self._file.close()
        return self._runs


class Buckets:
    """One group's buckets, over all its runs."""

    def __init__(self, runs: list[Piece]) -> None:
        self._runs = runs
        self._numbers = np.unique(np.concatenate([run.blocks[:, BUCKET] for run in runs]))
        self.sizes, self._memory = np.zeros((2, len(self._numbers)), np.int64)
        for run in runs:
            places = self._places(run)
            self.sizes[places] += run.blocks[:, SIZE]
            self._memory[places] += run.blocks[:, SIZE] + _RECORD_OVERHEAD * run.blocks[:, ROWS]

    def _places(self, run: Piece) -> Ints:
        return np.searchsorted(self._numbers, run.blocks[:, BUCKET])

    @property
    def fit_memory(self) -> bool:
        return bool(self._memory.max() <= LOAD_BYTES)

    def loads(self, cuts: Ints) -> list[list[Load]]:
        """For the buckets between each two cuts, the loads that hold them."""
        parts = [
            first + cutting.even_cuts(self._memory[first:stop], -(-int(self._memory[first:stop].sum()) // LOAD_BYTES))
            for first, stop in pairwise(cuts.tolist())
        ]
        every = iter(self.spans(np.unique(np.concatenate(parts))))
        return [[next(every) for _ in own[1:]] for own in parts]

    def spans(self, cuts: Ints) -> list[Load]:
        loads: list[Load] = [[] for _ in cuts[1:]]
        for run in self._runs:
            starts = run.start + offsets_from(run.blocks[:, SIZE])
            which, firsts = np.unique(np.searchsorted(cuts, self._places(run), "right") - 1, return_index=True)
            for load, (first, stop) in zip(which.tolist(), pairwise([*firsts.tolist(), len(run.blocks)]), strict=True):
                loads[load].append(Span(run.path, int(starts[first]), run.blocks[first:stop]))
        return loads


def read(spans: list[Span]) -> Iterator[Block]:
    for _, stored, entries in packing.read_spans(spans):
        yield Block(stored, sum(entry[ROWS] for entry in entries))


def in_order(load: Load, block_bytes: int) -> Iterator[Block]:
    """A load's records by their keys, whole again."""
    located = _Located.joined([_Located.of(block, span.path) for span in load for block in read([span])])
    yield from located.blocks(np.argsort(located.keys), block_bytes, keeps_keys=False)
