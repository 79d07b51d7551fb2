"""Reads integers that are spelt in the one plain way, as most are: no padding, no plus and no leading zero."""

from shardmill.kernels.compiler import helper, inline, kernel
from shardmill.kernels.memory import load8, load32, load64, out_of_line, shift_right, store64, wrapping_multiply
from shardmill.kernels.wire import HIGH_BITS

_MINUS, _ZERO = b"-0"
_ZEROS, _ABOVE_NINE = 0x3030303030303030, 0x7676767676767676
_MOST_DIGITS = 18


@inline
def offset_at(offsets: int, are_wide: int, index: int) -> int:
    return load64(offsets, index) if are_wide else load32(offsets, index)


@inline
def _of_word(word: int, count: int) -> tuple[int, int]:
    """The value of a word's first 0 to 8 bytes, and a number that is 0 if they are all digits."""
    digits = (word ^ _ZEROS) << 32 - 4 * count << 32 - 4 * count
    twos = shift_right(wrapping_multiply(digits, 10 << 8 | 1), 8) & 0x00FF00FF00FF00FF
    fours = shift_right(wrapping_multiply(twos, 100 << 16 | 1), 16) & 0x0000FFFF0000FFFF
    wrong = (digits | (digits & ~HIGH_BITS) + _ABOVE_NINE) & HIGH_BITS
    return shift_right(wrapping_multiply(fours, 10_000 << 32 | 1), 32), wrong


@inline
def _of_bytes(at: int, count: int) -> tuple[int, int]:
    value, wrong = 0, int(count > _MOST_DIGITS)
    for index in range(min(count, _MOST_DIGITS)):
        digit = load8(at, index) - _ZERO
        value, wrong = 10 * value + digit, wrong | (digit < 0) | (digit > 9)
    return value, wrong


@helper
def read_plain(offsets: int, are_wide: int, data: int, valid: int, first: int, count: int, values: int) -> int:
    """Return the most digits that a string has, or ~index of one that is not plain. `values` may take the integers."""
    out_of_line()
    most, limit = 0, data + offset_at(offsets, are_wide, first + count)
    for index in range(first, first + count):
        # A null counts as no digits. Nulls and signs come at random, so no branch depends on them.
        is_valid = load8(valid, index >> 3) >> (index & 7) & 1 if valid else 1
        at = data + offset_at(offsets, are_wide, index)
        size = (data + offset_at(offsets, are_wide, index + 1) - at) * is_valid
        if size <= 8 and at + 8 <= limit:
            negative = int(load8(at, 0) == _MINUS) & int(size > 0)
            word = shift_right(load64(at, 0), 8 * negative)
            (value, wrong), lead = _of_word(word, size - negative), word & 255
        else:
            negative = int(size > 0 and load8(at, 0) == _MINUS)
            (value, wrong), lead = _of_bytes(at + negative, size - negative), load8(at, negative) if size > 1 else 0
        if wrong | (size - negative < is_valid) | ((lead == _ZERO) & (size > 1)):
            return ~index
        most = max(most, size - negative)
        if values:
            store64(values, index - first, (value ^ -negative) + negative)
    return most


@kernel
def parse_plain(
    offsets: int, are_wide: int, data: int, valid: int, first: int, count: int, values: int, others: int
) -> int:
    """List the rows that are not plain in `others`, and return how many there are."""
    found, done = 0, 0
    while done < count:
        result = read_plain(offsets, are_wide, data, valid, first + done, count - done, values + 8 * done)
        if result >= 0:
            break
        done = ~result - first + 1
        store64(others, found, done - 1)
        found += 1
    return found
