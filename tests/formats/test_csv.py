import bz2
import csv
import gzip
import io
import random
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardmill
import strategies
from oracles import assert_same
from shardmill import DataError, Schema
from shardmill.job import Progress, local
from shardmill.job.source import open_source
from shardmill.job.spec import ReadSpec

CLEAN = 'id,name,price\n1,"Smith, ""J""",2.5\n2,"two\nlines",\n3,5" pipe,4.25\n'
ROWS = [{"id": 1, "name": 'Smith, "J"', "price": 2.5}, {"id": 2, "name": "two\nlines", "price": None}]
ROWS += [{"id": 3, "name": '5" pipe', "price": 4.25}]


def separated(delimiter):
    return CLEAN.replace(",", delimiter).replace(f"Smith{delimiter}", "Smith,")


def table_of(path, **options):
    return shardmill.read(path, **options).read_all()


AS_SAVED = {
    "clean.csv": CLEAN,
    "semicolons.csv": separated(";"),
    "tabs.tsv": separated("\t"),
    "tabs.csv": separated("\t"),
    "bars.CSV": separated("|"),
    "hint.csv": "sep=;\n" + separated(";"),
    "bom.csv": "\ufeff" + CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n").replace("two\r\n", "two\n"),
    "cr.csv": CLEAN.replace("\n", "\r").replace("two\r", "two\n"),
    "unended.csv": CLEAN[:-1],
    "blank rows.csv": "\n\n" + CLEAN.replace("2.5\n", "2.5\n\n  \n") + "\n\n",
    "title.csv": "Sales report\n\n" + CLEAN,
    "padded title.csv": "Sales report,,\n,,\n" + CLEAN,
    "spaced header.csv": CLEAN.replace("id,name,price", " id , name,price "),
    "stray delimiters.csv": 'id,name,price,,\n1,"Smith, ""J""",2.5,,\n2,"two\nlines",,,\n3,5" pipe,4.25,,\n',
    "spaced.csv": 'id, name, price\n1,"Smith, ""J""", 2.5\n2,"two\nlines", \n3, 5" pipe, 4.25\n',
    "decimal commas.csv": separated(";").replace(".", ","),
    "quoted title.csv": '"Sales report"\n' + separated(";"),
    "report[1].csv": CLEAN,
    "a.csv.gz": gzip.compress(CLEAN[:30].encode()) + gzip.compress(CLEAN[30:].encode()),
    "a.csv.bz2": bz2.compress(CLEAN.encode()),
    "a.csv.zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_a_file_as_people_save_it_gives_the_clean_table(saved, name):
    assert table_of(saved(name, AS_SAVED[name])).to_pylist() == ROWS


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_are_named(saved, encoding):
    path = saved("in.csv", "a,b\n1,x\n2,ä\n".encode(encoding))
    assert table_of(path, encoding=encoding)["b"].to_pylist() == ["x", "ä"]
    with pytest.raises(DataError, match=f"line {1 if encoding == 'utf-16' else 3}: .*UTF-8.*`encoding`"):
        table_of(path)


@pytest.mark.parametrize(
    ("encoding", "bad"), [("cp1252", b"\x81"), ("utf-16-le", b"\x00\xdc"), ("shift_jis", b"\x81 ")]
)
@pytest.mark.parametrize("rows", [1, 40_000])
def test_bad_bytes_in_a_named_encoding_name_their_line(saved, encoding, bad, rows):
    path = saved("in.csv", ("a,b\n" + "1,x\n" * rows + "2,").encode(encoding) + bad + "\n3,y\n".encode(encoding))
    with pytest.raises(DataError, match=f"in.csv, line {rows + 2}: it is not {encoding} text.*`encoding`"):
        table_of(path, encoding=encoding)


@pytest.mark.parametrize("text", ["a,b\n", "a,b", "a;b\r\n\r\n"])
def test_a_header_alone_is_a_table_without_rows(saved, tmp_path, text):
    source = saved("in.csv", text)
    assert table_of(source).schema == pa.schema({"a": pa.null(), "b": pa.null()})
    shardmill.convert(source, tmp_path / "out", schema=Schema.of({"a": "int64", "b": "string"}))
    shardmill.convert(tmp_path / "out", tmp_path / "back.csv")
    assert (tmp_path / "back.csv").read_text() == "a,b\n"


def test_a_utf8_file_is_not_read_as_another_encoding(saved):
    with pytest.raises(DataError, match="Leave out `encoding`"):
        table_of(saved("in.csv", "\ufeffa,b\n1,é\n"), encoding="cp1252")


def test_a_named_delimiter_keeps_the_space_after_it(saved):
    assert table_of(saved("in.csv", "a, b\n1, x\n"), delimiter=",").to_pylist() == [{"a": 1, "b": " x"}]


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("2020,2021,2022", ["2020", "2021", "2022"]),
        ("0,1,2", ["0", "1", "2"]),
        ('"5","9","a "', ["5", "9", "a "]),
        ("id,2024-01-01,2024-01-02", ["id", "2024-01-01", "2024-01-02"]),
        (",,column_1", ["column_1_", "column_2", "column_1"]),
    ],
)
def test_unusual_headers_name_every_column(saved, header, names):
    assert table_of(saved("in.csv", header + "\n7,8,9\n")).column_names == names


def test_the_header_of_an_index_and_one_column_is_no_title(saved):
    assert table_of(saved("in.csv", ",size\na,big\nb,5\n")).to_pydict() == {"": ["a", "b"], "size": ["big", "5"]}


NAMES = st.one_of(
    st.text(' a.,;|\t"\n\r\ufeff', max_size=3), st.sampled_from(["A", "1", " 1.5", "2020", "2020-01-01", "column_1"])
)
TEXTS = st.none() | st.text(' a1,;|\t"\n', max_size=3)


@given(st.data(), st.lists(NAMES, min_size=1, max_size=3, unique=True), st.sampled_from(["out.csv", "out.tsv"]))
def test_our_own_csv_comes_back_whatever_its_names(tmp_path_factory, data, names, name):
    rows = data.draw(st.lists(st.fixed_dictionaries(dict.fromkeys(names, TEXTS)), max_size=4))
    table = pa.Table.from_pylist(rows, pa.schema(dict.fromkeys(names, pa.string())))
    path = tmp_path_factory.mktemp("names") / name
    manifest = shardmill.write(table, path)
    quote = '"' if name == "out.tsv" else None  # with tabs, a cell of several lines may look like rows
    assert_same(table_of(path, schema=manifest.schema, quote=quote), table)


def test_files_may_differ_in_their_columns(saved, tmp_path):
    for name, text in {"2": "b,a\nx,1\n", "10": "a,c\n2.5,true\n", "3": "", "4": "a,b", "5": "\n"}.items():
        saved(f"in/part{name}.csv", text)
    assert table_of(tmp_path / "in").to_pydict() == {"b": ["x", None], "a": [1, 2.5], "c": [None, True]}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "-5", "", "NA", str(2**63 - 1), str(-(2**63))], [1, -5, None, None, 2**63 - 1, -(2**63)]),
        *[
            (["1", cell], ["1", cell])
            for cell in ("007", "0x1F", "+49301234", "1" * 23, str(2**63), "12e345", "1_0", "1e999")
        ],
        (["NA", "DE", "", '""'], ["NA", "DE", None, ""]),
        (["1", "2", "0.5"], [1.0, 2.0, 0.5]),
        (["9007199254740993", "0.5"], [Decimal("9007199254740993.0"), Decimal("0.5")]),
        (["0.12345678901234567890123"], [Decimal("0.12345678901234567890123")]),
        (["0.30000000000000004", "1.000000000000000056e-01", "1e-7", "-inf"], [0.1 + 0.2, 0.1, 1e-7, -float("inf")]),
        (["true", "FALSE", "null"], [True, False, None]),
        (["2024-02-29", "NA"], [date(2024, 2, 29), None]),
        (["2023-02-29"], ["2023-02-29"]),
        (["01/02/2024"], ["01/02/2024"]),
        (['"1,234"'], ["1,234"]),
        (
            ["2024-01-01 10:00:00", "2024-01-01T10:00:00.5"],
            [datetime(2024, 1, 1, 10), datetime(2024, 1, 1, 10, 0, 0, 500000)],
        ),
        (["2024-01-01T10:00:00Z"], [datetime(2024, 1, 1, 10, tzinfo=UTC)]),
        (["2024-01-01T10:00:00+02:00"], ["2024-01-01T10:00:00+02:00"]),
    ],
)
def test_inference_changes_no_cell(saved, cells, expected):
    found = table_of(saved("in.csv", "x,y\n" + "".join(f"{cell},z\n" for cell in cells)))["x"].to_pylist()
    assert (found, list(map(type, found))) == (expected, list(map(type, expected)))


def test_printed_doubles_are_inferred_as_doubles(saved):
    rng = random.Random(2)
    values = [rng.uniform(-1, 1) * 10.0 ** rng.randint(-200, 200) for _ in range(3000)]
    text = "shortest,g17,e18\n" + "".join(f"{value!r},{value:.17g},{value:.18e}\n" for value in values)
    assert table_of(saved("in.csv", text)).to_pydict() == dict.fromkeys(["shortest", "g17", "e18"], values)


def test_the_last_row_decides_too(saved, tmp_path):
    source = saved("in.csv", "a,b\n" + "1,\n" * 50_000 + "1.5,text\n")
    manifest = shardmill.convert(source, tmp_path / "out", shard_size="200kB")
    assert manifest.schema == Schema.of({"a": "float64", "b": "string"})


def test_one_column_keeps_its_empty_lines(saved):
    assert table_of(saved("in.csv", 'tags\na|b\n\n""\nc|d\n'))["tags"].to_pylist() == ["a|b", None, "", "c|d"]


def test_a_very_long_cell(saved):
    cell = "long,\n" * 2_000_000
    assert table_of(saved("in.csv", f'a,b\n1,"{cell}"\n2,x\n'))["b"].to_pylist() == [cell, "x"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a,b\n1,"x\ny"\n2,"open\n3,z\n', "line 4: a quote opens here and never closes"),
        ('a,b\n1,"x\ny"\n\n2\n', "line 5: the row has 1 cell"),
        ("a,b\n" + "1,2\n" * 3000 + "1,2,3\n", "line 3002: the row has 3 cell"),
        ("\na,b,a\n1,2,3\n", "line 2: the header names 'a' 2 times"),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", "line 1: the first row looks like data.*header=False"),
        ('a,b\n1,"open\n2,"y"\n3,z\n', "line 2: a quote opens here and closes in the middle of a cell"),
        ('a,b\n1,x\n2,"say \\"hi\\" twice"\n', "line 3: a quote opens here and closes in the middle of a cell"),
        ('"5,1","3,5"\n"4,9","3,0"\n', "line 1: the first row looks like data"),
        ("Bob,Paris,34\nEve,Oslo,7\n", "line 1: the first row looks like data"),
        ("2024-01-01,x\n2024-01-02,y\n", "line 1: the first row looks like data"),
        (gzip.compress(b"a,b\n", mtime=0), "line 1: it is compressed with gzip"),
        ("a,b\n1,2\n".encode("utf-16-be"), "line 1: it is not UTF-8.*utf-16-be"),
        ("1,2,3\n4,5,6\n", "line 1: the first row looks like data"),
        ('"5.1","3.5"\n"4.9","3.0"\n', "line 1: the first row looks like data"),
        ("Report\n\na,b\n1,2\n3,4\n2 rows\n", "line 6: the row has 1 cell.*footer"),
        ("a,b\r1,2\r3\r4,5\r", "line 3: the row has 1 cell"),
        ("a,b;c\n1,2;3\n", "line 1: .*commas or by semicolons.*`delimiter`"),
    ],
)
def test_a_broken_or_ambiguous_file_names_its_line(saved, tmp_path, text, message):
    with pytest.raises(DataError, match=f"in.csv, {message}"):
        shardmill.convert(saved("in.csv", text), tmp_path / "out", shard_size="20kB")
    assert not (tmp_path / "out").exists()


def test_options_override_each_guess(saved):
    assert table_of(saved("in.csv", "1,2\n"), header=False).to_pylist() == [{"column_1": 1, "column_2": 2}]
    assert table_of(saved("in.csv", "5,9\n1,2\n"), header=True).column_names == ["5", "9"]
    assert table_of(saved("in.csv", "a,b;c\n1,2;3\n"), delimiter=";").column_names == ["a,b", "c"]
    assert table_of(saved("in.csv", "made,today\na,b\n1,2\n"), skip_rows=1).to_pylist() == [{"a": 1, "b": 2}]


CELLS = st.one_of(
    st.text('ab,"\n\r\ufeff', max_size=6).map(lambda text: '"' + text.replace('"', '""') + '"'),
    st.sampled_from(["a", "", '5" pipe', 'x""', "\ufeffa", '\ufeff"a']),
)


@settings(max_examples=40)
@given(st.lists(st.tuples(CELLS, CELLS, st.sampled_from(["\n", "\r\n", "\n\n", "\r"])), min_size=1, max_size=5))
def test_cut_at_every_offset_it_gives_the_rows_of_pythons_csv(tmp_path_factory, rows):
    text = "a,b\n" + "".join(f"{first},{second}{end}" for first, second, end in rows)
    path = tmp_path_factory.mktemp("cuts") / "in.csv"
    path.write_bytes(text.encode())
    expected = [row for row in csv.reader(io.StringIO(text, newline="")) if row][1:]
    spec = ReadSpec.of(input=path, schema=Schema.of({"a": "string", "b": "string"}), delimiter=",", skip_rows=0)
    for size in range(1, len(text)):
        source = open_source(spec, section_bytes=size)
        schema, splits = local.settle(source, Progress()), source.sections
        found = []
        for split in splits:
            found += [
                [cell or "" for cell in row.values()]
                for batch in source.batches.tables([split], schema, None)
                for row in batch.to_pylist()
            ]
        assert found == expected


@given(strategies.tables(), st.sampled_from(["out.csv", "out.tsv", "out.jsonl"]))
def test_csv_and_json_lines_keep_every_value_under_the_same_schema(tmp_path_factory, table, name):
    path = tmp_path_factory.mktemp("text") / name
    manifest = shardmill.write(table, path)
    assert_same(table_of(path, schema=manifest.schema), table)


def test_csv_output_spells_nested_values_as_json_and_bytes_as_base64(tmp_path):
    shardmill.write(
        {"l": [[1, None]], "s": [{"k": "é"}], "b": [b"\x00\xff"], "f": [2.0], "e": [""], "n": [None]},
        tmp_path / "out.csv",
    )
    assert (tmp_path / "out.csv").read_text() == 'l,s,b,f,e,n\n"[1,null]","{""k"":""é""}",AP8=,2.0,"",\n'


def test_a_folder_of_csv_keeps_its_types_in_its_manifest(tmp_path):
    table = pa.table({"code": ["1", "2"], "small": pa.array([1, 2], pa.int8())})
    shardmill.write(table, tmp_path / "out", to="csv", compression="gzip")
    assert_same(table_of(tmp_path / "out"), table)


def test_public_files_get_the_types_that_a_person_would_choose(samples):
    penguins = table_of(samples / "public/penguins_raw.csv")
    typed = {field.name: str(field.type) for field in penguins.schema if field.type != pa.string()}
    assert typed == {
        **dict.fromkeys(["Sample Number", "Flipper Length (mm)", "Body Mass (g)"], "int64"),
        **dict.fromkeys(
            ["Culmen Length (mm)", "Culmen Depth (mm)", "Delta 15 N (o/oo)", "Delta 13 C (o/oo)"], "double"
        ),
        "Date Egg": "date32[day]",
    }
    for path in (samples / "public").glob("spectrum_*.csv"):
        found = [["" if cell is None else str(cell) for cell in row.values()] for row in table_of(path).to_pylist()]
        assert found == list(csv.reader(io.StringIO(path.read_text("utf-8"))))[1:]
