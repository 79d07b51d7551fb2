"""A class for each kind of file system, and the buffered downloads and uploads that object stores need."""

import errno
import io
import os
import posixpath
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache, partial

import pyarrow as pa
from pyarrow import fs

from shardmill.errors import ShardmillError, StorageError, StorageFailedError, UsageError
from shardmill.storage import uris
from shardmill.storage.failures import is_denied, reporting

_S3_ATTEMPTS = 6
_S3_CONNECT_SECONDS = 10
_S3_SILENT_SECONDS = 60  # a copy inside the store sends nothing for a while
_GCS_RETRY_SECONDS = 120
_TRIES_AT_A_FOLDER = 5
_SETTINGS = ("AWS_", "GOOGLE_", "STORAGE_EMULATOR_HOST")
_FIRST_WINDOW = 256 << 10
_WINDOW_GROWTH = 4
_LARGEST_WINDOW = 16 << 20
_QUEUED_BYTES = 64 << 20


class Store:
    """A file system with real folders. Its methods take the names that pyarrow knows files by."""

    def __init__(self, system: fs.FileSystem) -> None:
        self.system = system

    def info(self, name: str) -> fs.FileInfo:
        return self.system.get_file_info(name)

    def size(self, name: str) -> int | None:
        info = self.info(name)
        return int(info.size) if info.is_file else None

    def is_folder(self, name: str) -> bool:
        return bool(self.info(name).type == fs.FileType.Directory)

    def entries(self, folder: str, *, recursive: bool = False) -> list[fs.FileInfo]:
        return list(self.system.get_file_info(fs.FileSelector(folder, recursive=recursive, allow_not_found=True)))

    def open_read(self, name: str, path: str) -> pa.NativeFile:
        return self.system.open_input_file(name)

    def open_write(self, name: str, path: str) -> pa.NativeFile:
        self.make_parent(name)
        # pyarrow would otherwise compress by suffix, a second time.
        return self.system.open_output_stream(name, compression=None)

    def stamp(self, name: str) -> str:
        with self.system.open_input_file(name) as file:
            told = file.metadata()
        return str((told.get("ETag") or told.get("etag") or b"").decode().strip('"'))

    def sync(self, name: str) -> None:
        """Only a local disk holds writes back."""

    def make_parent(self, name: str) -> None:
        self.system.create_dir(posixpath.dirname(name))

    def move(self, old: str, new: str) -> None:
        self.make_parent(new)
        self.system.move(old, new)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.system.delete_file(name)

    def remove_folder(self, folder: str) -> None:
        with suppress(FileNotFoundError):
            self.system.delete_dir(folder)

    def remove_if_empty(self, folder: str) -> None:
        if not self.entries(folder):
            self.remove_folder(folder)


class _Local(Store):
    def stamp(self, name: str) -> str:
        status = os.stat(name)  # no program can set a file's ctime, except on Windows, where it is the time of creation
        return "" if os.name == "nt" else f"{status.st_ino:x}-{status.st_ctime_ns:x}"

    def sync(self, name: str) -> None:
        if os.name == "nt" and os.path.isdir(name):
            return
        handle = os.open(name, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(handle)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot sync a folder
                raise
        finally:
            os.close(handle)

    def make_parent(self, name: str) -> None:
        # Another job removes the folders that it leaves empty, and may do so between two levels of ours.
        for _ in range(_TRIES_AT_A_FOLDER - 1):
            with suppress(FileNotFoundError):
                return super().make_parent(name)
        return super().make_parent(name)

    def remove_if_empty(self, folder: str) -> None:
        os.rmdir(folder)


class _Hdfs(Store):
    def __init__(self, name_node: str) -> None:
        try:
            super().__init__(fs.HadoopFileSystem.from_uri(f"hdfs://{name_node}"))
        except OSError as error:
            if "Unable to load" not in str(error):
                raise
            raise StorageError(
                f"hdfs:// needs Java and Hadoop's libhdfs: {str(error).splitlines()[0]}",
                "Set JAVA_HOME, HADOOP_HOME (or ARROW_LIBHDFS_DIR) and CLASSPATH=$(hadoop classpath --glob).",
            ) from error

    def move(self, old: str, new: str) -> None:
        if self.size(old) is not None:
            self.remove(new)  # HDFS does not rename over a file
        super().move(old, new)

    def remove(self, name: str) -> None:
        if self.size(name) is not None:
            super().remove(name)

    def remove_folder(self, folder: str) -> None:
        if self.is_folder(folder):
            super().remove_folder(folder)


class _Bucket(Store):
    """An object store, in which a folder is a prefix of keys or a marker (an empty object whose key ends in `/`)."""

    largest_file: int | None = None

    def __init__(self, system: fs.FileSystem, scheme: str, bucket: str) -> None:
        super().__init__(system)
        self._bucket = bucket
        # Asked once, as a missing bucket would otherwise pass for an empty one.
        try:
            is_missing = system.get_file_info(bucket).type == fs.FileType.NotFound
        except OSError as error:
            if not is_denied(error):  # credentials may reach some keys and not the bucket itself
                raise
            is_missing = False
        if is_missing:
            raise _no_bucket(scheme, bucket)

    def open_read(self, name: str, path: str) -> pa.NativeFile:
        return pa.PythonFile(_Download(super().open_read(name, path), path), "r")

    def open_write(self, name: str, path: str) -> pa.NativeFile:
        upload = _Upload(super().open_write(name, path), path, self.largest_file, partial(self.remove, name))
        return pa.PythonFile(upload, "w")

    def make_parent(self, name: str) -> None:
        """Do nothing, since a key needs no folder."""

    def remove_folder(self, folder: str) -> None:
        if folder != self._bucket:
            self.remove_prefix(folder)
            return
        for info in self.entries(folder):  # pyarrow would go on to delete the bucket
            (self.remove if info.is_file else self.remove_prefix)(info.path)

    def remove_prefix(self, folder: str) -> None:
        super().remove_folder(folder)


class _S3(_Bucket):
    largest_file = 5 << 30  # a rename is one CopyObject request

    def __init__(self, bucket: str) -> None:
        endpoint = _setting("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        region = _setting("AWS_REGION", "AWS_DEFAULT_REGION")
        system = fs.S3FileSystem(
            endpoint_override=endpoint and endpoint.rstrip("/"),
            region=(region or "us-east-1") if endpoint else _region_of(bucket, region),
            retry_strategy=fs.AwsStandardS3RetryStrategy(_s3_attempts()),
            connect_timeout=_S3_CONNECT_SECONDS,
            request_timeout=_S3_SILENT_SECONDS,
            allow_delayed_open=True,  # a small file takes one request, not three
        )
        super().__init__(system, "s3", bucket)

    def size(self, name: str) -> int | None:
        """Find the size with one request, where `get_file_info` would go on to look for a folder."""
        if name != self._bucket:
            with suppress(FileNotFoundError), self.system.open_input_file(name) as file:
                return int(file.size())
        return None


class _Gcs(_Bucket):
    def __init__(self, bucket: str) -> None:
        emulator = {}
        if host := _setting("STORAGE_EMULATOR_HOST"):
            scheme, _, address = host.rstrip("/").rpartition("://")
            emulator = {"anonymous": True, "scheme": scheme or "http", "endpoint_override": address}
        super().__init__(
            fs.GcsFileSystem(retry_time_limit=timedelta(seconds=_GCS_RETRY_SECONDS), **emulator), "gs", bucket
        )

    def entries(self, folder: str, *, recursive: bool = False) -> list[fs.FileInfo]:
        """Work out the folders from all the keys below, since pyarrow lists only those that have markers."""
        found = {info.path.rstrip("/"): info for info in super().entries(folder, recursive=True)}
        for name in list(found):
            while len(name := posixpath.dirname(name)) > len(folder) and name not in found:
                found[name] = fs.FileInfo(name, fs.FileType.Directory)
        return [info for name, info in found.items() if recursive or posixpath.dirname(name) == folder]

    def remove_prefix(self, folder: str) -> None:
        # delete_dir fails unless the folder has a marker.
        with suppress(FileNotFoundError):  # a retry gets this if the first request's answer was lost
            self.system.delete_dir_contents(folder, missing_dir_ok=True)
        if self.is_folder(folder):
            super().remove_prefix(folder)


class LazySeeking:
    """A file to read, in which a seek only notes where the next read starts."""

    def __init__(self, size: int) -> None:
        self._size, self._position, self.closed = size, 0, False

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position


class _Download(LazySeeking):
    """Serves reads from a window, which grows while they follow one another and starts small after a jump.

    A failed request is a StorageError at once, so that no decoder takes it for damage to the file.
    """

    def __init__(self, source: pa.NativeFile, path: str) -> None:
        super().__init__(source.size())
        self._source, self._path = source, path
        self._window, self._window_start = pa.py_buffer(b""), 0

    def close(self) -> None:
        self._window, self.closed = pa.py_buffer(b""), True
        self._source.close()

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


class _Upload:
    """Keeps a fast writer from queueing a whole file in memory, and removes a file that was never finished."""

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


def _setting(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _s3_attempts() -> int:
    given = _setting("AWS_MAX_ATTEMPTS") or str(_S3_ATTEMPTS)
    if not given.isdecimal() or not int(given):
        raise UsageError(f"AWS_MAX_ATTEMPTS is {given!r}", "Set it to 1 or more, or unset it.")
    return int(given)


def _region_of(bucket: str, configured: str | None) -> str:
    """Return the bucket's own region if it can be found, since the client follows no redirect to it."""
    try:
        return str(fs.resolve_s3_region(bucket))
    except OSError as error:
        if "not found" in str(error):
            raise _no_bucket("s3", bucket) from None
        if configured is None:
            raise
        return configured  # a private network may reach only its own region


def _no_bucket(scheme: str, bucket: str) -> StorageError:
    return StorageError("there is no such bucket", "Check its name, or create it.", path=f"{scheme}://{bucket}")


_LOCAL = _Local(fs.LocalFileSystem())
_STORES: dict[str, Callable[[str], Store]] = {"s3": _S3, "gs": _Gcs, "hdfs": _Hdfs}


@lru_cache(maxsize=32)
def _connected(scheme: str, authority: str, settings: frozenset[tuple[str, str]]) -> Store:
    """Connect to a store. `settings` only keys the cache, so that a long-lived process follows new credentials."""
    return _STORES[scheme](authority)


def locate(path: str) -> tuple[Store, str]:
    """Return a path's store, and the name by which that store knows it."""
    if (uri := uris.parse(path)) is None:
        return _LOCAL, path
    settings = frozenset((name, os.environ[name]) for name in os.environ if name.startswith(_SETTINGS))
    store = _connected(uri.scheme, uri.authority, settings)
    return store, f"/{uri.key}" if uri.scheme == "hdfs" else f"{uri.authority}/{uri.key}".rstrip("/")
