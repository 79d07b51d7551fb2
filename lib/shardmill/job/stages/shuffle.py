"""Shuffle: sorts the staged records by random keys. Spread comes first, for buckets that would not fit in memory."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardmill.dataset import packing, shuffling
from shardmill.dataset.cutting import cut, even_cuts
from shardmill.dataset.pieces import by_group
from shardmill.formats.base import Advance
from shardmill.job.converting import Writing
from shardmill.job.plan import Job
from shardmill.job.resume import Receipt
from shardmill.job.source import in_groups
from shardmill.job.stages import Stage, Work
from shardmill.job.staging import PieceWriter
from shardmill.options.writing import SizeRange

_SMALLEST_TASK = SizeRange(16_000_000, 32_000_000)
_USUAL_TASK = SizeRange(100_000_000, 200_000_000)


class Stretch(NamedTuple):
    """Neighbouring buckets of one folder's records."""

    group: str
    loads: list[shuffling.Load]

    @property
    def size(self) -> int:
        return sum(map(packing.size_of, self.loads))


def _described(stage: str, stretches: list[Stretch]) -> object:
    return stage, [[list(map(vars, load)) for load in stretch.loads] for stretch in stretches]


def _spread_work(job: Job) -> Work[list[Stretch], Receipt]:
    """Spills whose buckets fit in memory stay in the job as they are. The others become tasks."""
    groups, job.pieces, tasks = by_group(job.pieces), [], []
    for group, spills in groups.items():
        buckets = shuffling.Buckets(spills)
        if buckets.fit_memory:
            job.pieces += spills
            continue
        for spans in buckets.spans(np.arange(len(buckets.sizes) + 1)):
            sizes = np.array([packing.size_of([span]) for span in spans])
            cuts = even_cuts(sizes, 1 + int(sizes.sum()) // (4 * shuffling.SPILL_BYTES))
            tasks += [[Stretch(group, [spans[first:stop]])] for first, stop in pairwise(cuts.tolist())]
    return Work(partial(_spread, job.writing), tasks, sum(stretch.size for (stretch,) in tasks))


def _spread(writing: Writing, stretches: list[Stretch], advance: Advance) -> Receipt:
    def work() -> Receipt:
        writer = shuffling.SpillWriter(writing.staging, depth=2)
        for group, (load,) in stretches:
            for block in shuffling.read(load):
                writer.hold(group, block)
                advance(block.data.size)
        return Receipt(writer.close())

    return writing.recalled(_described("spread", stretches), work)


def _sort_work(job: Job) -> Work[list[Stretch], Receipt]:
    """List the sorting tasks. Real sizes are known by now, so an uncompressed stretch is cut to be one shard."""
    writing, groups, job.pieces, stretches = job.writing, by_group(job.pieces), [], []
    sizes = max(writing.sizes, _SMALLEST_TASK) if writing.sizes and writing.compression == "none" else _USUAL_TASK
    for group, spills in groups.items():
        buckets = shuffling.Buckets(spills)
        stretches += [Stretch(group, loads) for loads in buckets.loads(cut(buckets.sizes, *sizes))]
    weights = [stretch.size for stretch in stretches]
    return Work(partial(_sort, writing), in_groups(stretches, weights), sum(weights))


def _sort(writing: Writing, stretches: list[Stretch], advance: Advance) -> Receipt:
    def work() -> Receipt:
        pieces = []
        for stretch in stretches:
            writer = PieceWriter(writing, stretch.size if writing.compression == "none" else None)
            for block in (each for load in stretch.loads for each in shuffling.in_order(load, writing.block_bytes)):
                writer.add(stretch.group, block)
                advance(block.data.size)
            pieces += [replace(piece, group=stretch.group) for piece in writer.close()]
        return Receipt(pieces)

    return writing.recalled(_described("shuffle", stretches), work)


def _merge(job: Job, receipts: list[Receipt]) -> None:
    job.pieces += [piece for receipt in receipts for piece in receipt.pieces]


SPREAD, SORT = Stage("spread", _spread_work, _merge), Stage("shuffle", _sort_work, _merge)
