"""Finds which types could hold a column of text without changing any cell."""

from fractions import Fraction

import numpy as np

from shardmill.kernels.compiler import helper, inline, kernel
from shardmill.kernels.integers import offset_at, read_plain
from shardmill.kernels.memory import load8, load32, load64, store64

NULL_WORDS = ("", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "\\N")
NOT_FINITE = ("nan", "NaN", "inf", "-inf", "Inf", "-Inf")

# The readings that a cell allows. THOUSANDS is a whole number, once a point as in 1.234 is left out.
INTEGER, DOUBLE, DECIMAL, BOOL, DATE, TIMESTAMP, UTC_TIMESTAMP, THOUSANDS = (1 << bit for bit in range(8))
ANY = (1 << 8) - 1
_WHOLE_NUMBER, _EXACT_DIGITS = INTEGER | DOUBLE | DECIMAL | THOUSANDS, 15  # of up to that many digits

# A column's facts. Those after READINGS merge by taking the larger.
READINGS, HAS_VALUE, HAS_NULL_WORD, HAS_FRACTION, WHOLE_DIGITS, FRACTION_DIGITS = range(6)

_ZERO, _MINUS, _PLUS, _POINT, _COLON, _SPACE, _E, _T, _Z = b"0-+.: eTZ"
_LOWER_CASE = 0x20
_UTC = int.from_bytes(b" UTC", "little")


def _packed(text: str) -> int:
    return int.from_bytes(text.encode(), "little") | len(text) << 56


_NULLS = np.array([_packed(text) for text in NULL_WORDS])
_BOOLS = np.array([_packed(text) for text in ("true", "false", "True", "False", "TRUE", "FALSE")])
_NOT_FINITE = np.array([_packed(text) for text in NOT_FINITE])
_MONTH_DAYS = np.array([0, 31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])

# Each power of ten as the sum of two doubles.
_MOST_EXPONENT = 270
_TENS = [Fraction(10) ** exponent for exponent in range(-_MOST_EXPONENT, _MOST_EXPONENT + 1)]
_TENS_HIGH = np.array([float(ten) for ten in _TENS])
_TENS_LOW = np.array([float(ten - Fraction(float(ten))) for ten in _TENS])


@inline
def _skip_digits(at: int, end: int) -> int:
    while at < end and 0 <= load8(at, 0) - _ZERO <= 9:
        at += 1
    return at


@inline
def _digits(at: int, count: int) -> int:
    """Return the value of `count` digits, or -1 if one of them is not a digit."""
    value = 0
    for index in range(count):
        digit = load8(at, index) - _ZERO
        if not 0 <= digit <= 9:
            return -1
        value = value * 10 + digit
    return value


@inline
def _halves(value: float) -> tuple[float, float]:
    spread = value * 134217729.0
    high = spread - (spread - value)
    return high, value - high


@helper
def _survives_as_double(at: int, end: int, exponent: int) -> bool:
    """Return whether the nearest double keeps all these digits, the last of which counts 10^exponent."""
    while end > at and (load8(end, -1) == _ZERO or load8(end, -1) == _POINT):
        exponent += load8(end, -1) == _ZERO
        end -= 1
    count = upper = lower = 0
    for position in range(at, end):
        digit = load8(position, 0) - _ZERO
        if digit > 0 or (digit == 0 and count):
            count += 1
            if count <= 10:
                upper = upper * 10 + digit
            elif count <= 19:
                lower = lower * 10 + digit
    if count and (count > 19 or not -323 <= exponent + count <= 308):
        return False
    if count <= 15 or abs(exponent) > _MOST_EXPONENT:
        return count <= 17
    # The exact product of the digits and the power of ten, as two doubles (Dekker's method).
    head = upper * _TENS_HIGH[_MOST_EXPONENT + count - 10]
    digits = head + lower
    digits_low = (head - digits) + lower
    if count > 18:  # then `head` itself was rounded
        digits_low += (upper >> 17 << 17) * 1e9 - head + (upper & 0x1FFFF) * 1e9
    ten = _TENS_HIGH[_MOST_EXPONENT + exponent]
    product = digits * ten
    (a, b), (c, d) = _halves(digits), _halves(ten)
    low = ((a * c - product) + a * d + b * c) + b * d
    low += digits * _TENS_LOW[_MOST_EXPONENT + exponent] + digits_low * ten
    error = low - ((product + low) - product)
    return bool(abs(error) <= 0.75 * ten)


@inline
def _number_readings(at: int, end: int, facts: int, is_number: int) -> int:
    negative = load8(at, 0) == _MINUS
    at += negative
    cursor = _skip_digits(at, end)
    whole = cursor - at
    if whole > 1 and load8(at, 0) == _ZERO:
        return 0
    if cursor == end and 0 < whole <= _EXACT_DIGITS and not (negative and load8(at, 0) == _ZERO):
        store64(facts, WHOLE_DIGITS, max(whole, load64(facts, WHOLE_DIGITS)))
        return _WHOLE_NUMBER
    fraction = exponent = 0
    if cursor < end and load8(cursor, 0) == _POINT:
        fraction = _skip_digits(cursor + 1, end) - cursor - 1
        if not fraction:
            return 0
        cursor += 1 + fraction
    if not whole + fraction:
        return 0
    readings = DECIMAL | THOUSANDS * (fraction == 3 and 0 < whole <= 3 and load8(at, 0) != _ZERO)
    if cursor < end:
        if load8(cursor, 0) | _LOWER_CASE != _E or end - cursor < 2:
            return 0
        sign = load8(cursor, 1)
        signed = sign == _MINUS or sign == _PLUS
        count = end - cursor - 1 - signed
        exponent = _digits(end - count, count) if 0 < count <= 3 else -1
        # Without a point or a sign, 12e345 is as likely a hexadecimal id.
        if exponent < 0 or not (signed or fraction or is_number):
            return 0
        exponent, readings = -exponent if sign == _MINUS else exponent, 0
    if fraction or cursor < end or whole <= 15:
        store64(facts, HAS_FRACTION, 1)
    elif whole < 19 or (whole == 19 and _fits_int64(at, negative)):
        readings |= INTEGER
    store64(facts, WHOLE_DIGITS, max(whole, load64(facts, WHOLE_DIGITS)))
    store64(facts, FRACTION_DIGITS, max(fraction, load64(facts, FRACTION_DIGITS)))
    if (whole + fraction <= 15 and abs(exponent) < 290) or _survives_as_double(at, cursor, exponent - fraction):
        readings |= DOUBLE
    return readings


@inline
def _fits_int64(at: int, negative: bool) -> bool:
    head = _digits(at, 18)
    return head < 922337203685477580 or (head == 922337203685477580 and _digits(at + 18, 1) <= 7 + negative)


@helper
def _time_readings(at: int, end: int, facts: int) -> int:
    """Return the readings of an ISO 8601 date or timestamp. One with an offset other than UTC's stays text."""
    if end - at < 10 or load8(at, 4) != _MINUS or load8(at, 7) != _MINUS:
        return 0
    year, month, day = _digits(at, 4), _digits(at + 5, 2), _digits(at + 8, 2)
    if year < 1 or not 1 <= month <= 12 or not 1 <= day <= _MONTH_DAYS[month]:
        return 0
    if month == 2 and day == 29 and (year % 4 or (year % 100 == 0 and year % 400)):
        return 0
    if end - at == 10:
        return DATE
    if end - at < 19 or (load8(at, 10) != _T and load8(at, 10) != _SPACE):
        return 0
    for offset in range(11, 19, 3):
        if not 0 <= _digits(at + offset, 2) < (24 if offset == 11 else 60):
            return 0
    if load8(at, 13) != _COLON or load8(at, 16) != _COLON:
        return 0
    at += 19
    if at < end and load8(at, 0) == _POINT:
        fraction = _skip_digits(at + 1, end) - at - 1
        if not 0 < fraction <= 9:
            return 0
        store64(facts, FRACTION_DIGITS, max(fraction, load64(facts, FRACTION_DIGITS)))
        at += 1 + fraction
    if not 1678 <= year <= 2261:
        store64(facts, WHOLE_DIGITS, 1)  # too far off to count in nanoseconds
    if at == end:
        return TIMESTAMP
    if end - at == 4 and load32(at, 0) == _UTC:  # as BigQuery writes
        return UTC_TIMESTAMP
    if end - at == 3 and load8(at, 0) == _PLUS:  # as PostgreSQL does
        return UTC_TIMESTAMP if _digits(at + 1, 2) == 0 else 0
    if end - at == 6 and load8(at, 0) == _PLUS and load8(at, 3) == _COLON:
        return UTC_TIMESTAMP if _digits(at + 1, 2) == 0 and _digits(at + 4, 2) == 0 else 0
    return UTC_TIMESTAMP if end - at == 1 and load8(at, 0) == _Z else 0


@helper
def _other_readings(at: int, end: int, facts: int) -> int:
    if end - at > 5:
        return _time_readings(at, end, facts)
    word = (end - at) << 56
    for index in range(end - at):
        word |= load8(at, index) << (8 * index)
    for index in range(len(_NULLS)):
        if word == _NULLS[index]:
            store64(facts, HAS_NULL_WORD, 1)
            return ANY
    for index in range(len(_BOOLS)):
        if word == _BOOLS[index]:
            return BOOL
    for index in range(len(_NOT_FINITE)):
        if word == _NOT_FINITE[index]:
            store64(facts, HAS_FRACTION, 1)
            return DOUBLE
    return 0


@kernel
def classify(
    offsets: int, are_wide: int, data: int, valid: int, first: int, count: int, facts: int, are_numbers: int
) -> None:
    """Add a string array's cells to a column's facts. `are_numbers` says that they were numbers in JSON."""
    readings, digits = load64(facts, READINGS), read_plain(offsets, are_wide, data, valid, first, count, 0)
    if 0 < digits <= _EXACT_DIGITS:
        store64(facts, READINGS, readings & _WHOLE_NUMBER)
        store64(facts, HAS_VALUE, 1)
        store64(facts, WHOLE_DIGITS, max(digits, load64(facts, WHOLE_DIGITS)))
        return
    for index in range(first, first + count):
        if not readings:
            break
        if valid and not (load8(valid, index >> 3) >> (index & 7)) & 1:
            continue
        at, end = data + offset_at(offsets, are_wide, index), data + offset_at(offsets, are_wide, index + 1)
        while at < end and load8(at, 0) == _SPACE:
            at += 1
        while at < end and load8(end, -1) == _SPACE:
            end -= 1
        allowed = _number_readings(at, end, facts, are_numbers) if at < end else 0
        if not allowed:
            allowed = _other_readings(at, end, facts)
        if allowed != ANY:
            store64(facts, HAS_VALUE, 1)
        readings &= allowed
    store64(facts, READINGS, readings)
