"""Decodes framed Examples into Arrow buffers, by protobuf's rules.

The caller passes a table with a row of FIELDS for each key, and `leaf` is the address of one such row. `limit` is the
end of the buffer of records, which a kernel may read up to even where its own field ends sooner.
"""

from shardmill.kernels import memory, status, wire
from shardmill.kernels.compiler import helper, inline, kernel
from shardmill.kernels.crc import crc_while_copying
from shardmill.kernels.framing import FOOTER, is_intact, payload
from shardmill.kernels.keys import find_slot, has_key, is_ascii
from shardmill.kernels.memory import load8, load32, load64, out_of_line, short_loop, store8, store32, store64
from shardmill.kernels.utf8 import valid_until
from shardmill.kernels.wire import BYTES, FLOAT, INT64, LIST, SCALAR, STEPS

# Buffers hold sizes from index 1, which `_finish` turns into offsets. A scalar's value is at its row.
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
    FAULT,  # a status that is reported unless a later entry replaces this key
    FOUND_KIND,
    STEP_SIZES,  # an int64 per step: its values, or -1 where it has no kind
    STEPS_USED,
    STEPS_ROOM,
    STEPS_BEFORE_ROW,
    WANTED,  # with NEEDS_ROOM: which room is short, and
    WANTED_SIZE,  # how much it must hold
    OWNERS,  # 0, or a row of OWNER_FIELDS that a feature's leaves share, if their buffers skip the rows without it
    COPIED,  # the address in a record of a value that is already in DATA
) = range(26)
STRIDE = 8 * len(FIELDS)
# The last row that had the feature, how many have, and an int64 for each, or 0 while they are only counted.
OWNER_FIELDS = LAST_OWNER, OWNER_COUNT, OWNER_ROWS = range(3)

# Bytes to spare after VALUES and DATA, for copies that overshoot.
SLACK = 64
_LARGE_VALUE = 1 << 14
_GROUP = SLACK // 8  # how many varints are decoded together

# The ways to decode. Where leaves have OWNERS, one pass counts those and the next fills the buffers.
DENSE, COUNTING, SPARSE = range(3)

# What a record's byte in `traits` says.
MARKED = 1  # Shardmill wrote it, so a double without a companion is its prediction
HAS_FEATURE_LISTS = 2


@inline
def _lacks(leaf: int, room: int, size: int) -> bool:
    if size <= load64(leaf, room):
        return False
    store64(leaf, WANTED, room)
    store64(leaf, WANTED_SIZE, size)
    return True


@inline
def _read_int64(at: int, end: int, limit: int) -> tuple[int, int]:
    if at + 16 <= limit:
        word = load64(at, 0)
        size = (memory.trailing_zeros(~word & wire.HIGH_BITS) >> 3) + 1
        if size <= min(8, end - at):
            return wire.gather_varint(word), at + size
        more = (memory.trailing_zeros(~load64(at, 1) & wire.HIGH_BITS) >> 3) + 1
        if size > 8 and more <= min(2, end - at - 8):  # as hashes and negative numbers are
            return wire.gather_varint(word) | wire.gather_varint(load64(at, 1)) << 56, at + 8 + more
    return wire.read_varint(at, end)


@helper
def _append_varints(leaf: int, at: int, end: int, limit: int) -> int:
    out_of_line()
    values, used = load64(leaf, VALUES), load64(leaf, VALUES_USED)
    if _lacks(leaf, VALUES_ROOM, used + end - at):
        return status.NEEDS_ROOM
    # One look at 64 bytes finds where each varint ends, so that no value waits for the one before.
    while end - at >= 4 and at + 80 <= limit:
        inside = -1 if end - at >= 64 else ~(-1 << (end - at))
        continued = memory.at_least_mask(at, 0x80) & inside
        ends = inside ^ continued
        twos = continued & memory.shift_right(continued, 1)
        fours = twos & memory.shift_right(twos, 2)
        eights = fours & memory.shift_right(fours, 4)
        if not ends or eights & memory.shift_right(twos, 8):  # no varint has over ten bytes
            return status.MALFORMED
        starts, count = ends << 1 | 1, memory.count_bits(ends)
        if eights:
            for index in range(used, used + count):
                short_loop()
                start, starts = at + memory.trailing_zeros(starts), memory.drop_lowest_bit(starts)
                word = load64(start, 0)
                more = wire.gather_varint(load64(start, 1)) << 56 if word & wire.HIGH_BITS == wire.HIGH_BITS else 0
                store64(values, index, wire.gather_varint(word) | more)
        else:
            # In whole groups, as a count that varies less is mispredicted less. SLACK takes the excess.
            for group in range(used, used + count, _GROUP):
                for index in range(_GROUP):
                    start, starts = at + memory.trailing_zeros(starts), memory.drop_lowest_bit(starts)
                    store64(values, group + index, wire.gather_varint(load64(start, 0)))
        used += count
        at += 64 - memory.leading_zeros(ends)
    while at < end:
        value, at = _read_int64(at, end, limit)
        if not at:
            return status.MALFORMED
        store64(values, used, value)
        used += 1
    store64(leaf, VALUES_USED, used)
    return status.DONE


@inline
def _append_run(leaf: int, start: int, stop: int, limit: int) -> int:
    """Append one bytes value, or a packed run of numbers."""
    kind, used, size = load64(leaf, KIND), load64(leaf, VALUES_USED), stop - start
    if kind == INT64:
        return _append_varints(leaf, start, stop, limit)
    if kind == FLOAT:
        if size & 3:
            return status.MALFORMED
        if _lacks(leaf, VALUES_ROOM, used + (size >> 2)):
            return status.NEEDS_ROOM
        wire.copy_value(load64(leaf, VALUES) + 4 * used, start, size, limit)
        store64(leaf, VALUES_USED, used + (size >> 2))
        return status.DONE
    data_used = load64(leaf, DATA_USED)
    if _lacks(leaf, VALUES_ROOM, used + 1) or _lacks(leaf, DATA_ROOM, data_used + size):
        return status.NEEDS_ROOM
    wire.copy_value(load64(leaf, DATA) + data_used, start, size, limit)
    store32(load64(leaf, VALUES), used + 1, size)
    store64(leaf, DATA_USED, data_used + size)
    store64(leaf, VALUES_USED, used + 1)
    return status.DONE


@inline
def _append_short_strings(leaf: int, at: int, end: int, limit: int) -> int:
    """Append strings of up to 32 bytes, if the whole list is sure to fit. Return the position of the next field."""
    sizes, used = load64(leaf, VALUES), load64(leaf, VALUES_USED)
    data, data_used = load64(leaf, DATA), load64(leaf, DATA_USED)
    fits = used + end - at <= load64(leaf, VALUES_ROOM) and data_used + end - at <= load64(leaf, DATA_ROOM)
    while fits and at < min(end, limit - 34):
        size = load8(at, 1)
        if load8(at, 0) != wire.VALUE or size > 32 or at + 2 + size > end:
            break
        memory.copy32(data + data_used, at + 2)
        used, data_used, at = used + 1, data_used + size, at + 2 + size
        store32(sizes, used, size)
    store64(leaf, VALUES_USED, used)
    store64(leaf, DATA_USED, data_used)
    return at


@inline
def _append_list(leaf: int, at: int, end: int, limit: int) -> int:
    kind = load64(leaf, KIND)
    if kind == BYTES:
        at = _append_short_strings(leaf, at, end, limit)
    while at < end:
        tag, start, at = wire.read_field(at, end)
        if tag == wire.VALUE or (kind == INT64 and tag == wire.ONE_INT64) or (kind == FLOAT and tag == wire.ONE_FLOAT):
            code = _append_run(leaf, start, at, limit)
            if code:
                return code
        elif not tag:
            return status.MALFORMED
    return status.DONE


@helper
def _finish(leaves: int, count: int, all_rows: int) -> None:
    """Zero the scalars of absent rows, and turn sizes into offsets."""
    out_of_line()
    for leaf in range(leaves, leaves + count * STRIDE, STRIDE):
        rows = load64(load64(leaf, OWNERS), OWNER_COUNT) if load64(leaf, OWNERS) else all_rows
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


@helper
def _read_feature(leaf: int, at: int, end: int, wrapper: int, limit: int) -> tuple[int, int]:
    """Append the values of the Feature in a range's `wrapper` fields. Return (status, count or -1 for no kind).

    Repeated fields merge; a later kind replaces an earlier one.
    """
    first, first_data = load64(leaf, VALUES_USED), load64(leaf, DATA_USED)
    found = 0
    holds_other_kind = False
    while at < end:
        tag, cursor, at = wire.read_field(at, end)
        while tag == wrapper and cursor < at:
            kind_tag, start, cursor = wire.read_field(cursor, at)
            kind = wire.kind_of_tag(kind_tag)
            if not kind_tag:
                return status.MALFORMED, 0
            if kind and kind != found:
                found, holds_other_kind = kind, False
                store64(leaf, VALUES_USED, first)
                store64(leaf, DATA_USED, first_data)
            if kind == load64(leaf, KIND):
                code = _append_list(leaf, start, cursor, limit)
                if code:
                    return code, 0
            elif kind and start < cursor:
                holds_other_kind = True
    if holds_other_kind:
        store64(leaf, FAULT, status.WRONG_KIND)
        store64(leaf, FOUND_KIND, found)
    return status.DONE, load64(leaf, VALUES_USED) - first if found else -1


@inline
def _read_steps(leaf: int, at: int, end: int, limit: int) -> int:
    while at < end:
        tag, cursor, at = wire.read_field(at, end)
        while tag == wire.ENTRY_VALUE and cursor < at:
            step = cursor
            step_tag, _, cursor = wire.read_field(cursor, at)
            if not step_tag:
                return status.MALFORMED
            if step_tag == wire.STEP:
                used = load64(leaf, STEPS_USED)
                if _lacks(leaf, STEPS_ROOM, used + 1):
                    return status.NEEDS_ROOM
                code, count = _read_feature(leaf, step, cursor, wire.STEP, limit)
                if code:
                    return code
                store64(load64(leaf, STEP_SIZES), used, count)
                store64(leaf, STEPS_USED, used + 1)
    return status.DONE


@helper
def _read_value(leaf: int, row: int, at: int, end: int, limit: int) -> int:
    """Read any entry's value. It replaces an earlier one of the same key and row."""
    out_of_line()
    form = load64(leaf, FORM)
    if load64(leaf, ROW) != row:
        store64(leaf, ROW, row)
        store64(leaf, VALUES_BEFORE_ROW, load64(leaf, VALUES_USED))
        store64(leaf, DATA_BEFORE_ROW, load64(leaf, DATA_USED))
        store64(leaf, STEPS_BEFORE_ROW, load64(leaf, STEPS_USED))
    store64(leaf, VALUES_USED, row if form == SCALAR else load64(leaf, VALUES_BEFORE_ROW))
    store64(leaf, DATA_USED, load64(leaf, DATA_BEFORE_ROW))
    store64(leaf, STEPS_USED, load64(leaf, STEPS_BEFORE_ROW))
    store64(leaf, FAULT, status.DONE)
    if form == STEPS:
        code = _read_steps(leaf, at, end, limit)
        count = load64(leaf, STEPS_USED) - load64(leaf, STEPS_BEFORE_ROW)
    else:
        code, count = _read_feature(leaf, at, end, wire.ENTRY_VALUE, limit)
    if form != SCALAR:
        store8(load64(leaf, PRESENT), row, 1 if count >= 0 else 0)
        store64(load64(leaf, ROW_SIZES), row + 1, max(count, 0))
    else:
        store8(load64(leaf, PRESENT), row, 1 if count == 1 else 0)
        if count > 1:
            store64(leaf, FAULT, status.SEVERAL_VALUES)
    return code


@helper
def _read_usual_list(leaf: int, row: int, start: int, stop: int, limit: int) -> bool:
    out_of_line()
    used, data_used = load64(leaf, VALUES_USED), load64(leaf, DATA_USED)
    if load64(leaf, FORM) != LIST or _append_list(leaf, start, stop, limit):
        store64(leaf, VALUES_USED, used)
        store64(leaf, DATA_USED, data_used)
        return False
    store64(leaf, VALUES_BEFORE_ROW, used)
    store64(leaf, DATA_BEFORE_ROW, data_used)
    store64(load64(leaf, ROW_SIZES), row + 1, load64(leaf, VALUES_USED) - used)
    return True


@helper
def _read_usual_entries(
    leaves: int, leaves_end: int, slots: int, mask: int, row: int, at: int, end: int, limit: int
) -> int:
    """Read entries that are just a key and one list, as most are. Return the position of the first that is not."""
    out_of_line()
    last, following = min(end, limit - wire.SHORT_ENTRY_REACH), leaves
    while at < last:
        key, key_size, value, stop, kind = wire.short_entry(at, end)
        values, value_tag = value - 2, wire.VALUE
        if not kind:
            key, key_size, values, stop, kind = wire.long_entry(at, end)
            if not kind:
                break
            value_tag, value = wire.only_field(values, stop)
        size = stop - value
        # Keys mostly come in the schema's order, and a right guess need not wait for a hash.
        leaf = following
        if leaf == leaves_end or not has_key(leaf, key, key_size, wire.FEATURES):
            leaf = load64(find_slot(slots, mask, key, key_size, wire.FEATURES), 0)
        if not leaf:
            if not is_ascii(key, key_size):
                break
            at = stop
            continue
        if load64(leaf, KIND) != kind or load64(leaf, ROW) == row:
            break
        if load64(leaf, FORM) != SCALAR:
            if not _read_usual_list(leaf, row, values, stop, limit):
                break
        elif value_tag != wire.VALUE:
            break
        elif kind == FLOAT:
            if size != 4:
                break
            store32(load64(leaf, VALUES), row, load32(value, 0))
        elif kind == INT64:
            number, after = _read_int64(value, stop, limit)
            if after != stop:
                break
            store64(load64(leaf, VALUES), row, number)
        else:
            used = load64(leaf, DATA_USED)
            if used + size > load64(leaf, DATA_ROOM):
                break
            if size < _LARGE_VALUE or load64(leaf, COPIED) != value:
                wire.copy_value(load64(leaf, DATA) + used, value, size, limit)
            store64(leaf, DATA_BEFORE_ROW, used)
            store64(leaf, DATA_USED, used + size)
            store32(load64(leaf, VALUES), row + 1, size)
        store8(load64(leaf, PRESENT), row, 1)
        store64(leaf, ROW, row)
        at, following = stop, leaf + STRIDE
    return at


@helper
def _is_intact_once_copied(slots: int, mask: int, start: int, end: int) -> bool:
    """Check a record and, in the same pass, copy its first large value to where `_read_usual_entries` would put it."""
    out_of_line()
    tag, at, last = wire.read_field(start, end)
    while tag == wire.FEATURES and last - at > _LARGE_VALUE:
        key, key_size, values, at, kind = wire.long_entry(at, last)
        if not kind:
            break
        value_tag, value = wire.only_field(values, at)
        if kind == BYTES and value_tag == wire.VALUE and at - value >= _LARGE_VALUE:
            leaf = load64(find_slot(slots, mask, key, key_size, wire.FEATURES), 0)
            if not leaf or load64(leaf, FORM) != SCALAR or load64(leaf, KIND) != BYTES:
                break
            has_room = load64(leaf, DATA_USED) + at - value <= load64(leaf, DATA_ROOM)
            store64(leaf, COPIED, value * has_room)
            if not has_room:
                break
            target = load64(leaf, DATA) + load64(leaf, DATA_USED)
            return crc_while_copying(start, end, target, value, at - value) == load32(end, 0)
    return is_intact(start, end)


@inline
def _own_row(leaf: int, row: int) -> int:
    """Where a row's value goes in the leaf's buffers."""
    owners = load64(leaf, OWNERS)
    if not owners:
        return row
    count = load64(owners, OWNER_COUNT) + (load64(owners, LAST_OWNER) != row)
    store64(owners, LAST_OWNER, row)
    store64(owners, OWNER_COUNT, count)
    if load64(owners, OWNER_ROWS):
        store64(load64(owners, OWNER_ROWS), count - 1, row)
    return count - 1


@inline
def judge_key(key: int, stop: int, has_value: bool) -> int:
    """Return DONE if an Example could have this key, and otherwise the status that says why not."""
    # A message that holds Examples parses as one whose keys are whole entries, with no values.
    if not has_value and key < stop and load8(key, 0) == wire.ENTRY:
        return status.NOT_AN_EXAMPLE
    return status.DONE if valid_until(key, stop) == stop else status.KEY_NOT_UTF8


@kernel
def decode_rows(
    leaves: int,
    count: int,
    slots: int,
    mask: int,
    traits: int,
    way: int,
    places: int,
    row: int,
    rows: int,
    at: int,
    limit: int,
) -> tuple[int, int, int, int]:
    """Decode records that `count_records` has passed. Return (status, row, its position, the leaf concerned).

    Unless `places` is 0, the records lie apart, and it has each one's position and limit.
    After NEEDS_ROOM, make room and call again from that row.
    """
    leaves_end = leaves + count * STRIDE
    while row < rows:
        if places:
            at, limit = load64(places, 2 * row), load64(places, 2 * row + 1)
        cursor, end = payload(at)
        # Records that lie apart come from far beyond the CPU's cache, and make a batch that is too large for it.
        is_large = places and end - cursor > _LARGE_VALUE
        if not (_is_intact_once_copied(slots, mask, cursor, end) if is_large else is_intact(cursor, end)):
            return status.BAD_PAYLOAD_CRC, row, at, 0
        is_example = cursor == end
        faults = 0
        while cursor < end:
            field = cursor
            map_tag, entry, cursor = wire.read_field(cursor, end)
            if not map_tag:
                return status.MALFORMED, row, at, 0
            if map_tag == wire.FEATURES and entry - field > 2 and not load8(entry, -1):
                store8(traits, row, load8(traits, row) | MARKED)
            elif map_tag == wire.FEATURE_LISTS and entry < cursor:
                store8(traits, row, load8(traits, row) | HAS_FEATURE_LISTS)
            if map_tag != wire.FEATURES and map_tag != wire.FEATURE_LISTS:
                continue
            is_example = True
            while entry < cursor:
                if map_tag == wire.FEATURES and way == DENSE:
                    entry = _read_usual_entries(leaves, leaves_end, slots, mask, row, entry, cursor, limit)
                    if entry == cursor:
                        break
                tag, start, entry = wire.read_field(entry, cursor)
                if tag and tag != wire.ENTRY:
                    continue
                key, key_stop, value = wire.read_entry(start, entry)
                if not tag or not key:
                    return status.MALFORMED, row, at, 0
                if key < 0:
                    continue
                leaf = load64(find_slot(slots, mask, key, key_stop - key, map_tag), 0)
                if not leaf:
                    code = judge_key(key, key_stop, value < entry)
                    if code:
                        return code, row, at, 0
                    continue
                own_row = _own_row(leaf, row)
                if way != COUNTING:
                    code = _read_value(leaf, own_row, value, entry, limit)
                    if code:
                        return code, row, at, leaf
                    faults |= load64(leaf, FAULT)
        if not is_example:
            return status.NOT_AN_EXAMPLE, row, at, 0
        if faults:
            for leaf in range(leaves, leaves_end, STRIDE):
                short_loop()
                if load64(leaf, FAULT):
                    return load64(leaf, FAULT), row, at, leaf
        at = end + FOOTER
        row += 1
    if way != COUNTING:
        _finish(leaves, count, rows)
    return status.DONE, row, at, 0
