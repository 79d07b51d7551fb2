import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import shardmill
from oracles import example, framed, payloads_in, shards
from shardmill.dataset import shuffling

ROWS = 30_000
SORTED = pa.table({"id": range(ROWS), "label": np.arange(ROWS) * 10 // ROWS})
SMALL = "100kB-200kB"


def ids(path):
    return shardmill.read(path).read_all()["id"].to_numpy()


@pytest.fixture(scope="module")
def shuffled(tmp_path_factory):
    shardmill.write(SORTED, path := tmp_path_factory.mktemp("shuffled"), shuffle=True, seed=7, shard_size=SMALL)
    return path


def test_it_is_a_permutation_in_shards_of_the_right_size(shuffled):
    assert shardmill.read(shuffled).read_all().sort_by("id") == SORTED
    assert len(shards(shuffled)) > 5
    assert all(100_000 <= shard.stat().st_size <= 200_000 for shard in shards(shuffled))


def test_sorted_labels_are_mixed_in_every_shard_and_every_batch(shuffled):
    for shard in shards(shuffled):
        labels = ids(shard) * 10 // ROWS
        assert np.abs(np.bincount(labels, minlength=10) / len(labels) - 0.1).max() < 0.03
    order = ids(shuffled)
    assert min(len(set(batch)) for batch in (order * 10 // ROWS).reshape(-1, 100).tolist()) >= 9
    # Neither a row's place nor its neighbour says where it was.
    assert abs(np.corrcoef(order, np.arange(ROWS))[0, 1]) < 0.02
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.02
    assert abs(np.mean(np.diff(order) > 0) - 0.5) < 0.01


@pytest.mark.parametrize(
    "options", [{}, {"compression": "gzip", "shard_size": "20kB-40kB"}, {"num_shards": 3, "workers": 1}], ids=str
)
@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
def test_the_order_depends_only_on_the_seed_and_the_rows(shuffled, tmp_path, name, options):
    (pq.write_table if name.endswith("parquet") else pa.csv.write_csv)(SORTED, tmp_path / name)
    shardmill.convert(tmp_path / name, tmp_path / "out", schema=SORTED.schema, shuffle=True, seed=7, **options)
    assert ids(tmp_path / "out").tolist() == ids(shuffled).tolist()


def test_another_seed_gives_another_order(shuffled, tmp_path):
    shardmill.write(SORTED, tmp_path, shuffle=True, seed=8)
    assert abs(np.corrcoef(ids(tmp_path), ids(shuffled))[0, 1]) < 0.02


def test_data_far_larger_than_memory_is_spread_twice_and_ends_in_the_same_order(shuffled, tmp_path, monkeypatch):
    loads, in_order = [], shuffling.in_order
    monkeypatch.setattr(shuffling, "BUCKET_BITS", 4)
    monkeypatch.setattr(shuffling, "SPILL_BYTES", 30_000)
    monkeypatch.setattr(shuffling, "LOAD_BYTES", 40_000)
    monkeypatch.setattr(shuffling, "in_order", lambda load, size: loads.append(load) or in_order(load, size))
    shardmill.write(SORTED, tmp_path, shuffle=True, seed=7, shard_size=SMALL)
    assert ids(tmp_path).tolist() == ids(shuffled).tolist()
    assert 0 < max(map(shuffling.packing.size_of, loads)) <= 40_000


def test_each_split_and_partition_is_shuffled_by_itself(tmp_path):
    options = {"split": "train=0.5,test=0.5", "partition_by": "label"}
    shardmill.write(SORTED, tmp_path / "plain", **options)
    shardmill.write(SORTED, tmp_path / "out", shuffle=True, **options)
    for folder in "train/label=0", "test/label=9":
        found = ids(tmp_path / "out" / folder).tolist()
        assert found != sorted(found) == ids(tmp_path / "plain" / folder).tolist()


@pytest.mark.parametrize("record_type", [None, "bytes"])
def test_other_tools_records_are_moved_untouched(tmp_path, saved, record_type):
    payloads = [b"x" * n if record_type else example({"n": [n], "none": None}) for n in range(300)]
    sources = [saved("a.tfrecord", framed(*payloads[:100])), saved("b.tfrecord", framed(*payloads[100:]))]
    shardmill.convert(sources, tmp_path / "out", shuffle=True, record_type=record_type)
    assert payloads_in(tmp_path / "out") != payloads
    assert sorted(payloads_in(tmp_path / "out")) == sorted(payloads)


def test_equal_rows_are_mixed_too(tmp_path):
    shardmill.write(SORTED.select(["label"]).rename_columns(["id"]), tmp_path, shuffle=True)
    assert len(set(ids(tmp_path)[:100].tolist())) == 10
