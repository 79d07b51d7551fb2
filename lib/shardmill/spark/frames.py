"""DataFrames to shards and back, as Arrow batches, on Spark 3.5, Spark 4 and Spark Connect."""

import pickle
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal, Unpack

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from shardmill.dataset.manifest import Manifest
from shardmill.errors import UsageError
from shardmill.job.engine import JobSpec, Progress, ReadSpec, Writing, joined, remote, streams, tidied
from shardmill.options.base import documented
from shardmill.options.keywords import JobKeywords, Path, ReadKeywords, SchemaLike
from shardmill.spark import engine
from shardmill.spark.columns import Outgoing
from shardmill.spark.plans import PartitionReader, ReadPlan, WritePlan, partition_id, write_partition


@documented(JobSpec, "input", "output")
def write_tfrecords(
    df: DataFrame, path: Path, *, vectors: Literal["dense", "sparse"] = "dense", **options: Unpack[JobKeywords]
) -> Manifest:
    """Write a DataFrame as TFRecord shards, and return their manifest.

    Args:
        df: The rows. They are computed once, and are not shuffled.
        path: The dataset's folder.
        vectors: "dense" stores ML vectors as flat lists, and "sparse" as their indices and values.
    """
    with tidied(streams.stream_run(path, options)) as run:
        plan, receipts = WritePlan(run, df.schema, vectors, keeps_partitions=True), []
        if not plan.job.has_ended:
            # Only the attempt that Spark accepts returns a receipt, so retries add no rows.
            written = df.mapInArrow(partial(_write, plan.job.writing, plan.outgoing), engine.RESULTS)
            receipts = engine.collect(written)
        return streams.finish_stream(
            plan.job, receipts, engine.runner(df.sparkSession, run.staging, Progress())
        ).logged()


def _write(writing: Writing, outgoing: Outgoing, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    result = remote.attempt(writing.staging, partial(write_partition, writing, outgoing, batches))
    yield pa.record_batch({"index": [partition_id()], "result": [result]})


@documented(ReadSpec, "input")
def read_tfrecords(
    spark: SparkSession,
    path: Path | Sequence[Path],
    columns: Sequence[str] | None = None,
    *,
    schema: SchemaLike | StructType | None = None,
    **options: Unpack[ReadKeywords],
) -> DataFrame:
    """Read TFRecord files, ours or anyone's, as a DataFrame.

    Args:
        spark: The session.
        path: A file, a folder or a glob, or several.
        columns: The columns to read. Default: all.
        schema: A Schema, a schema file or a StructType. Default: the manifest's, else inferred.
    """
    plan = ReadPlan({"input": path, **options}, schema, columns, engine.runner(spark, None, Progress()))
    work = partial(_read, plan.reader, list(map(pickle.dumps, plan.tasks)))
    return engine.indices(spark, len(plan.tasks)).mapInArrow(work, plan.struct)


def _read(reader: PartitionReader, tasks: list[bytes], batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if own := [pickle.loads(tasks[index]) for index in batch["id"].to_pylist()]:
            yield from reader.read(joined(own))


def register(spark: SparkSession) -> None:
    """Make `format("tfrecord")` Shardmill's.

    Args:
        spark: The session in which to do so.
    """
    try:
        from shardmill.spark.source import TFRecordSource
    except ModuleNotFoundError as error:
        raise UsageError("Python data sources need Spark 4", "Use write_tfrecords and read_tfrecords.") from error
    spark.dataSource.register(TFRecordSource)
