"""The driver's own work for 100,000 shards, from made-up receipts. No shard is written, and storage does nothing."""

import resource
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np

from measuring import Settings, at_most, heading, row
from shardmill.dataset import packing
from shardmill.dataset.pieces import MARK_BYTES, Piece
from shardmill.formats.base import Mark
from shardmill.job import local, sizing
from shardmill.job.driver import conversion, drive
from shardmill.job.plan import Run
from shardmill.job.resume import Receipt
from shardmill.job.sizing import Estimate
from shardmill.job.spec import JobSpec
from shardmill.job.stages import Work
from shardmill.storage import files
from shardmill.storage.files import File

_SHARDS = 100_000
_SECTIONS_IN_A_SHARD = 10  # an input has at most a million
_SHARD_BYTES, _BLOCK_BYTES, _BLOCK_ROWS = 150_000_000, 1_000_000, 2000
_MISFITS = 0.1  # the share of tasks whose estimate was far off


class _Driver:
    """Stands in for an engine and for a store, and keeps the time that it takes to make things up."""

    def __init__(self, staging: str, seed: int) -> None:
        self._staging, self._rng = staging, np.random.default_rng(seed)
        self.staged: list[File] = []
        self.calls: Counter[str] = Counter()
        self.seconds = 0.0

    def _piece(self, size: int) -> Piece:
        blocks = np.tile(np.array([_BLOCK_ROWS, _BLOCK_BYTES, _BLOCK_BYTES, 0]), (size // _BLOCK_BYTES, 1))
        marks = tuple(Mark(at, at // _BLOCK_BYTES * _BLOCK_ROWS, 2**31) for at in range(MARK_BYTES, size, MARK_BYTES))
        self.staged.append(file := File(f"{self._staging}/{len(self.staged):032x}.tmp", len(blocks) * _BLOCK_BYTES))
        return Piece(file.path, file.size, 2**31, len(blocks) * _BLOCK_ROWS, 0, blocks, marks)

    def map_tasks(self, stage: str, work: Work[Any, Any]) -> list[Any]:
        start, tasks = time.perf_counter(), work.tasks
        if stage == "write":
            errors = np.where(self._rng.random(len(tasks)) < _MISFITS, 0.4, self._rng.uniform(0.9, 1.1, len(tasks)))
            results = [
                Receipt([self._piece(int(task.expected_bytes * error))])
                for task, error in zip(tasks, errors, strict=True)
            ]
        else:
            results = [[self._piece(packing.size_of(spans)) for spans in task] for task in tasks]
        self.seconds += time.perf_counter() - start
        return results

    def counted(self, name: str) -> Callable[..., Any]:
        real = getattr(files, name)

        def call(path: str, *others: Any, **options: Any) -> Any:
            self.calls[name] += 1
            if name == "children" and path == files.parent(self._staging):
                return self.staged, []
            is_made_up = path.startswith(self._staging) and path.endswith(".tmp")
            return 1 if is_made_up else real(path, *others, **options)

        return call


def run(settings: Settings) -> None:
    source, shards = settings.file("clicks.parquet", 0.01), int(_SHARDS * settings.scale)
    program = conversion(run := Run.of(JobSpec.of(input=source, output=settings.output())))
    job = drive(program.start(), program.stages[:1], local.in_threads(1))  # the intake opens the source
    driver, start = _Driver(run.staging, settings.seed), time.perf_counter()
    section = replace(job.source.sections[0], weight=_SHARD_BYTES // _SECTIONS_IN_A_SHARD)
    job.source.sections = [
        replace(section, start=index, stop=index + 1) for index in range(shards * _SECTIONS_IN_A_SHARD)
    ]
    driver.seconds = time.perf_counter() - start
    storage = {name: driver.counted(name) for name in ("children", "size", "move")}
    with patch.multiple(files, **storage), patch.object(sizing, "_estimate", lambda *_: Estimate()):
        manifest = program.finish(drive(job, program.stages[1:], driver.map_tasks)).manifest
    elapsed, memory = time.perf_counter() - start - driver.seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    heading(
        "Simulated: planning, packing and committing", "shards", "TB", "driver's seconds", "peak MB", "storage calls"
    )
    row(
        f"{len(manifest.shards):,}",
        manifest.bytes / 1e12,
        at_most(elapsed, 60),
        at_most(memory // 1000, 2000),
        f"{driver.calls.total():,}",
    )
