"""A job of 15 TB without its data: the real driver sends a worker process the messages that an engine would.

The files are sparse, so the folder's file system must support that. `simulated_worker.py` says what is made up.
"""

import multiprocessing
import resource
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq

import simulated_worker as worker
from measuring import Settings, at_most, heading, row
from shardmill.job import remote, sizing
from shardmill.job.driver import conversion, drive
from shardmill.job.plan import Run
from shardmill.job.spec import JobSpec
from shardmill.job.stages import Work

FILES = 15_000
JOBS: dict[str, dict[str, Any]] = {"plain": {}, "shuffled": {"shuffle": True}, "partitioned": {"partition_by": "c0"}}

_COLUMNS = 40
_SPAWNING = multiprocessing.get_context("spawn")  # so that each process has a peak of its own


class Figures(NamedTuple):
    shards: int
    bytes: int
    largest_message: int
    collected: int
    peak: int  # of the driver's memory
    drivers_requests: int
    workers_requests: int


class _Engine:
    def __init__(self, staging: str, pool: ProcessPoolExecutor) -> None:
        self._staging, self._pool = staging, pool
        self.largest = self.collected = self.requests = 0

    def run_tasks(self, stage: str, work: Work[Any, Any]) -> list[Any]:
        shared, messages, results = remote.shared_message(work), list(remote.task_messages(work.tasks)), []
        run = partial(worker.run_task, stage, len(messages), self._staging, shared)
        for (_, task), (result, requests) in zip(messages, self._pool.map(run, messages, chunksize=64), strict=True):
            self.largest = max(self.largest, len(shared) + len(task), len(result[1]))
            self.collected += len(result[1])
            self.requests += requests
            results.append(result)
        return remote.unpack_results(results)


def _inputs(folder: Path, count: int) -> Path:
    """Make the empty input files, and return the one real file whose footer stands for theirs."""
    (folder / "in").mkdir(parents=True)
    for number in range(count):
        worker.make_sparse(str(folder / f"in/part-{number:05}.parquet"), worker.FILE_BYTES)
    table = pa.table({f"c{column}": range(worker.ROW_GROUPS) for column in range(_COLUMNS)})
    pq.write_table(table, model := folder / "model.parquet", row_group_size=1)
    return model


def _drive(name: str, folder: Path, files: int, seed: int) -> Figures:
    model, requests = _inputs(folder, files), Counter[str]()
    run = Run.of(JobSpec.of(input=folder / "in", output=folder / "out", **JOBS[name]))
    program = conversion(run)
    with ProcessPoolExecutor(1, _SPAWNING, worker.start, (str(model), seed)) as pool:
        worker.count_requests(requests)
        worker.read_footers_from(str(model))
        patch.object(sizing, "estimate", lambda *_: sizing.Estimate()).start()
        engine = _Engine(run.staging, pool)
        job = program.start()
        for stage in program.stages:
            job = drive(job, [stage], engine.run_tasks)
            # Beam also sends the state on after each stage.
            engine.largest = max(engine.largest, len(remote.packed(job)))
        manifest = program.finish(job).manifest
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    messages = engine.largest, engine.collected
    return Figures(len(manifest.shards), manifest.bytes, *messages, peak, requests.total(), engine.requests)


def simulated(name: str, folder: Path, files: int, seed: int = 0) -> Figures:
    with ProcessPoolExecutor(1, _SPAWNING) as pool:
        return pool.submit(_drive, name, folder, files, seed).result()


def run(settings: Settings) -> None:
    sizes = "largest message, MB", "driver collects, MB", "driver's peak MB"
    heading("Simulated: a job of 15 TB", "job", "TB", "shards", *sizes, "driver's requests", "workers' requests")
    for name in settings.chosen(JOBS):
        found = simulated(name, settings.output(), max(int(FILES * settings.scale), 1), settings.seed)
        settings.clear()
        row(
            name,
            found.bytes / 1e12,
            f"{found.shards:,}",
            at_most(found.largest_message / 1e6, 32),
            at_most(found.collected / 1e6, 256),
            at_most(found.peak / 1e6, 2000),
            f"{found.drivers_requests:,}",
            f"{found.workers_requests:,}",
        )
