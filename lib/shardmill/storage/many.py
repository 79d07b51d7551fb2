"""Calls on many small files: side by side on a store, and in a plain loop on a disk, where threads only cost time."""

import os
from collections.abc import Callable, Sequence
from stat import S_ISREG
from typing import TypeVar

from shardmill.storage import files, stores
from shardmill.storage.files import File

R = TypeVar("R")

_TINY_BYTES = 1 << 14
_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0)


def described(paths: Sequence[str]) -> list[File | None]:
    return _each(paths, _described_here, files.described)


def contents(found: Sequence[File]) -> list[bytes]:
    sizes = {file.path: file.size for file in found}
    return _each([file.path for file in found], lambda path: _read_here(path, sizes[path]), files.read_bytes)


def stamps(paths: Sequence[str]) -> list[str]:
    return _each(paths, lambda path: stores.locate("/")[0].stamp(path), files.stamp)


def are_tiny(found: Sequence[File]) -> bool:
    """Whether these are so small, and on a disk, that they are mostly Python's work. Threads would trade the GIL."""
    return bool(found) and "://" not in found[0].path and sum(file.size for file in found) < _TINY_BYTES * len(found)


def opened(call: Callable[[File], R], found: Sequence[File]) -> list[R]:
    """Call a function that looks into each file."""
    return list(map(call, found)) if are_tiny(found) else files.in_parallel(call, found)


def _each(paths: Sequence[str], quick: Callable[[str], R], general: Callable[[str], R]) -> list[R]:
    if any("://" in path for path in paths):
        return files.in_parallel(general, paths)
    results = []
    for path in paths:
        try:
            results.append(quick(path))
        except (OSError, ValueError):  # the general way knows what that means, and how to say it
            results.append(general(path))
    return results


def _described_here(path: str) -> File | None:
    status = os.stat(path)
    return File(path, status.st_size, status.st_mtime_ns) if S_ISREG(status.st_mode) else None


def _read_here(path: str, size: int) -> bytes:
    handle = os.open(path, _READING)
    try:
        content = os.read(handle, size + 1)
    finally:
        os.close(handle)
    return content if len(content) == size else files.read_bytes(path)  # it has changed, or came in parts
