"""The one codec."""

import warnings
from collections.abc import Container, Iterator, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from shardmill.codec import arrays, records
from shardmill.codec.assemble import Assembler
from shardmill.codec.casting import cast
from shardmill.codec.decoder import Decoder
from shardmill.codec.encoder import Encoder
from shardmill.codec.features import Conversion, derived
from shardmill.codec.flatten import WIRE_TYPES, flatten, flatten_steps
from shardmill.codec.records import Block, Pending
from shardmill.errors import DataError, SchemaError, did_you_mean
from shardmill.schema.binding import missing_column
from shardmill.schema.layout import Leaf, Node, lay_out
from shardmill.schema.model import Schema


class Codec:
    """Turns Arrow batches into framed records under a schema, and back. Threads may share one."""

    def __init__(
        self, schema: Schema | pa.Schema, columns: Sequence[str] | None = None, *, absent: Container[str] = ()
    ) -> None:
        """`columns` chooses what `decode` gives; other features are skipped. `absent` features are not written."""
        self.schema = schema if isinstance(schema, Schema) else Schema.from_arrow(schema)
        self._nodes = lay_out(self.schema)
        self._conversions = {name: Conversion(name, feature) for name, feature in self.schema.features.items()}
        self._written = [name for name in self._conversions if name not in absent]
        givers = self.schema.givers()
        for column in columns or ():
            if column not in givers:
                raise SchemaError("there is no such column", did_you_mean(column, givers), column=column)
        self._givers = [givers[column] for column in (givers if columns is None else columns)]
        self._read = list(dict.fromkeys(name for _, name in self._givers))
        self.arrow_schema = pa.schema([field for field, _ in self._givers])

    def encode(self, batch: pa.RecordBatch | pa.Table, first_row: int = 0) -> pa.Buffer:
        """Framed records, as one buffer. `first_row` is where `derive: row_number` starts."""
        return self._pending(batch, first_row).buffer()

    def encode_blocks(self, batch: pa.RecordBatch | pa.Table, size: int, first_row: int = 0) -> Iterator[Block]:
        """The same records in blocks of about `size` bytes, each valid until the next."""
        return self._pending(batch, first_row).blocks(size)

    def decode(self, buffer: Any) -> pa.RecordBatch:
        """The batch in any buffer of whole framed records."""
        buffer = buffer if isinstance(buffer, pa.Buffer) else pa.py_buffer(buffer)
        block = records.whole_records(buffer)
        if block.data.size != buffer.size:
            raise records.cut_short(block.rows)
        return self.decode_block(block)

    def decode_block(self, block: Block) -> pa.RecordBatch:
        if self.schema.record == "bytes":
            stored = {name: cast(records.payloads(block), self._nodes[name].type) for name in self._read}
            return self._restore(stored, block.rows)
        leaves, marked, has_feature_lists = self._decoder.decode(block)
        if has_feature_lists and self.schema.record == "example":
            warnings.warn(
                "These records are SequenceExamples, and a schema for Examples skips their feature lists. "
                "To read them, set `record: sequence_example`.",
                stacklevel=2,
            )
        assembler, stored, name = Assembler(leaves, marked), {}, ""
        try:
            for name in self._read:
                feature, node = self.schema.features[name], self._nodes[name]
                stored[name] = (
                    assembler.steps(node, feature.stored_type) if feature.sequence else assembler.feature(node)
                )
        except DataError as error:
            error.column = name
            raise
        return self._restore(stored, block.rows)

    def conform(self, batch: pa.RecordBatch, first_row: int = 0) -> pa.RecordBatch:
        """What encoding and then decoding would give, without the records in between."""
        return self._restore(self._store(batch, first_row, self._read), batch.num_rows)

    def companion_share(self, batch: pa.RecordBatch) -> float:
        """How much of a batch's records its companions take."""
        every = list(self._leaves(self._store(batch, 0)))
        plain = [(leaf, array) for leaf, array in every if not leaf.is_companion]
        if len(plain) == len(every):
            return 0
        whole, bare = (self._encoder.pending(leaves, batch.num_rows).buffer().size for leaves in (every, plain))
        return float(1 - bare / whole)

    @cached_property
    def _encoder(self) -> Encoder:
        leaves = [leaf for node in self._nodes.values() for leaf in node.leaves()]
        marked = any(map(_predicts, self._nodes.values()))
        return Encoder(leaves, is_sequence=self.schema.record == "sequence_example", marked=marked)

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder([leaf for name in self._read for leaf in self._nodes[name].leaves()])

    def _pending(self, batch: pa.RecordBatch | pa.Table, first_row: int) -> Pending:
        stored = self._store(batch, first_row)
        if self.schema.record == "bytes":
            return Pending.of_payloads(*stored.values())
        return self._encoder.pending(self._leaves(stored), batch.num_rows)

    def _leaves(self, stored: dict[str, pa.Array]) -> Iterator[tuple[Leaf, pa.Array]]:
        features = self.schema.features
        for name, array in stored.items():
            node = self._nodes[name]
            if node.values and node.type.id in WIRE_TYPES:
                yield node.values, array
            elif features[name].sequence:
                yield from flatten_steps(node, array)
            else:
                yield from flatten(node, array, None)

    def _store(
        self, batch: pa.RecordBatch | pa.Table, first_row: int, names: list[str] | None = None
    ) -> dict[str, pa.Array]:
        given = batch.columns if isinstance(batch, pa.RecordBatch) else map(arrays.one_array, batch.columns)
        columns = dict(zip(batch.schema.names, given, strict=True))
        stored = {}
        for name in self._written if names is None else names:
            conversion = self._conversions[name]
            try:
                try:
                    inputs = [columns[column] for column in conversion.columns]
                except KeyError:
                    inputs = self._lacking(conversion, columns, first_row, batch.num_rows)
                stored[name] = conversion.store(inputs)
            except DataError as error:
                error.column = conversion.columns[0] if error.column is None else error.column
                raise
        return stored

    def _lacking(
        self, conversion: Conversion, columns: dict[str, pa.Array], first_row: int, rows: int
    ) -> list[pa.Array]:
        if conversion.feature.derive:
            return [derived(conversion.feature, columns, first_row, rows)]
        if conversion.feature.if_missing == "error":
            raise missing_column(next(name for name in conversion.columns if name not in columns), list(columns), None)
        return [columns.get(name, pa.nulls(rows)) for name in conversion.columns]

    def _restore(self, stored: dict[str, pa.Array], rows: int) -> pa.RecordBatch:
        restored, name = {}, ""
        try:
            for name in self._read:
                conversion = self._conversions[name]
                for column, array in zip(conversion.columns, conversion.restore(stored[name]), strict=True):
                    restored[name, column] = array
        except DataError as error:
            error.column = name
            raise
        columns = [restored[name, field.name] for field, name in self._givers]
        return arrays.make_batch(columns, self.arrow_schema, rows)


def _predicts(node: Node) -> bool:
    return node.rest is not None or any(map(_predicts, node.children))
