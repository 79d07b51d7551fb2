"""`shardmill.tensorflow.load` gives a trainer the table that was written."""

import gzip
import math
import shutil
import zlib

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import shardmill
from oracles import example, framed, shards
from shardmill import DataError, Schema, SchemaError, UsageError
from shardmill.tensorflow import load

ROWS = 1000
IDS = list(range(ROWS))
COLUMNS = {
    "id": IDS,
    "city": [f"städt {row}" for row in IDS],
    "vector": [[row, -0.5] for row in IDS],
    "tokens": [list(range(1, 1 + row % 4)) for row in IDS],
}
TABLE = pa.table(COLUMNS | {"vector": pa.array(COLUMNS["vector"], pa.list_(pa.float32(), 2))})
EXPECTED = COLUMNS | {"city": [city.encode() for city in COLUMNS["city"]]}


def listed(tensor):
    return tensor.to_list() if isinstance(tensor, tf.RaggedTensor) else np.asarray(tensor).tolist()


def table_of(batches):
    columns = {}
    for batch in batches:
        for name, tensor in batch.items():
            columns.setdefault(name, []).extend(listed(tensor))
    return columns


def ids(path, *arguments, **options):
    return table_of(load(path, *arguments, batch_size=300, columns="id", **options)).get("id", [])


def written(path, columns, features, **settings):
    shardmill.write(pa.table(columns), path / "out", schema=Schema.of(features, **settings))
    return path / "out"


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("dataset") / "out"
    shardmill.write(TABLE, path, num_shards=3)
    return path


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """Three files of unequal length, each compressed in its own way under a name that does not tell."""
    folder = tmp_path_factory.mktemp("foreign")
    for index, (rows, pack) in enumerate([(IDS[:7], gzip.compress), (IDS[7:9], bytes), (IDS[9:20], zlib.compress)]):
        (folder / f"data-{index}").write_bytes(pack(framed(*(example({"id": [row]}) for row in rows))))
    return folder


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    path = tmp_path_factory.mktemp("splits") / "out"
    table = pa.table({"id": IDS[:10], "day": [row // 4 for row in IDS[:10]]})
    table = table.append_column("part", [["train"] * 7 + ["test"] * 3])
    shardmill.write(
        table, path, schema={"features": {"id": "int64", "day": "int64"}}, split_column="part", partition_by="day"
    )
    return path


@pytest.mark.parametrize("compression", ["none", "gzip", "zlib"])
def test_batches_hold_the_table_in_order(tmp_path, compression):
    shardmill.write(TABLE, tmp_path / "out", num_shards=12, compression=compression)
    batches = load(tmp_path / "out", batch_size=64)
    assert (len(batches), table_of(batches)) == (16, EXPECTED)


def test_single_records_can_be_batched_by_the_user(dataset):
    rows = load(dataset, label="id")
    assert len(rows) == ROWS
    ((features, label),) = rows.skip(2).take(1)
    assert (listed(features["tokens"]), listed(features["vector"]), listed(label)) == ([1, 2], [2, -0.5], 2)
    assert listed(next(iter(rows.padded_batch(3)))[0]["tokens"]) == [[0, 0], [1, 0], [1, 2]]


def test_columns_and_labels(dataset):
    features, label = next(iter(load(dataset, batch_size=2, label="id", columns=["id", "city"])))
    assert (list(features), listed(label)) == (["city"], [0, 1])
    features, labels = load(dataset, batch_size=2, label=["id", "city"]).element_spec
    assert (set(features), set(labels)) == ({"vector", "tokens"}, {"id", "city"})


def test_a_struct_is_chosen_by_its_name_and_a_feature_not_by_its_key(tmp_path):
    features = {"at": {"type": "struct<x: int64, y: int64>", "key": "p"}, "atlas": "int64"}
    path = written(tmp_path, {"at": [{"x": 1, "y": 2}], "atlas": [3]}, features)
    assert table_of(load(path, batch_size=1, columns="at")) == {"at/x": [1], "at/y": [2]}


@pytest.mark.parametrize(("padded", "pad"), [(True, 0), ({"tokens": -100}, -100)])
def test_padding(dataset, padded, pad):
    batch = next(iter(load(dataset, batch_size=3, padded=padded)))
    assert batch["tokens"].numpy().tolist() == [[pad, pad], [1, pad], [1, 2]]


def test_a_seed_repeats_a_shuffle_that_mixes_the_shards(dataset):
    twice = ids(dataset, shuffle=True, seed=0, repeat=2)
    first, second = twice[:ROWS], twice[ROWS:]
    assert sorted(first) == sorted(second) == IDS and first != second
    assert twice == ids(dataset, shuffle=True, seed=0, repeat=2)
    assert first != ids(dataset, shuffle=True, seed=1)
    assert np.mean(np.abs(np.diff(first)) == 1) < 0.02
    assert {row * 3 // ROWS for row in ids(dataset, shuffle=10, seed=0)[:30]} == {0, 1, 2}
    assert ids(dataset, shuffle=True) != ids(dataset, shuffle=True)


def test_lengths(dataset):
    whole = load(dataset, batch_size=300, drop_remainder=True, repeat=2, columns="id")
    assert (len(whole), table_of(whole)["id"], whole.element_spec["id"].shape) == (6, IDS[:900] * 2, [300])
    assert load(dataset, batch_size=300, repeat=True).cardinality() == tf.data.INFINITE_CARDINALITY


@pytest.mark.parametrize("workers", [2, 7])
def test_workers_get_equal_shares_of_any_number_of_shards(dataset, workers):
    shares = [ids(dataset, worker_index=index, num_workers=workers) for index in range(workers)]
    assert [row for share in shares for row in share] == IDS
    assert {len(share) for share in shares} <= {ROWS // workers, math.ceil(ROWS / workers)}
    assert sorted(ids(dataset, worker_index=1, num_workers=workers, shuffle=True)) == shares[1]


@pytest.mark.parametrize("workers", [2, 4])
def test_workers_share_files_of_unknown_length(foreign, workers):
    schema = Schema.of({"id": "int64"})
    shares = [ids(foreign, schema=schema, worker_index=index, num_workers=workers) for index in range(workers)]
    assert sorted(row for share in shares for row in share) == IDS[:20] and all(shares)


def test_a_strategy_does_not_share_out_a_share_again(dataset):
    share = load(dataset, batch_size=100, columns="id", worker_index=0, num_workers=2)
    assert share.options().experimental_distribute.auto_shard_policy == tf.data.experimental.AutoShardPolicy.OFF


def test_foreign_files_without_a_schema(foreign):
    assert ids(foreign) == IDS[:20]
    assert load(foreign).cardinality() == tf.data.UNKNOWN_CARDINALITY


def test_splits(splits):
    assert table_of(load(splits, "train", 4)) == {"id": IDS[:7], "day": [0, 0, 0, 0, 1, 1, 1]}
    assert ids(splits, "test") == [7, 8, 9]
    with pytest.raises(UsageError, match="has the splits 'train', 'test'"):
        load(splits)
    with pytest.raises(UsageError, match="Did you mean 'train'"):
        load(splits, "trian")


def test_a_split_is_not_mixed_with_data_that_has_none(splits, dataset):
    with pytest.raises(UsageError, match="belongs to no split"):
        load([splits, dataset], "train")


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_empty_split(tmp_path, shuffle):
    shardmill.write(TABLE[:5], tmp_path / "out", split="train=0.999999,test=0.000001")
    empty = load(tmp_path / "out", "test", 8, shuffle=shuffle)
    assert (len(empty), list(empty), set(empty.element_spec)) == (0, [], set(COLUMNS))


def test_several_datasets_with_their_folders_columns(tmp_path):
    shardmill.write({"id": [0, 1]}, tmp_path / "day=9", compression="gzip")
    shardmill.write({"id": [2], "new": ["x"]}, tmp_path / "day=10")
    expected = {"id": [0, 1, 2], "new": [b"", b"", b"x"], "day": [9, 9, 10]}
    assert table_of(load(tmp_path, batch_size=2)) == table_of(load(tmp_path / "day=*", batch_size=2)) == expected
    assert ids([tmp_path / "day=10", tmp_path / "day=9"]) == [2, 0, 1]


@pytest.mark.parametrize(
    ("first", "second"), [(pa.timestamp("s"), pa.timestamp("ms")), (pa.int64(), pa.float64())], ids=["unit", "kind"]
)
def test_datasets_that_store_a_column_differently_are_refused(tmp_path, first, second):
    for name, type_ in (("a", first), ("b", second)):
        shardmill.write(pa.table({"at": pa.array([1], type_)}), tmp_path / name)
    with pytest.raises(SchemaError, match="column 'at': it is stored as"):
        load(tmp_path)


def test_a_manifest_kept_elsewhere(tmp_path):
    shardmill.write(TABLE, tmp_path / "out", manifest=tmp_path / "kept.json")
    assert len(load(tmp_path / "out", manifest=tmp_path / "kept.json")) == ROWS


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shard: shard.unlink(), "missing"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:100]), "100 bytes"),
        (lambda shard: shutil.copy(shard, shard.with_name("part-9.tfrecord")), "does not list it"),
        (
            lambda shard: shard.with_name("_shardmill").mkdir() or (shard.parent / "_shardmill/intent.json").touch(),
            "incomplete",
        ),
    ],
)
def test_a_damaged_dataset_is_refused(dataset, tmp_path, damage, message):
    damage(shards(shutil.copytree(dataset, tmp_path / "copy"))[1])
    with pytest.raises(DataError, match=message):
        load(tmp_path / "copy")


def test_sequence_examples(tmp_path):
    features = {
        "user": "int64",
        "places": {"type": "int64", "shape": [None, 2], "sequence": True},
        "baskets": {"type": "int64", "shape": [None, None], "sequence": True},
    }
    columns = {"user": [1, 2], "places": [[[1, 2], [3, 4]], []], "baskets": [[[7], []], [[8, 9]]]}
    path = written(tmp_path, columns, features, record="sequence_example")
    assert table_of(load(path, batch_size=2)) == columns
    assert [listed(row["places"]) for row in load(path)] == columns["places"]
    assert table_of(load(path, batch_size=2, columns="baskets", padded=True)) == {
        "baskets": [[[7, 0], [0, 0]], [[8, 9], [0, 0]]]
    }


def test_records_of_bytes(tmp_path):
    path = written(tmp_path, {"blob": [b"\xff", b"", b"x"]}, {"blob": "binary"}, record="bytes")
    assert table_of(load(path, batch_size=2)) == {"blob": [b"\xff", b"", b"x"]}


def test_sparse_features_stay_sparse(tmp_path):
    path = written(tmp_path, {"v": [[0, 2, 0], [0, 0, 0]]}, {"v": {"type": "float32", "shape": [3], "sparse": True}})
    assert [listed(tf.sparse.to_dense(row["v"])) for row in load(path)] == [[0, 2, 0], [0, 0, 0]]


def test_unpacking(tmp_path):
    columns = {"won": [1, 0], "pair": [[0.5, 1.5], [2.5, 3.5]], "score": [0.25, 0.75]}
    path = written(
        tmp_path, columns, {"all": {"type": "float32", "pack": ["won", {"column": "pair", "shape": [2]}, "score"]}}
    )
    assert table_of(load(path, batch_size=2)) == {"all": [[1, 0.5, 1.5, 0.25], [0, 2.5, 3.5, 0.75]]}
    assert table_of(load(path, batch_size=2, decode=True)) == columns
    assert load(path, label="won", decode=True).element_spec[1] == tf.TensorSpec([], tf.int64)


def test_an_integer_filled_with_nan_unpacks_as_nan(tmp_path):
    path = written(tmp_path, {"n": [3, None]}, {"all": {"type": "float32", "pack": ["n"], "fill": "nan"}})
    np.testing.assert_equal(table_of(load(path, batch_size=2, decode=True)), {"n": [3, math.nan]})


@pytest.mark.parametrize("encoding", ["raw", "json"])
def test_decoding(tmp_path, encoding):
    features = {
        "grid": {"type": "int16", "shape": [2, 2], "encoding": encoding},
        "path": {"type": "float32", "shape": [None, 2], "encoding": encoding},
        "big": {"type": "int64", "encoding": encoding},
    }
    columns = {"grid": [[[1, -2], [3, 4]], None], "path": [None, [[0.5, 1], [2, 3]]], "big": [2**62 + 1, -1]}
    path = written(tmp_path, columns, features)
    expected = columns | {"grid": [columns["grid"][0], [[0, 0], [0, 0]]], "path": [[], columns["path"][1]]}
    decoded = load(path, batch_size=2, decode=True)
    assert (table_of(decoded), decoded.element_spec["grid"].shape) == (expected, [None, 2, 2])
    assert load(path).element_spec["grid"] == tf.TensorSpec([], tf.string)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "idd"}, "Did you mean 'id'"),
        ({"padded": {"token": 1}, "batch_size": 1}, "Did you mean 'tokens'"),
        ({"columns": "id", "label": "id"}, "no feature is left"),
        ({"split": "train"}, "It has no splits"),
        ({"split": 32}, "batch_size=32"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"repeat": -1}, "repeat is -1"),
        ({"seed": 1}, "shuffle=True"),
        ({"padded": True}, "Give a batch_size"),
        ({"num_workers": 2}, "Give both"),
        ({"worker_index": 2, "num_workers": 2}, "from 0 to 1"),
    ],
)
def test_mistakes(dataset, options, message):
    with pytest.raises(UsageError, match=message):
        load(dataset, **options)


def test_other_formats_are_refused(saved):
    with pytest.raises(UsageError, match="it is csv"):
        load(saved("rows.csv", "id\n1\n"))


def test_keras_learns_from_it(tmp_path):
    x = np.random.default_rng(0).normal(size=(512, 2)).astype(np.float32)
    shardmill.write({"x": x, "y": x @ [2, -3]}, tmp_path / "out")
    inputs = {"x": tf.keras.Input((2,))}
    model = tf.keras.Model(inputs, tf.keras.layers.Dense(1)(inputs["x"]))
    model.compile(tf.keras.optimizers.SGD(0.1), "mse")
    model.fit(load(tmp_path / "out", batch_size=32, label="y", shuffle=True), epochs=3, verbose=0, shuffle=False)
    np.testing.assert_allclose(model.get_weights()[0].ravel(), [2, -3], atol=0.01)
