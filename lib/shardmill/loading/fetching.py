"""Reads a stretch of a file in large exact ranges, through an optional cache on the local disk."""

import hashlib
import os
import uuid
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

import crc32c
import pyarrow as pa

from shardmill.errors import StorageFailedError, UsageError
from shardmill.formats.base import Section
from shardmill.formats.chunks import Chunk
from shardmill.formats.tfrecord.framing import blocks
from shardmill.loading.request import Request
from shardmill.options.writing import parse_bytes
from shardmill.storage import archives, files
from shardmill.storage.transfers import LazySeeking

_PAGE_BYTES, _SMALLEST_PAGE = 4 << 20, 1 << 14
_SUFFIX = ".shardmill-page"
_TRIMS = 32  # for each time that the cache is filled


class PageCache:
    """Ranges of stored files. The longest unused go first. Processes may share the folder."""

    def __init__(self, folder: str, size: int) -> None:
        self._folder, self._size = Path(folder), size
        self._room = 0

    @classmethod
    def of(cls, request: Request) -> "PageCache | None":
        if request.cache is None:
            return None
        if "://" in (folder := files.absolute(os.fspath(request.cache))):
            raise UsageError("a cache must be on this machine", "Name a local folder.", path=folder)
        return cls(folder, parse_bytes(str("10GB" if request.cache_size is None else request.cache_size)))

    def fetch(self, file: files.File, signature: int, start: int, size: int) -> pa.Buffer:
        path = self._folder / (hashlib.sha256(repr((file, signature, start, size)).encode()).hexdigest() + _SUFFIX)
        with suppress(FileNotFoundError), path.open("rb") as kept:
            page, checksum = kept.read(size), kept.read()
            if checksum == crc32c.crc32c(page).to_bytes(4):
                os.utime(path)
                return pa.py_buffer(page)
        page = files.read_range(file.path, start, size)
        if size + 4 <= self._size:
            with files.reporting(str(self._folder), "write"):
                self._keep(path, page)
        return page

    def _keep(self, path: Path, page: pa.Buffer) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_stem(uuid.uuid4().hex)
        with unfinished.open("wb") as sink:
            sink.writelines([page, crc32c.crc32c(page).to_bytes(4)])
        with suppress(FileNotFoundError):  # another process has made room
            unfinished.replace(path)
        self._room -= page.size + 4
        if self._room < 0:
            self._room = self._size // _TRIMS
            self._trim(self._size - self._room)

    def _trim(self, size: int) -> None:
        pages = []
        for path in self._folder.glob(f"*{_SUFFIX}"):
            with suppress(FileNotFoundError):
                pages.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
        for _, own, path in sorted(pages, reverse=True):
            if (size := size - own) < 0:
                path.unlink(missing_ok=True)


class _Pages(LazySeeking):
    def __init__(self, section: Section, signature: int, page_size: int, cache: PageCache | None) -> None:
        super().__init__(section.file.size)
        self._section, self._signature, self._page_size, self._cache = section, signature, page_size, cache
        self._page, self._page_start = pa.py_buffer(b""), 0

    def close(self) -> None:
        self._page, self.closed = pa.py_buffer(b""), True

    def read(self, count: int) -> pa.Buffer | bytes:
        file, start = self._section.file, self._position
        if start >= self._section.stop:
            return b""
        if not 0 <= start - self._page_start < self._page.size:
            size = min(self._page_size, self._section.stop - start)
            cache = self._cache
            self._page = (
                cache.fetch(file, self._signature, start, size) if cache else files.read_range(file.path, start, size)
            )
            self._page_start = start
            if self._page.size < size:
                raise StorageFailedError("it has changed since it was listed", "Make a new loader.", path=file.path)
        part = self._page[start - self._page_start : start - self._page_start + count]
        self._position += part.size
        return part


def read(
    section: Section, signature: int, size: int, cache: PageCache | None, share: float = 1
) -> Generator[Chunk, None, None]:
    """A stretch's records, `size` bytes at a time. The caller expects to stop after that `share` of them."""
    page_size = _PAGE_BYTES if cache else min(_PAGE_BYTES, int(section.weight * share) + _SMALLEST_PAGE)
    pages = _Pages(section, signature, page_size, cache)
    is_remote = "://" in section.file.path and not archives.is_member(section.file.path)
    yield from blocks(section, size, opener=(lambda _: pa.PythonFile(pages, "r")) if is_remote else None)
