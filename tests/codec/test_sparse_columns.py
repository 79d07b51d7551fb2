"""Mostly null columns cost their values, and give what they would if every null had its place."""

import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import DataError, Schema
from shardmill.arrays import sparse
from shardmill.arrays.plain import to_plain
from shardmill.codec import Codec

VALUES = [7, -(2**40), 0.1, "é", "", True, [1, 2], [], [0.5, None], {"a": 1, "b": ["x"]}, {"a": None}, [[1], []]]
WIDTH = 20 * len(VALUES)


def objects(count, seed=0):
    chance = random.Random(seed)
    keys = (sorted(chance.sample(range(WIDTH), chance.randrange(5))) for _ in range(count))
    return [{"id": row} | {f"k{key}": VALUES[key % len(VALUES)] for key in own} for row, own in enumerate(keys)]


def saved_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def densely(monkeypatch):
    def call(function, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr("shardmill.codec.routing.FEWEST_COLUMNS", 10**9)
            patch.setattr("shardmill.cells.json_finding.FEWEST_COLUMNS", 10**9)
            return function(*arguments, **options)

    return call


@given(st.lists(st.lists(st.sampled_from([None, None, 1, 2]), min_size=9, max_size=9), min_size=1), st.integers(0, 9))
def test_runs_hold_the_same_values_and_give_them_back(columns, start):
    given = [
        sparse.SparseColumn(pa.array(filter(None, own), pa.int8()), np.flatnonzero([bool(each) for each in own]))
        for own in columns
    ]
    for own, made in zip(columns, sparse.spread(given, 9), strict=True):
        made.validate(full=True)
        assert made.to_pylist() == own
        for runs in (made, pc.run_end_encode(pa.array(own, pa.int8()))):
            values, rows = sparse.SparseColumn.of(runs[start:8])
            found = list(zip(rows.tolist(), values.to_pylist(), strict=True))
            assert found == [(row, each) for row, each in enumerate(own[start:8]) if each]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("options", [{}, {"split": "train=0.5,test=0.5"}, {"partition_by": "k0"}], ids=str)
def test_json_gives_the_same_shards_and_comes_back_the_same(tmp_path, densely, seed, options):
    rows = objects(2000, seed)
    rows[5]["k1"] = None  # so that this key has exceptions to its habit
    source = saved_lines(tmp_path / "in.jsonl", rows)
    ours = shardmill.convert(source, tmp_path / "sparse", **options)
    usual = densely(shardmill.convert, source, tmp_path / "dense", **options)
    assert ours.schema == usual.schema
    assert [each.crc32c for each in ours.shards] == [each.crc32c for each in usual.shards]
    # The quantiles of the ids are a sketch's, which depends on the batches.
    stats = shardmill.stats(tmp_path / "sparse"), densely(shardmill.stats, tmp_path / "sparse")
    assert stats[0]["features"][1:] == stats[1]["features"][1:]
    shardmill.convert(tmp_path / "sparse", tmp_path / "back.jsonl")
    back = map(json.loads, (tmp_path / "back.jsonl").read_text().splitlines())
    assert sorted(back, key=lambda row: row["id"]) == rows


def test_decoded_runs_equal_the_dense_columns_and_encode_to_the_same_records():
    rows = objects(1000)
    table = pa.Table.from_struct_array(pa.array(rows))
    dense = Codec(table.schema)
    records, codec = dense.encode(table), Codec(table.schema, sparse_columns=table.schema.names)
    runs = codec.decode(records)
    assert runs.get_total_buffer_size() < dense.decode(records).get_total_buffer_size() / 4
    assert [to_plain(each).to_pylist() for each in runs.columns] == [each.to_pylist() for each in table.columns]
    assert dense.encode(runs) == records
    assert dense.encode(runs[300:400]) == dense.encode(table[300:400])


def test_a_bad_value_among_rare_keys_names_its_line_and_its_record(tmp_path):
    rows = [{f"k{row % 100}": 1} for row in range(1000)]
    rows[777] = {"k3": 300}
    source = saved_lines(tmp_path / "in.jsonl", rows)
    narrow = Schema.of({f"k{key}": "int8" for key in range(100)})
    with pytest.raises(DataError, match=r"line 778, column 'k3': '300' is not a valid int8"):
        shardmill.convert(source, tmp_path / "out", schema=narrow)
    assert shardmill.convert(source, tmp_path / "sifted", schema=narrow, on_bad_rows="quarantine").records == 999
    table = pa.Table.from_struct_array(pa.array(rows))
    records = Codec(table.schema).encode(table)
    with pytest.raises(DataError, match=r"row 778, column 'k3'"):
        Codec(narrow, sparse_columns=list(narrow.features)).decode(records)
    with pytest.raises(DataError, match=r"row 778, column 'k3'"):
        Codec(narrow).encode(Codec(table.schema, sparse_columns=table.schema.names).decode(records))


def test_no_batch_of_a_job_or_of_stats_has_a_place_for_each_null(tmp_path, monkeypatch):
    source = saved_lines(tmp_path / "in.jsonl", [{f"k{row % 500}": row} for row in range(20_000)])
    sizes, pending, decode = [], Codec._pending, Codec.decode_block

    def noted(batch):
        sizes.append(batch.get_total_buffer_size())
        return batch

    monkeypatch.setattr(Codec, "_pending", lambda codec, batch, row: pending(codec, noted(batch), row))
    monkeypatch.setattr(Codec, "decode_block", lambda *arguments, **options: noted(decode(*arguments, **options)))
    shardmill.convert(source, tmp_path / "out")
    shardmill.stats(tmp_path / "out")
    shardmill.convert(tmp_path / "out", tmp_path / "back.jsonl")
    assert len(sizes) == 3
    assert max(sizes) < 50 * 20_000
