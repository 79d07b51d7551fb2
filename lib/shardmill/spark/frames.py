"""DataFrames to shards and back, as Arrow batches, on Spark 3.5, Spark 4 and Spark Connect."""

import pickle
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from shardmill.api import reported
from shardmill.dataset.manifest import Manifest
from shardmill.errors import UsageError
from shardmill.job import remote, stages, streams
from shardmill.job.converting import Writing
from shardmill.job.engines import tidied
from shardmill.job.progress import Progress
from shardmill.job.source import joined
from shardmill.spark import engine
from shardmill.spark.columns import Outgoing
from shardmill.spark.plans import PartitionReader, ReadPlan, WritePlan, partition_id, write_partition


def write_tfrecords(df: DataFrame, path: Any, *, vectors: str = "dense", **options: Any) -> Manifest:
    """Write a DataFrame, which is computed once and not shuffled. The options are the command line's.

    `vectors="sparse"` stores ML vectors as their indices and values, instead of as flat lists.
    """
    with tidied(streams.stream_run(path, options)) as run:
        plan = WritePlan(run, df.schema, vectors, keeps_partitions=True)
        if plan.job.outcome is None:
            # Only the attempt that Spark accepts returns a receipt, so retries add no rows.
            receipts = engine.collect(df.mapInArrow(partial(_write, plan.job.shared, plan.outgoing), engine.RESULTS))
            plan.job.advance(stages.WRITE, receipts)
        map_tasks = engine.mapper(df.sparkSession, run.staging, Progress())
        return reported(stages.run_stages(plan.job, map_tasks))


def _write(writing: Writing, outgoing: Outgoing, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    result = remote.attempt(writing.staging, partial(write_partition, writing, outgoing, batches))
    yield pa.record_batch({"index": [partition_id()], "result": [result]})


def read_tfrecords(spark: SparkSession, path: Any, columns: Sequence[str] | None = None, **options: Any) -> DataFrame:
    """Read TFRecord files, ours or anyone's. `schema` may also be a StructType."""
    plan = ReadPlan({"input": path, "from": "tfrecord", **options}, columns, engine.mapper(spark, None, Progress()))
    work = partial(_read, plan.reader, list(map(pickle.dumps, plan.tasks)))
    return engine.indices(spark, len(plan.tasks)).mapInArrow(work, plan.struct)


def _read(reader: PartitionReader, tasks: list[bytes], batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if own := [pickle.loads(tasks[index]) for index in batch["id"].to_pylist()]:
            yield from reader.read(joined(own))


def register(spark: SparkSession) -> None:
    """Make `format("tfrecord")` Shardmill's, in this session."""
    try:
        from shardmill.spark.source import TFRecordSource
    except ModuleNotFoundError as error:
        raise UsageError("Python data sources need Spark 4", "Use write_tfrecords and read_tfrecords.") from error
    spark.dataSource.register(TFRecordSource)
