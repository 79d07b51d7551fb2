"""A large value is copied while its record is checked. That changes no value, and lets no damage through."""

import random

import pyarrow as pa
import pytest

import shardmill
from oracles import example, framed
from shardmill import DataError, Schema


def loaded(path, **options):
    return list(shardmill.numpy.load(path, batch_size=16, **options))


@pytest.mark.parametrize("seed", range(3))
def test_values_of_any_size_and_place_arrive_whole(tmp_path, seed):
    chance = random.Random(seed)

    def value():
        return chance.randbytes(chance.choice([0, 5, 16_383, 16_384, chance.randrange(16_000, 150_000)]))

    rows = [{"id": row, "first": value(), "second": value(), "list": [value()]} for row in range(100)]
    shardmill.write(pa.Table.from_pylist(rows), tmp_path / "out")
    for columns in (["id", "first", "second"], ["id", "second"]):
        batches = loaded(tmp_path / "out", shuffle=True, columns=columns)
        for name in columns[1:]:
            found = dict(pair for each in batches for pair in zip(each["id"].tolist(), each[name], strict=True))
            assert found == {row["id"]: row[name] for row in rows}


def test_a_later_entry_of_the_same_key_wins(tmp_path):
    first, second = (random.Random(seed).randbytes(40_000) for seed in range(2))
    payloads = [example({"x": [first]}) + example({"x": [last]}) for last in (second, b"short", first)]
    (tmp_path / "in.tfrecord").write_bytes(framed(*payloads))
    (batch,) = loaded(tmp_path / "in.tfrecord", schema=Schema.of({"x": "binary"}))
    assert list(batch["x"]) == [second, b"short", first]


@pytest.mark.parametrize("place", [14, 17, 25, 40, 20_000, 50_000, -5, -1])
def test_damage_anywhere_is_found(tmp_path, place):
    record = framed(example({"x": [bytes(50_000)]}))
    damaged = bytearray(record)
    damaged[place] ^= 4
    (tmp_path / "in.tfrecord").write_bytes(record * 200 + damaged + record)
    with pytest.raises(DataError, match=r"record 201.*checksum is wrong"):
        loaded(tmp_path / "in.tfrecord", schema=Schema.of({"x": "binary"}))
