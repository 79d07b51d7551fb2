"""The local engine. Its workers are threads, as the kernels and Arrow both run without the GIL."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

from shardmill.formats.base import Advance
from shardmill.job import stages
from shardmill.job.destination import Outcome, Run
from shardmill.job.progress import Progress
from shardmill.job.source import Source
from shardmill.job.spec import cores
from shardmill.job.stages import MapTasks, Stage
from shardmill.schema.model import Schema


def map_tasks(
    call: Callable[[Any, Any, Advance], Any], shared: Any, tasks: list[Any], workers: int | None, progress: Progress
) -> list[Any]:
    """The first failure in task order is raised, and stops the tasks after it at their next batch."""
    stopped = threading.Event()

    def advance(amount: int) -> None:
        if stopped.is_set():
            raise CancelledError
        progress.advance(amount)

    if len(tasks) == 1:  # in the caller's thread, where its own iterator may have to run
        return [call(shared, tasks[0], advance)]
    pool = ThreadPoolExecutor(workers or cores())
    try:
        return list(pool.map(lambda task: call(shared, task, advance), tasks))
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)


def mapper(workers: int | None, progress: Progress) -> MapTasks:
    def map_stage(stage: Stage, shared: Any, tasks: list[Any]) -> list[Any]:
        progress.begin(stage.name, sum(map(stage.weigh, tasks)))
        return map_tasks(stage.run, shared, tasks, workers, progress)

    return map_stage


def run_job(run: Run, progress: Progress, source: Source | None = None) -> Outcome:
    return stages.run_stages(stages.plan(run, source), mapper(run.spec.workers, progress))


def settle(source: Source, progress: Progress) -> Schema:
    return stages.settle(source, mapper(source.spec.workers, progress))
