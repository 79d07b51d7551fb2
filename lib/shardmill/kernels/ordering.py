"""Records that move. In a shuffle each carries its sort key, in the eight bytes of its header that can be redone."""

from shardmill.kernels.compiler import kernel
from shardmill.kernels.crc import length_crc
from shardmill.kernels.framing import FOOTER, HEADER
from shardmill.kernels.memory import AHEAD, copy, load32, load64, prefetch, store32, store64

_KEY = 4  # no length needs more bytes than this
_RECORDS_AHEAD = 8


@kernel
def copy_with_keys(start: int, size: int, count: int, keys: int, at: int) -> None:
    copy(at, start, size)
    for row in range(count):
        store64(at + _KEY, 0, load64(keys, row))
        at += HEADER + load32(at, 0) + FOOTER


@kernel
def find_keys(at: int, end: int, count: int, addresses: int, keys: int) -> bool:
    """Whether exactly that many records lie there."""
    for row in range(count):
        if end - at < HEADER:
            return False
        prefetch(at + AHEAD)
        store64(addresses, row, at)
        store64(keys, row, load64(at + _KEY, 0))
        at += HEADER + load32(at, 0) + FOOTER
    return at == end


@kernel
def gather(addresses: int, keeps_keys: int, row: int, rows: int, at: int, end: int) -> tuple[int, int]:
    """Copy records from anywhere until one does not fit: (next row, position). Keys may give way to headers."""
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
