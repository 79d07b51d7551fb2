"""A shuffle as a sort by random keys, on disk.

Write tasks stage spills, whose records lie in buckets by the first bits of their keys. A load is some neighbouring
buckets from every spill, and is sorted in memory. Where one bucket is too large, it is first spread over finer ones.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardmill.arrays import Ints, offsets_from
from shardmill.arrays.hashing import Hashes
from shardmill.codec.records import Block, KeyedRecords, with_keys
from shardmill.dataset import packing
from shardmill.dataset.cutting import even_cuts
from shardmill.dataset.packing import Span
from shardmill.dataset.pieces import CHECKSUM, ROWS, SIZE, Piece, StagedFile

BUCKET_BITS = 9
SPILL_BYTES = 96 << 20
LOAD_BYTES = 200 << 20
BUCKET = CHECKSUM  # a spill's index has a row for each bucket, with its number in this column

_BLOCK_BYTES = 1 << 20
_RECORD_OVERHEAD = 64  # what sorting spends on each

Load = list[Span]


class Keyed(NamedTuple):
    block: Block
    keys: Hashes


class SpillWriter:
    def __init__(self, staging: str, depth: int = 1) -> None:
        self._staging, self._shift = staging, np.uint64(64 - depth * BUCKET_BITS)
        self._file: StagedFile | None = None
        self._held: dict[str, list[KeyedRecords]] = {}
        self._held_bytes = 0
        self._spills: list[Piece] = []

    def add(self, group: str, keyed: Keyed) -> None:
        self.hold(group, with_keys(*keyed))

    def hold(self, group: str, block: Block) -> None:
        """Hold records that already carry their keys. The block must own its memory."""
        self._held.setdefault(group, []).append(_located(block, self._staging))
        self._held_bytes += block.data.size + _RECORD_OVERHEAD * (block.rows + 16)
        if self._held_bytes >= SPILL_BYTES:
            self._flush()

    def _flush(self) -> None:
        for group, parts in self._held.items():
            file = self._file = self._file or StagedFile(self._staging)
            located, start = KeyedRecords.joined(parts), file.size
            buckets = (located.keys >> self._shift).astype(np.int64)
            lowest = int(buckets.min())
            buckets -= lowest
            order = np.argsort(buckets.astype(np.min_scalar_type(buckets.max())), kind="stable")
            for block in located.blocks(order, _BLOCK_BYTES, keeps_keys=True):
                file.write(block.data)
            rows, sizes = np.bincount(buckets), np.bincount(buckets, located.sizes).astype(np.int64)
            index = np.stack([rows, sizes, sizes, lowest + np.arange(len(rows))], 1)[rows > 0]
            self._spills.append(
                Piece(file.path, file.size - start, 0, len(order), start, index, group=group, is_shard=False)
            )
        self._held, self._held_bytes = {}, 0

    def close(self) -> list[Piece]:
        self._flush()
        if self._file:
            self._file.close()
        return self._spills


class Buckets:
    """One group's buckets, over all its spills."""

    def __init__(self, spills: list[Piece]) -> None:
        self._spills = spills
        self._numbers = np.unique(np.concatenate([spill.blocks[:, BUCKET] for spill in spills]))
        self.sizes, self._memory = np.zeros((2, len(self._numbers)), np.int64)
        for spill in spills:
            places = self._places(spill)
            self.sizes[places] += spill.blocks[:, SIZE]
            self._memory[places] += spill.blocks[:, SIZE] + _RECORD_OVERHEAD * spill.blocks[:, ROWS]

    def _places(self, spill: Piece) -> Ints:
        return np.searchsorted(self._numbers, spill.blocks[:, BUCKET])

    @property
    def fit_memory(self) -> bool:
        return bool(self._memory.max() <= LOAD_BYTES)

    def loads(self, cuts: Ints) -> list[list[Load]]:
        """For the buckets between each two cuts, the loads that hold them."""
        parts = [
            first + even_cuts(self._memory[first:stop], -(-int(self._memory[first:stop].sum()) // LOAD_BYTES))
            for first, stop in pairwise(cuts.tolist())
        ]
        every = iter(self.spans(np.unique(np.concatenate(parts))))
        return [[next(every) for _ in own[1:]] for own in parts]

    def spans(self, cuts: Ints) -> list[Load]:
        loads: list[Load] = [[] for _ in cuts[1:]]
        for spill in self._spills:
            starts = spill.start + offsets_from(spill.blocks[:, SIZE])
            which, firsts = np.unique(np.searchsorted(cuts, self._places(spill), "right") - 1, return_index=True)
            for load, (first, stop) in zip(
                which.tolist(), pairwise([*firsts.tolist(), len(spill.blocks)]), strict=True
            ):
                loads[load].append(Span(spill.path, int(starts[first]), spill.blocks[first:stop]))
        return loads


def read(spans: list[Span]) -> Iterator[Block]:
    for _, stored, entries in packing.read_spans(spans):
        yield Block(stored, sum(entry[ROWS] for entry in entries))


def in_order(load: Load, block_bytes: int) -> Iterator[Block]:
    """Yield a load's records sorted by their keys, with the keys taken out again."""
    located = KeyedRecords.joined([_located(block, span.path) for span in load for block in read([span])])
    yield from located.blocks(np.argsort(located.keys), block_bytes, keeps_keys=False)


def _located(block: Block, path: str) -> KeyedRecords:
    if (found := KeyedRecords.of(block)) is None:
        raise packing.missing_piece(path)
    return found
