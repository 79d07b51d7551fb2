"""One task's chunks, through the row steps, to what the output holds: blocks, or else whole batches."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from shardmill.arrays import Ints, hashing
from shardmill.codec import Codec, records
from shardmill.codec.records import Block
from shardmill.dataset import partitions
from shardmill.dataset.manifest import Manifest
from shardmill.dataset.shuffling import Keyed
from shardmill.formats import FORMATS, Format, lookahead
from shardmill.formats.base import Advance, Batches, Compact, LineStyle, Section, Writer
from shardmill.formats.chunks import BadRow, Chunk
from shardmill.formats.sifting import sifted
from shardmill.job.resume import Receipt, Receipts
from shardmill.options.writing import Compression, SizeRange
from shardmill.schema import habits
from shardmill.schema.binding import narrowed
from shardmill.schema.model import Schema
from shardmill.steps.base import Rows
from shardmill.steps.chain import Chain, Counts, numbered, traced

Outputs = Iterable[tuple[str, Any]]  # blocks, batches or lists of bad rows, each after its folder in the dataset

_BLOCK_BYTES = 1_000_000
_COMPANION_SAMPLE_ROWS = 512


class Mixed(NamedTuple):
    """Records of several groups, in memory of their own."""

    block: Block
    names: list[str]
    groups: Ints  # an index into the names for each record


@dataclass(kw_only=True)
class Writing:
    """What all of a job's tasks share, from the tally on."""

    reader: Batches
    source_schema: Schema  # under which the input is read
    chain: Chain
    output: Manifest  # its format, schema, compression and partitions
    path: str
    staging: str
    sizes: SizeRange | None  # None where the size range does not govern the output
    copies_records: bool  # whether records pass through undecoded
    first_row: int = 0  # the number of the input's first row, which in an append follows the dataset's last
    shuffle_seed: int | None = None
    most_bad_rows: int | None = None
    receipts: Receipts | None = None  # None where the job cannot resume

    def recalled(self, task: Any, work: Callable[[], Receipt]) -> Receipt:
        """Do the work, unless an earlier run left its receipt."""
        return self.receipts.recalled(task, work) if self.receipts else work()

    @property
    def format(self) -> Format:
        return FORMATS[self.output.format]

    @property
    def compression(self) -> Compression:
        return self.output.compression

    @property
    def block_bytes(self) -> int:
        share = (self.sizes.least // 100 or self.sizes.most // 200) if self.sizes else _BLOCK_BYTES
        return max(1, min(_BLOCK_BYTES, share))

    @cached_property
    def codec(self) -> Codec:
        schema = self.output.schema  # in an append, the rows may lack some of its features
        return Codec(schema, absent=schema.features.keys() - self.chain.schema.features.keys())

    @cached_property
    def writer(self) -> Writer:
        made: Writer = self.format.load(self.format.writer)(
            self.codec, self.path, self.output.line_style or LineStyle()
        )
        return made

    @cached_property
    def partition_codec(self) -> Codec | None:
        return Codec(self.chain.schema, self.output.partition_by) if self.output.partition_by else None

    def __getstate__(self) -> dict[str, Any]:
        # What is cached is made again only by a process that needs it.
        return {field.name: getattr(self, field.name) for field in fields(self)}


class Converter:
    def __init__(self, writing: Writing, first_row: int) -> None:
        self._writing, self._chain = writing, writing.chain
        self._row = writing.first_row + first_row
        self.rows_read = 0
        self.partitions: dict[str, set[str]] = {}  # that each input file's rows went to
        self._regrouper = next((step.regrouper() for step in self._chain.steps if step.regrouper), None)
        self.companion_share: float | None = None
        self.counts = Counts()

    def chunks(self, sections: list[Section], columns: Collection[str] | None = None) -> Iterator[Chunk]:
        """A stage that looks only at some `columns` names them."""
        reader, codec = self._writing.reader, self._writing.codec
        if not sections:
            return iter(())
        if columns is not None and self._writing.most_bad_rows is None:  # or any column may make a row a bad one
            return reader.read(sections, narrowed(self._writing.source_schema, columns))
        if self._writing.copies_records:
            return reader.read_blocks(sections, self._writing.output.schema)
        if self._writing.format.has_records and all(step.only_routes for step in self._chain.steps):
            reader = reader.compactly(Compact(codec.router.dictionary_columns, codec.router.sparse_columns))
        elif not (self._chain.steps or reader.derives):
            reader = reader.compactly(Compact(sparse=self._writing.writer.sparse_columns))
        return self._chain.slices(reader.read(sections, self._writing.source_schema))

    def _numbered(self, chunk: Chunk) -> Chunk:
        chunk, self._row = chunk._replace(first_row=self._row), self._row + chunk.rows
        self.rows_read += chunk.rows
        return chunk

    def _sifted(self, chunk: Chunk, convert: Callable[[Chunk], Any]) -> Iterator[Chunk]:
        return sifted(self._numbered(chunk), convert, sifts=self._writing.most_bad_rows is not None)

    def training_values(self, chunk: Chunk) -> Iterator[list[Any]]:
        """The training rows' values, for each step that learns from them."""

        def seen(chunk: Chunk) -> list[Any]:
            rows, _ = self._chain.apply(chunk, until=self._chain.learners[0])
            with traced(rows := rows.kept(rows.in_split(self._chain.training)), chunk):
                return [step.seen(rows) for step in self._chain.learners]

        return (part.data for part in self._sifted(chunk, seen) if not isinstance(part.data, BadRow))

    def keys(self, chunk: Chunk) -> Iterator[Ints]:
        """For each row that reaches --dedup: its key's two words, and its number."""
        step = self._chain.dedup

        def keyed(chunk: Chunk) -> Ints:
            assert step is not None
            rows, _ = self._chain.apply(chunk, until=step)
            with traced(rows, chunk):
                return np.column_stack([step.keys(column.of(rows) for column in step.columns), rows.numbers])

        return (part.data for part in self._sifted(chunk, keyed) if not isinstance(part.data, BadRow))

    def outputs(self, chunks: Iterable[Chunk], advance: Advance = lambda _: None) -> Iterator[tuple[str, Any]]:
        # Steps may have state. Records are encoded as they are taken, into memory that stays in the CPU's cache.
        each = map if self._chain.steps or self._writing.format.has_records else lookahead.mapped
        convert = partial(sifted, convert=self._converted, sifts=self._writing.most_bad_rows is not None)
        for part in chain.from_iterable(each(convert, map(self._numbered, chunks))):
            if bad := part.bad_rows:
                yield "", bad
            if not isinstance(part.data, BadRow):
                outputs, counts = part.data
                self.counts.update(counts)
                with part.located():
                    yield from outputs
            advance(part.weight)

    def finish(self) -> Iterator[tuple[str, Any]]:
        if self._regrouper:
            yield from self._of_each(self._regrouper.finish())
            self.counts.update(numbered(len(self._chain.steps) - 1, self._regrouper.counts))

    def _converted(self, chunk: Chunk) -> tuple[Outputs, Counts]:
        """All checks are made here, but nothing changes until the outputs are taken, so a chunk can be tried again."""
        rows, counts = self._chain.apply(chunk)
        if self._regrouper:
            return self._of_each(self._regrouper.add(rows)), counts
        if not self._writing.format.has_records:
            return [output for each in _by_split(rows) for output in self._tables(*each, chunk)], counts
        with traced(rows, chunk):
            return self._records(rows, chunk), counts

    def _of_each(self, windows: Iterable[Rows]) -> Iterator[tuple[str, Any]]:
        for rows in windows:
            if self._writing.format.has_records:
                yield from self._records(rows)
            else:
                yield from self._tables(*next(_by_split(rows)), Chunk(None, 0, None, str))

    def _tables(self, folder: str, rows: Rows, chunk: Chunk) -> Outputs:
        writing = self._writing
        with traced(rows, chunk):
            table = writing.codec.conform(rows.batch) if writing.reader.derives or self._chain.steps else rows.batch
            if writing.format.takes_any_file:
                return writing.writer.named(table)
            table = habits.without_exceptions(table, writing.source_schema)
            if writing.writer.takes_exceptions:
                table = habits.with_exceptions(table, rows.batch, writing.output.schema)
            parts = writing.writer.blocks(table, writing.block_bytes) if writing.format.has_blocks else [table]
            return [(folder, each) for each in parts]

    def _records(self, rows: Rows, chunk: Chunk | None = None) -> Outputs:
        writing, batch = self._writing, rows.batch
        if not len(rows):
            return ()
        partitioned = partitions.folders_of(keys.conform(batch)) if (keys := writing.partition_codec) else None
        is_regrouped = len(rows.split_names) > 1 or writing.shuffle_seed is not None
        size = _BLOCK_BYTES if is_regrouped else writing.block_bytes
        if self.companion_share is None and not writing.copies_records:
            self.companion_share = writing.codec.companion_share(batch.slice(0, _COMPANION_SAMPLE_ROWS))
        if partitioned:  # in a block with memory of its own, as it is held
            encoded: Iterable[tuple[Block, Any]] = rows.encoded
            encoded = encoded or [(Block(writing.codec.encode(batch), len(rows)), slice(None))]
            self._note_partitions(rows, chunk, *partitioned)  # only now that no row can be refused
            return self._routed(encoded, rows, partitioned)
        if rows.encoded:
            return self._routed(rows.encoded, rows, None)
        blocks = (records.smaller_blocks if writing.copies_records else writing.writer.blocks)(batch, size)
        return self._routed(_placed(blocks), rows, None)

    def _note_partitions(self, rows: Rows, chunk: Chunk | None, names: list[str], which: Ints) -> None:
        if chunk and chunk.paths and rows.is_traceable:
            for row, index in zip(chunk.rows_at(rows.numbers).tolist(), which.tolist(), strict=True):
                self.partitions.setdefault(chunk.paths[row], set()).add(names[index])
            return
        for path in (chunk and chunk.paths) or [rows.path or ""]:
            self.partitions.setdefault(path, set()).update(names)

    def _routed(
        self, blocks: Iterable[tuple[Block, Any]], rows: Rows, partitioned: tuple[list[str], Ints] | None
    ) -> Outputs:
        seed = self._writing.shuffle_seed
        keys = None if seed is None else hashing.of_numbers(rows.numbers, f"shuffle {seed}")
        names, which = partitioned or ([""], 0)
        folders = [split + name for split in _folders(rows.split_names) for name in names]
        groups = (np.zeros(len(rows), np.int64) if rows.splits is None else rows.splits * len(names)) + which
        for block, places in blocks:
            own = groups[places]
            if partitioned and keys is None:
                yield "", Mixed(block, folders, own)
                continue
            parts = [(own[0], block, slice(None))] if (own == own[0]).all() else records.grouped([block], own)
            for group, part, chosen in parts:
                yield folders[group], part if keys is None else Keyed(part, keys[places][chosen])


def _placed(blocks: Iterable[Block], stop: int = 0) -> Iterator[tuple[Block, slice]]:
    for block in blocks:
        yield block, slice(stop, stop := stop + block.rows)


def _folders(splits: Iterable[str]) -> list[str]:
    return [f"{split}/" for split in splits] or [""]


def _by_split(rows: Rows) -> Iterator[tuple[str, Rows]]:
    for index, folder in enumerate(_folders(rows.split_names)):
        if len(own := rows if rows.splits is None else rows.kept(np.equal(rows.splits, index))):
            yield folder, own
