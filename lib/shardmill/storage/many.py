"""Calls on many small files: side by side on a store, and in a plain loop on a disk, where threads only cost time."""

import os
from collections.abc import Callable, Sequence
from stat import S_ISREG
from typing import TypeVar

from shardmill.storage import files, stores
from shardmill.storage.files import File

R = TypeVar("R")

_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_FIRST_READ = 120_000  # under the size at which malloc asks the kernel


def described(paths: Sequence[str]) -> list[File | None]:
    return _each(paths, _described_here, files.described)


def contents(paths: Sequence[str]) -> list[bytes]:
    return _each(paths, _read_here, files.read_bytes)


def content(path: str) -> bytes:
    try:
        return files.read_bytes(path) if "://" in path else _read_here(path)
    except OSError:
        return files.read_bytes(path)


def stamps(paths: Sequence[str]) -> list[str]:
    return _each(paths, lambda path: stores.locate("/")[0].stamp(path), files.stamp)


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


def _read_here(path: str) -> bytes:
    handle = os.open(path, _READING)
    try:
        parts = [os.read(handle, _FIRST_READ)]
        while part := os.read(handle, _FIRST_READ * len(parts) ** 2):
            parts.append(part)
        return b"".join(parts)
    finally:
        os.close(handle)
