"""A job's steps, in their order."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.codec.features import derived
from shardmill.errors import DataError, SchemaError, listing
from shardmill.formats.base import Chunk
from shardmill.job.spec import JobSpec
from shardmill.schema.model import Schema
from shardmill.steps import ids, splitting, tokens
from shardmill.steps.base import Learning, Rows, Step
from shardmill.steps.load_files import LoadFiles
from shardmill.steps.non_finite import NonFinite
from shardmill.steps.sampling import Rebalance, Sample
from shardmill.steps.transform import Transform
from shardmill.steps.where import Where
from shardmill.storage import files

Counts = Counter[str]  # each under its step's index and its own name

_TRAINING = ("train", "Train", "TRAIN", "training", "Training", "TRAINING")
_LOADED_ROWS = 256
_TOKENIZED_BYTES, _FEWEST_TOKENIZED_ROWS = 1 << 19, 16


class Steps:
    """Instances are pickled to workers."""

    def __init__(self, schema: Schema, *, derives: bool) -> None:
        self.schema = schema  # of the rows that are written
        self._derived = {name: each for name, each in schema.features.items() if each.derive and derives}
        self.steps: list[Step] = []
        self.splitting: splitting.Splitting | None = None
        self.late_splitting: splitting.ByRecord | None = None  # done on the written records, which saves an encoding
        self.training: tuple[str, ...] = ()  # the names that the training split may have
        self.windows: tokens.Windows | None = None

    def add(self, step: Step) -> None:
        self.steps.append(step)
        self.schema = step.schema

    @property
    def keep_records(self) -> bool:
        """Whether they leave every row as it is."""
        return all(isinstance(step, splitting.ByFile) for step in self.steps) and self.late_splitting is None

    @property
    def only_route(self) -> bool:
        """Whether they at most choose each row's split."""
        return all(isinstance(step, splitting.Splitting) for step in self.steps)

    @property
    def learners(self) -> list[Learning]:
        return [step for step in self.steps if isinstance(step, Learning) and not step.is_ready]

    @property
    def are_slow(self) -> bool:
        return any(isinstance(step, LoadFiles | tokens.Tokenize) for step in self.steps)

    def slices(self, chunk: Chunk) -> Iterator[Chunk]:
        """A batch of paths or of text takes far more memory once it is loaded or tokenised."""
        if not self.are_slow or not isinstance(chunk.data, pa.RecordBatch):
            return iter([chunk])
        rows = chunk.rows
        step = max(_FEWEST_TOKENIZED_ROWS, rows * _TOKENIZED_BYTES // max(chunk.data.get_total_buffer_size(), 1))
        step = min(step, _LOADED_ROWS) if any(isinstance(each, LoadFiles) for each in self.steps) else step
        return (chunk.part(start, min(start + step, rows)) for start in range(0, rows, step))

    def apply(self, chunk: Chunk, *, to_learn: bool = False) -> tuple[Rows, Counts]:
        """`to_learn` stops at the first step that depends on the training split."""
        rows, counts = Rows(chunk.data, chunk.first_row + np.arange(chunk.rows), chunk.path), Counts()
        for name, feature in self._derived.items():
            columns = dict(zip(chunk.data.schema.names, chunk.data.columns, strict=True))
            if name not in columns:  # as it is in records that were written before
                rows = rows.with_column(name, derived(feature, columns, chunk.first_row, chunk.rows))
        for index, step in enumerate(self.steps):
            if to_learn and isinstance(step, Sample | Learning):
                break
            with traced(rows, chunk):
                after = step.apply(replace(rows, counts={}))
            counts.update(numbered(index, {"rows_in": len(rows), "rows_out": len(after), **after.counts}))
            rows = after
        return rows, counts

    def side_files(self) -> dict[str, bytes]:
        return {name: content for step in self.steps for name, content in step.side_files().items()}

    def settings(self) -> list[dict[str, Any]]:
        return [each.settings for each in (*self.steps, self.windows or self.late_splitting) if each]

    def report(self, counts: Mapping[str, int]) -> list[dict[str, Any]]:
        """For the manifest."""
        reports = [each | {"rows_in": 0, "rows_out": 0} for each in self.settings()]
        for key, count in counts.items():
            index, name = key.split()
            reports[int(index)][name] = count
        return reports

    def check_training(self, found: Iterable[str]) -> None:
        names = list(found)
        if any(step.needs_training for step in self.steps) and not set(names) & set(self.training):
            cause = f"none of the splits {listing(names)} is known to be the training split"
            raise DataError(cause, "Name it with --train-split.")


def numbered(index: int, counts: Mapping[str, int]) -> dict[str, int]:
    return {f"{index} {name}": count for name, count in counts.items()}


@contextmanager
def traced(rows: Rows, chunk: Chunk) -> Iterator[None]:
    """Turn an error's row, among those that the steps have left, into its row in the chunk."""
    try:
        yield
    except DataError as error:
        if error.row is not None and rows.is_traceable:
            error.row = int(rows.numbers[error.row]) - chunk.first_row
        elif error.row is not None:
            error.row, error.place = None, f"a row that the transform made of those from {chunk.place(0)} on"
        raise


def reading_schema(spec: JobSpec, schema: Schema | None) -> Schema | None:
    """A step may consult a column that the schema leaves out."""
    if schema is None or schema.extra_columns != "ignore":
        return schema
    if {*schema.features, *schema.sources()}.issuperset(spec.columns_consulted):
        return schema
    record = "example" if schema.record == "bytes" else schema.record
    return schema.model_copy(update={"extra_columns": "include", "record": record})


def unasked(spec: JobSpec, read: Schema) -> list[str]:
    """The features that `reading_schema` has let in."""
    given = spec.given_schema
    return (
        [] if reading_schema(spec, given) is given else [name for name in read.features if name not in given.features]
    )


def build(
    spec: JobSpec,
    schema: Schema,
    *,
    derives: bool,
    chunks: Callable[[], Iterator[Chunk]],
    input_splits: Mapping[str, str],
    saved: Callable[[str], str | None],
) -> Steps:
    """`chunks` reads the input's start. `saved` gives the path of a side file that the dataset already has."""
    steps, helpers = Steps(schema, derives=derives), unasked(spec, schema)

    def written() -> Schema:
        kept = {name: each for name, each in steps.schema.features.items() if name not in helpers}
        return Schema.of(kept, record=spec.given_schema.record) if helpers else steps.schema

    if spec.where:
        steps.add(Where(steps.schema, spec.where))
    for name in spec.load_files:
        steps.add(LoadFiles(steps.schema, name, spec.files_root, files.absolute(".")))
    if spec.transform:
        steps.add(Transform(steps.schema, spec.transform, _first_rows(steps, schema, chunks())))
    if spec.non_finite:
        steps.add(NonFinite(steps.schema, spec.non_finite))
    if (split := _splitting(spec, steps.schema, written(), input_splits)) is not None:
        steps.add(split)
        known = [name for name in split.names if name in _TRAINING] or split.names
        steps.splitting, steps.training = split, (spec.train_split,) if spec.train_split else (*known[:1],) or _TRAINING
    if spec.sample:
        steps.add(Sample(steps.schema, spec.sample, steps.training, spec.seed))
    if spec.rebalance:
        steps.add(Rebalance(steps.schema, spec.rebalance, spec.class_shares, steps.training, spec.seed))
    steps.schema = written()
    for name, source in spec.vocabulary.items():
        steps.add(_vocabulary(steps.schema, name, source, saved))
    for name, buckets in spec.hash_buckets.items():
        steps.add(ids.HashBuckets(steps.schema, name, buckets))
    if spec.tokenizer:
        _add_tokens(steps, spec, spec.tokenizer, saved(tokens.FILE_NAME))
    if isinstance(split, splitting.ByRecord) and split is steps.steps[-1] and spec.output_format == "tfrecord":
        steps.late_splitting = split
        steps.steps.pop()
    return steps


def _first_rows(steps: Steps, schema: Schema, chunks: Iterator[Chunk]) -> Rows:
    for chunk in (part for whole in chunks if isinstance(whole.data, pa.RecordBatch) for part in steps.slices(whole)):
        try:
            if len(rows := steps.apply(chunk)[0]):
                return rows
        except DataError:  # the write stage reports it, or sets the row aside
            break
    columns = {name: pa.nulls(0) for name in (*schema.sources(), *steps.schema.givers())}
    return Rows(pa.record_batch(columns), np.zeros(0, np.int64))


def _splitting(spec: JobSpec, schema: Schema, written: Schema, known: Mapping[str, str]) -> splitting.Splitting | None:
    if spec.split_column:
        return splitting.ByColumn(schema, spec.split_column)
    if spec.split_by:
        return splitting.ByKey(schema, spec.split, spec.split_by)
    if spec.split:
        return splitting.ByRecord(schema, spec.split, written)
    return splitting.ByFile(schema, known) if known else None


def _vocabulary(schema: Schema, name: str, source: Any, saved: Callable[[str], str | None]) -> ids.Vocabulary:
    """An append keeps the dataset's ids."""
    step = ids.Vocabulary(schema, name, source if isinstance(source, int) else None)
    listed = ids.read_words(source) if isinstance(source, str) else list(source) if isinstance(source, tuple) else None
    path = saved(step.file_name)
    words = ids.read_words(path) if path else listed
    if listed not in (None, words):
        raise SchemaError("the dataset has another vocabulary for it", f"Give {path}, or no list.", column=name)
    if words is not None:
        step.use(words)
    return step


def _add_tokens(steps: Steps, spec: JobSpec, name: str, saved: str | None) -> None:
    definition = tokens.read_tokenizer(name)
    if saved and tokens.read_tokenizer(saved) != definition:
        raise SchemaError("the dataset was written with another tokenizer", "Give this one.", path=saved)
    step = tokens.Tokenize(steps.schema, spec.text_field, definition, is_packed=bool(spec.sequence_length))
    steps.add(step)
    if spec.sequence_length:
        steps.windows = tokens.Windows(
            step, spec.sequence_length, spec.end_of_text, drops_remainder=spec.drop_remainder
        )
        steps.schema = steps.windows.schema
