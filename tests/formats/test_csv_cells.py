"""The kernels that cut CSV and spell rows agree with Python's own modules, and tiny files with their lone selves."""

import csv
import gzip
import io
import json
import re
from random import Random

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import DataError, ShardmillError
from shardmill.arrays.cells import Cells
from shardmill.arrays.delimited import Syntax
from shardmill.cells.json_text import json_objects, member
from shardmill.cells.rows import CSV_STRINGS, Spelt, spelt_rows
from shardmill.formats.csv import tiny

TEXTS = st.lists(st.sampled_from([*'a,"\n\r\\ \0é', "NA", "x" * 30]), max_size=6).map("".join)
EDGES = [sign * (10**power + off) for power in range(19) for off in (-1, 0) for sign in (1, -1)] + [-(2**63), 2**63 - 1]


@given(
    rows=st.integers(2, 5).flatmap(lambda width: st.lists(st.lists(TEXTS, min_size=width, max_size=width), min_size=1)),
    end=st.sampled_from(["\n", "\r\n", "\r", "\n \n\n"]),
    is_ended=st.booleans(),
)
def test_cells_are_those_that_pythons_writer_wrote(rows, end, is_ended):
    lines = [csv.writer(text := io.StringIO()).writerow(row) and text.getvalue()[:-2] for row in rows]
    data, width = pa.py_buffer((end.join(lines) + end * is_ended).encode()), len(rows[0])
    cells = Cells(data, Syntax(","), width)
    columns = cells.columns(range(width), ["", "NA"], [False] * (width - 1) + [True])
    expected = [[cell or None for cell in row[:-1]] + [None if row[-1] in ("", "NA") else row[-1]] for row in rows]
    assert ([list(row) for row in zip(*map(pa.Array.to_pylist, columns), strict=True)], cells.misfits.size) == (
        expected,
        False,
    )
    assert Cells(data, Syntax(","), width + 1).misfits.size


@given(rows=st.lists(st.tuples(st.none() | TEXTS, st.none() | st.sampled_from(EDGES) | st.integers(-(2**63), 2**62))))
def test_rows_are_spelt_as_python_reads_them(rows):
    texts, numbers = (
        pa.array([None, *(row[index] for row in rows)], kind)[1:] for index, kind in enumerate(["string", "int64"])
    )
    objects = json_objects({'"': member(texts), "n": member(numbers)}, len(rows)).to_pylist()
    assert list(map(json.loads, objects)) == [{'"': text, "n": number} for text, number in rows]
    lines = spelt_rows([Spelt(texts, CSV_STRINGS), member(numbers)], len(rows), closing="\n", null="?").to_pylist()
    expected = [["?" if value is None else str(value) for value in row] for row in rows]
    assert list(csv.reader(io.StringIO("".join(lines), newline=""))) == expected


KINDS = [
    ["1", "22", "", "-3"],
    ["1.5", "1.234", "2"],
    ["1.234", "5.678"],
    ['"1,5"', '"22,25"'],
    ["2027-01-02", ""],
    ["13/01/2027", "01/02/2027"],
    ["word", "NA", '"a\nb"', '""', "Total"],
    ["true", "false"],
]
ODD = ["a", "\\N", "x;y", '"open', "1,2,3,4,5,6,7,8", "a,b,c", "\udcff", " "]


def outcome(folder, output):
    try:
        manifest = shardmill.convert(folder, output, mode="overwrite")
    except ShardmillError as error:
        return str(error)
    typed = {name for name, feature in manifest.schema.features.items() if feature.type != "string"}
    undecided = {name: each for name, each in manifest.recipe.undecided.items() if name in typed}
    return manifest.schema, undecided, shardmill.read(output).read_all().to_pylist()


@pytest.mark.parametrize("case", range(120))
def test_tiny_files_give_together_what_they_give_one_by_one(tmp_path, monkeypatch, case):
    random, delimiter = Random(case), ",,;\t"[case % 4]
    usual = random.choices(KINDS, k=3)
    (tmp_path / "in").mkdir()
    for index in range(12):
        kinds = [random.choice(KINDS) if random.random() < 0.04 else each for each in usual]
        rows = [["a", "b", "c"], *(list(map(random.choice, kinds)) for _ in range(random.randrange(4)))]
        if len(rows) > 1 and random.random() < 0.05:
            rows[-1][random.randrange(3)] = random.choice(ODD)
        text = "\n".join(map(delimiter.join, rows)) + random.choice(["", "\n", "\r\n"])
        (tmp_path / f"in/{index}.csv").write_bytes(text.encode(errors="surrogateescape"))
    together = outcome(tmp_path / "in", tmp_path / "out")
    monkeypatch.setattr(tiny, "_TINY_BYTES", 0)
    monkeypatch.setattr(tiny, "_MOST_HEADERS", 0)
    assert together == outcome(tmp_path / "in", tmp_path / "out")


def test_a_step_names_the_tiny_file_and_the_line_of_a_bad_row(tmp_path, saved):
    for index in range(5):
        saved(f"in/{index}.csv", f"id,x\n{index},1.5\n\n{index},{'inf' if index == 3 else 2}\n")
    with pytest.raises(DataError, match=r"3\.csv, line 4"):
        shardmill.convert(tmp_path / "in", tmp_path / "out", non_finite="fail")


@pytest.mark.parametrize("repeats", [1, 30])
def test_a_dry_run_estimates_compressed_input(tmp_path, caplog, repeats):
    random = Random(0)
    lines = "".join(f"{index},{random.randbytes(90 // repeats).hex() * repeats}\n" for index in range(60_000))
    (source := tmp_path / "in.csv.gz").write_bytes(gzip.compress(f"id,text\n{lines}".encode(), 1))
    with caplog.at_level("INFO", "shardmill"):
        shardmill.convert(source, tmp_path / "out", dry_run=True)
    estimate = float(re.search(r"about ([\d.]+) MB", caplog.text)[1])
    assert estimate == pytest.approx(shardmill.convert(source, tmp_path / "out").bytes / 1e6, rel=0.2)
