"""Runs a job on the engine that it names."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from shardmill.dataset import commit
from shardmill.errors import needs_extra
from shardmill.job.progress import Progress
from shardmill.job.spec import JobSpec
from shardmill.job.stages import Outcome, Run

# Each module has run_job(run, progress). It returns None where it has only submitted the job.
_ENGINES = {"local": "shardmill.job.local", "spark": "shardmill.spark.engine", "beam": "shardmill.beam.engine"}


@contextmanager
def started(spec: JobSpec) -> Iterator[Run]:
    """A new run, which leaves nothing behind if it fails."""
    run = Run.of(spec)
    new_folders = commit.missing_folders(run.place)
    try:
        yield run
    except BaseException:
        commit.abandon(run.place, run.id, new_folders)
        raise


def run_job(spec: JobSpec, progress: Progress) -> Outcome | None:
    with needs_extra(spec.engine):
        engine = import_module(_ENGINES[spec.engine])
    with started(spec) as run:
        outcome: Outcome | None = engine.run_job(run, progress)
    return outcome
