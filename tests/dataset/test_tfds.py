"""The real TFDS loads our shards through the metadata that we write."""

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image

import shardmill
from oracles import ROOT
from pictures import picture, tree
from shardmill import DataError, Schema, SchemaError, UsageError
from shardmill.dataset.tfds import check, metadata

IDS = pa.table({"id": range(100)})
IN_ORDER = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)


def builder(folder, manifest, name="sample"):
    for file, content in metadata(manifest, name).items():
        (folder / file).write_bytes(content)
    return tfds.builder_from_directory(folder)


def rows(built, split="train"):
    found = built.as_dataset(split=split, read_config=IN_ORDER)
    return [tf.nest.map_structure(lambda tensor: np.asarray(tensor).tolist(), row) for row in found]


def ids(built, split):
    return [row["id"] for row in rows(built, split)]


def test_each_type_keeps_its_values(tmp_path):
    cases = {
        "small": (pa.int8(), -128, "int8"),
        "huge": (pa.uint64(), 2**64 - 1, "uint64"),
        "flag": (pa.bool_(), True, "bool"),
        "half": (pa.float16(), 0.5, "float16"),
        "price": (pa.float64(), 0.25, "float32"),
        "City Name/Ort": (pa.string(), "städt".encode(), "string"),
        "kind": (pa.dictionary(pa.int8(), pa.string()), b"a", "string"),
        "image": (pa.binary(), b"\xff\x00", "string"),
        "at": (pa.timestamp("ms"), 1234, "int64"),
        "grid": (pa.list_(pa.list_(pa.int32(), 3), 2), [[1, 2, 3], [4, 5, 6]], "int32"),
        "words": (pa.list_(pa.string()), [b"a", b""], "string"),
        "none": (pa.list_(pa.int64()), [], "int64"),
        "path": (pa.list_(pa.list_(pa.float32(), 2)), [[1, 2], [3, 4], [5, 6]], "float32"),
    }
    table = pa.table({name: pa.array([value], type_) for name, (type_, value, _) in cases.items()})
    built = builder(tmp_path, shardmill.write(table.append_column("void", pa.nulls(1)), tmp_path))
    assert rows(built) == [{name: value for name, (_, value, _) in cases.items()}]
    specs = built.as_dataset(split="train").element_spec
    assert {name: spec.dtype.name for name, spec in specs.items()} == {name: case[2] for name, case in cases.items()}


def test_structs_are_nested_dicts(tmp_path):
    data = [{"buyer": {"id": 1, "place": {"x": 0.5}}, "items": [{"n": 2, "tag": b"a"}, {"n": 3, "tag": b"b"}]}]
    built = builder(tmp_path, shardmill.write(pa.Table.from_pylist(data), tmp_path))
    assert rows(built) == [{"buyer": data[0]["buyer"], "items": {"n": [2, 3], "tag": [b"a", b"b"]}}]


def test_a_schemas_layouts(tmp_path):
    features = {
        "raw": {"type": "uint8", "shape": [None, 2], "encoding": "raw", "from": "pairs"},
        "exact": {"type": "float64", "encoding": "raw"},
        "json": {"type": "int64", "shape": [None, 2], "encoding": "json", "from": "pairs"},
        "packed": {"type": "float32", "pack": ["a", "b"]},
        "a": {"type": "int64", "shape": [1], "key": "boxed"},
        "thin": {"type": "float32", "shape": [3], "sparse": True},
        "day": {"type": "date", "fill": "1970-01-03"},
    }
    columns = {"pairs": [[[1, 2], [3, 255]]], "exact": [0.1], "a": [1], "b": [2], "thin": [[0, 0, 5]]}
    table = pa.table(columns | {"day": pa.nulls(1, pa.date32())})
    (row,) = rows(builder(tmp_path, shardmill.write(table, tmp_path, schema=Schema.of(features))))
    assert row == {
        "raw": [[1, 2], [3, 255]],
        "exact": 0.1,
        "json": b"[[1,2],[3,255]]",
        "packed": [1, 2],
        "boxed": [1],
        "thin": {"indices": [2], "values": [5]},
        "day": 2,
    }


def test_slices_cross_shards(tmp_path):
    built = builder(tmp_path, shardmill.write(IDS, tmp_path, num_shards=7), "2027 Click-Log")
    assert (built.name, built.info.splits["train"].num_examples) == ("dataset_2027_click_log", 100)
    assert (ids(built, "train[:50%]"), ids(built, "train[37:61]")) == (list(range(50)), list(range(37, 61)))
    assert shardmill.read(tmp_path).read_all() == IDS


def test_empty_shards(tmp_path):
    assert ids(builder(tmp_path, shardmill.write(IDS[:2], tmp_path, num_shards=5)), "train") == [0, 1]


def test_splits(tmp_path):
    table = IDS.append_column("part", [["train"] * 80 + ["held-out"] * 20])
    built = builder(tmp_path, shardmill.write(table, tmp_path, split_column="part", num_shards=3))
    assert {name: len(each) for name, each in built.as_dataset().items()} == {"train": 80, "held-out": 20}
    assert ids(built, "train[-2:]+held-out[:50%]") == list(range(78, 90))


def test_the_option_writes_the_metadata_and_keeps_it_true(tmp_path, saved, cli):
    source, out = saved("in.csv", "id\n" + "\n".join(map(str, range(100)))), tmp_path / "My Data"
    for mode in "error", "overwrite":
        assert cli("convert", source, out, "--tfds", "--split=train=0.8,test=0.2", f"--mode={mode}")[0] == 0
    built = tfds.builder_from_directory(out)
    assert (built.name, sorted(ids(built, "train") + ids(built, "test"))) == ("my_data", list(range(100)))
    assert cli("verify", out)[0] == 0
    assert "Write the whole dataset again" in cli("convert", source, out, "--mode=append")[2]
    assert "cannot read compressed" in cli("convert", source, tmp_path / "no", "--tfds", "--compression=gzip")[2]
    assert cli("convert", source, out, "--mode=overwrite")[0] == 0
    assert [path.name for path in out.glob("*.json")] == ["_manifest.json"]


def test_a_single_file(tmp_path):
    assert ids(builder(tmp_path, shardmill.write(IDS, tmp_path / "a{1}.tfrecord")), "train[98:]") == [98, 99]


def test_a_null_is_an_error_and_never_a_value(tmp_path):
    built = builder(tmp_path, shardmill.write({"id": [1, None]}, tmp_path))
    assert ids(built, "train[:1]") == [1]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"id .* is required"):
        rows(built)


@pytest.mark.parametrize(
    ("features", "record", "message"),
    [
        ({"x": "list<list<int64>>"}, "example", "column 'x': .* ragged list inside a list"),
        ({"x": {"type": "int64", "shape": [2, None]}}, "example", "ragged list inside a list"),
        ({"x": {"type": "int64", "default": -1}}, "example", "Make it a `fill`"),
        ({"x": "struct<y: int64>", "x/y": "int64"}, "example", "for the column 'x/y'"),
        ({"x": "null"}, "example", "needs a feature"),
        ({"x": "int64"}, "sequence_example", "only Examples"),
        ({"x": "binary"}, "bytes", "only Examples"),
    ],
)
def test_schemas_that_tfds_cannot_load(features, record, message):
    with pytest.raises(SchemaError, match=message):
        check(Schema.of(features, record=record))


@pytest.mark.parametrize("split", ["all", "a.b", "_"])
def test_split_names_that_tfds_cannot_select(split):
    with pytest.raises(UsageError, match="cannot select"):
        check(Schema.of({"x": "int64"}), splits=["train", split])


@pytest.mark.parametrize(
    ("options", "message"), [({"compression": "gzip"}, "compressed"), ({"partition_by": "id"}, "out of line")]
)
def test_datasets_that_tfds_cannot_load(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        metadata(shardmill.write(IDS[:2], tmp_path, **options), "sample")


@pytest.mark.parametrize("is_resharded", [False, True])
def test_images_and_their_labels(tmp_path, is_resharded):
    source, out = tree(tmp_path / "in", "train/cat/a.jpg", "train/dog/a.jpg", "val/dog/a.jpg"), tmp_path / "out"
    for format, mode in (("PNG", "RGBA"), ("PNG", "P"), ("JPEG", "L"), ("BMP", "RGB")):
        (source / f"val/dog/{mode}.{format}").write_bytes(picture(mode, format, mode))
    if is_resharded:
        shardmill.convert(source, source := tmp_path / "first")
    shardmill.convert(source, out, tfds=True)
    built = tfds.builder_from_directory(out)
    assert built.info.features["label"].names == ["cat", "dog"]
    assert [(np.shape(row["data"]), row["label"]) for row in rows(built, "val")] == [((4, 6, 3), 1)] * 5
    assert shardmill.read(out).read_all().num_rows == 7


def test_the_imagenet_layout(tmp_path):
    source, out = tree(tmp_path / "in", "cat/a.jpg", "dog/a.jpg"), tmp_path / "out"
    shardmill.convert(source, out, schema=ROOT / "schemas/imagenet.yaml", tfds=True)
    spec = {
        "image/encoded": tf.io.FixedLenFeature([], tf.string),
        "image/class/label": tf.io.FixedLenFeature([], tf.int64),
    }
    records = [
        tf.io.parse_single_example(each, spec) for each in tf.data.TFRecordDataset([*map(str, out.glob("part-*"))])
    ]
    pixels = [tf.io.decode_jpeg(record["image/encoded"]).numpy() for record in records]
    assert [int(record["image/class/label"]) for record in records] == [0, 1]
    assert np.allclose(pixels, [Image.open(source / name / "a.jpg") for name in ("cat", "dog")], atol=3)
    built = tfds.builder_from_directory(out)
    assert built.info.features["image/class/label"].names == ["cat", "dog"]
    assert np.array_equal([row["image/encoded"] for row in rows(built)], pixels)


def test_an_image_that_tfds_cannot_decode_is_a_bad_row(tmp_path, saved):
    with pytest.raises(DataError, match=r"a\.gif: it is a GIF image"):
        shardmill.convert(saved("a.gif", picture("a", "GIF")), tmp_path / "out", tfds=True)
