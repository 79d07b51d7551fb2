"""One task's bad rows, as JSON Lines, which no spreadsheet runs."""

import base64
import json
from contextlib import suppress
from functools import lru_cache

import pyarrow as pa

from shardmill.arrays.plain import to_plain
from shardmill.cells.json_text import json_objects, member
from shardmill.codec.records import Block
from shardmill.dataset.pieces import Piece, PieceFile, stored_form
from shardmill.errors import DataError
from shardmill.formats.chunks import BadRow
from shardmill.formats.sifting import too_many

_spelt = json.JSONEncoder().encode


class Quarantine:
    def __init__(self, staging: str, most: int) -> None:
        self._staging, self._most = staging, most
        self._file: PieceFile | None = None
        self._rows = 0
        self.first = ""

    def add(self, bad: list[BadRow]) -> None:
        rows = sum(each.rows for each in bad)
        self._rows, self.first = self._rows + rows, self.first or bad[0].error.describe()
        if self._rows > self._most:
            raise too_many(self._most, self.first)
        self._file = self._file or PieceFile(self._staging, "none", b"")
        lines = "".join(map(_line, bad, _contents([each.content for each in bad])))
        self._file.add(*stored_form(Block(pa.py_buffer(lines.encode()), rows), "none"))

    def close(self) -> Piece | None:
        return self._file.close() if self._file else None


_repeated = lru_cache(maxsize=1024)(_spelt)


def _line(bad: BadRow, content: str) -> str:
    error = bad.error
    where = f'"file": {_repeated(error.path)}, "place": {_spelt(error.place)}, "column": {_repeated(error.column)}'
    return f'{{{where}, "reason": {_spelt(error.cause)}, "rows": {bad.rows}{content}}}\n'


def _contents(contents: list[bytes | pa.RecordBatch | None]) -> list[str]:
    """Rows of a table are spelt together, since each column has a fixed cost."""
    if all(isinstance(each, pa.RecordBatch) for each in contents):
        with suppress(DataError, ValueError, pa.ArrowException):
            (rows,) = pa.Table.from_batches(contents).combine_chunks().to_batches()
            return _values(rows)
    return list(map(_content, contents))


def _values(rows: pa.RecordBatch) -> list[str]:
    objects = json_objects({name: member(to_plain(rows[name])) for name in rows.schema.names}, len(rows))
    return [f', "values": {each}' for each in objects.to_pylist()]


def _content(content: bytes | pa.RecordBatch | None) -> str:
    if content is None:
        return ""
    if isinstance(content, bytes):
        try:
            return f', "text": {_spelt(content.decode())}'
        except UnicodeDecodeError:
            return f', "base64": "{base64.b64encode(content).decode()}"'
    with suppress(DataError, UnicodeDecodeError, pa.ArrowInvalid):
        return _values(content)[0]
    stream = pa.BufferOutputStream()  # for what JSON cannot spell
    with pa.ipc.new_stream(stream, content.schema) as writer:
        writer.write_batch(content)
    return f', "arrow": "{base64.b64encode(stream.getvalue()).decode()}"'
