"""Runs a job on the engine that it names."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from shardmill.dataset import commit
from shardmill.errors import needs_extra
from shardmill.job.destination import Outcome, Run
from shardmill.job.progress import Progress
from shardmill.job.spec import JobSpec

# Each module has run_job(run, progress). It returns None where it has only submitted the job.
_ENGINES = {"local": "shardmill.job.local", "spark": "shardmill.spark.engine", "beam": "shardmill.beam.engine"}


@contextmanager
def tidied(run: Run) -> Iterator[Run]:
    """A run leaves nothing behind but what it commits."""
    new_folders = commit.missing_folders(run.place)
    try:
        yield run
    finally:
        commit.abandon(run.place, run.id, new_folders)


def run_job(spec: JobSpec, progress: Progress) -> Outcome | None:
    with needs_extra(spec.engine):
        engine = import_module(_ENGINES[spec.engine])
    with tidied(Run.of(spec)) as run:
        outcome: Outcome | None = engine.run_job(run, progress)
    return outcome
