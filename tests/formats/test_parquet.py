import random
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from oracles import assert_same, shards
from shardmill import DataError, SchemaError
from shardmill.codec import Codec
from shardmill.formats.base import Compact
from shardmill.job import Progress, local
from shardmill.job.source import open_source
from shardmill.job.spec import ReadSpec


def there_and_back(source, folder, **options):
    shardmill.convert(source, folder / "shards", mode="overwrite", **options)
    shardmill.convert(folder / "shards", folder / "back.parquet", mode="overwrite")
    return pq.read_table(folder / "back.parquet")


@pytest.mark.parametrize("record_type", ["example", "sequence_example"])
def test_every_public_file_comes_back_unchanged(samples, tmp_path, record_type):
    paths = sorted((samples / "public").glob("*.parquet"))
    assert len(paths) >= 10
    for path in paths:
        unit = "us" if path.name == "int96_from_spark.parquet" else "ns"
        expected = pq.read_table(path, coerce_int96_timestamp_unit=unit)
        if unit == "us":  # Spark's are instants
            expected = expected.cast(pa.schema({"a": pa.timestamp("us", "UTC")}))
        assert_same(there_and_back(path, tmp_path, record_type=record_type), expected)


def test_sparks_int96_joins_a_dataset_that_has_it_without_a_zone(tmp_path):
    table = pa.table({"at": pa.array([datetime(2024, 1, 1)], pa.timestamp("ns"))})
    shardmill.write(table, tmp_path / "out")
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    with pq.ParquetWriter(tmp_path / "in.parquet", table.schema, **options) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"org.apache.spark.sql.parquet.row.metadata": "{}"})
    shardmill.convert(tmp_path / "in.parquet", tmp_path / "out", mode="append")
    assert_same(shardmill.read(tmp_path / "out").read_all(), pa.concat_tables([table, table]))


def test_an_int96_year_9999_does_not_wrap_around(tmp_path):
    moments = [datetime(2024, 1, 1, 0, 0, 0, 1), datetime(9999, 12, 31)]
    (tmp_path / "in").mkdir()
    for index, moment in enumerate(moments):
        pq.write_table(
            pa.table({"at": [moment], "s": [{"at": moment}]}),
            tmp_path / f"in/{index}.parquet",
            use_deprecated_int96_timestamps=True,
        )
    assert there_and_back(tmp_path / "in", tmp_path).to_pylist() == [
        {"at": each, "s": {"at": each}} for each in moments
    ]


@pytest.mark.parametrize("ordered", [False, True])
def test_a_dictionary_keeps_its_codes_and_its_order(tmp_path, ordered):
    sizes = pa.DictionaryArray.from_arrays(
        pa.array([2, None, 0], pa.int8()), ["small", "medium", "large"], ordered=ordered
    )
    pq.write_table(pa.table({"size": sizes}), tmp_path / "in.parquet")
    assert there_and_back(tmp_path / "in.parquet", tmp_path) == pq.read_table(tmp_path / "in.parquet")
    # Older versions of Arrow read the codes as int32.
    assert shardmill.read(tmp_path / "shards").read_all()["size"].chunk(0).cast(sizes.type) == sizes


def test_files_merge_by_name_and_widen(tmp_path):
    pq.write_table(pa.table({"a": pa.array([1], pa.int8()), "s": [{"x": 1}]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"s": [{"y": "b"}], "a": [2**40], "c": [True]}), tmp_path / "2.parquet")
    assert there_and_back(tmp_path / "?.parquet", tmp_path).to_pylist() == [
        {"a": 1, "s": {"x": 1, "y": None}, "c": None},
        {"a": 2**40, "s": {"x": None, "y": "b"}, "c": True},
    ]
    pq.write_table(pa.table({"a": ["text"]}), tmp_path / "3.parquet")
    with pytest.raises(SchemaError, match=r"column 'a': it is int64 in .*1.parquet but string in .*3.parquet"):
        there_and_back(tmp_path / "?.parquet", tmp_path)


def test_an_error_names_the_row_in_its_file(tmp_path):
    pq.write_table(pa.table({"a": [1] * 9000 + [300]}), tmp_path / "in.parquet", row_group_size=1000)
    with pytest.raises(DataError, match=r"in.parquet, row 9001, column 'a': 300"):
        there_and_back(tmp_path / "in.parquet", tmp_path, schema={"features": {"a": "int8"}}, shard_size="30kB")


def test_a_damaged_file_is_named(tmp_path, saved):
    pq.write_table(pa.table({"a": range(999)}), tmp_path / "in.parquet")
    whole = (tmp_path / "in.parquet").read_bytes()
    for content in (whole[:-20], whole[:4] + bytes(99) + whole[103:], b""):
        with pytest.raises(DataError, match=r"bad.parquet: it is not readable Parquet"):
            there_and_back(saved("bad.parquet", content), tmp_path)


def test_an_empty_table_keeps_its_columns(tmp_path):
    table = pa.schema({"a": pa.int8(), "l": pa.list_(pa.string())}).empty_table()
    pq.write_table(table, tmp_path / "in.parquet")
    assert_same(there_and_back(tmp_path / "in.parquet", tmp_path), table)


@pytest.mark.parametrize("wrap", [lambda text: text, lambda text: pa.ListArray.from_arrays([0, 1, 2], text)])
def test_a_string_that_is_not_utf8_is_refused_unless_declared_binary(tmp_path, wrap):
    column = wrap(pa.array([b"fine", b"\xff"]).view(pa.string()))
    pq.write_table(pa.table({"s": column}), tmp_path / "in.parquet")
    with pytest.raises(DataError, match=r"in.parquet, row 2, column 's': .*binary"):
        there_and_back(tmp_path / "in.parquet", tmp_path)
    schema = {"features": {"s": "list<binary>" if column.type.num_fields else "binary"}}
    assert there_and_back(tmp_path / "in.parquet", tmp_path, schema=schema)["s"][1].as_py() in (b"\xff", [b"\xff"])


def chunks_read(path):
    source = open_source(ReadSpec.of(input=path))
    schema = local.settle(source, Progress())
    reader = source.batches.compactly(Compact(Codec(schema).router.dictionary_columns))
    return [chunk.data for chunk in reader.read(source.sections, schema)]


@pytest.mark.parametrize("type_", [pa.string(), pa.large_string(), pa.binary(), pa.large_binary()], ids=str)
def test_strings_that_parquet_holds_as_dictionaries_give_the_same_records(tmp_path, type_):
    rng = random.Random(1)
    words = ["", "a", "中文", "long " * 30, None]
    table = pa.table(
        {
            "few": pa.array(rng.choices(words, k=3000), type_),
            "none": pa.nulls(3000, type_),
            "many": pa.array(map(str, range(3000)), type_),
            "nested": [{"few": word} for word in rng.choices(words, k=3000)],
        }
    )
    pq.write_table(table, source := tmp_path / "in.parquet", 1000)
    kinds = {field.name: pa.types.is_dictionary(field.type) for field in chunks_read(source)[0].schema}
    assert kinds == {"few": True, "none": True, "many": False, "nested": False}
    assert_same(there_and_back(source, tmp_path), table)
    assert shards(tmp_path / "shards")[0].read_bytes() == Codec(table.schema).encode(table).to_pybytes()


@pytest.mark.parametrize(
    "options",
    [
        {"split": "a=0.5,b=0.5", "split_by": "key"},
        {"split": "a=0.5,b=0.5"},
        {"split_column": "key"},
        {"partition_by": "key"},
    ],
    ids=str,
)
def test_a_parquet_dictionary_routes_rows_as_its_strings_do(tmp_path, options):
    rng = random.Random(1)
    table = pa.table({"key": rng.choices("abcdefgh", k=3000), "word": rng.choices(["", "中", None], k=3000)})
    pq.write_table(table, source := tmp_path / "in.parquet", 1000)
    read = shardmill.convert(source, tmp_path / "read", **options)
    given = shardmill.write(table, tmp_path / "given", **options)
    assert len(given.shards) > 1
    assert [(each.path.split("/")[0], each.crc32c) for each in read.shards] == [
        (each.path.split("/")[0], each.crc32c) for each in given.shards
    ]


def test_a_dictionary_larger_than_a_batch_does_not_shrink_the_batches(tmp_path):
    words = pa.array([f"{index:0200}" for index in range(30_000)]).dictionary_encode()
    pq.write_table(pa.table({"word": words}), source := tmp_path / "in.parquet")
    assert len(chunks_read(source)) < 10


@pytest.mark.parametrize("type_", [pa.string(), pa.dictionary(pa.int32(), pa.string())], ids=str)
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (bytes([0b00100100]) * 4, b"\xff" * 4, "not readable Parquet"),
        (b"\1\0\0\0z", b"\1\0\0\0\xff", "row 3.*not UTF-8"),
    ],
    ids=["index", "text"],
)
def test_a_damaged_dictionary_is_refused(tmp_path, type_, old, new, message):
    table = pa.table({"a": pa.array(["x", "y", "z", "x"] * 100, type_)})
    pq.write_table(table, source := tmp_path / "in.parquet", compression="none", write_statistics=False)
    source.write_bytes(source.read_bytes().replace(old, new, 1))
    with pytest.raises(DataError, match=message):
        shardmill.convert(source, tmp_path / "out")


@pytest.mark.parametrize("after", [0, 300_000])
def test_large_rows_after_many_small_ones_come_in_small_batches(tmp_path, monkeypatch, after):
    monkeypatch.setattr("shardmill.formats.parquet.batches._LARGE_BYTES", 1 << 20)
    values = [None] * 100_000 + [index.to_bytes(20_000) for index in range(2000)] + [None] * after
    pq.write_table(pa.table({"data": values}), tmp_path / "in.parquet", len(values))
    batches = list(shardmill.read(tmp_path / "in.parquet"))
    assert sum(map(len, batches)) == len(values)
    assert max(batch.nbytes for batch in batches) < 10e6


@pytest.mark.parametrize("small", [None, b"", b"zz"])
@pytest.mark.parametrize("wrap", [lambda value: value, lambda value: [value], lambda value: {"inner": value}])
@pytest.mark.parametrize("group_rows", [12_000, 5000])
def test_a_large_value_that_repeats_comes_in_small_batches(tmp_path, monkeypatch, small, wrap, group_rows):
    monkeypatch.setattr("shardmill.formats.parquet.batches._LARGE_BYTES", 1 << 20)
    table = pa.table({"data": [wrap(small)] * 9000 + [wrap(b"x" * 20_000)] * 1000})
    pq.write_table(table, tmp_path / "in.parquet", group_rows)
    batches = list(shardmill.read(tmp_path / "in.parquet"))
    assert pa.Table.from_batches(batches)["data"].to_pylist() == table["data"].to_pylist()
    assert max(batch.nbytes for batch in batches) < 2e6
