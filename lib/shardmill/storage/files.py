"""File operations on local paths and URIs, through pyarrow's file systems."""

import os
import re
import sys
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

import pyarrow as pa
from pyarrow import fs

from shardmill.storage import stores, uris
from shardmill.storage.failures import reporting as reporting

T = TypeVar("T")
R = TypeVar("R")

_CONCURRENT_CALLS = 16


class File(NamedTuple):
    path: str
    size: int
    modified: int = 0  # in the store's own clock, so only to be compared with itself


def absolute(path: str) -> str:
    """Return the form of a path that means the same on every worker."""
    if path.startswith("file:/"):
        path = "/" + path.removeprefix("file:").lstrip("/")
    if uri := uris.parse(path):
        return str(uri)
    return os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/")


def join(folder: str, *names: str) -> str:
    return "/".join((folder.rstrip("/"), *names))


def parent(path: str) -> str:
    """Return the folder that holds a path. A root, or a bucket, is its own parent."""
    above = path.rpartition("/")[0]
    return path if "://" in path and "://" not in above else above or "/"


def name(path: str) -> str:
    return path.rpartition("/")[2]


def relative(path: str, folder: str) -> str:
    return path.removeprefix(join(folder, ""))


@contextmanager
def _at(path: str, action: str) -> Iterator[tuple[stores.Store, str]]:
    """Yield a path's store and its name there, and report any failure as one to do `action` to the path."""
    with reporting(path, action):
        yield stores.locate(path)


def size(path: str) -> int | None:
    """Return a file's size, or None if there is no such file."""
    with _at(path, "look up") as (store, inner):
        return store.size(inner)


def described(path: str) -> File | None:
    with _at(path, "look up") as (store, inner):
        info = store.system.get_file_info(inner)
    return _file(path, info) if info.is_file else None


def _file(path: str, info: fs.FileInfo) -> File:
    # S3 gives whole seconds for one object, and more digits in a listing.
    return File(path, info.size, (info.mtime_ns or 0) // (10**9 if "://" in path else 1))


def is_folder(path: str) -> bool:
    with _at(path, "look up") as (store, inner):
        return store.is_folder(inner)


def children(folder: str, *, recursive: bool = False) -> tuple[list[File], list[str]]:
    """Return the files and the folders in a folder. A folder that does not exist has none."""
    with _at(folder, "list") as (store, inner):
        found = store.entries(inner, recursive=recursive)
    paths = [join(folder, relative(info.path, inner)).rstrip("/") for info in found]
    return (
        [_file(path, info) for path, info in zip(paths, found, strict=True) if info.is_file],
        [path for path, info in zip(paths, found, strict=True) if info.type == fs.FileType.Directory],
    )


def open_read(path: str) -> pa.NativeFile:
    with _at(path, "read") as (store, inner):
        return store.open_read(inner, path)


def open_write(path: str) -> pa.NativeFile:
    """Open a file to write. It becomes visible even after a failure, so use a staging name and then move it."""
    with _at(path, "write") as (store, inner):
        return store.open_write(inner, path)


def read_bytes(path: str) -> bytes:
    with reporting(path, "read"), open_read(path) as source:
        return bytes(source.read())


def put(path: str, content: bytes) -> None:
    """Write a small file in place. A failure may leave part of it."""
    with reporting(path, "write"), open_write(path) as sink:
        sink.write(content)


def write_bytes(path: str, content: bytes, *, staging: str) -> None:
    """Write a small file by way of a staging folder, so that it appears whole or not at all."""
    staged = join(staging, f"{uuid.uuid4().hex}.tmp")
    put(staged, content)
    move(staged, path)


def move(source: str, target: str) -> None:
    """Move a file within one store, replacing any file at the target."""
    with _at(source, "move") as (store, old), _at(target, "write") as (_, new):
        store.move(old, new)


def remove(path: str) -> None:
    with _at(path, "remove") as (store, inner):
        store.remove(inner)


def remove_folder(folder: str) -> None:
    with _at(folder, "remove") as (store, inner):
        store.remove_folder(inner)


def remove_if_empty(folder: str) -> None:
    """Remove a folder if it is empty. On S3 that is the marker that pyarrow leaves after a move or a removal."""
    with _at(folder, "remove") as (store, inner), suppress(OSError):
        store.remove_if_empty(inner)


def in_parallel(call: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Call a function on each item in threads, which suits many small requests that mostly wait."""
    every = list(items)
    if len(every) < 4:
        return [call(item) for item in every]
    pool = ThreadPoolExecutor(_CONCURRENT_CALLS)
    try:
        return list(pool.map(call, every))
    finally:
        pool.shutdown(cancel_futures=True)


def identity(path: str) -> str:
    """Return a name that is the same for all the paths that lead to one file through links."""
    return str(uris.parse(path) or os.path.realpath(path))


@contextmanager
def locked(folder: str) -> Iterator[None]:
    """Lock a local folder until the block or the process ends. On object stores and Windows, do nothing."""
    with ExitStack() as stack:
        if "://" not in folder and sys.platform != "win32":
            import fcntl

            with suppress(OSError):  # no such folder yet, or a network file system without locks
                stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
                fcntl.flock(handle, fcntl.LOCK_EX)
        yield


_WILDCARD = re.compile(r"[*?\[]")

_Entries = tuple[list[File], list[str]]


def is_hidden(relative_path: str) -> bool:
    """Return whether Hadoop would skip this path as a marker, a checksum or a staging folder."""
    return any(part.startswith(".") or (part.startswith("_") and "=" not in part) for part in relative_path.split("/"))


def natural_order(path: str) -> list[list[tuple[str, int, str]]]:
    """Return a sort key under which part-2 comes before part-10."""
    return [
        [(text, int(digits or -1), digits) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", part)]
        for part in path.split("/")
    ]


def expand(path: str) -> _Entries:
    """Return the files and the folders that a path or a glob names."""
    # A real name wins over its reading as a glob, so `report[1].csv` is that file.
    if any(named := _named(path)):
        return named
    parts = path.split("/")
    first = next((index for index, part in enumerate(parts) if _WILDCARD.search(part)), None)
    if first is None:
        return [], []
    matches = set(_matches("/".join(parts[:first]) or "/", parts[first:]))
    return (
        [match for match in matches if isinstance(match, File)],
        [match for match in matches if isinstance(match, str)],
    )


def _named(path: str) -> _Entries:
    if (file := described(path)) is not None:
        return [file], []
    return [], [path] if is_folder(path) else []


def _matches(folder: str, patterns: list[str], tree: Callable[[str], _Entries] | None = None) -> Iterator[File | str]:
    """Yield what matches a glob's remaining parts, listing only the folders in which a wildcard must be matched."""
    pattern, rest = patterns[0], patterns[1:]
    if tree is None and pattern == "**" and rest and "://" in folder:
        tree = _tree(folder)
    if tree is None and not _WILDCARD.search(pattern):
        found, folders = _named(join(folder, pattern))
    else:
        found, folders = (tree or children)(folder)

    def fits(path: str) -> bool:
        own = name(path)
        return own == pattern or (not is_hidden(own) and fnmatchcase(own, pattern))

    if not rest:
        yield from (file for file in found if fits(file.path))
        yield from filter(fits, folders)
        return
    if pattern == "**":
        yield from _matches(folder, rest, tree)
        rest = patterns
    for child in filter(fits, folders):
        yield from _matches(child, rest, tree)


def _tree(root: str) -> Callable[[str], _Entries]:
    """List a whole tree at once, and return a stand-in for `children` that makes no further requests."""
    found: dict[str, list[File]] = defaultdict(list)
    folders: dict[str, set[str]] = defaultdict(set)
    for file in children(root, recursive=True)[0]:
        found[path := parent(file.path)].append(file)
        while len(path) > len(root):
            folders[parent(path)].add(path)
            path = parent(path)
    return lambda folder: (found[folder], list(folders[folder]))
