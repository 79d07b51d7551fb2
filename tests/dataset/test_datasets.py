"""Shards, manifests and commits."""

import gzip
import json
import pickle
import zlib

import crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from oracles import assert_same, feature_lists_of, features_of, payloads_in, shards
from shardmill import DataError, StorageError
from shardmill.dataset import packing
from shardmill.job.source import open_source
from shardmill.job.spec import ReadSpec

RANGE = {"shard_size": "100kB-200kB"}


def blobs(sizes):
    rng = np.random.default_rng(0)
    return pa.table({"id": np.arange(len(sizes)), "blob": [rng.bytes(size // 2) + bytes(size // 2) for size in sizes]})


def ids_in(path):
    return shardmill.read(path).read_all()["id"].to_pylist()


def tree(path):
    return {str(each.relative_to(path)): each.is_file() and each.read_bytes() for each in path.rglob("*")}


@pytest.fixture(scope="module", params=["one row group", "thousands of tiny files", "skewed rows"])
def uneven_input(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("in")
    table = blobs([20] * 9000 + [30_000] * 60 + [400] * 2000 if request.param == "skewed rows" else [200] * 10_000)
    step = 5 if request.param == "thousands of tiny files" else len(table)
    for start in range(0, len(table), step):
        pq.write_table(
            table.slice(start, step),
            folder / f"{start}.parquet",
            row_group_size=3000 if request.param == "skewed rows" else None,
        )
    return folder, table


@pytest.mark.parametrize("compression", ["none", "gzip", "zlib"])
def test_every_shard_is_in_range_and_in_order(uneven_input, tmp_path, compression):
    folder, table = uneven_input
    shardmill.convert(folder, tmp_path / "out", compression=compression, **RANGE)
    sizes = [shard.stat().st_size for shard in shards(tmp_path / "out")]
    assert len(sizes) > 4
    assert min(sizes) >= 100_000
    assert max(sizes) <= 200_000
    assert [features_of(payload)["id"][0] for payload in payloads_in(tmp_path / "out")] == table["id"].to_pylist()


def test_shards_are_sized_by_output_and_not_by_input(tmp_path):
    pq.write_table(
        pa.table({f"a rather long name {index}": [1] * 300 for index in range(100)}), tmp_path / "in.parquet"
    )
    assert all(
        100_000 <= shard.bytes <= 200_000
        for shard in shardmill.convert(tmp_path / "in.parquet", tmp_path / "out", **RANGE).shards
    )


def test_only_a_record_over_the_maximum_exceeds_it(tmp_path):
    manifest = shardmill.write(blobs([1000] * 150 + [500_000] + [1000] * 150), tmp_path / "out", **RANGE)
    assert [shard.records for shard in manifest.shards] == [150, 1, 150]


@pytest.mark.parametrize(
    ("compression", "suffix", "bits"), [("gzip", ".tfrecord.gz", 31), ("zlib", ".tfrecord.deflate", 15)]
)
def test_a_compressed_shard_is_one_stream(tmp_path, compression, suffix, bits):
    shardmill.write(blobs([500] * 9000), tmp_path / "out", compression=compression, num_shards=7)
    for shard in shards(tmp_path / "out"):
        stream = zlib.decompressobj(bits)
        assert stream.decompress(shard.read_bytes())
        assert (shard.name.endswith(suffix), stream.eof, stream.unused_data) == (True, True, b"")


@pytest.mark.parametrize(("rows", "count", "expected"), [(7, 2, [4, 3]), (2, 3, [1, 1, 0]), (0, 1, [0])])
def test_the_manifest_describes_each_shard(tmp_path, rows, count, expected):
    shardmill.write({"id": np.arange(rows)}, out := tmp_path / "out", num_shards=count)
    manifest = json.loads((out / "_manifest.json").read_text())
    (run,) = manifest["runs"]
    names = [f"part-{index:05}-{run}.tfrecord" for index in range(count)]
    contents = [(out / name).read_bytes() for name in names]
    assert set(tree(out)) == {*names, "_manifest.json", "_SUCCESS"}
    assert (manifest["format_version"], manifest["records"], manifest["schema"]["features"]) == (
        1,
        rows,
        {"id": "int64"},
    )
    assert manifest["shards"] == [
        {"path": name, "records": records, "bytes": len(data), "crc32c": crc32c.crc32c(data)}
        for name, records, data in zip(names, expected, contents, strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "options"), [("a.tfrecord", {}), ("a.tfrecord.gz", {}), ("train", {"single_file": True})]
)
def test_a_single_file_keeps_its_manifest_beside_it(tmp_path, name, options):
    table = pa.table({"small": pa.array([1, 2], pa.int8())})
    shardmill.write(table, tmp_path / name, **options)
    assert len(tree(tmp_path)) == 2
    assert not list(tmp_path.glob("*.tfrecord*json"))
    assert (tmp_path / name).read_bytes().startswith(b"\x1f\x8b") == name.endswith(".gz")
    assert_same(shardmill.read(tmp_path / name).read_all(), table)


@pytest.mark.parametrize("name", ["out", "out.tfrecord", "out.csv", "out.parquet"])
def test_the_modes(tmp_path, name):
    shardmill.write({"id": [1]}, tmp_path / name)
    before = tree(tmp_path)
    with pytest.raises(StorageError, match=r"already exists.*mode=.overwrite"):
        shardmill.write({"id": [2]}, tmp_path / name)
    with pytest.raises(DataError):
        shardmill.write({"id": [2.5]}, tmp_path / name, mode="overwrite", schema={"features": {"id": "int64"}})
    with pytest.raises(StorageError, match="own input"):
        shardmill.convert(tmp_path / name, tmp_path / name, mode="overwrite")
    assert tree(tmp_path) == before
    shardmill.write({"id": [3]}, tmp_path / name, mode="overwrite")
    assert (ids_in(tmp_path / name), len(tree(tmp_path))) == ([3], len(before))


def test_overwrite_removes_other_tools_shards_but_nothing_else(saved, tmp_path):
    shardmill.write({"id": [0]}, tmp_path / "old.tfrecord")
    records = (tmp_path / "old.tfrecord").read_bytes()
    saved("out/part-r-00000.gz", gzip.compress(records))
    saved("out/a.tfrecord-00000-of-00002", records)
    for name in ("_SUCCESS", "._SUCCESS.crc", ".part-r-00000.gz.crc"):
        saved(f"out/{name}", "old")
    for name in ("notes.txt", "part-00001", "valid.tfrecord", "2024/part-00000-a.tfrecord"):
        precious = saved(f"out/{name}", "precious")
        with pytest.raises(StorageError, match=f"also holds '{name}'"):
            shardmill.write({"id": [1]}, tmp_path / "out", mode="overwrite")
        precious.unlink()
    (tmp_path / "out/2024").rmdir()
    shardmill.write({"id": [1]}, tmp_path / "out", mode="overwrite")
    assert len(tree(tmp_path / "out")) == 3


def test_an_output_inside_the_input_folder_is_not_read(saved, tmp_path):
    saved("in/a.csv", "id\n1\n")
    for _ in range(2):
        shardmill.convert(tmp_path / "in", tmp_path / "in/out", mode="overwrite")
    assert ids_in(tmp_path / "in/out") == [1]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda first, second: first.unlink(), "it is missing"),
        (
            lambda first, second: first.write_bytes(first.read_bytes()[: first.stat().st_size // 2]),
            "bytes, but its manifest says",
        ),
        (lambda first, second: first.write_bytes(second.read_bytes()), "it was altered"),
        (lambda first, second: first.with_name("part-9.tfrecord").touch(), "does not list it"),
        (lambda first, second: first.with_name("_manifest.json").write_text("{"), "manifest is damaged"),
    ],
)
def test_readers_hold_shards_against_the_manifest(cli, tmp_path, harm, message):
    shardmill.write({"id": [1, 2, 3, 4]}, tmp_path / "out", num_shards=2)
    assert cli("verify", tmp_path / "out")[:2] == (0, "Intact: 4 records in 2 files, 124 B.\n")
    harm(*shards(tmp_path / "out"))
    with pytest.raises(DataError, match=message):
        ids_in(tmp_path / "out")
    status, _, log = cli("verify", tmp_path / "out")
    assert (status, message in log) == (1, True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"path": "', '"path": "../', "outside the dataset"), ('"format_version": 1', '"format_version": 2', "Upgrade")],
)
def test_a_manifest_is_not_trusted(tmp_path, old, new, message):
    shardmill.write({"id": [1]}, tmp_path / "out")
    manifest = tmp_path / "out/_manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(DataError, match=message):
        ids_in(tmp_path / "out")


def test_globs_lists_and_parents_of_datasets(tmp_path):
    shardmill.write({"id": pa.array([1, 2], pa.int8())}, tmp_path / "days/9", num_shards=2)
    shardmill.write({"id": [2**40], "new": [0.1]}, tmp_path / "days/10")
    expected = {"id": [1, 2, 2**40], "new": [None, None, 0.1]}
    for path in ("days", "days/*", "**/part-*"):
        assert shardmill.read(tmp_path / path).read_all().to_pydict() == expected
    assert ids_in([tmp_path / "days/10", tmp_path / "days/9/part-00001-*"]) == [2**40, 2]
    shardmill.convert(tmp_path / "days", tmp_path / "all")
    assert shardmill.read(tmp_path / "all").read_all().to_pydict() == expected


def test_datasets_of_different_layouts_keep_their_values(tmp_path):
    shardmill.write(
        {"x": [[[1]]], "n": [None]},
        tmp_path / "in/a",
        schema={"features": {"x": "list<list<int64>>", "n": {"type": "int8", "fill": 7}}},
    )
    shardmill.write({"x": [[[2]]], "n": [None]}, tmp_path / "in/b", record_type="sequence_example")
    assert shardmill.read(tmp_path / "in").read_all().to_pydict() == {"x": [[[1]], [[2]]], "n": [7, None]}
    shardmill.convert(tmp_path / "in/a", tmp_path / "steps", record_type="sequence_example")
    assert feature_lists_of(*payloads_in(tmp_path / "steps")) == {"x": [[1]]}


@pytest.mark.parametrize("name", ["all.csv", "copy"])
def test_an_output_inside_a_dataset_is_refused(tmp_path, name):
    shardmill.write({"id": [1]}, tmp_path / "out")
    with pytest.raises(StorageError, match="inside this dataset"):
        shardmill.convert(tmp_path / "out", tmp_path / "out" / name)


@pytest.mark.parametrize("compression", ["none", "gzip"])
@pytest.mark.parametrize("rows", [2_300, 3_100, 5_700])
def test_a_stream_of_unknown_length_needs_no_packing(tmp_path, monkeypatch, compression, rows):
    monkeypatch.delattr(packing, "assemble")
    rng = np.random.default_rng(rows)
    table = pa.table({"id": range(rows), "blob": [rng.bytes(80) for _ in range(rows)]})
    stream = pa.RecordBatchReader.from_batches(table.schema, table.to_batches(70))
    shardmill.write(stream, tmp_path / "out", shard_size="100kB-200kB", compression=compression)
    sizes = [shard.stat().st_size for shard in shards(tmp_path / "out")]
    assert len(sizes) > 1
    assert all(100_000 <= size <= 200_000 for size in sizes)
    assert_same(shardmill.read(tmp_path / "out").read_all(), table)


def test_tasks_carry_a_wide_schema_lightly_and_share_it_on_arrival(tmp_path):
    manifest = shardmill.write({f"feature_{index}": [1, 2] for index in range(2000)}, tmp_path / "out", num_shards=2)
    sent = list(map(pickle.dumps, open_source(ReadSpec.of(input=tmp_path / "out")).sections))
    assert max(map(len, sent)) < len(pickle.dumps(manifest.schema)) / 3
    first, second = (pickle.loads(each).stored.schema for each in sent)
    assert first is second
    assert first == manifest.schema
