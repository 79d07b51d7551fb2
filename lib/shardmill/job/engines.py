"""Runs a job on the engine that it names."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from shardmill.dataset import commit
from shardmill.errors import ShardmillError, needs_extra
from shardmill.job import resuming
from shardmill.job.destination import Outcome, Run
from shardmill.job.progress import Progress
from shardmill.job.spec import JobSpec

# Each module has run_job(run, progress). It returns None where it has only submitted the job.
_ENGINES = {"local": "shardmill.job.local", "spark": "shardmill.spark.engine", "beam": "shardmill.beam.engine"}


@contextmanager
def tidied(run: Run) -> Iterator[Run]:
    """A run leaves nothing behind but what it commits or, if it was cut short, what the next can resume from."""
    new_folders = commit.missing_folders(run.place)
    try:
        yield run
    except BaseException as error:
        if run.key and resuming.is_passing(error) and resuming.may_have_receipts(run.place.staging(run.key)):
            if isinstance(error, ShardmillError):
                error.remedy += " The same command resumes from the tasks that finished."
        else:
            commit.abandon(run.place, run.own_folder if resuming.is_passing(error) else run.home, new_folders)
        raise
    commit.abandon(run.place, run.own_folder, new_folders)


def run_job(spec: JobSpec, progress: Progress) -> Outcome | None:
    with needs_extra(spec.engine):
        engine = import_module(_ENGINES[spec.engine])
    with tidied(Run.of(spec)) as run:
        outcome: Outcome | None = engine.run_job(run, progress)
    return outcome
