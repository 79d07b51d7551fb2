"""`WriteTFRecords`."""

import pickle
import secrets
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple, Unpack

import apache_beam as beam
import pyarrow as pa
from apache_beam.metrics import Metrics
from apache_beam.transforms.window import GlobalWindows

from shardmill.beam import rows
from shardmill.beam.stages import Element, after
from shardmill.errors import SchemaError, UsageError
from shardmill.formats import memory, objects
from shardmill.job.engine import Destination, Job, JobSpec, Receipt, Run, after_write, commit, streams, tidied
from shardmill.options.base import documented
from shardmill.options.keywords import JobKeywords, Path
from shardmill.schema.binding import needs_types
from shardmill.schema.model import Schema

_HELD_BYTES = 4 << 20
_MOST_HELD_ROWS = 8192


class Written(NamedTuple):
    """The one element that `WriteTFRecords` gives, once the dataset is whole."""

    path: str
    records: int
    shards: int
    bytes: int


class WriteTFRecords(beam.PTransform):  # type: ignore[misc]
    """Writes a bounded PCollection of dicts, schema rows, or Arrow batches or tables. Dicts need a `schema`.

    The order of the rows is not kept.
    """

    @documented(JobSpec, "input", "output")
    def __init__(self, path: Path, **options: Unpack[JobKeywords]) -> None:
        """Check the options. No storage is touched yet.

        Args:
            path: The dataset's folder.
        """
        super().__init__()
        JobSpec.of(input=path, output=path, **options)
        self._path, self._options = path, options

    def expand(self, elements: Any) -> Any:
        if not elements.is_bounded:
            raise UsageError("an unbounded input never ends, so its dataset would never be whole", "Bound it first.")
        spec = streams.stream_run(self._path, self._options).spec
        if spec.sample:
            raise UsageError("a sample is drawn by the rows' order, and a PCollection has none", "Filter it in Beam.")
        declared = None
        if needs_types(spec.given_schema):
            declared = rows.declared_columns(elements.element_type)
            if declared is None and getattr(elements.element_type, "key_type", None) is not None:
                raise _needs_schema()
        # The run begins inside the pipeline, so that each launch of a template is its own.
        opened = elements.pipeline | "Start" >> beam.Impulse() | "Open" >> beam.Map(_open, pickle.dumps(spec))
        if not elements.windowing.is_default():  # else it would only cost time for each element
            elements = elements | "Unwindow" >> beam.WindowInto(GlobalWindows())
        receipts = elements | "Write" >> beam.ParDo(_WriteBundles(declared), beam.pvalue.AsSingleton(opened))
        job = opened | "Gather" >> beam.Map(_gather, declared, beam.pvalue.AsList(receipts))
        committing = beam.Map(_commit, beam.pvalue.AsSingleton(opened)).with_output_types(Written)
        return reduce(after, after_write(spec), job) | "Commit" >> committing


def _needs_schema() -> UsageError:
    return UsageError("dicts do not declare their types", "Give a `schema` that names every column and its type.")


def _open(_: bytes, spec: bytes) -> bytes:
    """The options come pickled, as Beam's own pickler is slow on a wide schema."""
    return pickle.dumps(Destination.open(Run(pickle.loads(spec))))


def _job(destination: Destination, columns: pa.Schema | None) -> Job:
    """`columns` is None where the schema option says all that is needed."""
    given: Schema | None = destination.run.spec.given_schema
    found = memory.named_columns(given or Schema.of({})) if columns is None else columns
    return streams.stream_job(destination, found)


class _Bundle(NamedTuple):
    receipt: Receipt
    columns: pa.Schema | None  # the types that it was written by, unless the schema option gave them
    seen: list[str]


class _WriteBundles(beam.DoFn):  # type: ignore[misc]
    """A bundle stages its own files and gives their receipt, which Beam drops if the bundle is retried."""

    def __init__(self, declared: pa.Schema | None) -> None:
        self._declared = declared

    def start_bundle(self) -> None:
        self._destination: Destination | None = None
        self._writers: dict[pa.Schema | None, streams.StreamWriter] = {}
        self._held: list[Any] = []
        self._limit = 16
        self._seen: dict[str, None] = {}

    def process(self, element: Any, opened: bytes) -> None:
        if self._destination is None:
            self._destination = pickle.loads(opened)
        if isinstance(element, pa.RecordBatch | pa.Table):
            self._write(element, element.schema.remove_metadata())
            return
        self._held.append(element)
        if len(self._held) >= self._limit:
            self._flush()

    def _flush(self) -> None:
        held, self._held, size = self._held, [], 1
        if not held or self._destination is None:
            return
        schema = self._destination.run.spec.given_schema
        if self._declared is not None:
            schema = Schema.from_arrow(self._declared)
        elif needs_types(schema):
            raise _needs_schema()
        for table in objects.tables_of(rows.as_dicts(held), schema, len(held)):
            self._write(table, self._declared)
            size += table.get_total_buffer_size()
        self._limit = max(1, min(_MOST_HELD_ROWS, 8 * len(held), _HELD_BYTES * len(held) // size))

    def _write(self, table: Any, columns: pa.Schema | None) -> None:
        destination = self._destination
        if destination is None or destination.outcome or destination.run.spec.dry_run:
            return
        columns = columns if needs_types(destination.run.spec.given_schema) else None
        if columns not in self._writers:
            self._writers[columns] = streams.StreamWriter(
                _job(destination, columns).writing, secrets.randbelow(streams.MOST_TASKS)
            )
        self._writers[columns].add(table)
        self._seen |= dict.fromkeys(table.schema.names)
        Metrics.counter("shardmill", "rows_written").inc(table.num_rows)

    def finish_bundle(self) -> Iterator[Any]:
        self._flush()
        for columns, writer in self._writers.items():
            yield GlobalWindows.windowed_value(pickle.dumps(_Bundle(writer.close(), columns, list(self._seen))))


def _gather(opened: bytes, declared: pa.Schema | None, receipts: list[bytes]) -> Element:
    destination: Destination = pickle.loads(opened)

    def gathered() -> Job:
        bundles: list[_Bundle] = list(map(pickle.loads, receipts))
        kinds = list({bundle.columns: None for bundle in bundles}) or [declared]
        if len(kinds) > 1:
            raise SchemaError("the batches differ in their columns or types", "Give a `schema` that names them all.")
        job = _job(destination, kinds[0])
        if (given := destination.run.spec.given_schema) is not None and kinds[0] is None:
            memory.check_columns(given, list({name: None for bundle in bundles for name in bundle.seen}))
        return streams.received(job, [bundle.receipt for bundle in bundles])

    return Element.of(destination.run.staging, gathered)


def _commit(element: Element, opened: bytes) -> Written:
    job = pickle.loads(element.state)
    if not isinstance(job, Job):
        with tidied(pickle.loads(opened).run):
            raise job
    manifest = commit(job).manifest
    Metrics.counter("shardmill", "shards_written").inc(len(job.shards))
    Metrics.counter("shardmill", "bytes_written").inc(
        sum(shard.bytes for shard in manifest.shards if job.run.id in shard.path)
    )
    return Written(job.run.spec.output, manifest.records, len(manifest.shards), manifest.bytes)
