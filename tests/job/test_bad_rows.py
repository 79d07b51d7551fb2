"""Quarantine: every row is either written or set aside with its reason."""

import base64
import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from oracles import example, framed, shards
from shardmill import DataError

SCHEMA = {"features": {"id": {"type": "int8", "required": True}, "name": "string"}}


def quarantined(source, out, **options):
    manifest = shardmill.convert(source, out, on_bad_rows="quarantine", **options)
    paths = [out / name if out.is_dir() else out.parent / name for name in manifest.side_files]
    bad = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    assert sum(row["rows"] for row in bad) == manifest.quarantined
    return shardmill.read(out).read_all(), bad


CSV = b'id,name\n1,a\nx,=1+1\n\n2,"two\nlines"\n3\n4,caf\xe9\n,none\n300,big\n5,e,extra\n6,f\n'


@pytest.mark.parametrize("name", ["in.csv", "in.csv.gz"])
def test_each_kind_of_bad_csv_row(saved, tmp_path, engine, name):
    source = saved(name, gzip.compress(CSV) if name.endswith("gz") else CSV)
    table, bad = quarantined(source, tmp_path / "out", schema=SCHEMA, engine=engine)
    assert table.to_pydict() == {"id": [1, 2, 6], "name": ["a", "two\nlines", "f"]}
    assert [(row["place"], row["column"], row.get("text")) for row in bad] == [
        ("line 3", "id", "x,=1+1"),
        ("line 7", None, "3"),
        ("line 8", None, None),
        ("line 9", "id", ",none"),
        ("line 10", "id", "300,big"),
        ("line 11", None, "5,e,extra"),
    ]
    assert (bad[0]["file"], base64.b64decode(bad[2]["base64"])) == (str(source), b"4,caf\xe9")
    assert "'x' is not a valid int8" in bad[0]["reason"]


def test_the_default_fails_and_names_the_value(saved, tmp_path):
    with pytest.raises(DataError, match=r"in\.csv, line 3, column 'id': 'x' is not a valid int8"):
        shardmill.convert(saved("in.csv", "id,name\n1,a\nx,b\n"), tmp_path / "out", schema=SCHEMA)


def test_json_lines_text_and_parquet(saved, tmp_path):
    lines = ['{"id": 1}', "", "{oops", "[1]", '{"id": 2, "id": 3}', '{"id": 4, "late": true}']
    table, bad = quarantined(saved("in.jsonl", "\n".join(lines)), tmp_path / "a")
    assert table.to_pydict() == {"id": [1, 4], "late": [None, True]}
    assert [(row["place"], row["text"]) for row in bad] == [(f"line {n + 1}", lines[n]) for n in (2, 3, 4)]
    table, bad = quarantined(
        saved("b.jsonl", '{"id": 1}\n\n{"id": "x"}\n'), tmp_path / "b", schema={"features": {"id": "int8"}}
    )
    assert (len(table), [(row["place"], row["column"]) for row in bad]) == (1, [("line 3", "id")])

    numbered = {"features": {"n": {"type": "int64", "derive": "row_number"}, "text": "string"}}
    table, bad = quarantined(saved("in.txt", b"a\n\xff\n\nb\n"), tmp_path / "c", schema=numbered)
    assert (table.to_pydict(), bad[0]["place"]) == ({"n": [0, 2, 3], "text": ["a", "", "b"]}, "line 2")

    names = pa.array([b"a", b"b", b"\xff"]).view(pa.string())
    pq.write_table(pa.table({"id": [1, 999, 3], "name": names}), tmp_path / "in.parquet")
    table, bad = quarantined(tmp_path / "in.parquet", tmp_path / "d", schema=SCHEMA)
    assert (table["id"].to_pylist(), bad[0]["place"], bad[0]["values"]) == ([1], "row 2", {"id": 999, "name": "b"})
    assert pa.ipc.open_stream(base64.b64decode(bad[1]["arrow"])).read_all()["id"].to_pylist() == [3]


@pytest.mark.parametrize("seed", range(4))
def test_rows_in_equal_rows_written_and_quarantined(saved, tmp_path, seed):
    rng = random.Random(seed)
    kinds = rng.choices(["{},ok", "{},too,many", "x{},cast"], [40, 1, 1], k=1500)
    source = saved("in.csv", "id,name\n0,ok\n" + "".join(f"{kind.format(n)}\n" for n, kind in enumerate(kinds, 1)))
    schema = {"features": {"id": "int32", "n": {"type": "int64", "derive": "row_number"}}}
    table, bad = quarantined(source, tmp_path / "out", schema=schema, shard_size="10kB", delimiter=",")
    good = [0, *(n for n, kind in enumerate(kinds, 1) if kind.endswith("ok"))]
    assert table.to_pydict() == {"id": good, "n": good}
    assert [row["place"] for row in bad] == [f"line {n + 2}" for n in range(1501) if n not in good]


def test_too_many_or_only_bad_rows_fail_and_keep_the_old_dataset(saved, tmp_path, cli):
    shardmill.write({"id": [7]}, out := tmp_path / "out")
    schema = saved("schema.yaml", "features: {id: int8}")
    job = "convert", "--mode=overwrite", "--on-bad-rows=quarantine", "--schema", schema
    source = saved("in.csv", "id\n" + ("1\n" * 999 + "x\n") * 3)
    status, _, error = cli(*job, source, out, "--max-bad-rows=2", "--shard-size=2kB")
    assert (status, "--max-bad-rows allows" in error, "line 1001" in error) == (1, True, True)
    assert "no row is left" in cli(*job, saved("all.csv", "id\nx\n"), out)[2]
    assert (shardmill.read(out).read_all()["id"].to_pylist(), len(list(out.iterdir()))) == ([7], 3)
    assert "Quarantined 3 bad row(s)" in cli(*job, source, out, "--max-bad-rows=3")[1]


def test_an_unclosed_quote_is_never_one_bad_row(saved, tmp_path):
    with pytest.raises(DataError, match=r"line 3: a quote opens here"):
        quarantined(saved("in.csv", 'id,name\n1,a\n2,"b\n3,c\n'), tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "manifest"), [("out", None), ("out", "m/kept.json"), ("out.tfrecord", None), ("out.csv", None)]
)
def test_the_quarantine_goes_with_its_dataset(saved, tmp_path, name, manifest):
    options = {
        "schema": SCHEMA,
        "on_bad_rows": "quarantine",
        "mode": "overwrite",
        "manifest": manifest and tmp_path / manifest,
    }
    shardmill.convert(saved("bad.csv", "id,name\n1,a\nx,b\n"), tmp_path / name, **options)
    (kept,) = tmp_path.rglob("*quarantine.jsonl")
    assert kept.parent == (tmp_path / "m" if manifest else tmp_path / "out" if name == "out" else tmp_path)
    shardmill.convert(saved("good.csv", "id,name\n1,a\n"), tmp_path / name, **options)
    assert not kept.exists()


def test_appends_keep_each_runs_bad_rows(saved, tmp_path):
    for night in "xy":
        _, bad = quarantined(
            saved("in.csv", f"id,name\n1,a\n{night},b\n"), tmp_path / "out", schema=SCHEMA, mode="append"
        )
    assert [row["text"] for row in bad] == ["x,b", "y,b"]


RECORDS = [framed(example({"id": [n], "pad": [bytes(20)]})) for n in range(6)]
SIZE = len(RECORDS[0])


def flipped(data, *offsets):
    return bytes(byte ^ 0x10 if index in offsets else byte for index, byte in enumerate(data))


def test_any_one_damaged_byte_costs_one_record(saved, tmp_path):
    for offset in [*range(0, SIZE, 3), *range(SIZE, 2 * SIZE), 6 * SIZE - 1]:
        source = saved("in.tfrecord", flipped(b"".join(RECORDS), offset))
        table, (bad,) = quarantined(source, tmp_path / "out", mode="overwrite")
        lost = offset // SIZE
        assert table["id"].to_pylist() == [n for n in range(6) if n != lost]
        assert bad["place"] == f"record {lost + 1} at byte {lost * SIZE}"


@pytest.mark.parametrize(
    ("data", "kept"),
    [
        (b"".join(RECORDS)[:-5], [0, 1, 2, 3, 4]),
        (RECORDS[0] + RECORDS[1][:20] + b"".join(RECORDS[2:]), [0, 2, 3, 4, 5]),
        (RECORDS[0] + bytes(9_000_000) + RECORDS[1], [0, 1]),
        (RECORDS[0] + framed(b"\xff\xff no Example") + RECORDS[1], [0, 1]),
        (RECORDS[0] + flipped(framed(example({"pad": [RECORDS[5]]})), 13) + RECORDS[1], [0, 1]),
        (gzip.compress(b"".join(RECORDS), 0)[: 15 + 3 * SIZE + 9], [0, 1, 2]),
    ],
    ids=["cut", "bytes missing", "zeros", "no Example", "a record in a payload", "cut gzip"],
)
@pytest.mark.parametrize("name", ["out", "out.parquet"])
def test_records_after_damage_are_salvaged(saved, tmp_path, data, kept, name):
    with pytest.raises(DataError, match=r"in\.tfrecord, record \d at byte \d+"):
        shardmill.convert(source := saved("in.tfrecord", data), tmp_path / name)
    table, bad = quarantined(source, tmp_path / name)
    assert (table["id"].to_pylist(), sum(row["rows"] for row in bad)) == (kept, 1)


def test_a_file_that_is_no_tfrecord_is_not_salvaged(saved, tmp_path):
    saved("in/a.tfrecord", RECORDS[0]), saved("in/b.tfrecord", "<html>Not found</html>")
    with pytest.raises(DataError, match=r"b\.tfrecord, byte 0: .* is not TFRecord"):
        quarantined(tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_a_manifest_tells_how_many_records_a_cut_lost(tmp_path, compression):
    shardmill.write({"id": list(range(1000, 9000))}, tmp_path / "in", compression=compression)
    (shard,) = shards(tmp_path / "in")
    shard.write_bytes(shard.read_bytes()[: shard.stat().st_size // 2])
    table, bad = quarantined(tmp_path / "in", tmp_path / "out", max_bad_rows=5000)
    assert table["id"].to_pylist() == list(range(1000, 1000 + len(table)))
    assert (len(table) > 3000, len(table) + sum(row["rows"] for row in bad)) == (True, 8000)


def test_verify_reports_every_fault_in_a_file(saved, cli):
    status, _, errors = cli("verify", saved("in.tfrecord", flipped(b"".join(RECORDS), SIZE + 20, 3 * SIZE + 1)[:-1]))
    places = [line.split(", ")[1].split(":")[0] for line in errors.splitlines()]
    assert (status, places) == (1, [f"record {n + 1} at byte {n * SIZE}" for n in (1, 3, 5)])
