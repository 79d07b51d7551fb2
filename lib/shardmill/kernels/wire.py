"""Protobuf's wire format, and the names of Example's fields."""

import numpy as np

from shardmill.kernels import memory, optional
from shardmill.kernels.compiler import helper, inline
from shardmill.kernels.memory import leading_zeros, load8, load32, load64, out_of_line, store8, store64
from shardmill.schema.layout import Form, Kind

VARINT, FIXED64, DELIMITED, GROUP_START, GROUP_END, FIXED32 = range(6)


def _tag(number: int, wire_type: int = DELIMITED) -> int:
    return number << 3 | wire_type


FEATURES = _tag(1)  # Example.features, and SequenceExample.context
FEATURE_LISTS = _tag(2)  # SequenceExample.feature_lists
ENTRY = _tag(1)  # of the map in Features or FeatureLists
ENTRY_KEY = _tag(1)
ENTRY_VALUE = _tag(2)
STEP = _tag(1)  # FeatureList.feature
VALUE = _tag(1)  # one bytes value, or a packed run of numbers
ONE_INT64 = _tag(1, VARINT)
ONE_FLOAT = _tag(1, FIXED32)

# A Feature's tag for a kind is kind << 3 | DELIMITED.
BYTES, FLOAT, INT64 = int(Kind.BYTES), int(Kind.FLOAT), int(Kind.INT64)
SCALAR, LIST, STEPS = int(Form.SCALAR), int(Form.LIST), int(Form.STEPS)

MOST_RECORD_BYTES = 2**31 - 1
HIGH_BITS = 0x8080808080808080 - 2**64
_MOST_GROUP_DEPTH = 100

# A varint's size, and the marks on its first eight bytes, by the value's leading zeros.
_SIZES = (70 - np.arange(64)) // 7
_CONTINUATIONS = np.array([HIGH_BITS & ~(-1 << 8 * (size - 1)) if size <= 8 else HIGH_BITS for size in _SIZES.tolist()])


@inline
def varint_size(value: int) -> int:
    return ((64 - leading_zeros(value | 1)) * 9 + 64) >> 6


@inline
def delimited_size(size: int) -> int:
    """Return the whole size of a field that has `size` bytes of content."""
    return 1 + varint_size(size) + size


@optional.instead(optional.spread_septets)
def _spread(value: int) -> int:
    """Spread the low 56 bits over eight bytes, seven to a byte."""
    word = (value & 0x000000000FFFFFFF) | ((value & 0x00FFFFFFF0000000) << 4)
    word = (word & 0x00003FFF00003FFF) | ((word & 0x0FFFC0000FFFC000) << 2)
    return (word & 0x007F007F007F007F) | ((word & 0x3F803F803F803F80) << 1)


@optional.instead(optional.join_septets)
def _joined(word: int) -> int:
    """Join the low seven bits of each byte, end to end."""
    word = (word & 0x007F007F007F007F) | ((word & 0x7F007F007F007F00) >> 1)
    word = (word & 0x00003FFF00003FFF) | ((word & 0x3FFF00003FFF0000) >> 2)
    return (word & 0x000000000FFFFFFF) | ((word & 0x0FFFFFFF00000000) >> 4)


@inline
def write_varint(at: int, value: int) -> int:
    """Write a varint and return the next position. It may overwrite up to ten bytes from `at`."""
    # Up to eight bytes there is no branch on the length, which real data makes unpredictable.
    zeros = leading_zeros(value | 1)
    store64(at, 0, _spread(value) | _CONTINUATIONS[zeros])
    if zeros < 8:
        store8(at, 8, value >> 56)
        store8(at, 9, 1)
    return at + int(_SIZES[zeros])


@inline
def write_header(at: int, tag: int, size: int) -> int:
    """Write the tag and the length of a delimited field, and return the next position."""
    store8(at, 0, tag)
    if size < 128:
        store8(at, 1, size)
        return at + 2
    return write_varint(at + 1, size)


@inline
def copy_value(target: int, source: int, size: int, limit: int) -> None:
    """Copy `size` bytes, reading nothing from `limit` on. It may overwrite 32 bytes from `target` even for fewer."""
    if size <= 32 and source + 32 <= limit:
        memory.copy32(target, source)
    else:
        memory.copy(target, source, size)


@inline
def gather_varint(word: int) -> int:
    """Return the value of the varint that starts a word, as far as the word goes."""
    ends = ~word & HIGH_BITS
    return _joined(word & memory.up_to_lowest_bit(ends))


@helper
def read_varint(at: int, end: int) -> tuple[int, int]:
    """Return a varint's value and the next position, which is 0 if the varint does not end in time."""
    out_of_line()
    value = 0
    for index in range(min(10, end - at)):
        byte = load8(at, index)
        value |= (byte & 127) << (7 * index)
        if byte < 128:
            return value, at + index + 1
    return 0, 0


@inline
def read_field(at: int, end: int) -> tuple[int, int, int]:
    """Return the tag, start and stop of the field at `at`. The tag is 0 if the field is malformed.

    Reads up to two bytes past `end`, where a record has at least its checksum.
    """
    tag, size = load8(at, 0), load8(at, 1)
    if tag & 0x87 == DELIMITED and tag >= 8:
        start = at + 2
        if size >= 128:
            size = (size & 127) | (load8(at, 2) << 7)
            start = at + 3
        if size < 1 << 14 and start + size <= end:
            return tag, start, start + size
    return _read_any_field(at, end)


@helper
def _read_any_field(at: int, end: int) -> tuple[int, int, int]:
    out_of_line()
    first_tag = start = depth = 0
    while True:
        tag, content = read_varint(at, min(end, at + 5))
        if not content or not 8 <= tag < 1 << 32:
            return 0, end, end
        wire_type, at = tag & 7, content
        if wire_type == VARINT:
            _, at = read_varint(content, end)
        elif wire_type == DELIMITED:
            size, content = read_varint(content, end)
            at = content + size if content and 0 <= size <= end - content else 0
        elif wire_type == FIXED64:
            at += 8
        elif wire_type == FIXED32:
            at += 4
        elif wire_type == GROUP_START:
            depth += 1
        elif wire_type == GROUP_END and (depth > 1 or (depth == 1 and tag == first_tag + 1)):
            depth -= 1
        else:
            at = 0
        if not at or at > end or depth > _MOST_GROUP_DEPTH:
            return 0, end, end
        if not first_tag:
            first_tag, start = tag, content
        if not depth:
            return first_tag, start, at


@helper
def read_entry(at: int, end: int) -> tuple[int, int, int]:
    """Return the start and stop of a map entry's key, and the position of its first value field.

    The key's start is 0 for a malformed entry. It is -1 for one with an unknown field, which protobuf
    leaves out of the map.
    """
    out_of_line()
    key = key_stop = at
    values = end
    foreign = False
    while at < end:
        tag, start, stop = read_field(at, end)
        if tag == ENTRY_KEY:
            key, key_stop = start, stop
        elif tag == ENTRY_VALUE:
            values = min(values, at)
        elif tag:
            foreign = True
        else:
            return 0, 0, 0
        at = stop
    return -1 if foreign else key, key_stop, values


# How many bytes from an entry's start `short_entry` may read.
SHORT_ENTRY_REACH = 144


@inline
def short_entry(at: int, end: int) -> tuple[int, int, int, int, int]:
    """Read an entry of a key and one value or packed run, in which every length takes one byte.

    Return (key, its size, the value's start, its stop, kind). The kind is 0 for any other entry.
    """
    head = load32(at, 0)
    key_size, stop = (head >> 24) & 127, at + 2 + ((head >> 8) & 127)
    start = at + 4 + key_size + 6
    size, found = stop - start, load64(start - 6, 0) & 0xFFFFFFFFFFFF
    kind = (found >> 19) & 3
    usual = (ENTRY_VALUE | 4 << 8 | DELIMITED << 16 | 2 << 24 | VALUE << 32) + size * (1 << 8 | 1 << 24 | 1 << 40)
    is_usual = head & 0x80FF80FF == ENTRY | ENTRY_KEY << 16 and found == usual | kind << 19
    return at + 4, key_size, start, stop, kind if is_usual and size >= 0 and stop <= end else 0


@inline
def only_field(at: int, end: int) -> tuple[int, int]:
    """Return the tag and the start of a field that fills a range. The tag is 0 if none does."""
    tag, start, stop = read_field(at, end) if at < end else (0, end, end)
    return tag if stop == end else 0, start


@inline
def long_entry(at: int, end: int) -> tuple[int, int, int, int, int]:
    """Do as `short_entry` for a list of any length. The start is that of the list's fields."""
    tag, start, stop = read_field(at, end)
    key_size = load8(start, 1)
    if tag != ENTRY or load8(start, 0) != ENTRY_KEY or key_size >= 128:
        return 0, 0, 0, 0, 0
    value_tag, content = only_field(start + 2 + key_size, stop)
    kind_tag, content = only_field(content, stop)
    return start + 2, key_size, content, stop, kind_of_tag(kind_tag) if value_tag == ENTRY_VALUE else 0


@inline
def kind_of_tag(tag: int) -> int:
    """Return the kind of list that a Feature's field holds, or 0 for an unknown field."""
    return tag >> 3 if tag & 7 == DELIMITED and tag >> 3 <= INT64 else 0
