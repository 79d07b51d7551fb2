"""Which split each row belongs to."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import arrays
from shardmill.arrays import Ints, hashing
from shardmill.codec import Codec, records
from shardmill.errors import DataError, excerpt, in_column
from shardmill.options.commands import ConvertOptions
from shardmill.options.steps import MOST_SPLITS, SPLIT_NAME
from shardmill.schema.model import Schema
from shardmill.steps.base import Column, Context, Rows, Step, as_keys

BUCKETS = 1_000_000
_BLOCK_BYTES = 1_000_000
_BETWEEN, _NULL = b"\x1f", b"\x00"


class Splitting(Step):
    only_routes = True
    split_names: tuple[str, ...] = ()

    @classmethod
    def made(cls, context: Context) -> Iterator[Step]:
        options, schema = context.options, context.schema
        if options.split_column:
            yield ByColumn(schema, options.split_column)
        elif options.split_by:
            yield ByKey(schema, options.split, options.split_by)
        elif options.split:
            yield ByRecord(schema, options.split, context.written())
        elif context.input_splits:
            yield ByFile(schema, context.input_splits)

    @classmethod
    def consulted(cls, options: ConvertOptions) -> Iterable[str | None]:
        return [*options.split_by, options.split_column]


class _ByHash(Splitting):
    def __init__(self, schema: Schema, shares: Mapping[str, float], **settings: Any) -> None:
        super().__init__(schema, step="split", shares=dict(shares), **settings)
        self.split_names = tuple(shares)
        self._ends = np.round(np.cumsum(list(shares.values()))[:-1] * BUCKETS).astype(np.uint64)

    def _of_hashes(self, hashes: hashing.Hashes) -> Ints:
        return np.searchsorted(self._ends, hashes % np.uint64(BUCKETS), "right")


class ByKey(_ByHash):
    def __init__(self, schema: Schema, shares: Mapping[str, float], columns: Sequence[str]) -> None:
        super().__init__(schema, shares, by=list(columns))
        self._columns = [Column(schema, name, "--split-by") for name in columns]

    def apply(self, rows: Rows) -> Rows:
        parts = [as_keys(column.of(rows)).fill_null(_NULL) for column in self._columns]
        keys = (
            pc.binary_join_element_wise(*parts, pa.scalar(_BETWEEN, pa.large_binary())) if len(parts) > 1 else parts[0]
        )
        return replace(rows, split_names=self.split_names, splits=self._of_hashes(hashing.of_strings(keys)))


class ByRecord(_ByHash):
    """Splits by the hash of the row's record, so equal rows share a split wherever they lie."""

    def __init__(self, schema: Schema, shares: Mapping[str, float], written: Schema) -> None:
        super().__init__(schema, shares)
        self._codec = Codec(written)

    def precede(self, codec: Codec) -> None:
        self._codec = codec  # so the records that are hashed are the very ones to write, and are encoded only once

    def apply(self, rows: Rows) -> Rows:
        encoded, splits, first = [], np.zeros(len(rows), np.int64), 0
        for block in self._codec.encode_blocks(rows.batch, _BLOCK_BYTES):
            own = splits[first : first + block.rows] = self._of_hashes(records.fingerprints(block))
            # The next block reuses this one's memory, so each split's records are copied out now.
            encoded += [(part, first + places) for _, part, places in records.grouped([block], own)]
            first += block.rows
        return replace(rows, split_names=self.split_names, splits=splits, encoded=encoded)


class ByColumn(Splitting):
    def __init__(self, schema: Schema, column: str) -> None:
        super().__init__(schema, step="split", column=column)
        self._column = Column(schema, column, "--split-column")

    def apply(self, rows: Rows) -> Rows:
        with in_column(self._column.name):
            distinct = as_keys(self._column.of(rows)).dictionary_encode(null_encoding="encode")
            refuse_too_many(len(distinct.dictionary))
            splits = arrays.numbers(distinct.indices, np.int32).astype(np.int64)
            names = [value and value.decode(errors="replace") for value in distinct.dictionary.to_pylist()]
            arrays.refuse(
                np.array([not re.fullmatch(SPLIT_NAME, name or "") for name in names], bool)[splits],
                lambda row: (
                    f"{'a null' if (name := names[splits[row]]) is None else excerpt(name)} cannot name a split"
                ),
                "Use letters, digits, _ and -, or leave such rows out with --where.",
            )
        return replace(rows, split_names=tuple(names), splits=splits)


class ByFile(Splitting):
    """Keeps each row in the split that its input file belongs to."""

    keeps_records = True

    def __init__(self, schema: Schema, splits: Mapping[str, str]) -> None:
        super().__init__(schema, step="split", by="input")
        self._splits = splits
        self.split_names = tuple(dict.fromkeys(splits.values()))

    def apply(self, rows: Rows) -> Rows:
        return replace(rows, split_names=(self._splits[rows.path or ""],), splits=np.zeros(len(rows), np.int64))


def refuse_too_many(splits: int) -> None:
    if splits > MOST_SPLITS:
        raise DataError(f"--split-column names over {MOST_SPLITS} splits", "For so many folders, use --partition-by.")
