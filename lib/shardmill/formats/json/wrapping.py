"""Turns an array of rows, or objects that span lines, into JSON Lines as the bytes stream by."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from shardmill.cells.json_values import Values
from shardmill.errors import DataError, did_you_mean
from shardmill.formats.lines import BOM

WHOLE = "."  # as --json-field: the document itself

_READ_BYTES = 1 << 20
_NOT_SPACE = re.compile(rb"[^ \t\r\n]")
_ARRAY = re.compile(rb"\s*\[(?![^\n]*\][ \t\r]*\n\s*\{)")  # and not just a bad first line
_OVER_LINES = re.compile(
    rb"(?:\s*\{[^\n]*\}[ \t\r]*\n)*+\s*\{(?:(?:[^\n]*[\[{,:])?[ \t\r]*\n[\r\n]*[ \t\"}]|\r[ \t\"])"
)


class Wrapping(NamedTuple):
    """How a file that is not JSON Lines holds its rows."""

    is_array: bool = False
    field: str | None = None  # the key of the array of rows, in each of its objects

    @classmethod
    def of(cls, head: bytes, field: str | None) -> "Wrapping | None":
        head = head.removeprefix(BOM)
        if field not in (None, WHOLE):
            return cls(field=field)
        return cls(is_array=True) if _ARRAY.match(head) else cls() if _OVER_LINES.match(head) else None


class Unwrapped:
    """A stream with a line for each row of another. It holds one buffer at a time, however much it skips."""

    def __init__(self, stream: pa.NativeFile, wrapping: Wrapping) -> None:
        self._stream, self._line = stream, 1
        self._data, self._at = bytes(stream.read(len(BOM))).removeprefix(BOM), 0
        self._parts, self._ready = self._rows(wrapping), memoryview(b"")

    def readinto(self, buffer: memoryview, /) -> int:
        while not self._ready:
            if (part := next(self._parts, None)) is None:
                return 0
            self._ready = part
        count = min(len(buffer), len(self._ready))
        buffer.cast("B")[:count], self._ready = self._ready[:count], self._ready[count:]
        return count

    def _rows(self, wrapping: Wrapping) -> Iterator[memoryview]:
        if wrapping.field is not None:
            while self._peek():
                yield from self._of_field(wrapping.field)
        elif wrapping.is_array:
            self._accept(b"[")
            yield from self._take(Values(Values.ITEMS))
            if self._peek():
                remedy = "Keep one array in a file. If each array is a row, put it in an object, under a key."
                raise self._error("more follows its array", remedy)
        else:
            yield from self._take(Values(Values.SERIES))

    def _of_field(self, field: str) -> Iterator[memoryview]:
        if not self._accept(b"{"):
            raise self._error(f"it is not an object, so it has no key {field!r}", "Leave out --json-field.")
        keys: list[str] = []
        while not self._accept(b"}"):
            if keys and not self._accept(b","):
                raise self._invalid()
            key = self._key()
            if key != field:
                for _ in self._take(Values(Values.ONE)):
                    pass
            elif field in keys:
                raise self._error(f"the key {field!r} is given twice", "Keep one.")
            elif self._accept(b"["):
                yield from self._take(Values(Values.ITEMS))
            else:
                raise self._error(f"its key {field!r} holds no array", "Give --json-field the key of the rows.")
            if key == field or len(keys) < 1000:  # the others serve only the message below
                keys.append(key)
        if field not in keys:
            raise self._error(f"it has no key {field!r}, which --json-field names", did_you_mean(field, keys))

    def _key(self) -> str:
        if self._peek() != b'"':
            raise self._invalid()
        try:
            key = str(json.loads(b"".join(self._take(Values(Values.ONE)))))
        except ValueError:
            raise self._invalid() from None
        if not self._accept(b":"):
            raise self._invalid()
        return key

    def _take(self, values: Values) -> Iterator[memoryview]:
        while not values.is_done:
            if not self._has_more():
                if values.may_end:
                    return
                raise self._invalid()
            count, lines = values.take(memoryview(self._data)[self._at :])
            self._at += count
            if values.is_broken:
                raise self._invalid()
            yield lines

    def _has_more(self) -> bool:
        if self._at == len(self._data):
            self._line += self._data.count(b"\n")
            self._data, self._at = bytes(self._stream.read(_READ_BYTES)), 0
        return bool(self._data)

    def _peek(self) -> bytes:
        """Skip white space, and return the byte after it, if there is one."""
        while self._has_more():
            found = _NOT_SPACE.search(self._data, self._at)
            self._at = found.start() if found else len(self._data)
            if found:
                return found[0]
        return b""

    def _accept(self, byte: bytes) -> bool:
        is_next = self._peek() == byte
        self._at += is_next
        return is_next

    def _invalid(self) -> DataError:
        near = self._data[self._at : self._at + 20].decode(errors="replace")
        cause = f"it is not valid JSON, {f'from {near!r} on' if near else 'as it ends too soon'}"
        return self._error(cause, "Mend it. A quote, a bracket or a comma is missing or astray, here or earlier.")

    def _error(self, cause: str, remedy: str) -> DataError:
        line = self._line + self._data.count(b"\n", 0, self._at)
        return DataError(cause, remedy, place=f"line {line}")
