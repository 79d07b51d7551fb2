"""One task's chunks, through the row steps, to what the output holds: blocks or, for Parquet, batches."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrays import Ints, hashing
from shardmill.codec import Codec, records
from shardmill.codec.records import Block
from shardmill.dataset import partitions
from shardmill.dataset.shuffling import Keyed
from shardmill.dataset.writers import Mixed
from shardmill.formats.base import BadRow, Batches, Chunk, Section
from shardmill.formats.lines import LineStyle, LineWriter
from shardmill.formats.names import Compression, Format
from shardmill.formats.registry import line_writer_class
from shardmill.formats.sifting import converted
from shardmill.formats.tfrecord.reader import TFRecordReader
from shardmill.job.resume import Receipt, Receipts
from shardmill.job.spec import SizeRange
from shardmill.schema.model import Schema
from shardmill.steps.base import Rows
from shardmill.steps.chain import Counts, Steps, numbered, traced
from shardmill.steps.tokens import Packer

Outputs = Iterable[tuple[str, Any]]  # each with its folder

_BLOCK_BYTES = 1_000_000
_COMPANION_SAMPLE_ROWS = 512


@dataclass(frozen=True)
class Writing:
    """What all of a job's tasks share, from the tally on."""

    reader: Batches
    source_schema: Schema  # under which the input is read
    steps: Steps
    schema: Schema  # of the output
    staging: str
    format: Format
    compression: Compression
    sizes: SizeRange | None  # None where the size range does not govern the output
    copies_records: bool
    line_style: LineStyle
    delimiter: str
    partition_by: tuple[str, ...]
    shuffle_seed: int | None
    most_bad_rows: int | None
    receipts: Receipts | None = None  # None where the job cannot resume

    def recalled(self, task: Any, work: Callable[[], Receipt]) -> Receipt:
        return self.receipts.recalled(task, work) if self.receipts else work()

    @property
    def block_bytes(self) -> int:
        return (
            max(1, min(_BLOCK_BYTES, self.sizes.least // 100 or self.sizes.most // 200)) if self.sizes else _BLOCK_BYTES
        )

    @cached_property
    def lines(self) -> LineWriter | None:
        if self.format in ("tfrecord", "parquet"):
            return None
        return line_writer_class(self.format)(self.schema, self.line_style, self.delimiter)

    @cached_property
    def codec(self) -> Codec:
        # An append lacks some of its dataset's features.
        return Codec(self.schema, absent=self.schema.features.keys() - self.steps.schema.features.keys())

    @cached_property
    def partition_codec(self) -> Codec | None:
        return Codec(self.steps.schema, self.partition_by) if self.partition_by else None

    def __getstate__(self) -> dict[str, Any]:
        # What is cached is made again only by a process that needs it.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def header(self) -> bytes:
        return self.lines.header if self.lines else b""


class Converter:
    def __init__(self, writing: Writing, first_row: int) -> None:
        self._writing, self._steps = writing, writing.steps
        self._row = first_row
        self.codec, self._keys = writing.codec, writing.partition_codec
        self._packer = Packer(self._steps.windows) if self._steps.windows else None
        self.companion_share: float | None = None
        self.counts = Counts()

    def chunks(self, sections: list[Section]) -> Iterator[Chunk]:
        reader = self._writing.reader
        if not sections:
            return iter(())
        if self._writing.copies_records and isinstance(reader, TFRecordReader):
            return reader.read_blocks(sections, self._writing.schema)
        if self._writing.format == "tfrecord" and self._steps.only_route:
            reader = reader.with_dictionaries(self.codec.dictionary_columns)
        return (
            part for chunk in reader.read(sections, self._writing.source_schema) for part in self._steps.slices(chunk)
        )

    def _sifted(self, chunk: Chunk, convert: Callable[[Chunk], Any]) -> Iterator[Chunk]:
        """A BadRow keeps its row's number, as a survey has counted it."""
        chunk, self._row = chunk._replace(first_row=self._row), self._row + chunk.rows
        return converted([chunk], convert, sifts=self._writing.most_bad_rows is not None)

    def training_values(self, chunk: Chunk) -> Iterator[list[pa.Array]]:
        """What each step that learns has to count."""

        def seen(chunk: Chunk) -> list[pa.Array]:
            rows, _ = self._steps.apply(chunk, to_learn=True)
            with traced(rows := rows.kept(rows.in_split(self._steps.training)), chunk):
                return [step.seen(rows) for step in self._steps.learners]

        return (part.data for part in self._sifted(chunk, seen) if not isinstance(part.data, BadRow))

    def outputs(self, chunk: Chunk) -> Iterator[tuple[str, Any]]:
        for part in self._sifted(chunk, self._converted):
            if isinstance(part.data, BadRow):
                yield "", part.data
                continue
            outputs, counts = part.data
            self.counts.update(counts)
            with part.located():
                yield from outputs

    def finish(self) -> Iterator[tuple[str, Any]]:
        if self._packer:
            yield from self._of_each(self._packer.finish())
            self.counts.update(numbered(len(self._steps.steps), self._packer.counts))

    def _converted(self, chunk: Chunk) -> tuple[Outputs, Counts]:
        """It makes every check at once, and changes nothing until its outputs are taken."""
        rows, counts = self._steps.apply(chunk)
        if self._packer:
            return self._of_each(self._packer.add(rows)), counts
        if self._steps.late_splitting:
            counts.update(numbered(len(self._steps.steps), {"rows_in": len(rows), "rows_out": len(rows)}))
        if self._writing.format != "tfrecord":
            return [output for each in _by_split(rows) for output in self._tables(*each, chunk)], counts
        with traced(rows, chunk):
            return self._records(rows), counts

    def _of_each(self, windows: Iterable[Rows]) -> Iterator[tuple[str, Any]]:
        for rows in windows:
            if self._writing.format == "tfrecord":
                yield from self._records(rows)
            else:
                yield from self._tables(*next(_by_split(rows)), Chunk(None, 0, None, str))

    def _tables(self, folder: str, rows: Rows, chunk: Chunk) -> Outputs:
        writing = self._writing
        with traced(rows, chunk):
            table = self.codec.conform(rows.batch) if writing.reader.derives or self._steps.steps else rows.batch
            return [(folder, each) for each in (writing.lines.blocks(table) if writing.lines else [table])]

    def _records(self, rows: Rows) -> Outputs:
        writing, batch = self._writing, rows.batch
        if not len(rows):
            return ()
        folders, groups = _folders(rows.split_names), rows.splits
        partitioned = partitions.folders_of(self._keys.conform(batch)) if self._keys else None
        is_regrouped = len(folders) > 1 or self._steps.late_splitting or writing.shuffle_seed is not None
        size = _BLOCK_BYTES if is_regrouped else writing.block_bytes
        if writing.copies_records:
            blocks = records.smaller_blocks(batch, size)
        else:
            if partitioned:  # in one block with memory of its own, as it is held
                blocks = iter([Block(self.codec.encode(batch), len(rows))])
            else:
                blocks = self.codec.encode_blocks(batch, size)
            if self.companion_share is None:
                self.companion_share = self.codec.companion_share(batch.slice(0, _COMPANION_SAMPLE_ROWS))
        return self._routed(blocks, rows.numbers, folders, groups, partitioned)

    def _routed(
        self,
        blocks: Iterable[Block],
        numbers: Ints,
        folders: list[str],
        splits: Ints | None,
        partitioned: tuple[list[str], Ints] | None,
    ) -> Iterator[tuple[str, Any]]:
        late, seed, stop = self._steps.late_splitting, self._writing.shuffle_seed, 0
        keys = None if seed is None else hashing.of_numbers(numbers, f"shuffle {seed}")
        names, which = partitioned or ([""], None)
        folders = [split + name for split in (_folders(late.names) if late else folders) for name in names]
        for block in blocks:
            start, stop = stop, stop + block.rows
            groups = late.of_records(block) if late else None if splits is None else splits[start:stop]
            if which is not None:
                groups = which if groups is None else groups * len(names) + which
                if keys is None:
                    yield "", Mixed(block, folders, groups)
                    continue
            whole = [(0, block, slice(None))]
            parts = whole if groups is None or len(folders) == 1 else records.grouped([block], groups)
            for group, part, chosen in parts:
                yield folders[group], part if keys is None else Keyed(part, keys[start:stop][chosen])


def _folders(splits: Iterable[str]) -> list[str]:
    return [f"{split}/" for split in splits] or [""]


def _by_split(rows: Rows) -> Iterator[tuple[str, Rows]]:
    for index, folder in enumerate(_folders(rows.split_names)):
        if len(own := rows if rows.splits is None else rows.kept(np.equal(rows.splits, index))):
            yield folder, own
