"""The Spark engine. Tasks read and write the files themselves, so no data crosses the JVM."""

import argparse
import atexit
import os
import pickle
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession

from shardmill.errors import ShardmillError, UsageError, needs_extra
from shardmill.job import engine as jobs
from shardmill.options.commands import EngineOptions, cores

with needs_extra("spark"):
    import pandas  # noqa: F401  (mapInArrow needs it, and says so only once a session has started)


RESULTS = "index long, result binary"

_MOST_TASKS_JOINED = 8


def run(program: jobs.Program[Any, jobs.Answer], progress: jobs.Progress) -> jobs.Answer:
    state = program.start()
    with _session(program.options) as spark:
        return program.finish(jobs.drive(state, program.stages, runner(spark, program.staging, progress)))


def runner(spark: SparkSession, staging: str | None, progress: jobs.Progress) -> jobs.Runner:
    def run_tasks(stage: str, work: jobs.Work[Any, Any]) -> list[Any]:
        progress.begin(stage, None)
        each = partial(_run_tasks, staging, pickle.dumps(work.run), list(map(pickle.dumps, work.tasks)))
        try:
            return collect(indices(spark, len(work.tasks)).mapInArrow(each, RESULTS))
        except (PySparkException, Py4JJavaError) as error:
            lines = [line for line in str(error).strip().splitlines() if not line.startswith("\t")]
            raise ShardmillError(
                f"Spark could not run the {stage} stage: {lines[1 if isinstance(error, Py4JJavaError) else -1]}",
                "Check that each executor's Python has Shardmill, and see Spark's log.",
            ) from error

    return run_tasks


def indices(spark: SparkSession, count: int) -> DataFrame:
    """A partition for each task. A DataFrame and not an RDD, which Spark Connect lacks."""
    # Each costs Spark a tenth of a second, and on one machine small ones gain nothing: none is lost or retried.
    partitions = count
    if local := re.fullmatch(r"local\[(\d+|\*)\]", spark.conf.get("spark.master", None) or ""):
        threads = cores() if local[1] == "*" else int(local[1])
        partitions = min(count, threads * max(count // (threads * _MOST_TASKS_JOINED), 1))
    return spark.range(count, numPartitions=max(partitions, 1))


def collect(results: DataFrame) -> list[Any]:
    return jobs.unpack_results([(index, bytes(result)) for index, result in results.collect()])


def _run_tasks(
    staging: str | None, call: bytes, tasks: list[bytes], batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        results = [jobs.run_task(staging, call, tasks[index]) for index in batch["id"].to_pylist()]
        yield pa.record_batch([batch["id"], pa.array(results, pa.binary())], ["index", "result"])


@contextmanager
def _session(spec: EngineOptions) -> Iterator[SparkSession]:
    """The active session, or else one for the length of the job or of the submitted application."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--master")
    parser.add_argument("--conf", action="append", default=[])
    try:
        given, unknown = parser.parse_known_args(spec.engine_args)
    except argparse.ArgumentError as error:
        given, unknown = argparse.Namespace(conf=[]), [str(error.argument_name)]
    if wrong := unknown + [setting for setting in given.conf if "=" not in setting]:
        raise UsageError(f"Spark does not take {wrong[0]!r} here", "Pass '--master URL' and '--conf KEY=VALUE'.")
    if given.master or "PYSPARK_GATEWAY_PORT" in os.environ or SparkSession.getActiveSession():
        spec.refuse("workers", "Spark's master decides how many cores there are")
    if (active := SparkSession.getActiveSession()) is not None:
        if spec.engine_args:
            raise UsageError("a Spark session is already active", "Configure it, and pass no engine arguments.")
        yield active
        return
    builder = SparkSession.builder
    is_submitted = "PYSPARK_GATEWAY_PORT" in os.environ
    if not is_submitted:
        master = given.master or f"local[{spec.workers or '*'}]"
        builder = builder.master(master).appName("shardmill").config("spark.ui.showConsoleProgress", "false")
        if master.startswith("local"):
            os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
            builder = builder.config("spark.ui.enabled", "false").config("spark.driver.host", "127.0.0.1")
    for setting in given.conf:
        builder = builder.config(*setting.split("=", 1))
    is_ours = getattr(SparkSession, "_instantiatedSession", None) is None
    try:
        spark = builder.getOrCreate()
    except PySparkException as error:
        raise ShardmillError(f"Spark did not start: {error}", "Check that Java 17 or later is installed.") from error
    try:
        yield spark
    finally:
        if is_ours and is_submitted and not spec.engine_args:
            atexit.register(spark.stop)  # a pipeline's next job needs it, and on YARN stopping ends the application
        elif is_ours:
            spark.stop()
