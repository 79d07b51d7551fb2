"""Finds on a JSON tape what arrays and objects hold. A node is an index into the tape, or -1 for a missing value."""

from shardmill.kernels.compiler import kernel
from shardmill.kernels.json_tape import NULL
from shardmill.kernels.keys import KEY, KEY_SIZE, KEY_STRIDE, MAP, find_slot, has_key
from shardmill.kernels.memory import load8, load32, load64, store8, store32, store64
from shardmill.kernels.wire import copy_value


@kernel
def list_children(nodes: int, count: int, afters: int, offsets: int, children: int) -> None:
    used = 0
    for index in range(count):
        node = load64(nodes, index)
        child, after = node + 1, load32(afters, node) if node >= 0 else 0
        while child < after:
            store64(children, used, child)
            used, child = used + 1, load32(afters, child)
        store64(offsets, index + 1, used)


@kernel
def gather_kinds(kinds: int, nodes: int, count: int, found: int) -> int:
    """Give each node's kind, where a missing value is null. Return a bit for each kind that was met."""
    seen = 0
    for index in range(count):
        node = load64(nodes, index)
        kind = load8(kinds, node) if node >= 0 else NULL
        store8(found, index, kind)
        seen |= 1 << kind
    return seen


@kernel
def gather_texts(text_offsets: int, text: int, of_key: int, nodes: int, count: int, offsets: int, data: int) -> int:
    """Give the nodes' texts or keys int32 offsets, and copy them unless `data` is 0. Return their size."""
    used = 0
    for index in range(count):
        pick = 2 * load64(nodes, index) + 1 - of_key
        start = load64(text_offsets, max(pick, 0))
        size = load64(text_offsets, pick + 1) - start if pick >= 0 else 0
        if data:
            copy_value(data + used, text + start, size, text + start + size + 32)
        used += size
        store32(offsets, index + 1, used)
    return used


@kernel
def number_keys(
    offsets: int, count: int, children: int, text_offsets: int, text: int, slots: int, mask: int, rows: int, codes: int
) -> int:
    """Number the children's keys as they first come. Return how many differ, or -1 if they would fill half the slots.

    `rows` takes a row of the key table for each.
    """
    rows_end = rows
    for index in range(count):
        row = rows  # objects mostly have their keys in one order, and a right guess need not wait for a hash
        for entry in range(load64(offsets, index), load64(offsets, index + 1)):
            child = load64(children, entry)
            key = text + load64(text_offsets, 2 * child)
            size = text + load64(text_offsets, 2 * child + 1) - key
            if row == rows_end or not has_key(row, key, size, 0):
                slot = find_slot(slots, mask, key, size, 0)
                if not load64(slot, 0):
                    if 2 * (rows_end - rows) >= mask * KEY_STRIDE:
                        return -1
                    store64(rows_end, KEY, key)
                    store64(rows_end, KEY_SIZE, size)
                    store64(rows_end, MAP, 0)
                    store64(slot, 0, rows_end)
                    rows_end += KEY_STRIDE
                row = load64(slot, 0)
            store32(codes, entry, (row - rows) // KEY_STRIDE)
            row += KEY_STRIDE
    return (rows_end - rows) // KEY_STRIDE


@kernel
def sort_by_key(
    offsets: int, count: int, children: int, codes: int, keys: int, bounds: int, places: int, owners: int, nodes: int
) -> int:
    """Sort the children, and their objects' indices, by key. `bounds` starts as zeros, and gets each key's range.

    Return the first child whose object has given its key before, or -1.
    """
    for entry in range(load64(offsets, count)):
        store64(bounds, load32(codes, entry) + 1, load64(bounds, load32(codes, entry) + 1) + 1)
    for key in range(keys):
        store64(places, key, load64(bounds, key))
        store64(bounds, key + 1, load64(bounds, key) + load64(bounds, key + 1))
    repeat = -1
    for index in range(count):
        for entry in range(load64(offsets, index), load64(offsets, index + 1)):
            key = load32(codes, entry)
            place = load64(places, key)
            if repeat < 0 and place > load64(bounds, key) and load64(owners, place - 1) == index:
                repeat = entry
            store64(owners, place, index)
            store64(nodes, place, load64(children, entry))
            store64(places, key, place + 1)
    return repeat
