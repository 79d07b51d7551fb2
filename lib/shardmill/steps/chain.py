"""The table of steps, and the chain that a job makes from it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.codec.features import derived
from shardmill.dataset.manifest import Encoding
from shardmill.errors import DataError, listing
from shardmill.formats.chunks import Chunk
from shardmill.options.commands import ConvertOptions
from shardmill.schema import names, nested
from shardmill.schema.binding import narrowed
from shardmill.schema.model import Schema
from shardmill.steps import (
    choosing,
    decoding,
    ids,
    load_files,
    non_finite,
    normalizing,
    sampling,
    splitting,
    tokens,
    transform,
    where,
)
from shardmill.steps.base import Context, Rows, Step
from shardmill.steps.dedup import Dedup
from shardmill.steps.learning import Learning

# In the order in which they are applied.
KINDS: tuple[type[Step], ...] = (
    decoding.Decoding,
    where.Where,
    load_files.LoadFiles,
    Dedup,
    choosing.Choose,
    transform.Transform,
    non_finite.NonFinite,
    splitting.Splitting,
    sampling.Sample,
    sampling.Rebalance,
    splitting.SplitField,
    ids.Vocabulary,
    ids.HashBuckets,
    normalizing.Normalize,
    tokens.Tokenize,
)

Counts = Counter[str]  # each count is kept under its step's index and its own name

_TRAINING = ("train", "Train", "TRAIN", "training", "Training", "TRAINING")
_SLOW_BATCH_BYTES, _FEWEST_SLOW_ROWS = 1 << 19, 16


def may_learn(options: ConvertOptions) -> bool:
    return any(kind.may_learn(options) for kind in KINDS)


def needs_row_numbers(options: ConvertOptions) -> bool:
    return options.shuffle or any(kind.needs_row_numbers(options) for kind in KINDS)


def consulted(options: ConvertOptions) -> set[str]:
    return {column for kind in KINDS for column in kind.consulted(options) if column}


def are_among(names: Iterable[str], columns: Collection[str]) -> bool:
    """Whether each name is a column's, or that of a field which may lie inside one."""
    return all(any(prefix in columns for prefix in nested.prefixes(name)) for name in names)


def reading_schema(options: ConvertOptions, schema: Schema | None) -> Schema | None:
    """The schema, widened to let in the other columns if a step consults one that it leaves out."""
    if schema is None or schema.extra_columns != "ignore":
        return schema
    if are_among(consulted(options), {*schema.features, *schema.sources(), *map(schema.key, schema.features)}):
        return schema
    record = "example" if schema.record == "bytes" else schema.record
    return schema.model_copy(update={"extra_columns": "include", "record": record})


def helpers(options: ConvertOptions, read: Schema) -> list[str]:
    """The features that `reading_schema` has let in, or that --columns leaves out. They are not written."""
    if options.columns is not None:
        return choosing.unchosen(options, read)
    given = options.given_schema
    is_widened = reading_schema(options, given) is not given
    return [name for name in read.features if is_widened and name not in given.features]


def named(options: ConvertOptions) -> set[str]:
    """The columns that steps ask for by name."""
    return consulted(options) | set(choosing.asked(options))


def needed(options: ConvertOptions, read: Schema) -> Schema:
    """The schema without the helpers that no step looks at."""
    if not (unused := set(helpers(options, read))):
        return read
    holders = names.holders(read)
    for name in named(options):
        if name in holders:
            unused.discard(holders[name][0])
        elif not options.transform or name in (options.columns or ()):  # its step reports it, with the nearest name
            return read
    kept = {name: each for name, each in read.features.items() if name not in unused}
    if all(each.derive for each in kept.values()):  # the rows must still be counted
        kept |= narrowed(read, ()).features
    return Schema.of(kept, record=read.record)


class Chain:
    """A job's steps. It is pickled to workers."""

    def __init__(
        self,
        options: ConvertOptions,
        schema: Schema,
        *,
        derives: bool,
        chunks: Callable[[], Iterator[Chunk]],
        input_splits: Mapping[str, str],
        saved: Callable[[str], str | None],
        encodings: Mapping[str, Encoding],
        absent: Collection[str] = (),
        origin_file: Callable[[str], str | None] = lambda _: None,
        file_splits: Mapping[str, str | None] | None = None,
    ) -> None:
        """`chunks` reads the input from its start, and `derives` says whether those lack the derived columns.

        `absent` names the schema's columns that the input does not have. The steps see them as null.
        """
        self._absent = list(absent)
        self._derived = {name: each for name, each in schema.features.items() if each.derive and derives}
        self.steps: list[Step] = []
        unwritten = helpers(options, schema)

        def written() -> Schema:
            kept = {name: each for name, each in context.schema.features.items() if name not in unwritten}
            return (
                Schema.of(kept, record=(options.given_schema or context.schema).record) if unwritten else context.schema
            )

        def first_rows() -> Rows:
            return self._first_rows(chunks(), [*schema.sources(), *context.schema.givers()])

        context = Context(
            options, schema, input_splits, saved, first_rows, written, encodings, origin_file, file_splits or {}, schema
        )
        for kind in KINDS:
            if not kind.sees_helpers:
                context.schema, unwritten = written(), []
            for step in kind.made(context):
                self.steps.append(step)
                context.schema = step.schema
                if isinstance(step, choosing.Choose):
                    unwritten = helpers(options, step.schema)
                if not any(each.follows_tally for each in self.steps):
                    context.tallied = step.schema
                if step.split_names is not None:
                    known = [name for name in step.split_names if name in _TRAINING] or step.split_names
                    context.training = (options.train_split,) if options.train_split else (*known[:1],) or _TRAINING
        self.schema, self.training = written(), context.training
        self.undone = encodings.keys() - context.encodings.keys()  # the features that no longer hold ids

    def _first_rows(self, chunks: Iterator[Chunk], columns: list[str]) -> Rows:
        for chunk in self.slices(whole for whole in chunks if isinstance(whole.data, pa.RecordBatch)):
            try:
                if len(rows := self.apply(chunk)[0]):
                    return rows
            except DataError:  # the write stage reports it, or sets the row aside
                break
        return Rows(pa.record_batch({name: pa.nulls(0) for name in columns}), np.zeros(0, np.int64))

    @property
    def splitting(self) -> Step | None:
        return next((step for step in self.steps if step.split_names is not None), None)

    @property
    def learners(self) -> list[Learning]:
        return [step for step in self.steps if isinstance(step, Learning) and not step.is_ready]

    @property
    def dedup(self) -> Dedup | None:
        return next((step for step in self.steps if isinstance(step, Dedup)), None)

    def _before(self, step: Step | None) -> Iterator[Step]:
        """The steps that rows pass before a step sees them. All that learn see the same rows."""
        is_tallied = step is not None and step.follows_tally
        return takewhile(
            lambda each: not (each.regrouper or each is step or (is_tallied and each.follows_tally)), self.steps
        )

    def columns_read(self, *steps: Step) -> set[str] | None:
        """The only columns that a stage needs in order to show rows to these steps, if they are known."""
        reads = [step.reads for step in (*self._before(steps[0]), *steps)]
        if None in reads or any(feature.derive != "row_number" for feature in self._derived.values()):
            return None
        return {column for own in reads for column in own or ()}

    @property
    def is_slow(self) -> bool:
        return any(step.is_slow for step in self.steps)

    def slices(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Cut chunks up for slow steps: paths or text take far more memory once they are loaded or tokenised."""
        for chunk in chunks:
            if not self.is_slow or not isinstance(chunk.data, pa.RecordBatch):
                yield chunk
                continue
            rows = len(chunk.data)
            size = max(_FEWEST_SLOW_ROWS, rows * _SLOW_BATCH_BYTES // max(chunk.data.get_total_buffer_size(), 1))
            size = min(size, *(step.most_rows for step in self.steps))
            yield from (chunk.part(start, min(start + size, rows)) for start in range(0, rows, size))

    def apply(self, chunk: Chunk, *, until: Step | None = None) -> tuple[Rows, Counts]:
        """The chunk's rows after the steps. With `until`, they are the rows that this step sees."""
        rows, counts = Rows(chunk.data, chunk.numbers(), chunk.path), Counts()
        for name in self._absent:
            rows = rows.with_column(name, pa.nulls(len(rows)))
        for name, feature in self._derived.items():
            columns = dict(zip(chunk.data.schema.names, chunk.data.columns, strict=True))
            if name not in columns:  # as it is in records that were written before
                rows = rows.with_column(name, derived(feature, columns, rows.numbers))
        for index, step in enumerate(self._before(until)):
            with traced(rows, chunk):
                after = step.apply(replace(rows, counts={}, encoded=()))
            counts.update(numbered(index, {"rows_in": len(rows), "rows_out": len(after), **after.counts}))
            rows = after
        return rows, counts

    def encodings(self) -> dict[str, Encoding]:
        return {name: each for step in self.steps for name, each in step.encodings().items()}

    def side_files(self) -> dict[str, bytes]:
        return {name: content for step in self.steps for name, content in step.side_files().items()}

    def report(self, counts: Mapping[str, int]) -> list[dict[str, Any]]:
        """Each step's settings and counts, for the manifest."""
        reports = [step.settings | {"rows_in": 0, "rows_out": 0} for step in self.steps]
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
            error.move(chunk.rows_at(rows.numbers).item)
        elif error.row is not None:
            error.row, error.place = None, f"a row that the transform made of those from {chunk.place(0)} on"
        raise
