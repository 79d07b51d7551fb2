"""CRC32C, as TFRecord masks it."""

import numpy as np
from numpy.typing import NDArray

from shardmill.kernels import optional
from shardmill.kernels.compiler import helper, inline
from shardmill.kernels.memory import AHEAD, copy, fence, load64, out_of_line, prefetch, short_loop, stream64

_POLYNOMIAL = 0x82F63B78
_ALL_ONES = 0xFFFFFFFF
_STEP = 32  # a word for each of four lanes
_LONGEST_LANE = 512
_EVERY_FOURTH_BIT = 0x1111111111111111


def _byte_table() -> NDArray[np.int64]:
    states = np.arange(256)
    for _ in range(8):
        states = (states >> 1) ^ (_POLYNOMIAL * (states & 1))
    return states


def _over_zeros(state: int, size: int) -> NDArray[np.uint32]:
    """Return what a CRC state becomes after each count of zero bytes below `size`."""
    table, states = _byte_table().tolist(), [state]
    while len(states) < size:
        states.append((states[-1] >> 8) ^ table[states[-1] & 255])
    return np.array(states, np.uint32)


def _word_table() -> NDArray[np.uint32]:
    """Tabulate what each value of each of a word's eight bytes contributes to the state after the word."""
    rows = [_byte_table()]
    while len(rows) < 8:
        rows.append((rows[-1] >> 8) ^ rows[0][rows[-1] & 255])
    return np.concatenate(rows[::-1]).astype(np.uint32)


_BY_BYTE = _word_table()
_FIRST_STATES = _over_zeros(_ALL_ONES, _STEP)
# Multiplied by entry n and then taken as a word, a state has passed n + 1 words of zeros.
_FACTORS = _over_zeros(1, 4 * _LONGEST_LANE)[::8].copy()


@optional.instead(optional.crc32c)
def _add_word(crc: int, word: int) -> int:
    result = 0
    for byte in range(8):
        result ^= _BY_BYTE[256 * byte + (((crc ^ word) >> (8 * byte)) & 255)]
    return result


@optional.instead(optional.carryless_multiply)
def _carryless(left: int, right: int) -> int:
    """Multiply 32-bit values without carries. Only every fourth bit is set, so no carry reaches a kept bit."""
    product = 0
    for place in range(4):
        part = 0
        for shift in range(4):
            part ^= (left & _EVERY_FOURTH_BIT << shift) * (right & _EVERY_FOURTH_BIT << ((place - shift) & 3))
        product |= part & _EVERY_FOURTH_BIT << place
    return product


@inline
def _moved(crc: int, size: int) -> int:
    return _carryless(crc, int(np.int64(_FACTORS[((size >> 3) - 1) & (len(_FACTORS) - 1)])))


@inline
def _masked(state: int) -> int:
    crc = state ^ _ALL_ONES
    return (((crc >> 15) | ((crc << 17) & _ALL_ONES)) + 0xA282EAD8) & _ALL_ONES


@inline
def length_crc(length: int) -> int:
    return _masked(_add_word(_ALL_ONES, length))


@helper
def payload_crc(start: int, stop: int) -> int:
    """Return a payload's masked CRC. It reads up to eight bytes before `start`, where a record has its header."""
    out_of_line()
    return _crc(start, stop, 0, 0, 0)


@helper
def crc_while_copying(start: int, stop: int, target: int, source: int, size: int) -> int:
    """Also copy 64 bytes or more of the payload, so that the waits for reading and for writing overlap."""
    out_of_line()
    head = -target & 63
    lines = (size - head) & ~63
    crc = _crc(start, stop, target + head, source + head, lines)
    fence()
    copy(target, source, head)
    copy(target + head + lines, source + head + lines, size - head - lines)
    return crc


@inline
def _crc(start: int, stop: int, target: int, source: int, size: int) -> int:
    # Zeros leave a zero state alone, so the odd bytes go first, padded to a step: no branch depends on their count.
    odd, crc = (stop - start) & (_STEP - 1), 0
    for word in range(_STEP // 8):
        padding = min(max(_STEP - odd - 8 * word, 0), 8)
        loaded = load64(start + max(odd - _STEP + 8 * word, -8), 0)
        crc = _add_word(crc, loaded & (-1 << 4 * padding << 4 * padding))
    crc ^= int(np.int64(_FIRST_STATES[odd]))
    start += odd
    # Lanes that start from zero wait for nothing, which hides the instruction's latency.
    while start < stop:
        lane = min((stop - start) >> 2, _LONGEST_LANE)
        first = second = third = fourth = 0
        for word in range(lane >> 3):
            short_loop()
            prefetch(start + AHEAD + _STEP * word)
            first = _add_word(first, load64(start, word))
            second = _add_word(second, load64(start + lane, word))
            third = _add_word(third, load64(start + 2 * lane, word))
            fourth = _add_word(fourth, load64(start + 3 * lane, word))
        moved = _moved(crc, 4 * lane) ^ _moved(first, 3 * lane) ^ _moved(second, 2 * lane) ^ _moved(third, lane)
        crc = _add_word(0, moved) ^ fourth
        start += 4 * lane
        while size and source + 64 <= start:
            stream64(target, source)
            target, source, size = target + 64, source + 64, size - 64
    return _masked(crc)
