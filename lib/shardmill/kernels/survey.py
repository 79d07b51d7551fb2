"""Finds what the keys of unknown Examples hold: their kinds, their counts, and whether their bytes are text."""

from shardmill.kernels import wire
from shardmill.kernels.compiler import helper, inline, kernel
from shardmill.kernels.decode import judge_key
from shardmill.kernels.framing import FOOTER, is_intact, payload
from shardmill.kernels.keys import KEY, KEY_SIZE, MAP, find_slot
from shardmill.kernels.memory import copy, load8, load64, out_of_line, shift_right, short_loop, store64, trailing_zeros
from shardmill.kernels.status import BAD_PAYLOAD_CRC, DONE, MALFORMED, NEEDS_ROOM, NOT_AN_EXAMPLE
from shardmill.kernels.utf8 import is_text
from shardmill.kernels.wire import BYTES, FLOAT, INT64

# A key's facts are bits. 1 << kind says that it held values of that kind.
SEVERAL = 1 << 4
NOT_TEXT = 1 << 5
EMPTY_OF_KIND = 5  # 1 << (5 + kind) says that it held an empty list of that kind
_HOLDS = 1 << BYTES | 1 << FLOAT | 1 << INT64
_BROKEN = -1

# The table has a row for each key. ROW is the last record that had the key. FIRST_BYTES_ROW is the first record in
# which it held bytes, and the two fields after it say the same of floats and int64s.
FIELDS = (_KEY, _KEY_SIZE, _MAP, FACTS, ROW, FACTS_BEFORE_ROW, FIRST_BYTES_ROW, _, _) = range(9)
STRIDE = 8 * len(FIELDS)

# The fields of the table's header.
HEADER_FIELDS = (ROWS, ROWS_END, SLOTS, SLOT_MASK, KEYS, KEYS_END, SAW_FEATURE_LISTS) = range(7)


@inline
def _is_text(start: int, stop: int, limit: int) -> bool:
    if 0 < stop - start <= 8 and not shift_right(load64(stop - 8, 0) & wire.HIGH_BITS, 64 - 8 * (stop - start)):
        return True
    return is_text(start, stop, limit)


@inline
def _value_facts(kind: int, start: int, stop: int, known: int, limit: int) -> int:
    """Return the facts of one bytes value, or of a run of numbers that is not empty."""
    if kind == BYTES:
        return 1 << BYTES if known & NOT_TEXT or _is_text(start, stop, limit) else 1 << BYTES | NOT_TEXT
    if kind == FLOAT:
        return _BROKEN if (stop - start) & 3 else 1 << FLOAT | (SEVERAL if stop - start > 4 else 0)
    if load8(stop, -1) >= 128:
        return _BROKEN
    size = min(stop - start, 8)
    first_end = trailing_zeros(shift_right(~load64(start + size - 8, 0) & wire.HIGH_BITS, 64 - 8 * size)) >> 3
    while first_end >= 8 and load8(start, first_end) >= 128:
        short_loop()
        first_end += 1
    return 1 << INT64 | (SEVERAL if first_end + 1 < stop - start else 0)


@helper
def _feature_facts(at: int, end: int, wrapper: int, known: int, limit: int) -> int:
    """Return the facts of the Feature in a range's `wrapper` fields."""
    out_of_line()
    facts = found = 0
    while at < end:
        tag, cursor, at = wire.read_field(at, end)
        while tag == wrapper and cursor < at:
            kind_tag, value, cursor = wire.read_field(cursor, at)
            kind = wire.kind_of_tag(kind_tag)
            if not kind_tag:
                return _BROKEN
            if kind and kind != found:
                facts, found = 1 << (EMPTY_OF_KIND + kind), kind
            unpacked = wire.ONE_INT64 if kind == INT64 else wire.ONE_FLOAT if kind == FLOAT else wire.VALUE
            while kind and value < cursor:
                value_tag, start, value = wire.read_field(value, cursor)
                if not value_tag:
                    return _BROKEN
                if (value_tag == wire.VALUE or value_tag == unpacked) and (kind == BYTES or start < value):
                    more = _value_facts(kind, start, value, known, limit)
                    if more == _BROKEN:
                        return _BROKEN
                    facts = facts | more | SEVERAL if facts & _HOLDS else more
    return facts


@helper
def _steps_facts(at: int, end: int, known: int, limit: int) -> int:
    facts = 0
    while at < end:
        tag, cursor, at = wire.read_field(at, end)
        while tag == wire.ENTRY_VALUE and cursor < at:
            step = cursor
            step_tag, _, cursor = wire.read_field(cursor, at)
            facts |= _feature_facts(step, cursor, wire.STEP, known, limit) if step_tag else _BROKEN
    return facts


@helper
def _add_key(table: int, slot: int, key: int, size: int, map_tag: int) -> int:
    row, stored = load64(table, ROWS), load64(table, KEYS)
    if row == load64(table, ROWS_END) or stored + size > load64(table, KEYS_END):
        return NEEDS_ROOM
    copy(stored, key, size)
    store64(row, KEY, stored)
    store64(row, KEY_SIZE, size)
    store64(row, MAP, map_tag)
    store64(row, ROW, -1)
    store64(slot, 0, row)
    store64(table, ROWS, row + STRIDE)
    store64(table, KEYS, stored + size)
    return DONE


@inline
def _note(leaf: int, row: int, facts: int) -> None:
    """Add an entry's facts to its key's. A later entry replaces an earlier one of the same key and row."""
    before = load64(leaf, FACTS_BEFORE_ROW if load64(leaf, ROW) == row else FACTS)
    store64(leaf, ROW, row)
    store64(leaf, FACTS_BEFORE_ROW, before)
    store64(leaf, FACTS, before | facts)
    if facts & ~before & _HOLDS:
        for kind in range(BYTES, INT64 + 1):
            if facts & ~before & (1 << kind):
                store64(leaf, FIRST_BYTES_ROW + kind - BYTES, row)


@helper
def _survey_short_entries(slots: int, mask: int, row: int, at: int, end: int, limit: int) -> int:
    """Note the facts of short entries with known keys. Return the position of the first other entry."""
    out_of_line()
    last = min(end, limit - wire.SHORT_ENTRY_REACH)
    while at < last:
        key, key_size, start, stop, kind = wire.short_entry(at, end)
        leaf = load64(find_slot(slots, mask, key, key_size, wire.FEATURES), 0) if kind and start < stop else 0
        facts = _value_facts(kind, start, stop, load64(leaf, FACTS_BEFORE_ROW), limit) if leaf else _BROKEN
        if facts == _BROKEN:
            break
        _note(leaf, row, facts)
        at = stop
    return at


@kernel
def survey_rows(table: int, row: int, rows: int, at: int, limit: int) -> tuple[int, int, int]:
    """Survey counted records. Return (status, row, its position). After NEEDS_ROOM, call again from there."""
    slots, mask = load64(table, SLOTS), load64(table, SLOT_MASK)
    while row < rows:
        cursor, end = payload(at)
        if not is_intact(cursor, end):
            return BAD_PAYLOAD_CRC, row, at
        is_example = cursor == end
        while cursor < end:
            map_tag, entry, cursor = wire.read_field(cursor, end)
            if not map_tag:
                return MALFORMED, row, at
            if map_tag == wire.FEATURE_LISTS:
                store64(table, SAW_FEATURE_LISTS, 1)
            elif map_tag != wire.FEATURES:
                continue
            is_example = True
            while entry < cursor:
                if map_tag == wire.FEATURES:
                    entry = _survey_short_entries(slots, mask, row, entry, cursor, limit)
                    if entry == cursor:
                        break
                tag, start, entry = wire.read_field(entry, cursor)
                if tag and tag != wire.ENTRY:
                    continue
                key, key_stop, value = wire.read_entry(start, entry)
                if not tag or not key:
                    return MALFORMED, row, at
                if key < 0:
                    continue
                slot = find_slot(slots, mask, key, key_stop - key, map_tag)
                if not load64(slot, 0):
                    code = judge_key(key, key_stop, value < entry)
                    code = code or _add_key(table, slot, key, key_stop - key, map_tag)
                    if code:
                        return code, row, at
                leaf = load64(slot, 0)
                known = load64(leaf, FACTS_BEFORE_ROW)
                if map_tag == wire.FEATURES:
                    facts = _feature_facts(value, entry, wire.ENTRY_VALUE, known, limit)
                else:
                    facts = _steps_facts(value, entry, known, limit)
                if facts == _BROKEN:
                    return MALFORMED, row, at
                _note(leaf, row, facts)
        if not is_example:
            return NOT_AN_EXAMPLE, row, at
        at = end + FOOTER
        row += 1
    return DONE, row, at
