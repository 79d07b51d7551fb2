"""Data that an engine already holds, such as a DataFrame or a PCollection. It joins a job at the write stage."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from shardmill.errors import UsageError
from shardmill.formats import memory
from shardmill.job import driver, local, reports
from shardmill.job.converting import Writing
from shardmill.job.driver import Runner, after_write, drive, end, may_inherit
from shardmill.job.inheriting import changed, lenient
from shardmill.job.plan import Destination, Job, Outcome, Run, start
from shardmill.job.reports import Report
from shardmill.job.source import Source, settings_of
from shardmill.job.spec import JobSpec
from shardmill.job.stages import write
from shardmill.job.stages.commit import commit
from shardmill.job.staging import TaskWriter
from shardmill.schema.binding import needs_types
from shardmill.schema.model import Schema
from shardmill.steps import chain

_ROW_BITS = 33
MOST_TASKS = 1 << 62 - _ROW_BITS


def stream_run(path: Any, options: Mapping[str, Any]) -> Run:
    spec = JobSpec.of(input=path, output=path, **options)
    if not spec.output_format.has_records or spec.engine != "local":
        raise UsageError("this writes TFRecords, on the engine that holds the data", "Leave out `to` and `engine`.")
    spec.refuse("temp_dir", "the engine holds these rows, and no copy of them is kept")
    run = Run.of(spec, reads_files=False)
    _check_streamable(run.spec, may_learn=chain.may_learn(spec) and not may_inherit(spec))
    return run


def _check_streamable(spec: JobSpec, *, may_learn: bool) -> None:
    schema = spec.given_schema
    if schema is not None and any(feature.derive == "row_number" for feature in schema.features.values()):
        raise UsageError("row_number needs every task's count of rows in advance", "Add the numbers as a column.")
    if may_learn:
        cause = "--rebalance, --dedup, and learning for --vocabulary or --normalize read the rows twice"
        cause += ", and these are computed once"
        raise UsageError(
            cause, "List the vocabulary, use a dataset's with --like, or write the rows and convert those."
        )


def with_models_schema(destination: Destination) -> Destination:
    """For rows that declare no types: without a schema, they take those of the dataset that they join or are like."""
    run, model = destination.run, destination.model
    if model is None or not needs_types(run.spec.given_schema):
        return destination
    schema = lenient(Schema.of(model.features_read, record=model.manifest.schema.record, extra_columns="error"))
    return replace(destination, run=replace(run, spec=changed(run.spec, {"schema": schema})))


def stream_job(destination: Destination, columns: pa.Schema | None, *, keeps_partitions: bool = True) -> Job:
    """Take a job up to its write stage. `columns` is None where the schema option gives them."""
    spec = destination.run.spec
    found = memory.named_columns(spec.given_schema or Schema.of({})) if columns is None else Schema.from_arrow(columns)
    reader = memory.StreamReader(settings_of(spec, 0), found, ())
    job = start(destination, lambda _: Source(spec, reader, reader.sections(memory.NOWHERE), spec.given_schema))
    job.keeps_partitions = keeps_partitions
    drive(job, driver.PREPARING, local.in_threads(1))
    _check_streamable(spec, may_learn=not job.has_ended and bool(job.writing.chain.learners or spec.dedup))
    if spec.dry_run and not job.has_ended:
        job.outcome = Outcome(job.manifest, [*job.source.notes, "A dry run writes nothing."])
    return job


def received(job: Job, results: list[Report]) -> Job:
    """End the write stage, whose tasks the engine has run by itself. `after_write` comes next."""
    return end(write.STAGE, job, results)


def finish_stream(job: Job, results: list[Report], runner: Runner) -> Outcome:
    return commit(drive(received(job, results), after_write(job.run.spec), runner))


class StreamWriter:
    """Stages one task's share of the rows that an engine holds."""

    def __init__(self, writing: Writing, task: int) -> None:
        """`task` keeps its rows' numbers apart from those of other tasks, since a sample or a shuffle uses them."""
        self._writing, self._writer = writing, TaskWriter(writing, task << _ROW_BITS)
        self._columns = list(writing.source_schema.sources())
        self.rows = 0

    def add(self, table: pa.Table | pa.RecordBatch) -> None:
        self._writer.add(self._writing.chain.slices(memory.chunks([table], self._columns, self.rows)))
        self.rows += table.num_rows

    def close(self) -> Report:
        return reports.of(self._writer.close(), self._writing, are_spills=self._writing.shuffle_seed is not None)
