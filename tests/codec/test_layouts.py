"""What a schema's options make of a table, in both directions."""

import csv
import json
import shutil
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from oracles import ROOT, example, feature_lists_of, features_of, framed, payloads_in
from shardmill import DataError, Schema, SchemaError

SAMPLES = ROOT / "schemas" / "samples"


def records_in(path):
    return list(map(features_of, payloads_in(path)))


def rows_of(path, **options):
    return shardmill.read(path, **options).read_all().to_pylist()


def test_the_pipeline_gives_each_layout_and_each_sample_back(cli, tmp_path, engine):
    shutil.copytree(ROOT / "schemas", tmp_path / "schemas")
    pipeline = (ROOT / "pipeline.yaml").read_text().replace("defaults:", f"defaults:\n  engine: {engine}")
    (tmp_path / "pipeline.yaml").write_text(pipeline)
    assert cli("run", tmp_path / "pipeline.yaml")[0] == 0
    out = tmp_path / "out"
    for name in ("lines.txt", "retention.csv", "named.csv", "matrix.jsonl", "sessions.jsonl"):
        assert (out / name).read_bytes() == (SAMPLES / name).read_bytes()

    lines = (SAMPLES / "lines.txt").read_bytes().splitlines()
    expected = [
        {"idx": [index], "fields_num": [line.count(b",") + 1], "data": [line]} for index, line in enumerate(lines)
    ]
    assert records_in(out / "lines") == expected
    retention = np.loadtxt(SAMPLES / "retention.csv", np.float32, delimiter=",", skiprows=1)
    assert retention.shape[1] == 43
    assert records_in(out / "retention") == [{"user_data": row} for row in retention.tolist()]
    named = list(csv.DictReader((SAMPLES / "named.csv").read_text().splitlines()))
    expected = [{"sex": [int(row["sex"])], "age": [int(row["age"])], "label": [float(row["label"])]} for row in named]
    assert repr([sorted(each.items()) for each in records_in(out / "named")]) == repr(
        [sorted(each.items()) for each in expected]
    )
    matrices = [
        {"matrix": json.loads(each["img_raw"][0]), "label": each["label"][0]} for each in records_in(out / "matrix")
    ]
    assert matrices == list(map(json.loads, (SAMPLES / "matrix.jsonl").read_text().splitlines()))
    session = json.loads((SAMPLES / "sessions.jsonl").read_text().splitlines()[0])
    assert feature_lists_of(payloads_in(out / "sessions")[0]) == {key: session[key] for key in ("basket", "position")}
    listings = pq.read_table(out / "listings.parquet")
    assert listings.column_names == ["id", "City Name", "listed", "price", "rooms", "age", "sold"]
    assert (listings["id"][0].as_py(), listings["rooms"].null_count) == ("0007", 0)


@pytest.mark.parametrize(
    "content", [b"a,b\r\n\r\nc\r\n", b"\xef\xbb\xbfa\nb", b"a\r\nb", b"\n", b"", b"a\rb\n" * 3000 + b"z"]
)
def test_lines_come_back_byte_for_byte(saved, tmp_path, content):
    shardmill.convert(saved("in.txt", content), tmp_path / "out", schema=ROOT / "schemas/lines.yaml", shard_size="20kB")
    shardmill.convert(tmp_path / "out", tmp_path / "back.txt")
    assert (tmp_path / "back.txt").read_bytes() == content


def test_from_fill_format_and_required(saved, tmp_path):
    features = {
        "city": {"type": "string", "from": "City Name", "required": True},
        "rooms": {"type": "int32", "fill": 0},
        "day": {"type": "date", "format": "%d/%m/%Y"},
    }
    source = saved("in.csv", " city  NAME,rooms,day\nLyon,,01/02/2024\nOslo,3,3/4/2024\n")
    shardmill.convert(source, tmp_path / "out", schema={"features": features})
    assert records_in(tmp_path / "out")[0] == {
        "city": [b"Lyon"],
        "rooms": [0],
        "day": [(date(2024, 2, 1) - date(1970, 1, 1)).days],
    }
    shardmill.convert(tmp_path / "out", tmp_path / "back.csv")
    assert (tmp_path / "back.csv").read_text() == "City Name,rooms,day\nLyon,0,01/02/2024\nOslo,3,03/04/2024\n"
    for row, message in (
        (",1,01/02/2024", "'City Name': it is null"),
        ("a,1,31/02/2024", "'day': '31/02/2024' is not a valid date"),
    ):
        with pytest.raises(DataError, match=f"bad.csv, line 2, column {message}"):
            shardmill.convert(
                saved("bad.csv", f"City Name,rooms,day\n{row}\n"), tmp_path / "bad", schema={"features": features}
            )


def test_extra_columns(cli, saved, tmp_path):
    source = saved("in.csv", "a,b,c\n1,2.5,x\n")
    schemas = {
        rule: saved(f"{rule}.yaml", f"extra_columns: {rule}\nfeatures: {{b: float32}}")
        for rule in ("ignore", "include", "error")
    }
    assert (
        "leaves out 2 column(s): 'a', 'c'"
        in cli("convert", source, tmp_path / "ignore", "--schema", schemas["ignore"])[1]
    )
    assert rows_of(tmp_path / "ignore") == [{"b": 2.5}]
    shardmill.convert(source, tmp_path / "all", schema=schemas["include"])
    for each in (source, tmp_path / "all"):
        assert rows_of(each, schema=schemas["include"]) == [{"b": 2.5, "a": 1, "c": "x"}]
        with pytest.raises(SchemaError, match="does not name the columns 'a', 'c'"):
            rows_of(each, schema=schemas["error"])


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl", "in.parquet", "in.tfrecord", "ours"])
def test_a_column_that_the_whole_input_lacks(saved, tmp_path, name):
    shardmill.write({"price": [1]}, tmp_path / name)
    if name == "in.tfrecord":
        next(tmp_path.glob("_*")).unlink()
    with pytest.raises(SchemaError, match=r"column 'prize'.*Did you mean 'price'\?.*if_missing"):
        rows_of(tmp_path / name, schema={"features": {"prize": "int64"}})
    absent = {"prize": {"type": "int64", "if_missing": "absent"}}
    assert rows_of(tmp_path / name, schema={"features": absent}) == [{"prize": None}]


def test_pack_takes_scalars_lists_and_ranges(tmp_path):
    vectors = pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2))
    table = pa.table(
        {"ok": [True, False], "v": vectors, "left": [7, 8], "middle": pa.array([0.5, None], "f4"), "right": [9, 2**24]}
    )
    schema = Schema.of({"all": {"type": "float32", "pack": ["ok", "v", "left..right"], "fill": -1}})
    shardmill.write(table, tmp_path / "out", schema=schema)
    assert records_in(tmp_path / "out") == [{"all": [1, 1, 2, 7, 0.5, 9]}, {"all": [0, 3, 4, 8, -1, 2**24]}]
    expected = table.set_column(3, "middle", pa.array([0.5, -1], "f4"))
    assert shardmill.read(tmp_path / "out").read_all() == expected
    assert shardmill.read(tmp_path / "out", schema=schema).read_all() == expected


def test_pack_unpacks_the_records_of_others(saved):
    source = saved("in.tfrecord", framed(example({"user_data": [float(n) for n in range(43)]})))
    (row,) = rows_of(source, schema=ROOT / "schemas/retention.yaml")
    assert (len(row), row["retained"], row["stat_17"], repr(row["level"]), row["day_24"]) == (43, 0, 17.0, "18", 42.0)


@pytest.mark.parametrize(("cell", "message"), [("16777217", "16777217 would be rounded"), ("", "it is null.*fill")])
def test_pack_refuses_what_a_vector_cannot_hold(saved, tmp_path, cell, message):
    schema = Schema.of({"v": {"type": "float32", "pack": ["a", "b"]}})
    with pytest.raises(DataError, match=f"line 3, column 'b': {message}"):
        shardmill.convert(saved("in.csv", f"a,b\n0.1,2\n0.2,{cell}\n"), tmp_path / "out", schema=schema)


@pytest.mark.parametrize(
    ("feature", "values", "stored"),
    [
        ({"type": "uint8", "shape": [2, 2], "encoding": "raw"}, [[0, 0], [128, 255]], b"\x00\x00\x80\xff"),
        ({"type": "int16", "shape": [None], "encoding": "raw"}, [1, -1], b"\x01\x00\xff\xff"),
        ({"type": "float64", "encoding": "raw"}, 0.1, np.float64(0.1).tobytes()),
        ({"type": "float64", "shape": [None, None], "encoding": "json"}, [[0.1, None], []], b"[[0.1,null],[]]"),
    ],
)
def test_encodings(tmp_path, feature, values, stored):
    shardmill.write({"x": [None, values, values]}, tmp_path / "out", schema=Schema.of({"x": feature}))
    assert records_in(tmp_path / "out") == [{}, {"x": [stored]}, {"x": [stored]}]
    assert rows_of(tmp_path / "out") == [{"x": None}, {"x": values}, {"x": values}]


def test_sparse_indices_are_checked(tmp_path):
    schema = Schema.of({"v": {"type": "float32", "shape": [5], "sparse": ["i", "v"]}})
    for indices, message in (([5], r"the index 5 is outside \[5\]"), ([1, 2], "differ in number")):
        with pytest.raises(DataError, match=f"row 2.*{message}"):
            shardmill.write({"i": [[0], indices], "v": [[1.0], [1.0]]}, tmp_path / "out", schema=schema)


def test_records_of_bytes_have_no_wrapper(tmp_path):
    shardmill.write({"proto": [b"\x08\x01", b""]}, tmp_path / "out", record_type="bytes")
    assert payloads_in(tmp_path / "out") == [b"\x08\x01", b""]
    assert rows_of(tmp_path / "out") == [{"proto": b"\x08\x01"}, {"proto": b""}]


def test_floats_float32_rounds_and_writes_no_companion(tmp_path):
    shardmill.write({"x": [0.1, 16777217.0], "s": [{"y": [1 / 3]}] * 2}, tmp_path / "out", floats="float32")
    rounded = np.float32([0.1, 16777217, 1 / 3]).tolist()
    assert records_in(tmp_path / "out") == [{"x": [x], "s/y": rounded[2:]} for x in rounded[:2]]


def test_another_schema_casts_what_was_written(tmp_path):
    table = pa.table({"at": pa.array([5000], pa.timestamp("ms")), "a": [{"b": 1}], "a/b": [2], "n": [0.1 + 0.2]})
    shardmill.write(table, tmp_path / "out")
    schema = Schema.of({"at": "timestamp(s)", "a": "struct<b: int8>", "n": {"type": "string", "from": "text"}})
    found = shardmill.read(tmp_path / "out", schema=schema).read_all()
    assert (found["at"][0].value, found["a"][0].as_py(), found["text"][0].as_py()) == (5, {"b": 1}, repr(0.1 + 0.2))


def test_one_column_can_feed_two_features(saved):
    schema = Schema.of({"n": "int64", "spelt": {"type": "string", "from": "n"}})
    shardmill.convert(source := saved("in.csv", "n\n007\n"), source.parent / "out", schema=schema)
    assert records_in(source.parent / "out") == [{"n": [7], "spelt": [b"007"]}]
