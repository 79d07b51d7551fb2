"""CRC32C, as TFRecord masks it."""

import numpy as np
from numpy.typing import NDArray

from shardmill.codec.kernels.compiler import helper, inline
from shardmill.codec.kernels.memory import AHEAD, crc_word, load64, out_of_line, prefetch, shift_right

_POLYNOMIAL = 0x82F63B78
_ALL_ONES = 0xFFFFFFFF
_LANE = 128


def _after_zero_bits(states: NDArray[np.int64], bits: int) -> NDArray[np.int64]:
    for _ in range(bits):
        states = (states >> 1) ^ (_POLYNOMIAL * (states & 1))
    return states


def _zero_run_table(size: int) -> NDArray[np.int64]:
    """For each of a state's four bytes: what it becomes after `size` zero bytes."""
    one_byte = _after_zero_bits(np.arange(256), 8)
    states = np.concatenate([np.arange(256) << (8 * byte) for byte in range(4)])
    for _ in range(size):
        states = (states >> 8) ^ one_byte[states & 255]
    return states


_AFTER_4, _AFTER_8, _AFTER_LANE = (_zero_run_table(size).astype(np.uint32) for size in (4, 8, _LANE))


@inline
def _advance(table: NDArray[np.uint32], crc: int) -> int:
    low = table[crc & 255] ^ table[256 + ((crc >> 8) & 255)]
    return int(np.int64(low ^ table[512 + ((crc >> 16) & 255)] ^ table[768 + ((crc >> 24) & 255)]))


@helper
def _word_by_table(crc: int, word: int) -> int:
    return _advance(_AFTER_8, crc ^ word) ^ _advance(_AFTER_4, word >> 32)


@inline
def _word(crc: int, word: int) -> int:
    return crc_word(crc, word, _word_by_table)


@inline
def _masked(state: int) -> int:
    crc = state ^ _ALL_ONES
    return (((crc >> 15) | ((crc << 17) & _ALL_ONES)) + 0xA282EAD8) & _ALL_ONES


@inline
def length_crc(length: int) -> int:
    return _masked(_word(_ALL_ONES, length))


@helper
def payload_crc(start: int, stop: int) -> int:
    """Reads up to seven bytes before `start`, where a record has its header."""
    out_of_line()
    crc = _ALL_ONES
    # Three lanes at once hide the instruction's latency.
    while stop - start >= 3 * _LANE:
        for line in range(0, 3 * _LANE, 64):
            prefetch(start + AHEAD + line)
        second = third = 0
        for word in range(_LANE // 8):
            crc = _word(crc, load64(start, word))
            second = _word(second, load64(start + _LANE, word))
            third = _word(third, load64(start + 2 * _LANE, word))
        crc = _advance(_AFTER_LANE, _advance(_AFTER_LANE, crc) ^ second) ^ third
        start += 3 * _LANE
    while stop - start >= 8:
        crc = _word(crc, load64(start, 0))
        start += 8
    # Leading zeros leave a zero state alone, so the last bytes go in as the top of one word.
    bits = 8 * (stop - start)
    if bits:
        tail = shift_right(load64(stop - 8, 0), 64 - bits) ^ crc
        crc = _word(0, tail << (64 - bits)) ^ (crc >> bits)
    return _masked(crc)
