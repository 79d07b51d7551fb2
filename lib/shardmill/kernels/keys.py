"""A hash table from keys to the rows of a kernel's table.

A row starts with KEY, KEY_SIZE and MAP. Every key, here or in a record, has at least eight readable
bytes before its end.
"""

from shardmill.kernels.compiler import inline, kernel
from shardmill.kernels.memory import copy, load64, shift_right, short_loop, store32, store64, wrapping_multiply
from shardmill.kernels.wire import HIGH_BITS

KEY, KEY_SIZE, MAP = range(3)  # MAP is the tag of the map that holds the key
KEY_STRIDE = 24  # the bytes in a row that has only those three fields
_MIXER = 0x9E3779B97F4A7C15 - 2**64


@inline
def _last_word(key: int, size: int) -> int:
    return shift_right(load64(key + size - 8, 0), 64 - 8 * min(size, 8)) if size else 0


@inline
def is_ascii(key: int, size: int) -> bool:
    bits, offset = _last_word(key, size), 0
    while offset < size - 8:
        short_loop()
        bits |= load64(key + offset, 0)
        offset += 8
    return not bits & HIGH_BITS


@inline
def has_key(row: int, key: int, size: int, map_tag: int) -> bool:
    if load64(row, KEY_SIZE) != size or load64(row, MAP) != map_tag:
        return False
    known = load64(row, KEY)
    difference, offset = _last_word(known, size) ^ _last_word(key, size), 0
    while offset < size - 8:
        short_loop()
        difference |= load64(known + offset, 0) ^ load64(key + offset, 0)
        offset += 8
    return not difference


@inline
def find_slot(slots: int, mask: int, key: int, size: int, map_tag: int) -> int:
    """Return the address of the slot that holds the key's row, or of the empty slot where it belongs."""
    mixed = wrapping_multiply(_last_word(key, size) ^ size, _MIXER)
    offset = 0
    while offset < size - 8:
        short_loop()
        mixed = wrapping_multiply(mixed ^ shift_right(mixed, 32) ^ load64(key + offset, 0), _MIXER)
        offset += 8
    index = shift_right(wrapping_multiply(mixed ^ shift_right(mixed, 32), _MIXER), 32)
    while True:
        slot = slots + 8 * (index & mask)
        row = load64(slot, 0)
        if not row or has_key(row, key, size, map_tag):
            return slot
        index += 1


@kernel
def fill_slots(slots: int, mask: int, rows: int, count: int, stride: int) -> None:
    """Enter `count` rows into `slots`, which is zeroed and has mask + 1 entries, a power of two above `count`."""
    for index in range(count):
        row = rows + index * stride
        slot = find_slot(slots, mask, load64(row, KEY), load64(row, KEY_SIZE), load64(row, MAP))
        store64(slot, 0, load64(slot, 0) or row)


@kernel
def look_up(slots: int, mask: int, rows: int, offsets: int, data: int, count: int, places: int) -> int:
    """Write each string's int32 row, or -1, to `places`, which has 16 spare bytes. Return the count of misses."""
    misses = 0
    for index in range(count):
        key, stop = data + load64(offsets, index), data + load64(offsets, index + 1)
        size = stop - key
        if stop < data + 8:  # too near the buffer's start to read a word that ends there
            copy(places + 4 * count + 8, key, size)
            key = places + 4 * count + 8
        row = load64(find_slot(slots, mask, key, size, 0), 0)
        store32(places, index, (row - rows) // KEY_STRIDE if row else -1)
        misses += not row
    return misses
