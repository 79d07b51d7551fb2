"""Bad rows as JSON Lines, which no spreadsheet runs."""

import base64
import json
from contextlib import suppress

import pyarrow as pa

from shardmill.arrays.plain import to_plain
from shardmill.cells.json_writing import json_objects, to_json
from shardmill.codec.records import Block
from shardmill.dataset.pieces import Piece, PieceFile, stored_form
from shardmill.errors import DataError
from shardmill.formats.base import BadRow
from shardmill.formats.sifting import too_many


class Quarantine:
    """One task's bad rows."""

    def __init__(self, staging: str, most: int) -> None:
        self._staging, self._most = staging, most
        self._file: PieceFile | None = None
        self._rows = 0
        self.first = ""

    def add(self, bad: BadRow) -> None:
        self._rows, self.first = self._rows + bad.rows, self.first or str(bad.error)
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
