"""Pack: decides which blocks make each shard, and copies those of the pieces that are not yet shards."""

from collections.abc import Sequence
from functools import partial

from shardmill.dataset import packing
from shardmill.dataset.packing import ShardPlan, Span
from shardmill.dataset.pieces import Piece, by_group
from shardmill.formats.base import Advance
from shardmill.job.converting import Writing
from shardmill.job.plan import Job
from shardmill.job.resume import Receipt
from shardmill.job.source import in_groups
from shardmill.job.stages import Stage, Work
from shardmill.job.whole_files import refuse_clashes


def _work(job: Job) -> Work[list[list[Span]], list[Piece]]:
    if job.writing.format.takes_any_file:
        refuse_clashes(job.pieces, job.run.spec.output)
        job.shards, job.pieces = [(piece.group, piece) for piece in job.pieces], []
        return Work(partial(_run, job.writing), [], 0)
    first = "".join(f"{split}/" for split in job.manifest.splits[:1])
    # With no rows, there is still one file: an empty shard, or a table that has only its columns.
    groups = by_group(job.pieces) or {first: [] if job.writing.format.has_blocks else job.pieces[:1]}
    job.shards, job.pieces = [(group, each) for group, pieces in groups.items() for each in _plans(job, pieces)], []
    unpacked = [shard for _, shard in job.shards if not isinstance(shard, Piece)]
    sizes = list(map(packing.size_of, unpacked))
    return Work(partial(_run, job.writing), in_groups(unpacked, sizes), sum(sizes))


def _plans(job: Job, pieces: list[Piece]) -> Sequence[ShardPlan]:
    writing, spec = job.writing, job.run.spec
    if writing.sizes:
        return packing.by_size(pieces, writing.sizes.least, writing.sizes.most, writing.compression)
    if spec.is_single_file and writing.writer.unended:
        return [packing.without_ending(pieces, writing.writer.unended)]
    if writing.format.has_blocks and (spec.is_single_file or spec.num_shards or not pieces):
        return packing.by_count(pieces, spec.num_shards or 1)
    return pieces


def _run(writing: Writing, shards: list[list[Span]], advance: Advance) -> list[Piece]:
    def assembled(spans: list[Span]) -> Piece:
        return packing.assemble(spans, writing.staging, writing.compression, writing.writer.header, advance)

    task = [list(map(vars, spans)) for spans in shards]
    return writing.recalled(task, lambda: Receipt(list(map(assembled, shards)))).pieces


def _merge(job: Job, results: list[list[Piece]]) -> None:
    fresh = (piece for pieces in results for piece in pieces)
    job.shards = [(group, shard if isinstance(shard, Piece) else next(fresh)) for group, shard in job.shards]


STAGE = Stage("pack", _work, _merge)
