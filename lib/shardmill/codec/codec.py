"""`Codec`, which joins the stages from columns to features, to leaves, to records, and back."""

import warnings
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.arrays import sparse
from shardmill.arrays.soundness import refuse_unsound
from shardmill.arrays.sparse import SparseColumn
from shardmill.cells.casting import cast
from shardmill.codec import records
from shardmill.codec.decoder import DECODED_TYPES, Decoder
from shardmill.codec.encoder import Encoder, LeafBatch
from shardmill.codec.features import Conversion, derived
from shardmill.codec.flatten import Assembler, flatten, flatten_steps
from shardmill.codec.routing import Router, Routing, is_wire_scalar
from shardmill.errors import DataError, SchemaError, did_you_mean
from shardmill.schema.binding import missing_column
from shardmill.schema.layout import Leaf, lay_out
from shardmill.schema.model import Schema

_Giver = tuple[str, str]  # a feature, and a column that it gives


class Codec:
    """Turns Arrow batches into framed, checksummed records under a schema, and back. Threads may share one.

    Args:
        schema: A `Schema`, or an Arrow schema whose columns are all to be stored as they are.
        columns: The columns that decoding gives, in order. By default it gives all of them.
        absent: The names of features that encoding leaves out of every record.
        sparse_columns: The columns that decoding may give run-end encoded, if records have few of many features.
    """

    def __init__(
        self,
        schema: Schema | pa.Schema,
        columns: Sequence[str] | None = None,
        *,
        absent: Container[str] = (),
        sparse_columns: Collection[str] = (),
    ) -> None:
        self.schema = schema if isinstance(schema, Schema) else Schema.from_arrow(schema)
        self._nodes = lay_out(self.schema)
        self._conversions = {name: Conversion(name, feature) for name, feature in self.schema.features.items()}
        self._written = [name for name in self._conversions if name not in absent]
        self._arguments = columns and list(columns), frozenset(self._conversions.keys() - self._written)
        self._may_be_sparse = frozenset(sparse_columns)
        self._routing: Routing | None = None
        givers = self.schema.givers()
        for column in columns or ():
            if column not in givers:
                raise SchemaError("there is no such column", did_you_mean(column, givers), column=column)
        chosen = list(givers if columns is None else columns)
        self._givers = [(givers[column][1], column) for column in chosen]
        self._read = list(dict.fromkeys(name for name, _ in self._givers))
        self.arrow_schema = pa.schema([givers[column][0] for column in chosen])

    def __reduce__(self) -> tuple[Any, ...]:
        # The kernels' tables hold addresses, which mean nothing in a copy.
        columns, absent = self._arguments
        return partial(Codec, absent=absent, sparse_columns=self._may_be_sparse), (self.schema, columns)

    def encode(self, batch: pa.RecordBatch | pa.Table, first_row: int = 0) -> pa.Buffer:
        """Return one buffer with a framed record for each row. A value that does not fit raises `DataError`.

        Args:
            batch: The rows, with the columns that the schema reads.
            first_row: The number that `derive: row_number` gives to the first row.
        """
        for each in batch.to_batches() if isinstance(batch, pa.Table) else [batch]:
            refuse_unsound(each)
        return self._pending(batch, first_row).buffer()

    def encode_blocks(self, batch: pa.RecordBatch | pa.Table, size: int, first_row: int = 0) -> Iterator[records.Block]:
        """Encode as `encode` does, but in blocks. Each block's memory is reused for the next.

        Args:
            batch: The rows, with the columns that the schema reads.
            size: About how many bytes a block may hold. A larger record gets a block of its own.
            first_row: The number that `derive: row_number` gives to the first row.
        """
        return self._pending(batch, first_row).blocks(size)

    def decode(self, buffer: Any) -> pa.RecordBatch:
        """Return a batch with a row for each record. A record that is damaged or does not fit raises `DataError`.

        Args:
            buffer: Up to 2 GiB of whole framed records, as `bytes` or any other buffer.
        """
        buffer = buffer if isinstance(buffer, pa.Buffer) else pa.py_buffer(buffer)
        block = records.whole_records(buffer)
        if block.data.size != buffer.size:
            raise records.cut_short(block.rows)
        return self.decode_block(block)

    def decode_block(
        self, block: records.Block | records.Scattered, *, with_exceptions: bool = False
    ) -> pa.RecordBatch:
        """Decode as `decode` does, for records that are already counted.

        Args:
            block: A block from `encode_blocks` or `records.whole_records`. Its records' lengths are trusted.
            with_exceptions: Whether to add a column for each companion that lists exceptions to JSON habits.
        """
        if self.schema.record == "bytes":
            assert isinstance(block, records.Block)
            stored = {name: cast(records.payloads(block), self._nodes[name].type) for name in self._read}
            return self._restore(stored, block.rows)
        leaves, marked, has_feature_lists, owners = self._decoder.decode(block, is_sparse=self._is_sparse(block))
        if has_feature_lists and self.schema.record == "example":
            warnings.warn(
                "These records are SequenceExamples, and a schema for Examples skips their feature lists. "
                "To read them, set `record: sequence_example`.",
                stacklevel=2,
            )
        whole, rows = Assembler(leaves, marked), dict(zip(self._sparse_features, owners, strict=False))
        stored, name = {}, ""
        try:
            for name in self._assembled:
                feature, node = self.schema.features[name], self._nodes[name]
                assembler = Assembler(leaves, marked[rows[name]]) if name in rows else whole
                stored[name] = (
                    assembler.steps(node, feature.stored_type) if feature.sequence else assembler.feature(node)
                )
        except DataError as error:
            error.column = name
            error.move(rows[name].item if name in rows else int)
            raise
        batch = self._restore(stored, block.rows, {giver: leaves[leaf] for giver, leaf in self._ready.items()}, rows)
        for column, leaf in self._exceptions(self._read) if with_exceptions else ():
            batch = batch.append_column(column, leaves[leaf])
        return batch

    def conform(self, batch: pa.RecordBatch, first_row: int = 0) -> pa.RecordBatch:
        """Return what encoding and then decoding would give, without making the records in between.

        Args:
            batch: The rows, with the columns that the schema reads.
            first_row: The number that `derive: row_number` gives to the first row.
        """
        return self._restore(self._store(batch, first_row, self._read), batch.num_rows)

    def companion_share(self, batch: pa.RecordBatch) -> float:
        """Return the fraction of the encoded bytes taken by companions, the extra keys that keep values exact.

        Args:
            batch: A sample of rows to encode.
        """
        if all(map(is_wire_scalar, self._nodes.values())):
            return 0
        every = list(self._leaves(self._store(batch, 0, self._written)))
        plain = [(leaf, array) for leaf, array in every if not leaf.is_companion]
        if len(plain) == len(every):
            return 0
        encoder = self._encoder
        whole, bare = (encoder.pending(encoder.columns(each), batch.num_rows).buffer().size for each in (every, plain))
        return float(1 - bare / whole)

    @cached_property
    def router(self) -> Router:
        """Says which forms of column it takes without expanding them."""
        return Router(self.schema, self._nodes, {name: self._conversions[name] for name in self._written})

    @cached_property
    def _encoder(self) -> Encoder:
        leaves = [list(node.leaves()) for node in self._nodes.values()]
        leaves += [[leaf] for _, leaf in self._exceptions(self._nodes)]
        marked = any(node.has_rest for node in self._nodes.values())
        return Encoder(leaves, is_sequence=self.schema.record == "sequence_example", marked=marked)

    @cached_property
    def _ready(self) -> dict[_Giver, Leaf]:
        """The leaves that need no assembly, because the decoder gives them just as their columns should be."""
        return {
            (name, column): leaf
            for name, column in self._givers
            if (leaf := (node := self._nodes[name]).values) and node.type == DECODED_TYPES[leaf.kind]
            if self._conversions[name].is_direct and not self.schema.features[name].required
        }

    @cached_property
    def _assembled(self) -> list[str]:
        return list(dict.fromkeys(name for name, column in self._givers if (name, column) not in self._ready))

    @cached_property
    def _decoder(self) -> Decoder:
        leaves = {name: list(self._nodes[name].leaves_read()) for name in self._read}
        every = [leaf for own in leaves.values() for leaf in own] + [leaf for _, leaf in self._exceptions(self._read)]
        return Decoder(every, [leaves[name] for name in self._sparse_features])

    @cached_property
    def _sparse_features(self) -> list[str]:
        taken = self._may_be_sparse and self._may_be_sparse & self.router.sparse_columns
        return [name for name in self._read if self._conversions[name].columns[0] in taken]

    def _is_sparse(self, block: records.Block | records.Scattered) -> bool:
        """A value takes ten bytes or more, so most cells must be null."""
        return isinstance(block, records.Block) and block.data.size < 4 * block.rows * len(self._sparse_features)

    def _exceptions(self, names: Iterable[str]) -> list[tuple[str, Leaf]]:
        return [each for name in names for each in self._nodes[name].exceptions]

    def _pending(self, batch: pa.RecordBatch | pa.Table, first_row: int) -> records.Pending:
        if isinstance(batch, pa.Table):
            batch = arrays.make_batch(list(map(arrays.one_array, batch.columns)), batch.schema, batch.num_rows)
        if self.schema.record == "bytes":
            return records.Pending.of_payloads(*self._store(batch, first_row, self._written).values())
        routing = self._routing
        if routing is None or routing.schema != batch.schema:
            routing = self._routing = self.router.route(batch.schema, self._encoder)
        if any(batch.column(place).dictionary.null_count for place in routing.dictionaries):
            routing = self.router.route(batch.schema, self._encoder, takes_dictionaries=False)
        if routing.required and batch.select(routing.required).drop_null().num_rows < batch.num_rows:
            self._store(batch, first_row, self._written)  # raises the error that names the null's row and column
        stored = self._store(batch.select(routing.inputs), first_row, routing.others)
        leaves = [*self._leaves(stored), *((leaf, batch.column(place)) for leaf, place in routing.exceptions)]
        parts = [LeafBatch(routing.numbers, batch.select(routing.ready)), *self._encoder.columns(leaves)]
        for name, place in routing.sparse.items():
            parts += self._sparse_leaves(name, batch.column(place))
        return self._encoder.pending(parts, batch.num_rows)

    def _sparse_leaves(self, name: str, column: pa.Array) -> list[LeafBatch]:
        values, rows = SparseColumn.of(column)
        conversion = self._conversions[name]
        try:
            stored = conversion.store([values])
        except DataError as error:
            error.column = conversion.columns[0]
            error.move(rows.item)
            raise
        return self._encoder.columns(self._leaves({name: stored}), rows)

    def _leaves(self, stored: dict[str, pa.Array]) -> Iterator[tuple[Leaf, pa.Array]]:
        features = self.schema.features
        for name, array in stored.items():
            node = self._nodes[name]
            if node.values and is_wire_scalar(node):
                yield node.values, array
            elif features[name].sequence:
                yield from flatten_steps(node, array)
            else:
                yield from flatten(node, array, None)

    def _store(self, batch: pa.RecordBatch, first_row: int, names: list[str]) -> dict[str, pa.Array]:
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        stored = {}
        for name in names:
            conversion = self._conversions[name]
            try:
                try:
                    inputs = [columns[column] for column in conversion.columns]
                except KeyError:
                    inputs = self._missing_inputs(conversion, columns, first_row, batch.num_rows)
                stored[name] = conversion.store(inputs)
            except DataError as error:
                error.column = conversion.columns[0] if error.column is None else error.column
                raise
        return stored

    def _missing_inputs(
        self, conversion: Conversion, columns: dict[str, pa.Array], first_row: int, rows: int
    ) -> list[pa.Array]:
        if conversion.feature.derive:
            return [derived(conversion.feature, columns, np.arange(first_row, first_row + rows))]
        if conversion.feature.if_missing == "error":
            raise missing_column(next(name for name in conversion.columns if name not in columns), list(columns), None)
        return [columns.get(name, pa.nulls(rows)) for name in conversion.columns]

    def _restore(
        self,
        stored: dict[str, pa.Array],
        rows: int,
        ready: dict[_Giver, pa.Array] | None = None,
        owners: dict[str, arrays.Ints] | None = None,
    ) -> pa.RecordBatch:
        """`owners` has the rows of each feature whose array leaves the others out."""
        restored, name = ready or {}, ""
        try:
            for name in stored:
                conversion = self._conversions[name]
                for column, array in zip(conversion.columns, conversion.restore(stored[name]), strict=True):
                    restored[name, column] = array
        except DataError as error:
            error.column = name
            raise
        if not owners:
            return arrays.make_batch([restored[giver] for giver in self._givers], self.arrow_schema, rows)
        held = {
            giver: SparseColumn(values, owners[giver[0]]) for giver, values in restored.items() if giver[0] in owners
        }
        restored |= dict(zip(held, sparse.spread(list(held.values()), rows), strict=True))
        return pa.RecordBatch.from_arrays([restored[giver] for giver in self._givers], self.arrow_schema.names)
