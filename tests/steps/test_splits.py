import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from oracles import payloads_in, shards
from shardmill.arrays import hashing
from shardmill.errors import DataError, SchemaError, StorageError, UsageError

SHARES = "train=0.8,test=0.2"


def column(path, name="id", **options):
    return shardmill.read(path, **options).read_all()[name].to_pylist()


def in_splits(path, name="id"):
    splits = json.loads((path / "_manifest.json").read_text())["splits"]
    return {split: column(path / split, name) for split in splits if (path / split).exists()}


def is_training(tf, keys):
    """The hash as the docs give it."""
    return (tf.strings.to_hash_bucket_fast(keys, 1_000_000).numpy() < 800_000).tolist()


def test_the_fingerprint_is_tensorflows_at_every_length(tf):
    rng = np.random.default_rng(0)
    strings = [rng.bytes(size) for size in [*range(300), 1023, 1024, 1025, 70_000] for _ in range(3)]
    expected = tf.fingerprint(tf.constant(strings)).numpy().view("<u8").ravel()
    assert hashing.of_strings(pa.array(strings)).tolist() == expected.tolist()


@pytest.mark.parametrize("other_steps", [{}, {"sample": 1}], ids=["after encoding", "before"])
def test_without_a_key_the_record_is_hashed(tf, tmp_path, other_steps):
    table = pa.table({"id": range(20_000), "x": np.arange(20_000) / 7})
    shardmill.write(table, tmp_path / "whole")
    shardmill.write(table, out := tmp_path / "out", split=SHARES, shard_size="100kB-200kB", **other_steps)
    training = is_training(tf, payloads_in(tmp_path / "whole"))
    assert in_splits(out) == {
        "train": np.flatnonzero(training).tolist(),
        "test": np.flatnonzero(np.logical_not(training)).tolist(),
    }
    assert 0.79 < np.mean(training) < 0.81
    assert all(100_000 <= shard.stat().st_size <= 200_000 for shard in shards(out))
    assert [shards(out / split)[0].name[:10] for split in ("train", "test")] == ["part-00000"] * 2


@pytest.mark.parametrize(
    "type_",
    [pa.int16(), pa.uint64(), pa.float64(), pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())],
    ids=str,
)
def test_a_key_has_one_split_whatever_its_type(tf, tmp_path, type_):
    users = np.random.default_rng(0).integers(0, 500, 3000)
    keys = pa.array(users).cast(pa.string() if pa.types.is_dictionary(type_) else type_).cast(type_)
    shardmill.write({"id": users, "user": keys}, tmp_path, split=SHARES, split_by="user")
    training = np.array(is_training(tf, list(map(str, users))))
    assert in_splits(tmp_path) == {"train": users[training].tolist(), "test": users[~training].tolist()}


def test_a_key_of_several_columns_with_nulls(tf, tmp_path):
    rows = [{"id": n, "a": n % 40 or None, "b": "xyz"[n % 3]} for n in range(1000)]
    shardmill.write(rows, tmp_path, split=SHARES, split_by="a,b")
    training = is_training(tf, [f"{row['a'] or chr(0)}\x1f{row['b']}" for row in rows])
    assert in_splits(tmp_path)["train"] == np.flatnonzero(training).tolist()


def test_no_key_leaks_as_data_is_appended(tmp_path, saved):
    options = {"split": SHARES, "split_by": "user", "mode": "append"}
    shardmill.write({"user": pa.array(range(100), pa.int8())}, out := tmp_path / "out", **options)
    shardmill.write({"user": range(50, 400)}, out, **options)
    shardmill.convert(saved("more.csv", "user\n" + "\n".join(map(str, range(300)))), out, **options)
    found = in_splits(out, "user")
    assert (len(found["train"] + found["test"]), set(found["train"]) & set(found["test"])) == (750, set())
    for other in {"split": "train=0.5,test=0.5"}, {"split_by": "user,other"}:
        with pytest.raises(StorageError, match="it has `split"):
            shardmill.write({"user": [1]}, out, **options | other)


def test_a_column_names_the_splits_and_the_schema_may_leave_it_out(tmp_path, saved, cli):
    source = saved("in.csv", "id,set,other\n1,TRAIN,a\n2,dev,b\n3,TRAIN,c\n")
    schema = saved("s.yaml", "features: {id: int8}")
    status, text, _ = cli("convert", source, out := tmp_path / "out", "--split-column=set", f"--schema={schema}")
    assert (status, in_splits(out), shardmill.read(out).schema.names) == (0, {"TRAIN": [1, 3], "dev": [2]}, ["id"])
    assert f"For trainers, dev (1 row): {out}/dev/part-*.tfrecord" in text
    assert "leaves out 2 column(s)" in text
    assert column(out, input_split="dev") == column(out / "dev/part-*") == [2]
    with pytest.raises(SchemaError, match="Did you mean 'set'"):
        shardmill.convert(source, tmp_path / "no", split_column="sett", schema=schema)


@pytest.mark.parametrize("name", ["../up", "a/b", '""', "", "_shardmill", "a=b"])
def test_a_value_that_cannot_name_a_split(tmp_path, saved, name):
    with pytest.raises(DataError, match=r"in.csv, line 3, column 'set': .* cannot name a split"):
        shardmill.convert(saved("in.csv", f"id,set\n1,train\n2,{name}\n"), tmp_path / "out", split_column="set")
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_a_column_of_ids_is_no_column_of_splits(tmp_path):
    with pytest.raises(DataError, match="over 100 splits"):
        shardmill.write({"id": range(101)}, tmp_path, split_column="id")


@pytest.mark.parametrize(
    "options", [{"compression": "gzip"}, {"to": "parquet"}, {"to": "csv"}, {"shuffle": True}], ids=str
)
def test_converting_a_dataset_keeps_its_splits(tmp_path, options):
    shardmill.write({"id": range(500)}, first := tmp_path / "first", split=SHARES)
    shardmill.convert(first, tmp_path / "second", **options)
    assert {name: sorted(ids) for name, ids in in_splits(tmp_path / "second").items()} == in_splits(first)


def test_a_splits_folder_is_held_to_the_manifest(tmp_path):
    shardmill.write({"id": range(500), "x": [0.1 + 0.2] * 500}, tmp_path, split=SHARES, num_shards=2)
    assert set(column(tmp_path / "test", "x")) == {0.1 + 0.2}
    shards(tmp_path / "test")[1].unlink()
    with pytest.raises(DataError, match="missing"):
        column(tmp_path / "test")


def test_another_tools_manifest_above_an_input_is_no_concern(saved):
    saved("_manifest.json", "[]")
    assert column(saved("raw/a.csv", "id\n1\n").parent) == [1]


def test_splits_hold_partitions_and_can_be_overwritten(tmp_path):
    table = pa.table({"id": range(300), "day": [n % 3 for n in range(300)]})
    for mode in "error", "overwrite":
        shardmill.write(table, tmp_path, split=SHARES, partition_by="day", mode=mode)
    folders = {str(shard.parent.relative_to(tmp_path)) for shard in shards(tmp_path)}
    assert folders == {f"{split}/day={day}" for split in ("train", "test") for day in range(3)}
    assert set(column(tmp_path / "test/day=1", "day")) == {1}
    assert sorted(column(tmp_path)) == list(range(300))


def test_overwriting_a_partition_replaces_it_in_every_split(tmp_path):
    options = {"split_column": "set", "partition_by": "day", "mode": "overwrite-partitions"}
    shardmill.write({"id": [1, 2, 3], "day": [1, 1, 2], "set": ["train", "test", "test"]}, tmp_path, **options)
    shardmill.write({"id": [4], "day": [1], "set": ["train"]}, tmp_path, **options)
    assert in_splits(tmp_path) == {"train": [4], "test": [3]}


def test_an_empty_input_has_its_splits(tmp_path):
    pq.write_table(pa.table({"id": pa.array([], pa.int64())}), source := tmp_path / "in.parquet")
    manifest = shardmill.convert(source, tmp_path / "out", split=SHARES, shuffle=True)
    assert (manifest.splits, column(tmp_path / "out")) == (("train", "test"), [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "train=0.8,test=0.3"}, "add up to 1.1"),
        ({"split": "train=80,test=20"}, "less than or equal to 1"),
        ({"split": "a=0.5,a=0.5"}, "twice"),
        ({"split": "../a=1"}, "cannot name a split"),
        ({"split_by": "id"}, "needs `split`"),
        ({"split": SHARES, "split_column": "id"}, "Leave out `split`"),
        ({"split": SHARES, "single_file": True}, "one file"),
        ({"index": True, "compression": "gzip"}, "compressed shard has no offsets"),
        ({"shuffle": True, "to": "csv"}, "for TFRecord output"),
    ],
)
def test_options_that_cannot_work_are_refused_before_any_reading(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        shardmill.convert(tmp_path / "absent.csv", tmp_path / "out", **options)
