"""One set of behaviours, through each way of writing a dataset."""

import itertools
import json
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from oracles import features_of, payloads_in, shards

TYPED = pa.table(
    {
        "id": [1, 2, 3],
        "small": pa.array([1, None, -3], pa.int16()),
        "double": [0.1 + 0.2, None, 5.1],
        "money": pa.array([Decimal("12345678.91"), None, Decimal("0.10")], pa.decimal128(10, 2)),
        "text": ["ä", "", None],
        "raw": [b"\x00\xff", b"", None],
        "day": [date(2027, 1, 1), None, date(1900, 1, 1)],
        "at": pa.array([datetime(2027, 1, 1, 0, 0, 0, 1, UTC), None, None], pa.timestamp("us", "UTC")),
        "nested": [[[1, None], []], None, [None]],
        "struct": [{"a": 1.5, "b": ["x"]}, {"a": None, "b": None}, None],
        "map": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int64())),
    }
)


def _by_files(engine):
    return lambda source, path, options, request: shardmill.convert(source, path, engine=engine, **options)


def _frame(source, request):
    return request.getfixturevalue("spark").read.parquet(str(source))


def _by_dataframe(source, path, options, request):
    shardmill.spark.write_tfrecords(_frame(source, request), path, **options)


def _by_data_source(source, path, options, request):
    frame = _frame(source, request)
    shardmill.spark.register(frame.sparkSession)
    frame.write.format("tfrecord").mode("append").options(**{"mode": "error", **options}).save(str(path))


def _by_transform(source, path, options, request):
    import apache_beam as beam

    with beam.Pipeline("FnApiRunner") as pipeline:
        tables = pipeline | beam.io.ReadFromParquetBatched(f"{source}/*")
        _ = tables | shardmill.beam.WriteTFRecords(path, **options)


ENTRIES = {
    **{f"{engine} files": _by_files(engine) for engine in ("local", "spark", "beam")},
    "spark dataframe": _by_dataframe,
    "spark source": _by_data_source,
    "beam transform": _by_transform,
}


@pytest.fixture(params=ENTRIES)
def write(request, tmp_path):
    """Writes a table to tmp_path/out, as an input of some files."""
    numbers = itertools.count()
    if "spark" in request.param:
        request.getfixturevalue("spark")

    def run(table, files=1, **options):
        (source := tmp_path / f"in{next(numbers)}").mkdir()
        step = max(1, -(-len(table) // files))
        for index in range(files):
            pq.write_table(table.slice(index * step, step), source / f"{index:03}.parquet")
        ENTRIES[request.param](source, tmp_path / "out", options, request)

    return run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def rows_of(path):
    return sorted(shardmill.read(path).read_all().to_pylist(), key=lambda row: row["id"])


def test_every_value_and_type_comes_back(write, out):
    write(TYPED)
    assert (rows_of(out), shardmill.read(out).schema) == (TYPED.to_pylist(), TYPED.schema)
    assert {path.name for path in out.glob("_*")} == {"_SUCCESS", "_manifest.json"}


@pytest.mark.parametrize(("files", "compression"), [(1, "none"), (30, "gzip")])
def test_shards_are_in_range(write, out, files, compression):
    rng = np.random.default_rng(0)
    table = pa.table({"id": range(6000), "blob": [rng.bytes(size) for size in rng.integers(0, 300, 6000)]})
    write(table, files, shard_size="100kB-200kB", compression=compression)
    assert len(shards(out)) > 3
    assert all(100_000 <= shard.stat().st_size <= 200_000 for shard in shards(out))
    assert rows_of(out) == table.to_pylist()


def test_a_schema_shapes_the_records_and_bad_data_changes_nothing(write, out, saved):
    schema = str(saved("schema.yaml", "features: {id: int8, v: {type: float32, pack: [a, b]}}"))
    write(pa.table({"id": [1], "a": [0.5], "b": [2], "other": ["x"]}), schema=schema)
    with pytest.raises(Exception, match="column 'id': 300 is not a valid int8"):
        write(pa.table({"id": [300], "a": [0.5], "b": [2]}), schema=schema, mode="overwrite")
    assert list(map(features_of, payloads_in(out))) == [{"id": [1], "v": [0.5, 2]}]


def test_the_modes(write, out):
    write(pa.table({"id": [1]}))
    with pytest.raises(Exception, match="already exists"):
        write(pa.table({"id": [9]}))
    write(pa.table({"id": [9]}), mode="ignore")
    for _ in range(2):
        write(pa.table({"id": [2], "new": [0.1]}), mode="append", run_id="night 2")
    with pytest.raises(Exception, match=r"min.rows`? is 2"):
        write(pa.table({"id": [9]}), mode="overwrite", min_rows=2)
    assert rows_of(out) == [{"id": 1, "new": None}, {"id": 2, "new": 0.1}]


def test_partitions(write, out):
    keys = ["a/../b", "..", "x=%41", "", None, "007", "__HIVE_DEFAULT_PARTITION__"]
    write(pa.table({"id": range(7), "key": keys}), partition_by="key")
    write(pa.table({"id": [8], "key": [".."]}), partition_by="key", mode="overwrite-partitions")
    assert rows_of(out) == [{"id": id_, "key": key} for id_, key in [*enumerate(keys), (8, "..")] if id_ != 1]
    assert [shard.parent.parent for shard in shards(out)] == [out] * 7


def test_row_steps_and_a_shuffle(write, out, tmp_path):
    table = pa.table({"id": range(400), "word": ["a", "b"] * 200})
    (words := tmp_path / "words.txt").write_text("b\n")
    options = {"where": "id >= 100", "split": "train=0.7,test=0.3", "vocabulary": f"word={words}"}
    write(table, 2, shuffle=True, index=True, **options)
    shardmill.write(table, tmp_path / "plain", **options)
    for split in "train", "test":
        assert rows_of(out / split) == rows_of(tmp_path / "plain" / split)
        order = shardmill.read(out / split).read_all()["id"].to_pylist()
        assert abs(np.corrcoef(order, range(len(order)))[0, 1]) < 0.6
    assert len(list(out.rglob("*.tfindex"))) == 2


def test_bad_rows_are_quarantined(write, out, saved):
    write(pa.table({"id": [1, 300, 3]}), schema=str(saved("s.yaml", "features: {id: int8}")), on_bad_rows="quarantine")
    assert rows_of(out) == [{"id": 1}, {"id": 3}]
    assert json.loads((out / "_quarantine.jsonl").read_text())["values"] == {"id": 300}
