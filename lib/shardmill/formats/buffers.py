"""Files as streams of bytes, cut into buffers of whole rows."""

from collections.abc import Callable, Iterator
from typing import Protocol

import pyarrow as pa

from shardmill.errors import DataError

MOST_LINE_BYTES = 1 << 30


class Stream(Protocol):
    def readinto(self, buffer: memoryview, /) -> int: ...


def _fill(stream: Stream, view: memoryview) -> int:
    used = 0
    while used < len(view) and (count := stream.readinto(view[used:])):
        used += count
    return used


def whole_rows(
    stream: Stream, limit: int | None, size: int, cut: Callable[[pa.Buffer, bool], int], most: int = MOST_LINE_BYTES
) -> Iterator[pa.Buffer]:
    """Read up to `limit` bytes, about `size` at a time.

    `cut(buffer, is_last)` says how many bytes to hand over. It must take something of the last buffer.
    """
    rest, is_last = pa.py_buffer(b""), False
    while rest.size or not is_last:
        if taken := cut(rest, is_last) if rest.size else 0:
            yield rest.slice(0, taken)
            rest = rest.slice(taken)
            continue
        room = min(max(size, rest.size), most - rest.size)
        if not room:
            cause = f"one row is over {most / 2**30:.0f} GiB, the limit"
            raise DataError(cause, "Look for an unclosed quote, or split the row.", row=0)
        room = room if limit is None else min(room, limit)
        buffer = pa.allocate_buffer(rest.size + room)
        view = memoryview(buffer)
        view[: rest.size] = memoryview(rest)
        count = _fill(stream, view[rest.size :])
        limit = None if limit is None else limit - count
        rest, is_last = buffer.slice(0, rest.size + count), count < room or limit == 0
