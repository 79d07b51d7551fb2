"""Runs a job on the engine that it names."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from shardmill.dataset import commit
from shardmill.errors import ShardmillError, needs_extra
from shardmill.job import local, resume
from shardmill.job.destination import Outcome, Run
from shardmill.job.progress import Progress
from shardmill.job.source import open_input
from shardmill.job.spec import Engine, JobSpec
from shardmill.job.stats.spec import StatsSpec
from shardmill.summaries.statistics import statistics

# Each module has run_job(run, progress). It returns None where it has only submitted the job.
# Those that start something also have mapping(spec, progress), a context that gives a MapTasks.
_ENGINES = {"local": "shardmill.job.local", "spark": "shardmill.spark.engine", "beam": "shardmill.beam.engine"}


@contextmanager
def tidied(run: Run) -> Iterator[Run]:
    """A run leaves nothing behind but what it commits or, if it was cut short, what the next can resume from."""
    new_folders = commit.missing_folders(run.place)
    try:
        yield run
    except BaseException as error:
        if run.key and resume.is_passing(error) and resume.may_have_receipts(run.place.staging(run.key)):
            if isinstance(error, ShardmillError):
                error.remedy += " The same command resumes from the tasks that finished."
        else:
            commit.abandon(run.place, run.own_folder if resume.is_passing(error) else run.home, new_folders)
        raise
    commit.abandon(run.place, run.own_folder, new_folders)


def _load(engine: Engine) -> ModuleType:
    with needs_extra(engine):
        return import_module(_ENGINES[engine])


def run_job(spec: JobSpec, progress: Progress) -> Outcome | None:
    engine = _load(spec.engine)
    with tidied(Run.of(spec)) as run:
        outcome: Outcome | None = engine.run_job(run, progress)
    return outcome


def run_stats(spec: StatsSpec, progress: Progress) -> dict[str, Any]:
    source = open_input(spec)
    if spec.engine == "local":
        return statistics(source, local.mapper(spec.workers, progress))
    with _load(spec.engine).mapping(spec, progress) as map_tasks:
        return statistics(source, map_tasks)
