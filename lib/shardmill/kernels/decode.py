"""Framed Examples to Arrow buffers, by protobuf's rules. The table of `outputs` describes the buffers."""

from shardmill.kernels.compiler import helper, inline, kernel
from shardmill.kernels.framing import FOOTER, is_intact, payload
from shardmill.kernels.keys import find_slot, has_key, is_ascii
from shardmill.kernels.memory import load8, load32, load64, out_of_line, short_loop, store8, store32, store64
from shardmill.kernels.outputs import (
    DATA,
    DATA_BEFORE_ROW,
    DATA_ROOM,
    DATA_USED,
    FAULT,
    FORM,
    FOUND_KIND,
    KIND,
    PRESENT,
    ROW,
    ROW_SIZES,
    STEP_SIZES,
    STEPS_BEFORE_ROW,
    STEPS_ROOM,
    STEPS_USED,
    STRIDE,
    VALUES,
    VALUES_BEFORE_ROW,
    VALUES_USED,
    append_list,
    finish,
    lacks,
    read_int64,
)
from shardmill.kernels.status import (
    BAD_PAYLOAD_CRC,
    DONE,
    KEY_NOT_UTF8,
    MALFORMED,
    NEEDS_ROOM,
    NOT_AN_EXAMPLE,
    SEVERAL_VALUES,
    WRONG_KIND,
)
from shardmill.kernels.utf8 import valid_until
from shardmill.kernels.wire import (
    ENTRY,
    ENTRY_VALUE,
    FEATURE_LISTS,
    FEATURES,
    FLOAT,
    INT64,
    LIST,
    SCALAR,
    SHORT_ENTRY_REACH,
    STEP,
    STEPS,
    VALUE,
    copy_value,
    kind_of_tag,
    long_entry,
    only_field,
    read_entry,
    read_field,
    short_entry,
)

# What a record's byte in `traits` says.
MARKED = 1  # Shardmill wrote it, so a double without a companion is its prediction
HAS_FEATURE_LISTS = 2


@helper
def _read_feature(leaf: int, at: int, end: int, wrapper: int, limit: int) -> tuple[int, int]:
    """Append the values of the Feature in the `wrapper` fields of a range: (status, count, or -1 for no kind).

    Repeated fields merge; a later kind replaces an earlier one.
    """
    first, first_data = load64(leaf, VALUES_USED), load64(leaf, DATA_USED)
    found = 0
    holds_other_kind = False
    while at < end:
        tag, cursor, at = read_field(at, end)
        while tag == wrapper and cursor < at:
            kind_tag, start, cursor = read_field(cursor, at)
            kind = kind_of_tag(kind_tag)
            if not kind_tag:
                return MALFORMED, 0
            if kind and kind != found:
                found, holds_other_kind = kind, False
                store64(leaf, VALUES_USED, first)
                store64(leaf, DATA_USED, first_data)
            if kind == load64(leaf, KIND):
                status = append_list(leaf, start, cursor, limit)
                if status:
                    return status, 0
            elif kind and start < cursor:
                holds_other_kind = True
    if holds_other_kind:
        store64(leaf, FAULT, WRONG_KIND)
        store64(leaf, FOUND_KIND, found)
    return DONE, load64(leaf, VALUES_USED) - first if found else -1


@inline
def _read_steps(leaf: int, at: int, end: int, limit: int) -> int:
    while at < end:
        tag, cursor, at = read_field(at, end)
        while tag == ENTRY_VALUE and cursor < at:
            step = cursor
            step_tag, _, cursor = read_field(cursor, at)
            if not step_tag:
                return MALFORMED
            if step_tag == STEP:
                used = load64(leaf, STEPS_USED)
                if lacks(leaf, STEPS_ROOM, used + 1):
                    return NEEDS_ROOM
                status, count = _read_feature(leaf, step, cursor, STEP, limit)
                if status:
                    return status
                store64(load64(leaf, STEP_SIZES), used, count)
                store64(leaf, STEPS_USED, used + 1)
    return DONE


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
    store64(leaf, FAULT, DONE)
    if form == STEPS:
        status = _read_steps(leaf, at, end, limit)
        count = load64(leaf, STEPS_USED) - load64(leaf, STEPS_BEFORE_ROW)
    else:
        status, count = _read_feature(leaf, at, end, ENTRY_VALUE, limit)
    if form != SCALAR:
        store8(load64(leaf, PRESENT), row, 1 if count >= 0 else 0)
        store64(load64(leaf, ROW_SIZES), row + 1, max(count, 0))
    else:
        store8(load64(leaf, PRESENT), row, 1 if count == 1 else 0)
        if count > 1:
            store64(leaf, FAULT, SEVERAL_VALUES)
    return status


@helper
def _read_usual_list(leaf: int, row: int, start: int, stop: int, limit: int) -> bool:
    out_of_line()
    used, data_used = load64(leaf, VALUES_USED), load64(leaf, DATA_USED)
    if load64(leaf, FORM) != LIST or append_list(leaf, start, stop, limit):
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
    """Most entries of most tables are a key and then one list, in the usual spelling. Stops at any other."""
    out_of_line()
    last, following = min(end, limit - SHORT_ENTRY_REACH), leaves
    while at < last:
        key, key_size, value, stop, kind = short_entry(at, end)
        values, value_tag = value - 2, VALUE
        if not kind:
            key, key_size, values, stop, kind = long_entry(at, end)
            if not kind:
                break
            value_tag, value = only_field(values, stop)
        size = stop - value
        # Keys mostly come in the schema's order, and a right guess need not wait for a hash.
        leaf = following
        if leaf == leaves_end or not has_key(leaf, key, key_size, FEATURES):
            leaf = load64(find_slot(slots, mask, key, key_size, FEATURES), 0)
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
        elif value_tag != VALUE:
            break
        elif kind == FLOAT:
            if size != 4:
                break
            store32(load64(leaf, VALUES), row, load32(value, 0))
        elif kind == INT64:
            number, after = read_int64(value, stop, limit)
            if after != stop:
                break
            store64(load64(leaf, VALUES), row, number)
        else:
            used = load64(leaf, DATA_USED)
            if used + size > load64(leaf, DATA_ROOM):
                break
            copy_value(load64(leaf, DATA) + used, value, size, limit)
            store64(leaf, DATA_BEFORE_ROW, used)
            store64(leaf, DATA_USED, used + size)
            store32(load64(leaf, VALUES), row + 1, size)
        store8(load64(leaf, PRESENT), row, 1)
        store64(leaf, ROW, row)
        at, following = stop, leaf + STRIDE
    return at


@inline
def judge_key(key: int, stop: int, has_value: bool) -> int:
    """Whether an Example could have this key."""
    # A message that holds Examples parses as one whose keys are whole entries, with no values.
    if not has_value and key < stop and load8(key, 0) == ENTRY:
        return NOT_AN_EXAMPLE
    return DONE if valid_until(key, stop) == stop else KEY_NOT_UTF8


@kernel
def decode_rows(
    leaves: int, count: int, slots: int, mask: int, traits: int, row: int, rows: int, at: int, limit: int
) -> tuple[int, int, int, int]:
    """Decode counted records: (status, row, its position, the leaf concerned).

    After NEEDS_ROOM, make room and call again from that row.
    """
    leaves_end = leaves + count * STRIDE
    while row < rows:
        cursor, end = payload(at)
        if not is_intact(cursor, end):
            return BAD_PAYLOAD_CRC, row, at, 0
        is_example = cursor == end
        faults = 0
        while cursor < end:
            field = cursor
            map_tag, entry, cursor = read_field(cursor, end)
            if not map_tag:
                return MALFORMED, row, at, 0
            if map_tag == FEATURES and entry - field > 2 and not load8(entry, -1):
                store8(traits, row, load8(traits, row) | MARKED)
            elif map_tag == FEATURE_LISTS and entry < cursor:
                store8(traits, row, load8(traits, row) | HAS_FEATURE_LISTS)
            if map_tag != FEATURES and map_tag != FEATURE_LISTS:
                continue
            is_example = True
            while entry < cursor:
                if map_tag == FEATURES:
                    entry = _read_usual_entries(leaves, leaves_end, slots, mask, row, entry, cursor, limit)
                    if entry == cursor:
                        break
                tag, start, entry = read_field(entry, cursor)
                if tag and tag != ENTRY:
                    continue
                key, key_stop, value = read_entry(start, entry)
                if not tag or not key:
                    return MALFORMED, row, at, 0
                if key < 0:
                    continue
                leaf = load64(find_slot(slots, mask, key, key_stop - key, map_tag), 0)
                if not leaf:
                    status = judge_key(key, key_stop, value < entry)
                    if status:
                        return status, row, at, 0
                else:
                    status = _read_value(leaf, row, value, entry, limit)
                    if status:
                        return status, row, at, leaf
                    faults |= load64(leaf, FAULT)
        if not is_example:
            return NOT_AN_EXAMPLE, row, at, 0
        if faults:
            for leaf in range(leaves, leaves_end, STRIDE):
                short_loop()
                if load64(leaf, FAULT):
                    return load64(leaf, FAULT), row, at, leaf
        at = end + FOOTER
        row += 1
    finish(leaves, count, rows)
    return DONE, row, at, 0
