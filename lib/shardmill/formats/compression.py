"""Streams of bytes: cutting them into buffers of whole rows, and gzip and zlib as one stream over a whole file.

A compressed stream is built from blocks that were deflated apart, so that blocks can move between files as they are.
"""

import io
import lzma
import struct
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import pyarrow as pa
from isal import isal_zlib

from shardmill.errors import DataError
from shardmill.options.writing import Compression

MOST_LINE_BYTES = 1 << 30


class Stream(Protocol):
    def readinto(self, buffer: memoryview, /) -> int: ...


def _fill(stream: Stream, view: memoryview) -> int:
    used = 0
    while used < len(view) and (count := stream.readinto(view[used:])):
        used += count
    return used


def whole_rows(
    stream: Stream, limit: int | None, size: int, cut: Callable[[pa.Buffer, bool], int], most: int = MOST_LINE_BYTES
) -> Iterator[pa.Buffer]:
    """Read up to `limit` bytes, about `size` at a time.

    `cut(buffer, is_last)` says how many bytes to hand over. It must take something of the last buffer.
    """
    rest, is_last = pa.py_buffer(b""), False
    while rest.size or not is_last:
        if taken := cut(rest, is_last) if rest.size else 0:
            yield rest.slice(0, taken)
            rest = rest.slice(taken)
            continue
        room = min(max(size, rest.size), most - rest.size)
        if not room:
            cause = f"one row is over {most / 2**30:.0f} GiB, the limit"
            raise DataError(cause, "Look for an unclosed quote, or split the row.", row=0)
        room = room if limit is None else min(room, limit)
        buffer = pa.allocate_buffer(rest.size + room)
        view = memoryview(buffer)
        view[: rest.size] = memoryview(rest)
        count = _fill(stream, view[rest.size :])
        limit = None if limit is None else limit - count
        rest, is_last = buffer.slice(0, rest.size + count), count < room or limit == 0


_PACKED_BYTES = 1 << 15  # read at a time: few, so that the file's position says how much of it has been expanded
_LEVEL = 1
_RAW = -15
_WINDOW_BITS = {"gzip": 31, "zlib": 15}
_FINAL_BLOCK = b"\x03\x00"
_ADLER_BASE = 65521

HEADERS: dict[Compression, bytes] = {"none": b"", "gzip": b"\x1f\x8b\x08" + bytes(6) + b"\xff", "zlib": b"\x78\x01"}


def deflate(data: pa.Buffer) -> bytes:
    """The first byte is stored as it is, and is the history for the rest.

    Without any history, about one of ISA-L's compressors in 3,000 gives other bytes, so engines' shards would differ.
    """
    first, rest = bytes(memoryview(data)[:1]), memoryview(data)[1:]
    compressor = isal_zlib.compressobj(_LEVEL, wbits=_RAW, zdict=first)
    stored = struct.pack("<BHH", 0, len(first), len(first) ^ 0xFFFF) + first
    return b"".join([stored, compressor.compress(rest), compressor.flush(isal_zlib.Z_SYNC_FLUSH)])


def inflate(block: pa.Buffer) -> bytes:
    return isal_zlib.decompressobj(_RAW).decompress(block)


class Trailer:
    """The checksum that ends a stream, combined from those of its blocks."""

    def __init__(self, compression: Compression) -> None:
        self._compression = compression
        self._checksum = self.checksum(b"")
        self._size = 0

    def checksum(self, raw: pa.Buffer) -> int:
        if self._compression == "none":
            return 0
        return (isal_zlib.crc32 if self._compression == "gzip" else isal_zlib.adler32)(raw)

    def add(self, checksum: int, size: int) -> None:
        self._size += size
        if self._compression == "gzip":
            self._checksum = isal_zlib.crc32_combine(self._checksum, checksum, size)
        elif self._compression == "zlib":
            (high, low), (next_high, next_low) = divmod(self._checksum, 1 << 16), divmod(checksum, 1 << 16)
            high = (high + next_high + size * (low - 1)) % _ADLER_BASE
            self._checksum = high << 16 | (low + next_low - 1) % _ADLER_BASE

    def __bytes__(self) -> bytes:
        if self._compression == "gzip":
            return _FINAL_BLOCK + struct.pack("<II", self._checksum, self._size % 2**32)
        return _FINAL_BLOCK + struct.pack(">I", self._checksum) if self._compression == "zlib" else b""


def overhead(compression: Compression) -> int:
    return len(HEADERS[compression]) + len(bytes(Trailer(compression)))


def of_header(head: bytes) -> Compression:
    if head.startswith(HEADERS["gzip"][:3]):
        return "gzip"
    is_zlib = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return "zlib" if is_zlib else "none"


class Inflater:
    """Reads any number of joined streams, and insists that the last one ends."""

    def __init__(self, inner: Stream, compression: Compression, size: int = 1 << 18) -> None:
        self._inner = inner
        self._compression = compression
        self._stream: isal_zlib.Decompress | None = None
        self._input = b""
        self._scratch = bytearray(size)

    def readinto(self, buffer: memoryview, /) -> int:
        while True:
            if not self._input:
                self._input = bytes(self._scratch[: self._inner.readinto(memoryview(self._scratch))])
            is_drained = not self._input
            if self._stream is None:
                if is_drained:
                    return 0
                self._stream = isal_zlib.decompressobj(_WINDOW_BITS[self._compression])
            try:
                data = self._stream.decompress(self._input, min(len(buffer), 1 << 20))
            except isal_zlib.error as error:  # type: ignore[misc]
                raise self._damaged(f"is damaged: {error}") from error
            self._input = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
            if self._stream.eof:
                self._stream = None
            elif is_drained and not data:
                raise self._damaged("is cut short")
            if data:
                buffer.cast("B")[: len(data)] = data
                return len(data)

    def _damaged(self, how: str) -> DataError:
        return DataError(f"its {self._compression} stream {how}", "Restore the file from its source.", row=0)


def decompressed(raw: pa.NativeFile, codec: str) -> pa.NativeFile:
    """The content of a file whose name gives its codec. Damage is an OSError without a number, as in Arrow."""
    if not raw.size():  # even no content takes some bytes
        raise OSError("it is empty")
    own = _Xz(raw) if codec == "xz" else _Gzip(raw) if codec in _WINDOW_BITS else None
    return pa.PythonFile(io.BufferedReader(own), "r") if own else pa.CompressedInputStream(raw, codec)


class _Gzip(io.RawIOBase):
    """Reads gzip or zlib, whichever the file has, faster than Arrow's zlib does."""

    def __init__(self, raw: pa.NativeFile) -> None:
        kind = of_header(raw.read(3))
        raw.seek(0)
        self._inflater = Inflater(raw, "zlib" if kind == "zlib" else "gzip", _PACKED_BYTES)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        try:
            return self._inflater.readinto(memoryview(buffer))
        except DataError as error:
            raise OSError(error.cause) from error


class _Xz(io.RawIOBase):
    """Reads joined xz streams. `lzma.open` would end in silence at padding, or at a later stream that is damaged."""

    def __init__(self, raw: pa.NativeFile) -> None:
        self._raw = raw
        self._stream = lzma.LZMADecompressor(lzma.FORMAT_XZ)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        data = b""
        while len(buffer) and not data:
            more = b""
            if self._stream.eof:
                more = self._stream.unused_data
                while not (more := more.lstrip(b"\0")):
                    if not (more := self._raw.read(_PACKED_BYTES)):
                        return 0
                self._stream = lzma.LZMADecompressor(lzma.FORMAT_XZ)
            elif self._stream.needs_input and not (more := self._raw.read(_PACKED_BYTES)):
                raise OSError("it is cut short")
            try:
                data = self._stream.decompress(more, min(len(buffer), 1 << 20))
            except lzma.LZMAError as error:
                raise OSError(str(error)) from error
        buffer[: len(data)] = data
        return len(data)
