"""Shardmill on Spark: DataFrame functions, a data source, and the engine for file jobs."""

from shardmill.errors import needs_extra

with needs_extra("spark"):
    from shardmill.spark.frames import read_tfrecords, register, write_tfrecords

__all__ = ["read_tfrecords", "register", "write_tfrecords"]
