"""`ReadTFRecords`."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, Unpack

import apache_beam as beam
import pyarrow as pa
from apache_beam.metrics import Metrics

from shardmill.beam.rows import RowMaker
from shardmill.codec import Codec
from shardmill.errors import UsageError
from shardmill.formats import RECORDS
from shardmill.job.engine import ReadSpec, Tables, local, open_source, read_tasks, remote, resolved
from shardmill.options.base import documented
from shardmill.options.keywords import Path, ReadKeywords, SchemaLike

Output = Literal["rows", "dicts", "batches"]


class ReadTFRecords(beam.PTransform):  # type: ignore[misc]
    """Reads TFRecord files, ours or anyone's, as schema rows, dicts or Arrow batches.

    Rows need their schema when the pipeline is built, so the input is then looked at.
    """

    @documented(ReadSpec, "input")
    def __init__(
        self,
        path: Path | Sequence[Path],
        columns: Sequence[str] | None = None,
        output: Output = "rows",
        *,
        schema: SchemaLike | None = None,
        **options: Unpack[ReadKeywords],
    ) -> None:
        """Check the options. No storage is touched yet.

        Args:
            path: A file, a folder or a glob, or several.
            columns: The columns to read. Default: all.
            output: What each element is.
            schema: A Schema, an Arrow schema or a schema file. Default: the manifest's, else inferred.
        """
        super().__init__()
        if output not in ("rows", "dicts", "batches"):
            raise UsageError(f"output: {output!r} is not allowed", "Choose rows, dicts or batches.")
        self._spec = ReadSpec.of(**{"input": path, "from": RECORDS.name, "schema": schema, **options})
        self._columns, self._output = None if columns is None else list(columns), output

    def expand(self, begin: Any) -> Any:
        spec = resolved(self._spec)
        hint: Any = pa.RecordBatch if self._output == "batches" else dict[str, Any]
        columns = None
        if self._output == "rows":
            columns = Codec(local.settle(open_source(spec)), self._columns).arrow_schema
            hint = RowMaker(columns).row_type
        plan = begin.pipeline | "Start" >> beam.Impulse() | "Plan" >> beam.Map(_plan, spec, self._columns)
        shared = beam.pvalue.AsSingleton(plan | "Share" >> beam.MapTuple(lambda tables, _: tables))
        tasks = plan | "List" >> beam.FlatMapTuple(lambda _, tasks: enumerate(tasks)) | "Spread" >> beam.GroupByKey()
        return tasks | "Read" >> beam.FlatMap(_read, shared, self._output, columns).with_output_types(hint)


def _plan(_: bytes, spec: ReadSpec, columns: list[str] | None) -> tuple[bytes, list[bytes]]:
    source = open_source(spec)
    schema = local.settle(source)
    return pickle.dumps(Tables(source.batches, schema, columns)), list(map(pickle.dumps, read_tasks(source)))


def _read(indexed: tuple[int, Iterable[bytes]], shared: bytes, output: Output, columns: Any) -> Iterator[Any]:
    tables: Tables = remote.unpickled_once(shared)
    maker = RowMaker(columns) if output == "rows" else None
    for batch in tables.read(pickle.loads(next(iter(indexed[1])))):
        Metrics.counter("shardmill", "rows_read").inc(batch.num_rows)
        if maker is not None:
            yield from maker.rows(batch.select(columns.names))
        else:
            yield from [batch] if output == "batches" else batch.to_pylist()
