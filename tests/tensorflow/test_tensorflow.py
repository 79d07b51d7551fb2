"""TensorFlow reads what we write, in each way that its users do, and we read what it writes."""

import math

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given

import shardmill
import strategies
from oracles import shards, unframed
from shardmill import Schema
from shardmill.codec import Codec
from shardmill.schema.exports import to_python
from shardmill.tensorflow import parse_spec

ROWS = 3000
TABLE = pa.table(
    {
        "label": np.arange(ROWS),
        "price": np.arange(ROWS) / 7,
        "city": [None if row % 5 == 0 else f"städt {row}" for row in range(ROWS)],
        "vector": pa.FixedSizeListArray.from_arrays(np.arange(2 * ROWS, dtype=np.float32), 2),
        "tokens": [list(range(row % 4)) for row in range(ROWS)],
    }
)
EXPECTED = {
    "label": list(range(ROWS)),
    "price": (np.arange(ROWS) / 7).astype(np.float32).tolist(),
    "city": [(city or "").encode() for city in TABLE["city"].to_pylist()],
    "vector": TABLE["vector"].to_pylist(),
    "tokens": TABLE["tokens"].to_pylist(),
}


def listed(tensor):
    return tensor.to_list() if isinstance(tensor, tf.RaggedTensor) else np.asarray(tensor).tolist()


def as_lists(parsed):
    return {name: listed(tensor) for name, tensor in parsed.items()}


def exported(schema):
    """The `tf` export, run as a trainer without Shardmill would run it."""
    source, names = to_python(schema), {}
    assert "shardmill" not in source
    exec(source, names)
    return names


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("dataset") / "out"
    assert len(shardmill.write(TABLE, path, shard_size="50kB-100kB").shards) > 2
    return path


def names(path):
    return list(map(str, shards(path)))


@pytest.mark.parametrize("compression", ["none", "gzip", "zlib"])
@pytest.mark.parametrize("sharding", [{"shard_size": "20kB-40kB"}, {"num_shards": 7}, {"num_shards": 1}])
def test_parse_example(tmp_path, compression, sharding):
    manifest = shardmill.write(TABLE, tmp_path / "out", compression=compression, **sharding)
    records = tf.data.TFRecordDataset(names(tmp_path / "out"), compression.upper().replace("NONE", ""))
    assert as_lists(tf.io.parse_example(next(iter(records.batch(2 * ROWS))), parse_spec(manifest.schema))) == EXPECTED


def test_parse_single_example(dataset):
    spec = parse_spec(dataset)
    rows = tf.data.TFRecordDataset(names(dataset)).map(lambda record: tf.io.parse_single_example(record, spec))
    assert as_lists(next(iter(rows.ragged_batch(ROWS)))) == EXPECTED


@pytest.mark.parametrize("label_key", [None, "label"])
def test_make_batched_features_dataset(dataset, label_key):
    batches = tf.data.experimental.make_batched_features_dataset(
        str(dataset / "part-*.tfrecord"), ROWS, parse_spec(dataset), label_key=label_key, num_epochs=1, shuffle=False
    )
    (batch,) = batches
    assert as_lists(batch[0] | {"label": batch[1]} if label_key else batch) == EXPECTED


def test_parse_from_string(dataset):
    message, labels = tf.train.Example(), []
    for record in tf.data.TFRecordDataset(names(dataset)).as_numpy_iterator():
        message.ParseFromString(record)
        labels += message.features.feature["label"].int64_list.value
    assert labels == EXPECTED["label"]


def test_the_queue_based_reader(dataset):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        queue = tf.compat.v1.FIFOQueue(99, tf.string, shapes=())
        session.run(queue.enqueue_many([names(dataset)]))
        session.run(queue.close())
        _, read = tf.compat.v1.TFRecordReader().read_up_to(queue, ROWS)
        records = []
        with pytest.raises(tf.errors.OutOfRangeError):
            while True:
                records += list(session.run(read))
    assert as_lists(tf.io.parse_example(records, parse_spec(dataset))) == EXPECTED


def test_sequence_examples_with_fixed_and_ragged_steps():
    features = {
        "user": {"type": "int64", "required": True},
        "times": {"type": "float32", "shape": [None], "sequence": True},
        "places": {"type": "int64", "shape": [None, 2], "sequence": True},
        "baskets": {"type": "int64", "shape": [None, None], "sequence": True},
    }
    schema = Schema.of(features, record="sequence_example")
    rows = {"times": [[0.5, 1.5], None], "places": [[[1, 2]], [None]], "baskets": [[[7, 8], [7, 8, 9], []], []]}
    records = unframed(Codec(schema).encode(pa.table({"user": [1, 2], **rows})))
    context, lists = tf.io.parse_single_sequence_example(records[0], *parse_spec(schema))
    assert (as_lists(context), as_lists(lists)) == ({"user": 1}, {name: values[0] for name, values in rows.items()})
    context, lists, lengths = tf.io.parse_sequence_example(records, *parse_spec(schema))
    assert as_lists(lists) == {
        "times": [[0.5, 1.5], [0, 0]],
        "places": [[[1, 2]], [[0, 0]]],
        "baskets": rows["baskets"],
    }
    assert listed(lengths["times"]) == [2, 0]


def test_defaults_fills_and_shapes():
    features = {
        "a": {"type": "int32", "default": -1},
        "b": {"type": "int32", "fill": 7},
        "c": {"type": "float32", "shape": [2], "default": 0.5},
        "d": {"type": "date", "default": "1970-01-03"},
        "e": {"type": "string", "shape": [1], "default": "'\n"},
        "f": "float32",
    }
    schema = Schema.of(features)
    records = unframed(Codec(schema).encode(pa.table(dict.fromkeys(features, pa.nulls(1)))))
    parsed = as_lists(exported(schema)["parse"](records))
    assert math.isnan(parsed.pop("f")[0])
    assert parsed == {"a": [-1], "b": [7], "c": [[0.5, 0.5]], "d": [2], "e": [[b"'\n"]]}
    assert to_python(schema).count("# null parses as this default") == 1


@pytest.mark.parametrize(
    ("sparse", "columns"), [(True, {"v": [[0, 0, 0, 2, 0], None]}), (["i", "v"], {"i": [[3], None], "v": [[2], None]})]
)
def test_sparse_features(sparse, columns):
    codec = Codec(Schema.of({"v": {"type": "float32", "shape": [5], "sparse": sparse}}))
    records = codec.encode(pa.table(columns))
    parsed = tf.io.parse_example(unframed(records), parse_spec(codec.schema))["v"]
    assert (listed(parsed.indices), listed(tf.sparse.to_dense(parsed))) == ([[0, 3]], [[0, 0, 0, 2, 0], [0] * 5])
    assert codec.decode(records).to_pydict() == columns


def test_raw_tensors_decode():
    codec = Codec(Schema.of({"x": {"type": "int16", "shape": [2, 2], "encoding": "raw"}}))
    parsed = tf.io.parse_example(unframed(codec.encode(pa.table({"x": [[[1, -2], [3, 4]]]}))), parse_spec(codec.schema))
    assert listed(tf.io.decode_raw(parsed["x"], tf.int16)) == [[1, -2, 3, 4]]


def _as_trainer_sees(scalar, type_, path, repeated):
    """A value's tensors, worked out from the documented layout: {key: nested lists}."""
    is_null = scalar is None or not scalar.is_valid
    if pa.types.is_dictionary(type_):
        return _as_trainer_sees(None if is_null else scalar.value, type_.value_type, path, repeated)
    if pa.types.is_struct(type_) and type_.num_fields:
        fields = [
            _as_trainer_sees(None if is_null else scalar[f.name], f.type, f"{path}/{f.name}", repeated) for f in type_
        ]
        return {key: value for field in fields for key, value in field.items()}
    if type_.num_fields:
        item = type_.field(0).type
        items = [None] * getattr(type_, "list_size", 0) if is_null else list(scalar.values)
        parts = [_as_trainer_sees(each, item, path, True) for each in items]
        keys = _as_trainer_sees(None, item, path, True)
        # A null list has no elements, unless every axis is fixed or it lies inside another list.
        return {
            key: [] if is_null and not repeated and not _is_dense(type_, path, key) else [part[key] for part in parts]
            for key in keys
        }
    if pa.types.is_null(type_) and not repeated:
        return {}
    if pa.types.is_floating(type_) or pa.types.is_decimal(type_):
        with np.errstate(over="ignore"):
            return {path: math.nan if is_null else float(np.float32(float(scalar.as_py())))}
    if "string" in str(type_) or "binary" in str(type_):
        value = b"" if is_null else scalar.as_py()
        return {path: value.encode() if isinstance(value, str) else value}
    number = (
        0 if is_null or pa.types.is_struct(type_) else scalar.value if pa.types.is_temporal(type_) else scalar.as_py()
    )
    return {path: int(number) - 2**64 * (number >= 2**63)}


def _is_dense(type_, path, key):
    if pa.types.is_struct(type_):
        inside = [f for f in type_ if f"{key}/".startswith(f"{path}/{f.name}/")]
        return all(_is_dense(f.type, f"{path}/{f.name}", key) for f in inside)
    return not type_.num_fields or (pa.types.is_fixed_size_list(type_) and _is_dense(type_.value_type, path, key))


def _has_plain_names(type_):
    fields = [type_.field(index) for index in range(type_.num_fields)]
    return "fixed_size_binary" not in str(type_) and all(
        "/" not in f.name and "#" not in f.name and _has_plain_names(f.type) for f in fields
    )


@given(strategies.tables(strategies.NESTED_TYPES.filter(_has_plain_names)))
def test_the_exported_spec_gives_the_tables_values(table):
    table = table.rename_columns([f"c{index}" for index in range(table.num_columns)])
    codec = Codec(table.schema)
    expected = {}
    for field, column in zip(table.schema, table.columns, strict=True):
        for scalar in column:
            for key, value in _as_trainer_sees(scalar, field.type, field.name, False).items():
                expected.setdefault(key, []).append(value)
    spec = exported(codec.schema)["FEATURES"]
    assert spec.keys() == expected.keys()
    if spec:
        parsed = as_lists(tf.io.parse_example(unframed(codec.encode(table)), spec))
        assert repr(sorted(parsed.items())) == repr(sorted(expected.items()))


@given(strategies.tables())
def test_tensorflow_parses_any_sequence_example_of_ours(table):
    codec = Codec(Schema.from_arrow(table.schema, "sequence_example"))
    context_spec, lists_spec = parse_spec(codec.schema)
    if context_spec or lists_spec:
        context, lists, _ = exported(codec.schema)["parse"](unframed(codec.encode(table)))
        assert all(tensor.shape[0] == table.num_rows for tensor in (*context.values(), *lists.values()))


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_we_read_what_tensorflow_writes(tmp_path, compression):
    rows = [{"id": row - 5, "score": row / 4, "words": ["ä"] * (row % 3)} for row in range(500)]
    with tf.io.TFRecordWriter(str(tmp_path / "data.tfrecord"), compression) as writer:
        for row in rows:
            message = tf.train.Example()
            message.features.feature["id"].int64_list.value.append(row["id"])
            message.features.feature["score"].float_list.value.append(row["score"])
            message.features.feature["words"].bytes_list.value.extend(word.encode() for word in row["words"])
            writer.write(message.SerializeToString())
    assert shardmill.read(tmp_path / "data.tfrecord").read_all().to_pylist() == rows
