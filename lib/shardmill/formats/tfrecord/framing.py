"""A TFRecord file as blocks of whole records: its compression, its framing, and what damage leaves of it."""

from collections.abc import Callable, Iterator
from functools import partial

import crc32c
import pyarrow as pa

from shardmill.codec import records
from shardmill.errors import DataError
from shardmill.formats import compression
from shardmill.formats.base import Section
from shardmill.formats.chunks import BadRow, Chunk, located
from shardmill.options.writing import Compression
from shardmill.storage import files

_RESTORE = "Restore the file from its source, or write the dataset again."


def _detect(raw: pa.NativeFile) -> Compression | None:
    """Detect the compression from the content, as names often lie. Return None if it cannot be a TFRecord file."""
    head = raw.read(records.HEADER_BYTES)
    raw.seek(0)
    if not head or records.starts_with_record(head):  # first, since a length may look like gzip's magic
        return "none"
    found = compression.of_header(head)
    return None if found == "none" else found


def compression_of(file: files.File) -> Compression:
    with files.open_read(file.path) as raw:
        return _detect(raw) or "none"


def is_tfrecord(file: files.File) -> bool:
    with files.open_read(file.path) as raw:
        found = _detect(raw)
        if found in (None, "none"):
            return found == "none"
        head = bytearray(records.HEADER_BYTES)
        try:
            count = compression.Inflater(raw, found).readinto(memoryview(head))
        except DataError:
            return False
    return not count or records.starts_with_record(bytes(head[:count]))


class _Measured:
    """Passes a file's bytes on, and keeps their count and checksum."""

    def __init__(self, inner: compression.Stream, checksum: int | None) -> None:
        self._inner, self._sums = inner, checksum is not None
        self.size, self.crc32c = 0, checksum or 0

    def readinto(self, buffer: memoryview, /) -> int:
        count = self._inner.readinto(buffer)
        self.size += count
        if self._sums:
            self.crc32c = crc32c.crc32c(buffer[:count], self.crc32c)
        return count


class _UpToDamage:
    """Ends a compressed stream where it breaks."""

    def __init__(self, inner: compression.Stream) -> None:
        self._inner = inner
        self.error: DataError | None = None

    def readinto(self, buffer: memoryview, /) -> int:
        try:
            return 0 if self.error else self._inner.readinto(buffer)
        except DataError as error:
            self.error = error
            return 0


def _place(first: int, offset: int, data: pa.Buffer, is_compressed: bool, row: int) -> str:
    offset += records.whole_records(data, row).data.size
    return f"record {first + row + 1} at byte {offset}{' of the uncompressed data' if is_compressed else ''}"


def _not_tfrecord(path: str) -> DataError:
    cause = "it does not start with a record's length and checksum, so it is damaged or is not TFRecord"
    return DataError(cause, "Check the path and --from.", path=path, place="byte 0")


def blocks(
    section: Section,
    size: int,
    most_rows: int = 1 << 24,
    *,
    salvages: bool = False,
    opener: Callable[[str], pa.NativeFile] | None = None,
) -> Iterator[Chunk]:
    """Yield a section's records, then check its manifest. If it `salvages`, check payloads too, and yield BadRows."""
    path, stored = section.file.path, section.stored
    offset, first, checksum = stored.start if stored else (0, 0, None)
    checksum = checksum if stored and stored.has_checksums else None
    cutter, reported, damage, intact = (records.Salvager if salvages else records.Cutter)(most_rows), 0, None, 0
    with files.reporting(path, "read"), (opener or files.open_read)(path) as raw:
        found = "none" if raw.seek(offset) else _detect(raw)
        if found is None and not salvages:
            raise _not_tfrecord(path)
        measured, is_compressed = _Measured(raw, checksum), found not in (None, "none")
        stream: compression.Stream = compression.Inflater(measured, found) if found and is_compressed else measured
        stream = _UpToDamage(stream) if salvages else stream
        limit = None if is_compressed else (raw.size() if section.stop < 0 else section.stop) - offset

        def place(row: int) -> str:
            return _place(first, offset, cutter.unread, is_compressed, row)

        def bad(error: DataError, content: bytes | None, rows: int = 1) -> Chunk:
            error.path, error.place = path, error.place or place(0)
            return Chunk(BadRow(error, content, rows), 0, path, place)

        with located(path, place):
            for data in compression.whole_rows(stream, limit, size, cutter, records.MOST_FRAMED_BYTES):
                if isinstance(taken := cutter.taken, records.Block):
                    weight = measured.size - reported if is_compressed else data.size
                    where = partial(_place, first, offset, data, is_compressed)
                    yield Chunk(taken, weight, path, where, partial(records.payload_at, data))
                    first, reported, intact = first + taken.rows, measured.size, intact + taken.rows
                elif taken is not damage:
                    yield bad(damage := taken, data[: 1 << 20].to_pybytes())
                    first += 1
                offset += data.size
    if damage and not intact and not stored:
        raise _not_tfrecord(path) if found is None else damage
    if isinstance(stream, _UpToDamage) and stream.error:
        stream.error.cause += ", so nothing after this can be read"
        is_counted = stored is not None or cutter.taken is damage
        yield bad(damage := stream.error, None, 0 if is_counted else 1)
        first += not is_counted
    if stored and first != stored.end.records:
        error = DataError(f"it has {first} records, but its manifest says {stored.end.records}", _RESTORE, path=path)
        if not salvages or (first > stored.end.records and not damage):
            raise error
        if first < stored.end.records:
            error.cause = f"{stored.end.records - first} more of the records that its manifest counts are lost"
            yield bad(error, None, stored.end.records - first)
    elif stored and stored.has_checksums and measured.crc32c != stored.end.crc32c and not damage:
        raise DataError("its checksum is not the manifest's, so it was altered", _RESTORE, path=path)
