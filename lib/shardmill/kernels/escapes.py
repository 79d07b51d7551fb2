"""Quotes strings for JSON and CSV, and converts base64.

Each kernel maps strings with int64 offsets to such strings, and returns the index of the first that it refuses, or -1.
"""

import numpy as np

from shardmill.kernels.compiler import kernel
from shardmill.kernels.memory import load8, load64, store8, store64

_QUOTE, _PAD, _NEWLINE, _RETURN = b'"=\n\r'
_ALPHABET = np.frombuffer(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/", np.uint8).copy()
_SEXTETS = np.full(256, -1, np.int16)
_SEXTETS[_ALPHABET] = np.arange(64)

# Each byte's spelling in a JSON string, with its size in the top byte.
_SHORT = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
_SPELLINGS = [_SHORT.get(chr(byte), f"\\u{byte:04x}" if byte < 32 else chr(byte)) for byte in range(256)]
_IN_JSON = np.array([int.from_bytes(text.encode("latin-1"), "little") | len(text) << 56 for text in _SPELLINGS])


@kernel
def quote_json(offsets: int, data: int, count: int, new_offsets: int, out: int) -> int:
    """Spell each value as a JSON string. A value of n bytes needs room for 6n + 2, and the output 8 to spare."""
    used = 0
    for index in range(count):
        store8(out, used, _QUOTE)
        used += 1
        for position in range(load64(offsets, index), load64(offsets, index + 1)):
            spelling = _IN_JSON[load8(data, position)]
            store64(out + used, 0, spelling)
            used += spelling >> 56
        store8(out, used, _QUOTE)
        used += 1
        store64(new_offsets, index + 1, used)
    return -1


@kernel
def quote_csv(delimiter: int, offsets: int, data: int, count: int, new_offsets: int, out: int) -> int:
    """Quote the values that need it, the empty string included. A value of n bytes needs room for 2n + 2."""
    used = 0
    for index in range(count):
        start, stop = load64(offsets, index), load64(offsets, index + 1)
        quoted = start == stop
        for position in range(start, stop):
            byte = load8(data, position)
            quoted |= (byte == _QUOTE) | (byte == delimiter) | (byte == _NEWLINE) | (byte == _RETURN)
        store8(out, used, _QUOTE)
        used += quoted
        for position in range(start, stop):
            byte = load8(data, position)
            store8(out, used, byte)
            store8(out, used + 1, _QUOTE)
            used += 1 + (byte == _QUOTE)
        store8(out, used, _QUOTE)
        used += quoted
        store64(new_offsets, index + 1, used)
    return -1


@kernel
def to_base64(offsets: int, data: int, count: int, new_offsets: int, out: int) -> int:
    """Encode each value. One of n bytes needs room for 2n + 2."""
    used = 0
    for index in range(count):
        stop = load64(offsets, index + 1)
        for position in range(load64(offsets, index), stop, 3):
            size, bits = min(3, stop - position), 0
            for byte in range(size):
                bits |= load8(data, position + byte) << (16 - 8 * byte)
            for place in range(4):
                store8(out, used + place, _ALPHABET[(bits >> (18 - 6 * place)) & 63] if place <= size else _PAD)
            used += 4
        store64(new_offsets, index + 1, used)
    return -1


@kernel
def from_base64(offsets: int, data: int, count: int, new_offsets: int, out: int) -> int:
    """Decode each value. One of n bytes needs room for n."""
    used = 0
    for index in range(count):
        start, stop = load64(offsets, index), load64(offsets, index + 1)
        if (stop - start) & 3:
            return index
        for _ in range(2):
            stop -= start < stop and load8(data, stop - 1) == _PAD
        bits = pending = 0
        for position in range(start, stop):
            sextet = _SEXTETS[load8(data, position)]
            if sextet < 0:
                return index
            bits, pending = (bits & 255) << 6 | sextet, pending + 6
            if pending >= 8:
                pending -= 8
                store8(out, used, bits >> pending)
                used += 1
        store64(new_offsets, index + 1, used)
    return -1
