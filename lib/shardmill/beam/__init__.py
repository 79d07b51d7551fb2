"""Shardmill on Beam: two transforms, and the engine for file jobs."""

from shardmill.errors import needs_extra

with needs_extra("beam"):
    from shardmill.beam.transforms import ReadTFRecords, WriteTFRecords

__all__ = ["ReadTFRecords", "WriteTFRecords"]
