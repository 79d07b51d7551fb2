"""The encoder at the edges of its buffer, and of the entries whose lengths all take one byte."""

import pyarrow as pa
import pytest

from oracles import example, framed
from shardmill import Schema
from shardmill.codec import Codec

GUARD = b"\xa5" * 256


@pytest.mark.parametrize("key_size", [1, 30, 31, *range(106, 130)])
def test_entries_on_both_sides_of_a_one_byte_length_are_protobufs(key_size):
    key = "k" * key_size
    for values in ([b"v" * size for size in range(130)], [0, 2**56, 2**63 - 1, -1], [1.5]):
        batch = pa.record_batch({key: pa.array(values, pa.float32() if values == [1.5] else None)})
        assert Codec(batch.schema).encode(batch).to_pybytes() == framed(*(example({key: [each]}) for each in values))


@pytest.mark.parametrize("record", ["example", "sequence_example"])
@pytest.mark.parametrize(
    "row",
    [
        pytest.param({"k": b"v" * 118}, id="the longest short entry"),
        pytest.param({"k" * 109: b""}, id="the latest start of a short entry's value"),
        pytest.param({"k" * 109: -1}, id="the longest number in a short entry"),
        pytest.param({f"k{index}": b"v" * 100 for index in range(5)}, id="short entries in a row"),
        pytest.param({"k": [b"v" * 200, b""]}, id="a 32-byte copy from the very end of an entry"),
        pytest.param({"k": 0.1, "steps": [[b"v" * 200], [b""]]}, id="a marked record with steps"),
        pytest.param({"k": None}, id="no entries"),
    ],
)
def test_nothing_is_written_after_a_buffer_of_any_size(row, record):
    batch = pa.RecordBatch.from_pylist([row] * 3)
    codec = Codec(Schema.from_arrow(batch.schema, record))
    whole, pending = codec.encode(batch).to_pybytes(), codec._pending(batch, 0)
    for size in range(len(whole) + len(GUARD)):
        memory = bytearray(size) + GUARD
        rows, used = pending._fill(pa.py_buffer(memory).slice(0, size), 0, 0, 3)
        assert memory[size:] == GUARD, size
        assert memory[:used] == whole[: rows * len(whole) // 3], size
    assert rows == 3
