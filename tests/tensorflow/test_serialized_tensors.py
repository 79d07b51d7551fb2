"""`encoding: tensor` is what `tf.io.serialize_tensor` makes."""

import random

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import shardmill
from shardmill.codec.tensors import from_tensors, to_tensors
from shardmill.errors import DataError
from shardmill.schema.exports import to_python
from shardmill.tensorflow import load

DTYPES = [*(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)), "float16", "float32", "float64"]
SHAPES = [[], [3], [2, 200], [None], [None, 2], [2, None], [None, None, 3]]


def schema_of(dtype, shape):
    return shardmill.Schema.of({"x": {"type": dtype, "shape": shape or None, "encoding": "tensor"}})


def tensors_of(dtype, shape, count=5):
    rng = np.random.default_rng(0)
    made = [rng.integers(0, 100, [size or rng.integers(1, 4) for size in shape]) for _ in range(count)]
    if shape[:1] == [None]:
        made[1] = np.zeros([size or 0 for size in shape], int)
    return [
        np.asarray(each % 2 if dtype == "bool" else each).astype("S2" if dtype == "binary" else dtype) for each in made
    ]


def cells_of(tensors):
    return [tf.io.serialize_tensor(each).numpy() for each in tensors]


@pytest.mark.parametrize("dtype", [*DTYPES, "bool", "binary"])
def test_the_bytes_are_tensorflows(dtype):
    for shape in SHAPES:
        tensors, type_ = tensors_of(dtype, shape), schema_of(dtype, shape).features["x"].value_type
        cells = [None, *cells_of(tensors), None]
        values = from_tensors(pa.array([b"", *cells], pa.large_binary())[1:], type_)
        assert values.to_pylist() == [None, *(each.tolist() for each in tensors), None]
        assert to_tensors(values).to_pylist() == cells
        assert to_tensors(values[2:4]).to_pylist() == cells[2:4]
        assert len(from_tensors(to_tensors(values[:0]), type_)) == 0


@pytest.mark.parametrize("dtype", ["float32", "bool", "binary"])
@pytest.mark.parametrize("shape", SHAPES)
def test_load_and_the_exported_spec_undo_it(tmp_path, dtype, shape):
    schema, values = schema_of(dtype, shape), [each.tolist() for each in tensors_of(dtype, shape)]
    shardmill.write({"x": [*values, None]}, path := tmp_path / "x.tfrecord", schema=schema)
    exec(to_python(schema), exported := {})
    for dataset in load(path, batch_size=6), tf.data.TFRecordDataset(path).batch(6).map(exported["parse"]):
        (batch,) = dataset
        assert (batch["x"].to_list() if None in shape else batch["x"].numpy().tolist())[:5] == values


def test_anothers_file_goes_there_and_back(tmp_path, engine):
    tensors, schema = tensors_of("float64", [None, 2]), schema_of("float64", [None, 2])
    with tf.io.TFRecordWriter(str(tmp_path / "in.tfrecord")) as writer:
        for cell in cells_of(tensors):
            feature = tf.train.Feature(bytes_list=tf.train.BytesList(value=[cell]))
            writer.write(tf.train.Example(features=tf.train.Features(feature={"x": feature})).SerializeToString())
    shardmill.convert(tmp_path / "in.tfrecord", tmp_path / "x.parquet", schema=schema, engine=engine)
    shardmill.convert(tmp_path / "x.parquet", tmp_path / "out", schema=schema, engine=engine)
    assert shardmill.read(tmp_path / "out").read_all()["x"].to_pylist() == [each.tolist() for each in tensors]


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [(np.zeros((1, 2)), "holds float64, not int32"), (np.zeros(2, "i4"), "1 axes"), (np.zeros((1, 3), "i4"), "1, 3")],
)
def test_another_tensor_is_refused(tensor, cause):
    with pytest.raises(DataError, match=cause) as caught:
        from_tensors(pa.array([None, *cells_of([tensor])], pa.large_binary()), pa.list_(pa.list_(pa.int32(), 2)))
    assert caught.value.row == 1


@pytest.mark.parametrize(("value", "cause"), [([[1], [1, 2]], "differ in length"), ([[None]], "holds a null")])
def test_what_no_tensor_holds_is_refused(value, cause):
    with pytest.raises(DataError, match=cause) as caught:
        to_tensors(pa.array([[[1], [2]], None, value]))
    assert caught.value.row == 2


@pytest.mark.parametrize("dtype", ["int16", "binary"])
def test_damaged_tensors_are_refused_or_read_as_tensorflow_reads_them(dtype):
    rng, shape, outcomes = random.Random(0), [None, None], set()
    cells, type_ = cells_of(tensors_of(dtype, shape)), schema_of(dtype, shape).features["x"].value_type
    for _ in range(1500):
        cell = bytearray(rng.choice(cells))
        cell[rng.randrange(len(cell))] = rng.randrange(256)
        cell = bytes(cell[: rng.choice([None, rng.randrange(len(cell))])])
        try:
            (ours,) = from_tensors(pa.array([cell], pa.large_binary()), type_).to_pylist()
            theirs = tf.io.parse_tensor(cell, "string" if dtype == "binary" else dtype)
        except (DataError, tf.errors.InvalidArgumentError) as error:
            outcomes.add(type(error))
            continue
        outcomes.add(None)
        assert ours == theirs.numpy().tolist()
    assert outcomes >= {None, DataError}
