"""Buffers of text: where their lines end, and whether they are UTF-8."""

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.kernels import lines, utf8


def count_line_feeds(data: pa.Buffer) -> int:
    return lines.count_lines(data.address, data.size)


def after_last_line_feed(data: pa.Buffer) -> int:
    return lines.after_last_line(data.address, data.size)


def split_lines(data: pa.Buffer) -> pa.Array:
    """Return a string for each line, without its LF or CRLF."""
    count = count_line_feeds(data) + (data.size > 0 and data[data.size - 1] != lines.NEWLINE)
    offsets, text = np.zeros(count + 1, np.int64), arrays.allocate(data.size + 1, np.uint8)
    lines.split_lines(data.address, data.size, arrays.address(offsets), arrays.address(text))
    return arrays.make_strings(pa.string(), offsets, text)


def utf8_prefix(data: pa.Buffer) -> int:
    """Return how many bytes at the start of the buffer are valid UTF-8."""
    return utf8.valid_prefix(data.address, data.size)


def first_not_utf8(strings: pa.Array) -> int:
    """Return the index of the first value that is not UTF-8, or -1. The array has int32 offsets and is no slice."""
    return utf8.first_invalid_string(strings.buffers()[1].address, len(strings), arrays.data_address(strings))
