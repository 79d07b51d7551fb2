"""Bad rows are set aside many at a time, with the result that judging each row by itself would give."""

import gc
import json
import pickle
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import DataError, Schema, arrays
from shardmill.cells import spelling
from shardmill.codec import Codec
from shardmill.formats.csv import parsing

FEATURES = {
    "id": "int64",
    "small": "int8",
    "score": {"type": "float64", "required": True},
    "day": "date",
    "number": {"type": "int64", "derive": "row_number"},
}
SCHEMA = Schema.of(FEATURES)
# Each kind of row, with the column and the words of its error.
CSV_ROWS = [
    (b"%d,1,0.5,2024-01-31", None),
    (b'%d, +2 ,"1e3",NA', None),
    (b"%d,x,0.5,2024-01-31", ("small", "'x' is not a valid int8")),
    (b"%d,300,0.5,nope", ("small", "'300' is not a valid int8")),
    (b'%d,1,"a\nb",2024-01-31', ("score", "is not a valid float64")),
    (b"%d,1,0.5,2023-02-29", ("day", "'2023-02-29' is not a valid date")),
    (b"%d,1,,2024-01-31", ("score", "the feature is required")),
    (b"%d,1,0.5", (None, "the row has 3 cell(s)")),
    (b"%d,1,0.5,,,", (None, "the row has 6 cell(s)")),
    (b"%d,1,\xff\xfe,", (None, "the byte 0xff is not UTF-8")),
]
JSON_ROWS = [
    (b'{"id": %d, "small": 1, "score": 0.5, "day": "2024-01-31"}', None),
    (b'{"id": %d, "score": 2}', None),
    (b'{"id": %d, "small": "x", "score": 1}', ("small", "'x' is not a valid int8")),
    (b'{"id": %d, "small": [1], "score": "y"}', ("small", "it holds an array")),
    (b'{"id": %d, "score": 1, "day": "2023-02-29"}', ("day", "is not a valid date")),
    (b'{"id": %d}', ("score", "the feature is required")),
    (b'{"id": %d, "score": ', (None, "it is not valid JSON")),
    (b"[%d]", (None, "not an object")),
    (b'{"id": %d, "id": 1}', (None, "is given twice")),
    (b'{"id": %d, "day": "\xff"}', (None, "the byte 0xff is not UTF-8")),
]


def quarantined(folder):
    return [json.loads(line) for path in folder.glob("_quarantine*") for line in path.read_text().splitlines()]


def sift(source, out, **options):
    return shardmill.convert(source, out, on_bad_rows="quarantine", max_bad_rows=10**6, **{"schema": SCHEMA} | options)


@pytest.mark.parametrize("limit", [None, 333])
@pytest.mark.parametrize("share", [0.003, 0.1, 0.9])
@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
def test_each_row_is_kept_or_set_aside_in_order_with_its_own_line_and_reason(tmp_path, name, end, share, limit):
    chance, kinds = random.Random(f"{name}{share}"), CSV_ROWS if name == "in.csv" else JSON_ROWS
    text, good, bad = b"id,small,score,day" + end if name == "in.csv" else b"", [], []
    for number in range(1500):
        row, fault = chance.choice(kinds[2:] if number > 10 and chance.random() < share else kinds[:2])
        text += end * (chance.random() < 0.05)
        if limit is None or number < limit:
            line = text.count(b"\n") + 1
            bad.append((f"line {line}", *fault, row % number)) if fault else good.append(number)
        text += row % number + end
    (tmp_path / name).write_bytes(text)
    manifest = sift(tmp_path / name, tmp_path / "out", limit=limit, header=True if name == "in.csv" else None)
    table = shardmill.read(tmp_path / "out").read_all()
    assert table["id"].to_pylist() == table["number"].to_pylist() == good
    assert manifest.quarantined == len(bad)
    for entry, (place, column, words, row) in zip(quarantined(tmp_path / "out"), bad, strict=True):
        assert (entry["place"], entry["column"]) == (place, column)
        assert words in entry["reason"]
        assert "base64" in entry if b"\xff" in row else entry["text"] == row.decode()


def test_the_count_of_tries_does_not_grow_with_the_bad_rows(saved, tmp_path, monkeypatch):
    calls, cut = [], parsing.cut
    monkeypatch.setattr(parsing, "cut", lambda *arguments: calls.append(1) or cut(*arguments))
    pending = Codec._pending
    monkeypatch.setattr(Codec, "_pending", lambda *arguments: calls.append(1) or pending(*arguments))
    rows = (CSV_ROWS[number % 10][0] % number for number in range(20_000) if number % 10 != 9)
    source = saved("in.csv", "id,small,score,day\n" + b"\n".join(rows).decode())
    assert sift(source, tmp_path / "out", header=True).quarantined == 14_000
    assert len(calls) < 50


def test_rows_of_a_table_keep_their_values_and_their_steps(tmp_path):
    lists = [[1, 300] if number % 3 == 0 else [number % 100] for number in range(1000)]
    pq.write_table(pa.table({"id": range(1000), "values": lists}), tmp_path / "in.parquet")
    schema = Schema.of({"id": "int64", "values": {"type": "int8", "shape": [None]}})
    sift(tmp_path / "in.parquet", tmp_path / "out", schema=schema, where="id >= 500")
    kept = shardmill.read(tmp_path / "out").read_all()["id"].to_pylist()
    assert kept == [number for number in range(500, 1000) if number % 3]
    assert [(each["place"], each["values"]) for each in quarantined(tmp_path / "out")] == [
        (f"row {number + 1}", {"id": number, "values": [1, 300]}) for number in range(501, 1000, 3)
    ]


PARTS = ["", " ", "-", "+", ".", "0", "1", "31", "e", "E", "nan", "NaN", "(", ")", "Inf", "inity", "NA", "tRue", "y"]
PARTS += ["2024-01-31", "0000-12-01", "T10:00:00", " 10:00", "Z", " UTC", "x", "\n", ","]
TYPES = [pa.int8(), pa.uint64(), pa.float32(), pa.float64(), pa.bool_(), pa.date32(), pa.timestamp("s", "UTC")]


@given(st.lists(st.lists(st.sampled_from(PARTS), max_size=3).map("".join), max_size=30), st.sampled_from(TYPES))
def test_an_error_tells_of_just_the_cells_that_fail_by_themselves(cells, type_):
    def refused(cells):
        try:
            spelling.from_text(pa.array(cells, pa.string()), type_)
        except DataError as error:
            return [each.row for each in (error, *error.others())]
        return []

    assert refused(cells) == [row for row, cell in enumerate(cells) if refused([cell])]


def test_an_error_that_knows_of_others_can_leave_a_worker():
    with pytest.raises(DataError) as caught:
        arrays.refuse_nulls(pa.array([1, None, None]), "it is null", "Fill it.")
    assert str(pickle.loads(pickle.dumps(caught.value))) == "row 2: it is null. Fill it."


@pytest.mark.parametrize(("name", "kinds"), [("in.csv", CSV_ROWS), ("in.jsonl", JSON_ROWS)])
def test_no_batch_waits_for_the_garbage_collector(tmp_path, name, kinds):
    rows = [kinds[number // 100 % len(kinds) if number % 100 == 99 else 0][0] % number for number in range(20_000)]
    (tmp_path / name).write_bytes(b"id,small,score,day\n" * (name == "in.csv") + b"\n".join(rows))
    gc.collect()
    before = pa.total_allocated_bytes()
    gc.disable()
    try:
        assert sift(tmp_path / name, tmp_path / "out").quarantined == 160
        assert pa.total_allocated_bytes() - before < 100_000
    finally:
        gc.enable()
