"""A job removes only what is provably a dataset's own, and never what it reads."""

import datetime
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill.errors import ShardmillError


def tree(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def column(path, name):
    return shardmill.read(path).read_all()[name].to_pylist()


@pytest.fixture
def refused(cli, tmp_path):
    def run(cause, *arguments):
        before = tree(tmp_path)
        status, _, message = cli("convert", *arguments)
        assert status in (1, 2)
        assert cause in message
        assert tree(tmp_path) == before

    return run


@pytest.mark.parametrize("pattern", ["k/*.csv", "k"])
def test_an_output_that_the_input_names_is_not_dropped(refused, saved, tmp_path, pattern):
    saved("k/a.csv", "id\n1\n")
    refused("b.csv", tmp_path / pattern, saved("k/b.csv", "id\n2\n"), "--mode", "overwrite")


@pytest.mark.parametrize("mode", ["overwrite", "append"])
def test_a_dataset_inside_the_input_is_not_dropped(refused, tmp_path, mode):
    for name in "all", "new":
        shardmill.write({"id": [1]}, tmp_path / "P" / name)
    refused("all", tmp_path / "P", tmp_path / "P/all", "--mode", mode)


def test_shards_beside_an_input_of_another_format_can_be_written_again(saved, tmp_path):
    saved("raw/a.csv", "id\n1\n")
    for _ in range(2):
        shardmill.convert(tmp_path / "raw", tmp_path / "raw/shards", mode="overwrite")
    assert column(tmp_path / "raw/shards", "id") == [1]


@pytest.mark.parametrize("name", ["model-00001-of-00002.safetensors", "train-00000-of-00001.parquet", "part-00000"])
def test_files_that_are_only_named_like_shards_stay(refused, saved, tmp_path, name):
    pq.write_table(pa.table({"id": [1]}), saved(f"out/{name}", ""))
    refused(name, saved("a.csv", "id\n1\n"), tmp_path / "out", "--mode", "overwrite")


def test_a_file_that_the_manifest_does_not_list_stays(refused, saved, tmp_path):
    shardmill.write({"id": [1]}, tmp_path / "out")
    shardmill.write({"id": [2]}, tmp_path / "kept.tfrecord")
    (tmp_path / "kept.tfrecord").rename(tmp_path / "out/train-00000-of-00001.tfrecord")
    refused("train-00000", saved("a.csv", "id\n1\n"), tmp_path / "out", "--mode", "overwrite")


@pytest.mark.parametrize("inside", ["d/y=1", "d/y=1/m=2", "d/y=1/m=2/deeper/still", "d/y=1/m=2/x.csv", "link/m=2"])
@pytest.mark.parametrize("mode", ["error", "overwrite"])
def test_an_output_inside_a_dataset_is_refused(refused, saved, tmp_path, inside, mode):
    shardmill.write({"y": [1], "m": [2], "id": [3]}, tmp_path / "d", partition_by="y,m")
    (tmp_path / "link").symlink_to(tmp_path / "d/y=1")
    refused("", saved("b.csv", "id\n4\n"), tmp_path / inside, "--mode", mode)
    assert column(tmp_path / "d", "id") == [3]


def test_an_overwrite_without_partitions_does_not_drop_them(refused, saved, tmp_path):
    shardmill.write({"day": [1, 2]}, tmp_path / "d", partition_by="day")
    source = saved("b.csv", "day\n3\n")
    refused("would drop partitions", source, tmp_path / "d", "--mode", "overwrite")
    shardmill.convert(source, tmp_path / "d", mode="overwrite", drop_other_partitions=True)
    assert column(tmp_path / "d", "day") == [3]


@pytest.mark.parametrize("mode", ["error", "overwrite"])
@pytest.mark.parametrize("name", ["pipe.csv", "link.csv"])
def test_a_fifo_is_written_through(saved, tmp_path, name, mode):
    os.mkfifo(pipe := tmp_path / "pipe.csv")
    (tmp_path / "link.csv").symlink_to(pipe)
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_text)
        shardmill.convert(saved("a.jsonl", '{"id": 1}\n'), tmp_path / name, mode=mode)
    assert received.result().replace('"', "") == "id\n1\n"
    assert stat.S_ISFIFO(pipe.stat().st_mode)
    assert {path.name for path in tmp_path.iterdir()} == {"pipe.csv", "link.csv", "a.jsonl"}


def test_partitions_of_ids_are_not_replaced(tmp_path):
    shardmill.write({"c": ["a"]}, tmp_path / "d", partition_by="c", vocabulary="c")
    with pytest.raises(ShardmillError, match="share an id"):
        shardmill.write({"c": ["b"]}, tmp_path / "d", mode="overwrite-partitions")


DAY = datetime.datetime(2024, 3, 1)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (pa.array([DAY], pa.timestamp("ns")), pa.array([DAY], pa.timestamp("us"))),
        (pa.array([Decimal("1.50")]), pa.array([Decimal("1.5")])),
        (pa.array([1], pa.int8()), pa.array([1])),
    ],
)
def test_one_value_has_one_folder(tmp_path, old, new):
    shardmill.write({"key": old, "id": [1]}, tmp_path / "d", partition_by="key")
    shardmill.write({"key": new, "id": [2]}, tmp_path / "d", mode="overwrite-partitions")
    assert column(tmp_path / "d", "id") == [2]
    assert len(list((tmp_path / "d").glob("key=*"))) == 1


def test_a_finer_decimal_never_gets_a_second_folder(tmp_path):
    shardmill.write({"key": [Decimal("1.5")], "id": [1]}, tmp_path / "d", partition_by="key")
    with pytest.raises(ShardmillError, match="the dataset has it as"):
        shardmill.write({"key": [Decimal("1.50")], "id": [2]}, tmp_path / "d", mode="overwrite-partitions")
    assert column(tmp_path / "d", "id") == [1]


def test_our_shards_are_not_adopted_as_a_strangers(refused, saved, tmp_path):
    source = saved("a.csv", "x\n0.1\n")
    shardmill.convert(source, tmp_path / "p/day=1")
    refused("day=1", source, tmp_path / "p", "--mode", "append")
    shardmill.convert(source, tmp_path / "q", manifest=tmp_path / "q.json")
    refused("--manifest", source, tmp_path / "q", "--mode", "append")


def test_split_datasets_are_replaced(saved, tmp_path):
    source, out = saved("a.csv", "id\n" + "\n".join(map(str, range(50)))), tmp_path / "out"
    for damage in None, None, "":
        if damage is not None:
            (out / "_manifest.json").write_text(damage)
        shardmill.convert(source, out, split="train=0.5,test=0.5", index=True, mode="overwrite")
        assert sorted(column(out, "id")) == list(range(50))
