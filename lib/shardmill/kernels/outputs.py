"""The decoder's table, which has a row for each key, and how values are added to that key's buffers."""

from shardmill.kernels.compiler import helper, inline
from shardmill.kernels.memory import (
    at_least_mask,
    copy32,
    count_bits,
    drop_lowest_bit,
    leading_zeros,
    load8,
    load32,
    load64,
    out_of_line,
    shift_right,
    short_loop,
    store32,
    store64,
    trailing_zeros,
)
from shardmill.kernels.status import DONE, MALFORMED, NEEDS_ROOM
from shardmill.kernels.wire import (
    BYTES,
    FLOAT,
    HIGH_BITS,
    INT64,
    ONE_FLOAT,
    ONE_INT64,
    SCALAR,
    VALUE,
    copy_value,
    gather_varint,
    read_field,
    read_varint,
)

# Outputs hold sizes from index 1, which `finish` turns into offsets. A scalar's value is at its row.
FIELDS = (
    _KEY,
    _KEY_SIZE,
    _MAP,
    KIND,
    FORM,
    ROW,  # the last row that had this key
    PRESENT,  # a zeroed byte per row
    VALUES,  # int64 or float32 values, or the int32 sizes of bytes values
    ROW_SIZES,  # a zeroed int64 per row: its values or, in a feature list, its steps
    VALUES_USED,
    VALUES_ROOM,
    VALUES_BEFORE_ROW,
    DATA,  # the content of bytes values
    DATA_USED,
    DATA_ROOM,
    DATA_BEFORE_ROW,
    FAULT,  # stands unless a later entry replaces this key
    FOUND_KIND,
    STEP_SIZES,  # an int64 per step: its values, or -1 where it has no kind
    STEPS_USED,
    STEPS_ROOM,
    STEPS_BEFORE_ROW,
    WANTED,  # with NEEDS_ROOM: which room is short, and
    WANTED_SIZE,  # how much it must hold
) = range(24)
STRIDE = 8 * len(FIELDS)

# Bytes to spare after VALUES and DATA, for copies that overshoot.
SLACK = 64
_GROUP = SLACK // 8  # of varints


@inline
def lacks(leaf: int, room: int, size: int) -> bool:
    if size <= load64(leaf, room):
        return False
    store64(leaf, WANTED, room)
    store64(leaf, WANTED_SIZE, size)
    return True


@inline
def read_int64(at: int, end: int, limit: int) -> tuple[int, int]:
    if at + 16 <= limit:
        word = load64(at, 0)
        size = (trailing_zeros(~word & HIGH_BITS) >> 3) + 1
        if size <= min(8, end - at):
            return gather_varint(word), at + size
        more = (trailing_zeros(~load64(at, 1) & HIGH_BITS) >> 3) + 1
        if size > 8 and more <= min(2, end - at - 8):  # as hashes and negative numbers are
            return gather_varint(word) | gather_varint(load64(at, 1)) << 56, at + 8 + more
    return read_varint(at, end)


@helper
def _append_varints(leaf: int, at: int, end: int, limit: int) -> int:
    out_of_line()
    values, used = load64(leaf, VALUES), load64(leaf, VALUES_USED)
    if lacks(leaf, VALUES_ROOM, used + end - at):
        return NEEDS_ROOM
    # One look at 64 bytes finds where each varint ends, so that no value waits for the one before.
    while end - at >= 4 and at + 80 <= limit:
        inside = -1 if end - at >= 64 else ~(-1 << (end - at))
        continued = at_least_mask(at, 0x80) & inside
        ends = inside ^ continued
        twos = continued & shift_right(continued, 1)
        fours = twos & shift_right(twos, 2)
        eights = fours & shift_right(fours, 4)
        if not ends or eights & shift_right(twos, 8):  # no varint has over ten bytes
            return MALFORMED
        starts, count = ends << 1 | 1, count_bits(ends)
        if eights:
            for index in range(used, used + count):
                short_loop()
                start, starts = at + trailing_zeros(starts), drop_lowest_bit(starts)
                word = load64(start, 0)
                more = gather_varint(load64(start, 1)) << 56 if word & HIGH_BITS == HIGH_BITS else 0
                store64(values, index, gather_varint(word) | more)
        else:
            # In whole groups, as a count that varies less is mispredicted less. SLACK takes the excess.
            for group in range(used, used + count, _GROUP):
                for index in range(_GROUP):
                    start, starts = at + trailing_zeros(starts), drop_lowest_bit(starts)
                    store64(values, group + index, gather_varint(load64(start, 0)))
        used += count
        at += 64 - leading_zeros(ends)
    while at < end:
        value, at = read_int64(at, end, limit)
        if not at:
            return MALFORMED
        store64(values, used, value)
        used += 1
    store64(leaf, VALUES_USED, used)
    return DONE


@inline
def _append_run(leaf: int, start: int, stop: int, limit: int) -> int:
    """One bytes value, or a run of numbers."""
    kind, used, size = load64(leaf, KIND), load64(leaf, VALUES_USED), stop - start
    if kind == INT64:
        return _append_varints(leaf, start, stop, limit)
    if kind == FLOAT:
        if size & 3:
            return MALFORMED
        if lacks(leaf, VALUES_ROOM, used + (size >> 2)):
            return NEEDS_ROOM
        copy_value(load64(leaf, VALUES) + 4 * used, start, size, limit)
        store64(leaf, VALUES_USED, used + (size >> 2))
        return DONE
    data_used = load64(leaf, DATA_USED)
    if lacks(leaf, VALUES_ROOM, used + 1) or lacks(leaf, DATA_ROOM, data_used + size):
        return NEEDS_ROOM
    copy_value(load64(leaf, DATA) + data_used, start, size, limit)
    store32(load64(leaf, VALUES), used + 1, size)
    store64(leaf, DATA_USED, data_used + size)
    store64(leaf, VALUES_USED, used + 1)
    return DONE


@inline
def _append_short_strings(leaf: int, at: int, end: int, limit: int) -> int:
    """Where all that is left of a list is sure to fit. Returns the position of the first other field."""
    sizes, used = load64(leaf, VALUES), load64(leaf, VALUES_USED)
    data, data_used = load64(leaf, DATA), load64(leaf, DATA_USED)
    fits = used + end - at <= load64(leaf, VALUES_ROOM) and data_used + end - at <= load64(leaf, DATA_ROOM)
    while fits and at < min(end, limit - 34):
        size = load8(at, 1)
        if load8(at, 0) != VALUE or size > 32 or at + 2 + size > end:
            break
        copy32(data + data_used, at + 2)
        used, data_used, at = used + 1, data_used + size, at + 2 + size
        store32(sizes, used, size)
    store64(leaf, VALUES_USED, used)
    store64(leaf, DATA_USED, data_used)
    return at


@inline
def append_list(leaf: int, at: int, end: int, limit: int) -> int:
    kind = load64(leaf, KIND)
    if kind == BYTES:
        at = _append_short_strings(leaf, at, end, limit)
    while at < end:
        tag, start, at = read_field(at, end)
        if tag == VALUE or (kind == INT64 and tag == ONE_INT64) or (kind == FLOAT and tag == ONE_FLOAT):
            status = _append_run(leaf, start, at, limit)
            if status:
                return status
        elif not tag:
            return MALFORMED
    return DONE


@helper
def finish(leaves: int, count: int, rows: int) -> None:
    """Zero the scalars of absent rows, and turn sizes into offsets."""
    out_of_line()
    for leaf in range(leaves, leaves + count * STRIDE, STRIDE):
        if load64(leaf, FORM) == SCALAR:
            store64(leaf, VALUES_USED, rows)
            values, present = load64(leaf, VALUES), load64(leaf, PRESENT)
            if load64(leaf, KIND) == INT64:
                for row in range(rows):
                    store64(values, row, load64(values, row) & -load8(present, row))
            else:
                values += 4 if load64(leaf, KIND) == BYTES else 0
                for row in range(rows):
                    store32(values, row, load32(values, row) & -load8(present, row))
        else:
            sizes, total = load64(leaf, ROW_SIZES), 0
            for index in range(1, rows + 1):
                total += load64(sizes, index)
                store64(sizes, index, total)
        if load64(leaf, KIND) == BYTES:
            sizes, total = load64(leaf, VALUES), 0
            store32(sizes, 0, 0)
            for index in range(1, load64(leaf, VALUES_USED) + 1):
                total += load32(sizes, index)
                store32(sizes, index, total)
