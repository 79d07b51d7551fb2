"""The planning that the DataFrame functions and the data source share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql.types import StructType

from shardmill.errors import SchemaError, UsageError, did_you_mean
from shardmill.formats import RECORDS
from shardmill.job.engine import (
    Destination,
    ReadSpec,
    ReadTask,
    Receipt,
    Run,
    Runner,
    Source,
    Tables,
    Writing,
    open_source,
    read_tasks,
    settle,
    streams,
)
from shardmill.schema.model import Feature, Schema
from shardmill.spark.columns import Incoming, Outgoing, stored_field, struct_for


class WritePlan:
    def __init__(self, run: Run, struct: StructType, vectors: str, *, keeps_partitions: bool) -> None:
        if vectors not in ("dense", "sparse"):
            raise UsageError(f"vectors: {vectors!r} is not allowed", "Choose dense or sparse.")
        self.outgoing = Outgoing(struct, densifies=vectors == "dense", flags_sparse=run.spec.given_schema is None)
        self.job = streams.stream_job(Destination.open(run), self.outgoing.schema, keeps_partitions=keeps_partitions)
        if not self.job.has_ended:
            changed = self.job.manifest.before_steps
            described = {name: each for name, each in self.outgoing.spark_fields.items() if name not in changed}
            self.job.manifest = replace(self.job.manifest, spark_fields=described)


def partition_id() -> int:
    context = TaskContext.get()
    return context.partitionId() if context else 0


def write_partition(writing: Writing, outgoing: Outgoing, batches: Iterable[pa.RecordBatch]) -> Receipt:
    return streams.write_all(writing, outgoing.batches(batches), partition_id())


class PartitionReader:
    def __init__(self, tables: Tables, incoming: Incoming) -> None:
        self._tables, self._incoming = tables, incoming

    def read(self, task: ReadTask) -> Iterator[pa.RecordBatch]:
        return map(self._incoming.batch, self._tables.read(task))


class ReadPlan:
    """The `given` schema may also be a StructType, which then is the DataFrame's."""

    def __init__(self, options: dict[str, Any], given: Any, columns: Sequence[str] | None, runner: Runner) -> None:
        asked = given if isinstance(given, StructType) else None
        source = open_source(ReadSpec.of(**{"from": RECORDS.name, **options}, schema=given if asked is None else None))
        if asked is not None:
            source.schema = _schema_for(asked, source)
        schema = settle(source, runner)
        table = schema.to_arrow()
        described = {name: each for manifest in source.manifests for name, each in manifest.spark_fields.items()}
        self.struct = struct_for(table, described) if asked is None else asked
        if columns is not None:
            for column in columns:
                if column not in self.struct.names:
                    raise SchemaError("there is no such column", did_you_mean(column, self.struct.names), column=column)
            self.struct = StructType([self.struct[column] for column in columns])
        incoming = Incoming(self.struct, table)
        self.reader = PartitionReader(Tables(source.batches, schema, incoming.columns), incoming)
        self.tasks = read_tasks(source)


def _schema_for(struct: StructType, source: Source) -> Schema:
    """As in Spark, a column that the files lack is null. The records say which lists are feature lists."""
    record = source.spec.record_type
    features = {field.name: Feature.from_arrow(stored_field(field)).changed(if_missing="absent") for field in struct}
    if record == "bytes":
        return Schema.of(features, record=record)
    keys = source.reader.keys_seen(source.sections)
    for name, feature in features.items():
        is_nested = len(feature.shape or ()) > 1 and record == "sequence_example"
        if (name, False) not in keys and ((name, True) in keys or is_nested):
            features[name] = feature.changed(sequence=True)
    return Schema.of(
        features, record="sequence_example" if any(in_lists for _, in_lists in keys) else record or "example"
    )
