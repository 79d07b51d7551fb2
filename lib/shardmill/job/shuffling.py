"""The two stages of a shuffle: spread, for buckets that would not fit in memory, and the sort itself."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardmill.dataset import cutting, packing, shuffling
from shardmill.dataset.pieces import Piece
from shardmill.dataset.shuffling import Buckets, Load, RunWriter
from shardmill.formats.base import Advance
from shardmill.job import reading
from shardmill.job.converting import Writing
from shardmill.job.resuming import Receipt
from shardmill.job.spec import SizeRange
from shardmill.job.writing import piece_writer

_SMALLEST_TASK = SizeRange(16_000_000, 32_000_000)
_USUAL_TASK = SizeRange(100_000_000, 200_000_000)


class Part(NamedTuple):
    """A stretch of one group's records."""

    group: str
    loads: list[Load]

    @property
    def size(self) -> int:
        return sum(map(packing.size_of, self.loads))


def weigh(parts: list[Part]) -> int:
    return sum(part.size for part in parts)


def _described(stage: str, parts: list[Part]) -> object:
    return stage, [[list(map(vars, load)) for load in part.loads] for part in parts]


def spread_tasks(groups: dict[str, list[Piece]]) -> tuple[list[Piece], list[list[Part]]]:
    """The runs that can be sorted as they are, and the tasks that spread the others."""
    ready, tasks = [], []
    for group, runs in groups.items():
        buckets = Buckets(runs)
        if buckets.fit_memory:
            ready += runs
            continue
        for spans in buckets.spans(np.arange(len(buckets.sizes) + 1)):
            sizes = np.array([packing.size_of([span]) for span in spans])
            cuts = cutting.even_cuts(sizes, 1 + int(sizes.sum()) // (4 * shuffling.RUN_BYTES))
            tasks += [[Part(group, [spans[first:stop]])] for first, stop in pairwise(cuts.tolist())]
    return ready, tasks


def spread(writing: Writing, parts: list[Part], advance: Advance) -> Receipt:
    def work() -> Receipt:
        writer = RunWriter(writing.staging, depth=2)
        for group, (load,) in parts:
            for block in shuffling.read(load):
                writer.hold(group, block)
                advance(block.data.size)
        return Receipt(writer.close())

    return writing.recalled(_described("spread", parts), work)


def sort_tasks(groups: dict[str, list[Piece]], writing: Writing) -> list[list[Part]]:
    """Real sizes are known by now, so an uncompressed part is cut to be one shard."""
    sizes = max(writing.sizes, _SMALLEST_TASK) if writing.sizes and writing.compression == "none" else _USUAL_TASK
    parts = []
    for group, runs in groups.items():
        buckets = Buckets(runs)
        parts += [Part(group, loads) for loads in buckets.loads(cutting.cut(buckets.sizes, *sizes))]
    return reading.in_groups(parts, [part.size for part in parts])


def sort(writing: Writing, parts: list[Part], advance: Advance) -> Receipt:
    def work() -> Receipt:
        pieces = []
        for part in parts:
            writer = piece_writer(writing, part.size if writing.compression == "none" else None)
            for block in (each for load in part.loads for each in shuffling.in_order(load, writing.block_bytes)):
                writer.add(part.group, block)
                advance(block.data.size)
            pieces += [replace(piece, group=part.group) for piece in writer.close()]
        return Receipt(pieces)

    return writing.recalled(_described("shuffle", parts), work)
