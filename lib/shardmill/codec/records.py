"""Counts, checks, regroups and fills buffers of framed records."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.arrays import Ints, hashing
from shardmill.errors import DataError
from shardmill.kernels import framing, status
from shardmill.kernels.encode import SLACK
from shardmill.kernels.wire import MOST_RECORD_BYTES

_RESTORE = "Restore the file from its source, or write it again."
_NOT_EXAMPLES = "If the records are not Examples, read them with `--record-type bytes`."
_FAULTS = {
    status.BAD_LENGTH_CRC: ("the checksum of its length is wrong, so the file is damaged", _RESTORE),
    status.BAD_PAYLOAD_CRC: ("its checksum is wrong, so the file is damaged", _RESTORE),
    status.TOO_LONG: ("it is over 2 GiB, the limit for a record", "Split the value over several rows."),
    status.MALFORMED: ("it is not a well-formed Example", _NOT_EXAMPLES),
    status.NOT_AN_EXAMPLE: ("it is some other message than an Example", _NOT_EXAMPLES),
    status.KEY_NOT_UTF8: ("it is not an Example, as a key is not UTF-8", _NOT_EXAMPLES),
}
_UNLIMITED = 2**62
HEADER_BYTES = framing.HEADER
MOST_FRAMED_BYTES = framing.HEADER + MOST_RECORD_BYTES + framing.FOOTER


class Block(NamedTuple):
    """A buffer of whole framed records, and their count. Its memory may be reused for the next block."""

    data: pa.Buffer
    rows: int


class Scattered(NamedTuple):
    """Records whose lengths are checked, and which a decoder reads where they lie."""

    places: Ints  # each one's address, and the end of its buffer
    rows: int
    size: int
    held: object  # what owns the memory


def fault(code: int, row: int) -> DataError:
    return DataError(*_FAULTS[code], row=row)


def whole_records(buffer: pa.Buffer, most: int = _UNLIMITED) -> Block:
    """Return the whole records at the start of a buffer, but no more than `most` of them."""
    code, count, stop = framing.count_records(buffer.address, buffer.address + buffer.size, most, 0)
    if code:
        raise fault(code, count)
    return Block(buffer.slice(0, stop - buffer.address), count)


def cut_short(row: int) -> DataError:
    return DataError("it is cut short", _RESTORE, row=row)


def starts_with_record(head: bytes) -> bool:
    """Return whether the bytes begin with a length and its checksum."""
    buffer = pa.py_buffer(head)
    code, _, _ = framing.count_records(buffer.address, buffer.address + buffer.size, 1, 0)
    return len(head) >= framing.HEADER and code != status.BAD_LENGTH_CRC


def check(block: Block) -> None:
    code, row = framing.unframe(block.data.address, block.rows, 0, 0)
    if code:
        raise fault(code, row)


def payloads(block: Block) -> pa.Array:
    offsets, data = np.zeros(block.rows + 1, np.int64), arrays.allocate(block.data.size + 1, np.uint8)
    code, row = framing.unframe(block.data.address, block.rows, arrays.address(offsets), arrays.address(data))
    if code:
        raise fault(code, row)
    return arrays.make_strings(pa.large_binary(), offsets, data)


def offsets(block: Block) -> arrays.Ints:
    """Where each whole record starts and the last ends, for up to the block's count of them."""
    found, start = np.zeros(block.rows + 1, np.int64), block.data.address
    code, count, _ = framing.count_records(start, start + block.data.size, block.rows, arrays.address(found))
    if code:
        raise fault(code, count)
    return found[: count + 1]


def grouped(blocks: list[Block], groups: arrays.Ints) -> Iterator[tuple[int, Block, Any]]:
    """Given each record's group, yield each group that has any, a copy of its records, and their row numbers."""
    order, counts = np.argsort(groups.astype(np.min_scalar_type(groups.max())), kind="stable"), np.bincount(groups)
    bounds = [offsets(block) + block.data.address for block in blocks]
    addresses = np.concatenate([each[:-1] for each in bounds])[order]
    present = np.flatnonzero(counts)
    rows = arrays.offsets_from(counts[present])
    sizes = np.add.reduceat(np.concatenate(list(map(np.diff, bounds)))[order], rows[:-1])
    table = arrays.address(addresses)
    for group, (first, stop), size in zip(present.tolist(), pairwise(rows.tolist()), sizes.tolist(), strict=True):
        data = pa.allocate_buffer(size)
        framing.gather(table, 1, first, stop, data.address, data.address + size)
        yield group, Block(data, stop - first), order[first:stop]


def smaller_blocks(block: Block, size: int) -> Iterator[Block]:
    """Cut a block into blocks of at most `size` bytes. A larger record gets a block of its own."""
    if 0 < block.data.size <= size:
        yield block
        return
    rest = block.data
    while rest.size:
        part = whole_records(rest.slice(0, min(size, rest.size)))
        part = part if part.rows else whole_records(rest, 1)
        yield part
        rest = rest.slice(part.data.size)


class Pending:
    """Rows that are ready to be written as records."""

    def __init__(self, rows: int, write: Callable[[int, int, int, int], tuple[int, int]], held: object = None) -> None:
        """`write(row, stop, at, end)` writes the rows that fit, and returns the next row and position.

        `held` owns the memory that it reads by address.
        """
        self._rows, self._write, self._held = rows, write, held

    @classmethod
    def of_payloads(cls, values: pa.Array) -> "Pending":
        arrays.refuse_nulls(values, "it is null, and a record of bytes cannot be", "Give the feature a `fill`.")
        values = values.cast(pa.large_binary())
        offsets = arrays.offsets_of(values)

        def write(row: int, stop: int, at: int, end: int) -> tuple[int, int]:
            return framing.frame(arrays.address(offsets), arrays.data_address(values), row, stop, at, end - SLACK)

        return cls(len(values), write)

    def _fill(self, buffer: pa.Buffer, start: int, row: int, stop: int) -> tuple[int, int]:
        room = min(buffer.size - start, MOST_RECORD_BYTES)
        reached, at = self._write(row, stop, buffer.address + start, buffer.address + start + room)
        if reached == row and room == MOST_RECORD_BYTES:
            raise fault(status.TOO_LONG, row)
        return reached, at - buffer.address

    def blocks(self, size: int) -> Iterator[Block]:
        """Write the rows in blocks of about `size` bytes at most. A larger record gets a block of its own."""
        usual = roomy = pa.allocate_buffer(size + SLACK)
        row = 0
        while row < self._rows:
            buffer = usual
            reached, used = self._fill(buffer, 0, row, self._rows)
            while reached == row:
                buffer = roomy = pa.allocate_buffer(4 * roomy.size) if buffer is roomy else roomy
                reached, used = self._fill(buffer, 0, row, row + 1)
            yield Block(buffer.slice(0, used), reached - row)
            row = reached

    def buffer(self) -> pa.Buffer:
        buffer = pa.allocate_buffer(1 << 16, resizable=True)
        row = used = 0
        while row < self._rows:
            row, used = self._fill(buffer, used, row, self._rows)
            if row < self._rows:
                expected = int(1.1 * used * self._rows / row) if row else 0
                buffer.resize(min(max(expected, int(1.5 * buffer.size)), 256 * buffer.size))
        return buffer.slice(0, used)


def fingerprints(block: Block) -> hashing.Hashes:
    """Return the hash of each record's payload."""
    return hashing.of_ranges(offsets(block), block.data.address, framing.HEADER, framing.FOOTER)


class Cutter:
    """Takes whole records from the start of a buffer, with their lengths checked."""

    def __init__(self, most_rows: int) -> None:
        self._most_rows = most_rows
        self.unread = pa.py_buffer(b"")
        self.taken: Block | DataError = Block(self.unread, 0)

    def __call__(self, buffer: pa.Buffer, is_last: bool) -> int:
        self.unread = buffer
        self.taken = block = whole_records(buffer, self._most_rows)
        if is_last and not block.rows:
            raise cut_short(0)
        return int(block.data.size)


class Salvager(Cutter):
    """Takes intact records, or else the damaged bytes up to where a record may start."""

    _is_lost = False  # between a damaged length and the next record

    def __call__(self, buffer: pa.Buffer, is_last: bool) -> int:
        self.unread, start = buffer, buffer.address
        code, whole, _ = framing.count_records(start, start + buffer.size, self._most_rows, 0)
        if intact := framing.unframe(start, whole, 0, 0)[1]:
            self.taken, self._is_lost = whole_records(buffer, intact), False
            return int(self.taken.data.size)
        if not (whole or code or is_last):
            return 0
        if not self._is_lost:
            self.taken = fault(status.BAD_PAYLOAD_CRC if whole else code, 0) if whole or code else cut_short(0)
        if whole:
            size = int(whole_records(buffer, 1).data.size)
            after = buffer[size : size + framing.HEADER].to_pybytes()
            if len(after) < framing.HEADER and not is_last:
                return 0
            # Its length holds if a record follows. A search could find records that its payload only quotes.
            if not after or starts_with_record(after):
                self.taken, self._is_lost = fault(status.BAD_PAYLOAD_CRC, 0), False
                return size
        skipped = 1 + framing.next_header(start + 1, buffer.size - 1)
        self._is_lost = buffer.size - skipped < framing.HEADER
        return int(buffer.size if is_last and self._is_lost else skipped)


def payload_at(data: pa.Buffer, row: int) -> bytes:
    record = whole_records(data.slice(whole_records(data, row).data.size), 1).data
    return bytes(record[framing.HEADER : record.size - framing.FOOTER].to_pybytes())


def with_keys(block: Block, keys: hashing.Hashes) -> Block:
    """Return a copy of the records, each with its sort key in its header."""
    copy = pa.allocate_buffer(block.data.size)
    framing.copy_with_keys(block.data.address, block.data.size, block.rows, arrays.address(keys), copy.address)
    return Block(copy, block.rows)


@dataclass
class KeyedRecords:
    """Records with sort keys, from any number of blocks, that can be copied out in another order."""

    _buffers: list[pa.Buffer]  # kept alive, as the addresses point into them
    _addresses: Ints
    sizes: Ints
    keys: hashing.Hashes

    @classmethod
    def of(cls, block: Block) -> "KeyedRecords | None":
        """Locate a block's records, or return None if it is damaged. It is quickest while the CPU has them cached."""
        (data, rows), start = block, block.data.address
        addresses, keys = np.full(rows + 1, start + data.size), np.empty(rows, np.uint64)
        is_whole = framing.find_keys(start, start + data.size, rows, arrays.address(addresses), arrays.address(keys))
        return cls([data], addresses[:-1], addresses[1:] - addresses[:-1], keys) if is_whole else None

    @classmethod
    def joined(cls, parts: list["KeyedRecords"]) -> "KeyedRecords":
        columns = zip(*((part._addresses, part.sizes, part.keys) for part in parts), strict=True)
        return cls([buffer for part in parts for buffer in part._buffers], *map(np.concatenate, columns))

    def blocks(self, order: Ints, size: int, *, keeps_keys: bool) -> Iterator[Block]:
        """Yield the records in the given order. Unless it `keeps_keys`, they get their true headers back."""
        addresses = self._addresses[order]
        write = partial(framing.gather, arrays.address(addresses), int(keeps_keys))
        yield from Pending(len(order), write).blocks(size)
