"""Shardmill on Spark: DataFrame functions, a data source, and the engine for file jobs."""

from shardmill.errors import UsageError, needs_extra

with needs_extra("spark"):
    from pyspark.sql import SparkSession

    from shardmill.spark.frames import read_tfrecords, write_tfrecords

__all__ = ["read_tfrecords", "register", "write_tfrecords"]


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
