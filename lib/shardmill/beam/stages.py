"""A job's stages as Beam steps.

A pipeline has one job element: a pickled Job or, once anything has failed, a pickled ShardmillError.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam

from shardmill.errors import ShardmillError
from shardmill.job import remote
from shardmill.job.stages import STAGES, Job, Stage


def pickled(make: Callable[[], Any]) -> bytes:
    try:
        return pickle.dumps(make())
    except ShardmillError as error:
        return pickle.dumps(error)


def unpickled(state: bytes) -> Any:
    if isinstance(value := pickle.loads(state), ShardmillError):
        raise value
    return value


def after(job: Any, stage: Stage) -> Any:
    """The job element once a stage has run. Only tasks and their receipts are shuffled."""
    name = stage.name.capitalize()
    shared = beam.pvalue.AsSingleton(job | f"{name}/Share" >> beam.Map(_shared))
    results = (
        job
        | f"{name}/List" >> beam.FlatMap(_tasks, STAGES.index(stage))
        | f"{name}/Spread" >> beam.GroupByKey()
        | f"{name}/Run" >> beam.Map(_run_task, stage.name, shared)
    )
    return job | f"{name}/Gather" >> beam.Map(_gather, STAGES.index(stage), beam.pvalue.AsList(results))


def _shared(state: bytes) -> tuple[str, bytes]:
    job = pickle.loads(state)
    return (job.run.staging, pickle.dumps(job.shared)) if isinstance(job, Job) else ("", b"")


def _tasks(state: bytes, stage: int) -> Iterator[tuple[int, bytes]]:
    job = pickle.loads(state)
    yield from enumerate(map(pickle.dumps, job.tasks_of(STAGES[stage]) if isinstance(job, Job) else ()))


def _run_task(indexed: tuple[int, Iterable[bytes]], stage: str, shared: tuple[str, bytes]) -> tuple[int, bytes]:
    index, tasks = indexed
    return index, remote.run_task(stage, *shared, next(iter(tasks)))


def _gather(state: bytes, stage: int, results: list[tuple[int, bytes]]) -> bytes:
    def advanced() -> Job:
        job: Job = unpickled(state)
        job.advance(STAGES[stage], remote.unpack_results(list(results)))
        return job

    return pickled(advanced)
