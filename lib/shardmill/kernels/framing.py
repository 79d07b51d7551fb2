"""Writes, checks and moves TFRecord's frames: a length, its checksum, the payload, and the payload's checksum."""

from shardmill.kernels.compiler import inline, kernel
from shardmill.kernels.crc import length_crc, payload_crc
from shardmill.kernels.memory import AHEAD, copy, load32, load64, prefetch, store32, store64
from shardmill.kernels.status import BAD_LENGTH_CRC, BAD_PAYLOAD_CRC, DONE, TOO_LONG
from shardmill.kernels.wire import MOST_RECORD_BYTES

HEADER, FOOTER = 12, 4
# In a shuffle, a sort key replaces the header's last eight bytes: the length's zero upper half, and its checksum.
_SORT_KEY = 4
_RECORDS_AHEAD = 8


@inline
def seal(record: int, stop: int) -> int:
    """Frame the payload that ends at `stop`. Returns the next record's position."""
    length = stop - record - HEADER
    store64(record, 0, length)
    store32(record + 8, 0, length_crc(length))
    store32(stop, 0, payload_crc(record + HEADER, stop))
    return stop + FOOTER


@inline
def payload(record: int) -> tuple[int, int]:
    """Return the start and stop of the payload of a record that `count_records` has passed."""
    return record + HEADER, record + HEADER + load64(record, 0)


@inline
def is_intact(start: int, stop: int) -> bool:
    return payload_crc(start, stop) == load32(stop, 0)


@kernel
def count_records(start: int, end: int, most: int, offsets: int) -> tuple[int, int, int]:
    """Walk over whole records, checking each length before using it. Return (status, count, position).

    Unless `offsets` is 0, it takes where each record ends, from index 1.
    """
    at, count, previous = start, 0, 0
    while count < most and end - at >= HEADER:
        length = load64(at, 0)
        if length_crc(length) != load32(at + 8, 0):
            return BAD_LENGTH_CRC, count, at
        if not 0 <= length <= MOST_RECORD_BYTES:
            return TOO_LONG, count, at
        size = HEADER + length + FOOTER
        if size > end - at:
            break
        # Each length is needed to find the next, so fetch the lines in which lengths will lie.
        if size == previous or size > AHEAD:
            prefetch(at + 16 * size)
        else:
            # At least a few, so that small records all take the same branches.
            for line in range(0, max(size, 384), 64):
                prefetch(at + AHEAD + line)
        at, previous = at + size, size
        count += 1
        if offsets:
            store64(offsets, count, at - start)
    return DONE, count, at


@kernel
def next_header(start: int, size: int) -> int:
    """Return the offset of the first length with a right checksum, or else of the last bytes, too few to tell."""
    for offset in range(size - HEADER + 1):
        length = load64(start + offset, 0)
        if 0 <= length <= MOST_RECORD_BYTES and length_crc(length) == load32(start + offset + 8, 0):
            return offset
    return max(size - HEADER + 1, 0)


@kernel
def unframe(at: int, count: int, offsets: int, data: int) -> tuple[int, int]:
    """Check the payloads and, unless `data` is 0, copy them there. Return (status, records passed)."""
    used = 0
    for row in range(count):
        start, stop = payload(at)
        if not is_intact(start, stop):
            return BAD_PAYLOAD_CRC, row
        if data:
            copy(data + used, start, stop - start)
            used += stop - start
            store64(offsets, row + 1, used)
        at = stop + FOOTER
    return DONE, count


@kernel
def frame(offsets: int, data: int, row: int, rows: int, at: int, end: int) -> tuple[int, int]:
    """Frame ready-made payloads until one does not fit. Return (next row, position)."""
    while row < rows:
        start = load64(offsets, row)
        size = load64(offsets, row + 1) - start
        if HEADER + size + FOOTER > end - at:
            break
        copy(at + HEADER, data + start, size)
        at = seal(at, at + HEADER + size)
        row += 1
    return row, at


@kernel
def copy_with_keys(start: int, size: int, count: int, keys: int, at: int) -> None:
    copy(at, start, size)
    for row in range(count):
        store64(at + _SORT_KEY, 0, load64(keys, row))
        at += HEADER + load32(at, 0) + FOOTER


@kernel
def find_keys(at: int, end: int, count: int, addresses: int, keys: int) -> bool:
    """Note each record's address and sort key. Return whether exactly `count` records fill the range."""
    for row in range(count):
        if end - at < HEADER:
            return False
        prefetch(at + AHEAD)
        store64(addresses, row, at)
        store64(keys, row, load64(at + _SORT_KEY, 0))
        at += HEADER + load32(at, 0) + FOOTER
    return at == end


@kernel
def gather(addresses: int, keeps_keys: int, row: int, rows: int, at: int, end: int) -> tuple[int, int]:
    """Copy records until one does not fit, restoring headers unless it `keeps_keys`. Return (next row, position)."""
    while row < rows:
        record = load64(addresses, row)
        length = load32(record, 0)
        size = HEADER + length + FOOTER
        if size > end - at:
            break
        coming = load64(addresses, min(row + _RECORDS_AHEAD, rows - 1))
        for line in range(0, min(size + 64, 512), 64):
            prefetch(coming + line)
        copy(at, record, size)
        if not keeps_keys:
            store64(at, 0, length)
            store32(at + 8, 0, length_crc(length))
        at += size
        row += 1
    return row, at
