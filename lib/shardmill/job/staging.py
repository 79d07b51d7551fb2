"""What a task writes to its staging folder: pieces of the output, and its bad rows."""

import base64
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from math import inf
from typing import Any, Protocol

import pyarrow as pa

from shardmill.arrays.plain import to_plain
from shardmill.cells.json_writing import json_objects, to_json
from shardmill.codec.records import Block
from shardmill.dataset.pieces import Piece, PieceFile, StagedFile, stored_form
from shardmill.dataset.shuffling import SpillWriter
from shardmill.dataset.writers import GroupWriter, PieceWriter
from shardmill.errors import DataError
from shardmill.formats.base import BadRow, Chunk
from shardmill.formats.sifting import too_many
from shardmill.job.converting import Converter, Outputs, Writing
from shardmill.job.resume import Receipt
from shardmill.options.writing import SizeRange
from shardmill.steps.splitting import refuse_too_many

_ROOMY_PIECES = 8


class Sink(Protocol):
    def add(self, group: str, output: Any, /) -> None: ...

    def close(self) -> list[Piece]: ...


class TaskWriter:
    """Takes a task's chunks one by one, and stages them."""

    def __init__(self, writing: Writing, first_row: int = 0, expected_bytes: int | None = None) -> None:
        self.converter = Converter(writing, first_row)
        self._quarantine = Quarantine(writing.staging, writing.most_bad_rows or 0)
        self._sink: Sink
        if not writing.format.has_blocks:
            self._sink = _BySplit(partial(_TableSink, writing))
        elif writing.shuffle_seed is not None:
            self._sink = SpillWriter(writing.staging)
        elif writing.output.partition_by:
            self._sink = GroupWriter(writing.staging, writing.compression, writing.block_bytes)
        else:
            self._sink = _BySplit(partial(piece_writer, writing, expected_bytes))

    def add(self, chunk: Chunk) -> None:
        self._stage(self.converter.outputs(chunk))

    def _stage(self, outputs: Outputs) -> None:
        for group, output in outputs:
            if isinstance(output, BadRow):
                self._quarantine.add(output)
            else:
                self._sink.add(group, output)

    def close(self) -> Receipt:
        converter, quarantine = self.converter, self._quarantine
        self._stage(converter.finish())
        share = converter.companion_share or 0
        return Receipt(self._sink.close(), share, quarantine.close(), quarantine.first, dict(converter.counts))


def piece_writer(writing: Writing, expected_bytes: int | None) -> PieceWriter:
    limits = _piece_limits(writing.sizes, expected_bytes)
    return PieceWriter(
        writing.staging,
        writing.compression,
        writing.writer.header,
        writing.block_bytes,
        writing.sizes or (0, inf),
        limits,
        are_records=writing.format.has_records,
    )


def _piece_limits(sizes: SizeRange | None, expected: int | None) -> Iterator[float]:
    """The size at which to end each piece, chosen so that each is already a shard. The last may run on."""
    if sizes is None:
        return repeat(inf)
    if expected is None:
        # While the stream may yet prove short, each piece leaves room for any end that is too small by itself.
        return chain(repeat(min(sizes.middle, sizes.most - sizes.least), _ROOMY_PIECES), repeat(sizes.middle))
    count = max(1, round(expected / sizes.middle), -(-expected // sizes.most))
    return chain(repeat(expected / count, count - 1), [sizes.most], repeat(sizes.middle))


class _BySplit:
    """Each split has files of its own, so that the largest is written only once."""

    def __init__(self, open_sink: Callable[[], Sink]) -> None:
        self._open = open_sink
        self._sinks: dict[str, Sink] = {}

    def add(self, group: str, output: Any) -> None:
        if group not in self._sinks:
            refuse_too_many(len(self._sinks) + 1)
            self._sinks[group] = self._open()
        self._sinks[group].add(group, output)

    def close(self) -> list[Piece]:
        sinks = self._sinks or {"": self._open()}  # a table without rows still has its columns
        return [replace(piece, group=group) for group, sink in sinks.items() for piece in sink.close()]


class _TableSink:
    def __init__(self, writing: Writing) -> None:
        self._file, self._rows = StagedFile(writing.staging), 0
        self._writer = writing.writer.open(self._file)

    def add(self, _: str, batch: pa.RecordBatch) -> None:
        self._writer.write(batch)
        self._rows += batch.num_rows

    def close(self) -> list[Piece]:
        self._writer.close()
        return [self._file.close(self._rows)]


class Quarantine:
    """One task's bad rows, as JSON Lines, which no spreadsheet runs."""

    def __init__(self, staging: str, most: int) -> None:
        self._staging, self._most = staging, most
        self._file: PieceFile | None = None
        self._rows = 0
        self.first = ""

    def add(self, bad: BadRow) -> None:
        self._rows, self.first = self._rows + bad.rows, self.first or bad.error.message()
        if self._rows > self._most:
            raise too_many(self._most, self.first)
        self._file = self._file or PieceFile(self._staging, "none", b"")
        self._file.add(*stored_form(Block(pa.py_buffer(_line(bad).encode()), bad.rows), "none"))

    def close(self) -> Piece | None:
        return self._file.close() if self._file else None


def _line(bad: BadRow) -> str:
    error = bad.error
    told = {"file": error.path, "place": error.place, "column": error.column, "reason": error.cause, "rows": bad.rows}
    return f"{json.dumps(told)[:-1]}{_content(bad.content)}}}\n"


def _content(content: bytes | pa.RecordBatch | None) -> str:
    if content is None:
        return ""
    if isinstance(content, bytes):
        with suppress(UnicodeDecodeError):
            return f', "text": {json.dumps(content.decode())}'
        return f', "base64": "{base64.b64encode(content).decode()}"'
    with suppress(DataError, UnicodeDecodeError, pa.ArrowInvalid):
        values = json_objects(content.schema.names, [to_json(to_plain(each)) for each in content.columns], 1)
        return f', "values": {values[0].as_py()}'
    stream = pa.BufferOutputStream()  # for what JSON cannot spell
    with pa.ipc.new_stream(stream, content.schema) as writer:
        writer.write_batch(content)
    return f', "arrow": "{base64.b64encode(stream.getvalue()).decode()}"'
