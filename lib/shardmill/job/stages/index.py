"""Index: lists the offsets of each shard's records, for `--index`."""

from functools import partial

from shardmill.dataset import indexes
from shardmill.dataset.pieces import Piece
from shardmill.formats.base import Advance
from shardmill.job.converting import Writing
from shardmill.job.plan import Job
from shardmill.job.resume import Receipt
from shardmill.job.source import in_groups
from shardmill.job.stages import Stage, Work


def _work(job: Job) -> Work[list[Piece], list[Piece]]:
    sizes = [shard.size for shard in job.packed]
    return Work(partial(_run, job.writing), in_groups(job.packed, sizes), sum(sizes))


def _run(writing: Writing, shards: list[Piece], advance: Advance) -> list[Piece]:
    task = ["index", [shard.path for shard in shards]]
    return writing.recalled(
        task, lambda: Receipt([indexes.write(each, writing.staging, advance) for each in shards])
    ).pieces


def _merge(job: Job, results: list[list[Piece]]) -> None:
    job.indexes = [piece for pieces in results for piece in pieces]


STAGE = Stage("index", _work, _merge)
