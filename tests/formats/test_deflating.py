"""Blocks that are deflated apart."""

import random
import zlib

import numpy as np
import pyarrow as pa
import pytest

from shardmill.formats.compression import deflate, inflate


@pytest.mark.parametrize("size", [0, 1, 2, 3, 300, 70_000])
def test_zlib_reads_blocks_one_after_another(size):
    raw = bytes(random.Random(size).choices(b"\0\0ab", k=size))
    block = deflate(pa.py_buffer(raw))
    assert inflate(pa.py_buffer(block)) == raw
    assert zlib.decompressobj(-15).decompress(block * 3) == raw * 3


def test_a_block_deflates_alike_wherever_the_compressor_lies_in_memory():
    raw, found, ballast = pa.py_buffer(b"abcdefgh12345678" * 3 + b"cdefghXXabcdYY" * 30), set(), []
    for index in range(50_000):
        ballast.append(np.empty(20_000 + index % 97 * 16, np.uint8))
        found.add(deflate(raw))
    assert len(found) == 1
