"""The two stages of a shuffle: spread, for buckets that would not fit in memory, and the sort itself."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardmill.dataset import cutting, packing, shuffling
from shardmill.dataset.pieces import Piece
from shardmill.dataset.shuffling import Buckets, Load, SpillWriter
from shardmill.formats.base import Advance
from shardmill.job import source
from shardmill.job.converting import Writing
from shardmill.job.resume import Receipt
from shardmill.job.spec import SizeRange
from shardmill.job.writing import piece_writer

_SMALLEST_TASK = SizeRange(16_000_000, 32_000_000)
_USUAL_TASK = SizeRange(100_000_000, 200_000_000)


class Stretch(NamedTuple):
    """A stretch of one group's records."""

    group: str
    loads: list[Load]

    @property
    def size(self) -> int:
        return sum(map(packing.size_of, self.loads))


def weigh(stretches: list[Stretch]) -> int:
    return sum(stretch.size for stretch in stretches)


def _described(stage: str, stretches: list[Stretch]) -> object:
    return stage, [[list(map(vars, load)) for load in stretch.loads] for stretch in stretches]


def spread_tasks(groups: dict[str, list[Piece]]) -> tuple[list[Piece], list[list[Stretch]]]:
    """The spills that can be sorted as they are, and the tasks that spread the others."""
    ready, tasks = [], []
    for group, spills in groups.items():
        buckets = Buckets(spills)
        if buckets.fit_memory:
            ready += spills
            continue
        for spans in buckets.spans(np.arange(len(buckets.sizes) + 1)):
            sizes = np.array([packing.size_of([span]) for span in spans])
            cuts = cutting.even_cuts(sizes, 1 + int(sizes.sum()) // (4 * shuffling.SPILL_BYTES))
            tasks += [[Stretch(group, [spans[first:stop]])] for first, stop in pairwise(cuts.tolist())]
    return ready, tasks


def spread(writing: Writing, stretches: list[Stretch], advance: Advance) -> Receipt:
    def work() -> Receipt:
        writer = SpillWriter(writing.staging, depth=2)
        for group, (load,) in stretches:
            for block in shuffling.read(load):
                writer.hold(group, block)
                advance(block.data.size)
        return Receipt(writer.close())

    return writing.recalled(_described("spread", stretches), work)


def sort_tasks(groups: dict[str, list[Piece]], writing: Writing) -> list[list[Stretch]]:
    """Real sizes are known by now, so an uncompressed stretch is cut to be one shard."""
    sizes = max(writing.sizes, _SMALLEST_TASK) if writing.sizes and writing.compression == "none" else _USUAL_TASK
    stretches = []
    for group, spills in groups.items():
        buckets = Buckets(spills)
        stretches += [Stretch(group, loads) for loads in buckets.loads(cutting.cut(buckets.sizes, *sizes))]
    return source.in_groups(stretches, [stretch.size for stretch in stretches])


def sort(writing: Writing, stretches: list[Stretch], advance: Advance) -> Receipt:
    def work() -> Receipt:
        pieces = []
        for stretch in stretches:
            writer = piece_writer(writing, stretch.size if writing.compression == "none" else None)
            for block in (each for load in stretch.loads for each in shuffling.in_order(load, writing.block_bytes)):
                writer.add(stretch.group, block)
                advance(block.data.size)
            pieces += [replace(piece, group=stretch.group) for piece in writer.close()]
        return Receipt(pieces)

    return writing.recalled(_described("shuffle", stretches), work)
