"""File operations on local paths and URIs, through pyarrow's file systems."""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import NamedTuple, TypeVar

import pyarrow as pa
from pyarrow import fs

from shardmill.errors import StorageError, UsageError

T = TypeVar("T")
R = TypeVar("R")

_CONCURRENT_CALLS = 16
_LOCAL = fs.LocalFileSystem()


class File(NamedTuple):
    path: str
    size: int


def absolute(path: str) -> str:
    """The form of a path that means the same on every worker."""
    if path.startswith("file:/"):
        path = "/" + path.removeprefix("file:").lstrip("/")
    if "://" in path:
        return path.rstrip("/")
    return os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/")


def join(folder: str, *names: str) -> str:
    return "/".join((folder.rstrip("/"), *names))


def parent(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def name(path: str) -> str:
    return path.rpartition("/")[2]


def relative(path: str, folder: str) -> str:
    return path.removeprefix(join(folder, ""))


@lru_cache(maxsize=32)
def _store(scheme: str, authority: str) -> tuple[fs.FileSystem, str]:
    try:
        system, root = fs.FileSystem.from_uri(f"{scheme}://{authority}/")
    except pa.ArrowInvalid as error:
        raise UsageError(f"{scheme}:// is not a known file system", "Check the path.") from error
    return system, root


@contextmanager
def _at(path: str, action: str) -> Iterator[tuple[fs.FileSystem, str]]:
    """The file system of a path and its name there. Failures name the path."""
    with reporting(path, action):
        scheme, is_uri, rest = path.partition("://")
        if is_uri:
            authority, _, key = rest.partition("/")
            system, root = _store(scheme, authority)
            yield system, join(root, key).rstrip("/")
        else:
            yield _LOCAL, path


@contextmanager
def reporting(path: str, action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise StorageError(
            f"cannot {action} it: {reason}", "Check the path, its permissions and the free space.", path=path
        ) from error


def size(path: str) -> int | None:
    """A file's size, or None where there is no such file."""
    with _at(path, "look up") as (system, inner):
        info = system.get_file_info(inner)
    return int(info.size) if info.is_file else None


def is_folder(path: str) -> bool:
    with _at(path, "look up") as (system, inner):
        return bool(system.get_file_info(inner).type == fs.FileType.Directory)


def children(folder: str, *, recursive: bool = False) -> tuple[list[File], list[str]]:
    """The files and the folders in a folder, which need not exist."""
    with _at(folder, "list") as (system, inner):
        found = system.get_file_info(fs.FileSelector(inner, recursive=recursive, allow_not_found=True))
    paths = [join(folder, relative(info.path, inner)) for info in found]
    return (
        [File(path, info.size) for path, info in zip(paths, found, strict=True) if info.is_file],
        [path for path, info in zip(paths, found, strict=True) if info.type == fs.FileType.Directory],
    )


def open_read(path: str) -> pa.NativeFile:
    with _at(path, "read") as (system, inner):
        return system.open_input_file(inner)


def open_write(path: str) -> pa.NativeFile:
    with _at(path, "write") as (system, inner):
        if system is _LOCAL:
            system.create_dir(parent(inner))
        # pyarrow would otherwise compress by suffix, a second time.
        return system.open_output_stream(inner, compression=None)


def read_bytes(path: str) -> bytes:
    with reporting(path, "read"), open_read(path) as source:
        return bytes(source.read())


def write_bytes(path: str, content: bytes, *, staging: str) -> None:
    """Write a small file by way of a staging folder, so that it appears whole or not at all."""
    staged = join(staging, f"{uuid.uuid4().hex}.tmp")
    with reporting(path, "write"), open_write(staged) as sink:
        sink.write(content)
    move(staged, path)


def move(source: str, target: str) -> None:
    with _at(source, "move") as (system, old), _at(target, "write") as (_, new):
        if system is _LOCAL:
            system.create_dir(parent(new))
        system.move(old, new)


def remove(path: str) -> None:
    with _at(path, "remove") as (system, inner), suppress(FileNotFoundError):
        system.delete_file(inner)


def remove_folder(folder: str) -> None:
    with _at(folder, "remove") as (system, inner), suppress(FileNotFoundError):
        system.delete_dir(inner)


def remove_if_empty(folder: str) -> None:
    """Only local folders need this: in an object store, a folder is no more than its files."""
    if "://" not in folder:
        with suppress(OSError):
            os.rmdir(folder)


def in_parallel(call: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """For many small calls to a store, each of which mostly waits."""
    every = list(items)
    if len(every) < 4:
        return [call(item) for item in every]
    pool = ThreadPoolExecutor(_CONCURRENT_CALLS)
    try:
        return list(pool.map(call, every))
    finally:
        pool.shutdown(cancel_futures=True)


def identity(path: str) -> str:
    """One name for all the paths that lead to a file through links."""
    return path if "://" in path else os.path.realpath(path)
