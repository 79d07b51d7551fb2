"""Files in a store, where each read is a request and each write is queued."""

import io
from collections.abc import Callable
from contextlib import suppress

import pyarrow as pa

from shardmill.errors import ShardmillError, StorageError, StorageFailedError
from shardmill.storage.failures import reporting

_FIRST_WINDOW = 256 << 10
_WINDOW_GROWTH = 4
_LARGEST_WINDOW = 16 << 20
_QUEUED_BYTES = 64 << 20


class Download:
    """Serves reads from a window, which grows while they follow one another and starts small after a jump.

    A failed request is a StorageError at once, so that no decoder takes it for damage to the file.
    """

    def __init__(self, source: pa.NativeFile, path: str) -> None:
        self._source, self._path = source, path
        self._size: int = source.size()
        self._position = self._window_start = 0
        self._window = pa.py_buffer(b"")
        self.closed = False

    def close(self) -> None:
        self._window, self.closed = pa.py_buffer(b""), True
        self._source.close()

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, count: int) -> pa.Buffer | bytes:
        stop = min(self._position + count, self._size)
        parts = []
        while self._position < stop:
            if not 0 <= self._position - self._window_start < self._window.size:
                self._fetch(stop)
            parts.append(self._window[self._position - self._window_start : stop - self._window_start])
            self._position += parts[-1].size
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _fetch(self, stop: int) -> None:
        start, size = self._position, _FIRST_WINDOW
        if start == self._window_start + self._window.size:
            size = min(max(size, _WINDOW_GROWTH * self._window.size), _LARGEST_WINDOW)
        else:  # a whole window even at the end, where Parquet is read first: a small file then takes one request
            start = max(0, min(start, self._size - size))
        size = min(max(size, stop - start), self._size - start)
        with reporting(self._path, "read"):
            if self._source.tell() != start:  # on GCS, any seek starts a new download
                self._source.seek(start)
            self._window_start, self._window = start, self._source.read_buffer(size)
        if self._window.size < size:
            raise StorageFailedError("its download ended early", "Run the job again.", path=self._path)


class Upload:
    """Keeps a fast writer from queueing a whole file in memory, and takes back a file that was never finished."""

    def __init__(self, sink: pa.NativeFile, path: str, largest: int | None, discard: Callable[[], None]) -> None:
        self._sink, self._path, self._largest, self._discard = sink, path, largest, discard
        self._size = self._queued = 0
        self.closed = False

    def write(self, data: pa.Buffer | bytes) -> None:
        self._size += len(data)
        self._queued += len(data)
        if self._largest is not None and self._size > self._largest:
            raise StorageError(
                f"this store cannot rename a file of over {self._largest:,} bytes, so it could not be published",
                "Write a folder of smaller files.",
                path=self._path,
            )
        with reporting(self._path, "write"):
            self._sink.write(data)
            if self._queued >= _QUEUED_BYTES:
                self._sink.flush()
                self._queued = 0

    def close(self) -> None:
        self.closed = True
        with reporting(self._path, "write"):
            self._sink.close()

    def __del__(self) -> None:
        # pyarrow cannot abort an upload: it completes one even when the stream is only dropped.
        if not self.closed:
            with suppress(ShardmillError, OSError, pa.ArrowException):
                self.close()
                self._discard()
