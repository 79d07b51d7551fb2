"""All of a job that an adapter may import: running a program, running a task remotely, and writing held rows."""

import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from typing import Any

import pyarrow as pa

from shardmill.errors import ShardmillError, UsageError, needs_extra
from shardmill.formats import memory
from shardmill.job import ENGINES, Progress, driver, local
from shardmill.job.converting import Writing
from shardmill.job.driver import Answer, Program, Runner, after_write, begin, conversion, drive, end, settle
from shardmill.job.plan import Destination, Job, Outcome, Run, start, tidied
from shardmill.job.resume import Receipt
from shardmill.job.source import ReadTask, Source, Tables, joined, open_source, read_tasks, resolved, settings_of
from shardmill.job.spec import JobSpec, ReadSpec
from shardmill.job.stages import Stage, Work, write
from shardmill.job.stages.commit import commit
from shardmill.job.staging import TaskWriter
from shardmill.schema.model import Schema
from shardmill.steps import chain
from shardmill.storage import files

__all__ = ["Answer", "Program", "Progress", "Runner", "Stage", "Work", "begin", "drive", "end", "local"]
# For an engine that already holds the rows to write:
__all__ += ["Destination", "Job", "JobSpec", "Receipt", "Run", "Writing", "after_write", "commit", "tidied"]
# For one that takes the rows that are read:
__all__ += ["ReadSpec", "ReadTask", "Source", "Tables", "joined", "open_source", "read_tasks", "resolved", "settle"]


def run_program(program: Program[Any, Answer], progress: Progress) -> Answer | None:
    """Run a program on its engine. The answer is None if the engine only saved it, as a Dataflow template."""
    with needs_extra(program.options.engine):
        engine = import_module(ENGINES[program.options.engine])
    answer: Answer | None = engine.run(program, progress)
    return answer


def run_job(spec: JobSpec, progress: Progress) -> Outcome | None:
    with tidied(Run.of(spec)) as run:
        return run_program(conversion(run), progress)


def run_task(staging: str | None, run: bytes, task: bytes) -> bytes:
    """Call a Work's pickled `run` on one of its pickled tasks."""
    return attempt(staging, lambda: unpickled_once(run)(pickle.loads(task), lambda _: None))


@lru_cache(maxsize=1)
def unpickled_once(shared: bytes) -> Any:
    """Unpickle what a stage's tasks share once in each process, as a wide schema takes long to prepare."""
    return pickle.loads(shared)


def attempt(staging: str | None, work: Callable[[], Any]) -> bytes:
    """Do the work and pickle its result or error, which an engine would else retry. A failure stops waiting tasks."""
    failed = files.join(staging or "", "failed")
    try:
        result = _Skipped() if staging and files.size(failed) is not None else work()
    except ShardmillError as error:
        result = error
        with suppress(ShardmillError):
            if staging:
                files.write_bytes(failed, b"", staging=staging)
    return pickle.dumps(result)


def unpack_results(indexed: list[tuple[int, bytes]]) -> list[Any]:
    """The results in task order. Raises the first failure."""
    results = [pickle.loads(result) for _, result in sorted(dict(indexed).items())]
    for result in results:
        if isinstance(result, ShardmillError):
            raise result
    if any(isinstance(result, _Skipped) for result in results):  # the failed task passed when it was retried
        raise ShardmillError("a task failed on its first attempt, which stopped the others", "Run the job again.")
    return results


_ROW_BITS = 33
MOST_TASKS = 1 << 62 - _ROW_BITS


def stream_run(path: Any, options: Mapping[str, Any]) -> Run:
    spec = JobSpec.of(input=path, output=path, **options)
    if not spec.output_format.has_records or spec.engine != "local":
        raise UsageError("this writes TFRecords, on the engine that holds the data", "Leave out `to` and `engine`.")
    run = Run.of(spec, reads_files=False)
    schema = run.spec.given_schema
    if schema is not None and any(feature.derive == "row_number" for feature in schema.features.values()):
        raise UsageError("row_number needs every task's count of rows in advance", "Add the numbers as a column.")
    if chain.may_learn(spec):
        cause = "rebalancing, or learning a vocabulary, reads the rows twice, and these are computed once"
        raise UsageError(cause, "List the vocabulary, or write the rows first and convert that dataset.")
    return run


def stream_job(destination: Destination, columns: pa.Schema | None, *, keeps_partitions: bool = True) -> Job:
    """Take a job up to its write stage, touching no storage. `columns` is None where the schema option gives them."""
    spec = destination.run.spec
    found = memory.named_columns(spec.given_schema or Schema.of({})) if columns is None else Schema.from_arrow(columns)
    reader = memory.StreamReader(settings_of(spec, 0), found, ())
    job = start(destination, Source(spec, reader, reader.sections(memory.NOWHERE), spec.given_schema))
    job.keeps_partitions = keeps_partitions
    return drive(job, driver.before_write(spec), local.in_threads(1))


def received(job: Job, receipts: list[Receipt]) -> Job:
    """End the write stage, whose tasks the engine has run by itself. `after_write` comes next."""
    return end(write.STAGE, job, receipts)


def finish_stream(job: Job, receipts: list[Receipt], runner: Runner) -> Outcome:
    return commit(drive(received(job, receipts), after_write(job.run.spec), runner))


class StreamWriter:
    """Stages one task's share of the rows that an engine holds."""

    def __init__(self, writing: Writing, task: int) -> None:
        """`task` keeps its rows' numbers apart from those of other tasks, since a sample or a shuffle uses them."""
        self._writing, self._writer = writing, TaskWriter(writing, task << _ROW_BITS)
        self._columns = list(writing.source_schema.sources())
        self.rows = 0

    def add(self, table: pa.Table | pa.RecordBatch) -> None:
        for chunk in self._writing.chain.slices(memory.chunks([table], self._columns, self.rows)):
            self._writer.add(chunk)
        self.rows += table.num_rows

    def close(self) -> Receipt:
        return self._writer.close()


class _Skipped:
    """The result of a task that did not run, because another had failed."""
