"""Commit: names the shards and publishes them. It ends a job, and gives its outcome."""

from dataclasses import replace

from shardmill.dataset import commit as publishing
from shardmill.dataset import tfds
from shardmill.dataset.manifest import Shard
from shardmill.dataset.pieces import staged_bytes
from shardmill.job import resume
from shardmill.job.plan import Job, Outcome
from shardmill.storage import files


def commit(job: Job) -> Outcome:
    if job.outcome is not None:
        return job.outcome
    run, new, pieces, side_files = job.run, job.manifest, job.packed, dict(job.side_files)
    names = run.place.shard_names([group for group, _ in job.shards], job.destination.first_shard, run.id, new)
    shards = tuple(
        Shard(name, piece.rows, piece.size, piece.crc32c, piece.marks if new.has_records else ())
        for name, piece in zip(names, pieces, strict=True)
    )
    new = replace(new, shards=shards)
    if run.spec.tfds:
        described = tfds.metadata(new, files.name(run.spec.output))
        side_files |= {name: staged_bytes(run.staging, content) for name, content in described.items()}
    staged = publishing.Staged(
        run.home,
        replace(new, side_files=tuple(side_files)),
        pieces,
        job.indexes,
        list(side_files.values()),
        sorted(job.source.paths),
        run.key and resume.fingerprint(entry.file for entry in job.source.entries),
    )
    return Outcome(publishing.commit(run.target, job.destination.base, staged), job.source.notes, run.id)
