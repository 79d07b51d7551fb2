"""Numbers and dates as other countries spell them, and what the summary says about doubtful cells."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from oracles import assert_same
from shardmill import DataError, Schema
from shardmill.job import Progress, local
from shardmill.job.driver import Reading
from shardmill.job.source import open_source
from shardmill.job.spec import ReadSpec
from shardmill.job.stages import survey


def column_file(saved, cells, delimiter=";"):
    return saved("in.csv", f"x{delimiter}y\n" + "".join(f'"{cell}"{delimiter}z\n' for cell in cells))


def read(path, section_bytes=1 << 20, **options):
    """The columns, the schema and the summary's notes."""
    source = open_source(ReadSpec.of(input=path, **options), section_bytes=section_bytes)
    schema = local.settle(source, Progress())
    table = pa.Table.from_batches(source.batches.tables(source.sections, schema, None), schema.to_arrow())
    return table.to_pydict(), schema, "\n".join(source.notes)


WHOLE_OR_A_ROW_AT_A_TIME = pytest.mark.parametrize("section_bytes", [1 << 20, 3])


@WHOLE_OR_A_ROW_AT_A_TIME
@pytest.mark.parametrize(
    ("cells", "expected", "format"),
    [
        (["3", "NA", "-2,5", "1,234", "1,5e-3", "inf"], [3.0, None, -2.5, 1.234, 0.0015, float("inf")], "1234,5"),
        (["0,123"], [0.123], "1234,5"),
        (["1.234", "12", "1.234.567,5"], [1234.0, 12.0, 1234567.5], "1.234,5"),
        (["1,234", "0.5"], [1234.0, 0.5], "1,234.5"),
        (["1,234", "1,234,567", "7"], [1234, 1234567, 7], "1,234.5"),
        (["2,5", "1\u00a0234"], [2.5, 1234.0], "1\u00a0234,5"),
        (["1 234,5"], [1234.5], "1 234,5"),
        (["9007199254740993,5"], [Decimal("9007199254740993.5")], "1234,5"),
        (["01/02/2024", "", "31/01/2024"], [date(2024, 2, 1), None, date(2024, 1, 31)], "%d/%m/%Y"),
        (["1/2/2024", "1/31/2024"], [date(2024, 1, 2), date(2024, 1, 31)], "%m/%d/%Y"),
        (["9 Nov 2007"], [date(2007, 11, 9)], "%d %b %Y"),
        (["31.01.2024 9:05"], [datetime(2024, 1, 31, 9, 5)], "%d.%m.%Y %H:%M"),
        (["1.234", "2.500"], [1.234, 2.5], None),
    ],
)
def test_a_column_with_one_reading_is_typed(saved, cells, expected, format, section_bytes):
    columns, schema, _ = read(column_file(saved, cells), section_bytes)
    assert (columns["x"], list(map(type, columns["x"]))) == (expected, list(map(type, expected)))
    assert schema.features["x"].format == format


@WHOLE_OR_A_ROW_AT_A_TIME
@pytest.mark.parametrize(
    ("cells", "said"),
    [
        (["1,234", "5"], ["'1,234' is ambiguous", '{type: float64, format: "1234,5"}', '"1,234.5"']),
        (["01/02/2024"], ["'01/02/2024' is ambiguous", '{type: date, format: "%d/%m/%Y"}', '"%m/%d/%Y"']),
        (["192.168.100.200"], ['"1.234,5"']),
        (["2,5", "2.5"], ["stays text, since it holds '2,5'"]),
        (["13/01/2024", "01/13/2024"], []),
        (["13/01/2024", "31/02/2024"], []),
        (["13/01/24"], []),
        (["1,2,3"], []),
        (["007,5"], []),
    ],
)
def test_any_other_column_stays_text(saved, cells, said, section_bytes):
    columns, _, notes = read(column_file(saved, cells), section_bytes)
    assert columns["x"] == cells
    assert [words for words in said if words in notes] == said


@WHOLE_OR_A_ROW_AT_A_TIME
@pytest.mark.parametrize("number", ["1.5", "1,5"])
def test_a_stray_cell_among_numbers_is_named(saved, number, section_bytes):
    _, _, notes = read(column_file(saved, [number, "2", "#DIV/0!", "4"]), section_bytes)
    assert "Column 'x' stays text, since it holds '#DIV/0!'" in notes


def test_points_are_doubted_beside_decimal_commas(saved):
    source = saved("in.csv", "price;count\n2,5;1.234\n3,5;980\n")
    columns, _, notes = read(source)
    assert columns == {"price": [2.5, 3.5], "count": ["1.234", "980"]}
    assert "Column 'count' stays text" in notes
    with pytest.raises(DataError, match=r"in.csv, column 'count': its points could be decimal.*'1.234,5'"):
        read(source, schema=Schema.of({"count": "float64"}))
    with pytest.raises(DataError, match="its points could be decimal"):
        read(saved("whole.csv", "a;count\nx;1.000\n"), schema=Schema.of({"count": "int64"}))
    assert read(source, schema=Schema.of({"count": {"type": "int32", "format": "1.234,5"}}))[0]["count"] == [1234, 980]


@pytest.mark.parametrize(("delimiter", "before"), [(";", 30_000), ("\t", 2), (",", 2)])
def test_a_declared_type_finds_its_format_in_the_whole_column(saved, delimiter, before):
    source = column_file(saved, ["1.234"] * before + ["2,5"], delimiter)
    assert read(source, 1 << 16, schema=Schema.of({"X": "float64"}))[0]["X"] == [1234.0] * before + [2.5]


def test_a_pack_takes_one_format_for_all_its_columns(saved):
    schema = Schema.of({"v": {"type": "float32", "pack": ["a", "b", "c"]}})
    assert read(saved("in.csv", "a;b;c\n1;2,5;1,250\n"), schema=schema)[0] == {"a": [1], "b": [2.5], "c": [1.25]}


@pytest.mark.parametrize(
    ("feature", "cell", "message"),
    [
        ("float64", "1,234", "Give the feature a `format`.*'1,234.5'"),
        ("date", "01/02/2024", "give the feature a `format`"),
        ("timestamp", "2024-01-01T10:00:00Z", r"timestamp\(us, UTC\)"),
        ({"type": "float64", "format": "1.234,5"}, "2.5", "its format, '1.234,5'"),
        ({"type": "int64", "format": "1,234.5"}, "12,34", "not a valid int64"),
        ({"type": "int64", "format": "1234,5"}, "2,5", "'2,5' is not a valid int64"),
    ],
)
def test_a_declared_type_refuses_a_doubtful_cell(saved, feature, cell, message):
    with pytest.raises(DataError, match=f"in.csv, line 3, column 'x': .*{message}"):
        read(column_file(saved, ["NA", cell]), schema=Schema.of({"x": feature}))


def test_a_format_reads_offsets(saved):
    schema = Schema.of({"x": {"type": "timestamp(s, UTC)", "format": "%d/%m/%Y %H:%M%z"}})
    columns, _, _ = read(column_file(saved, ["27/10/2024 02:30+0200"]), schema=schema)
    assert columns["x"] == [datetime(2024, 10, 27, 0, 30, tzinfo=UTC)]


def test_a_declared_bool_takes_the_usual_words(saved):
    source = column_file(saved, ["Yes", "no", "t", "F", "1", "0.0", "TRUE", "NA"])
    assert read(source, schema=Schema.of({"x": "bool"}))[0]["x"] == [True, False] * 3 + [True, None]


def test_a_plain_file_under_a_schema_is_read_once(saved):
    source = open_source(
        ReadSpec.of(input=saved("in.csv", "x,d\n1.234,2024-01-01\n"), schema=Schema.of({"x": "float64", "d": "date"}))
    )
    assert survey.STAGE.work(Reading(source)).tasks == []


def test_the_way_back_keeps_the_spelling_and_json_keeps_numbers(saved, tmp_path):
    shardmill.convert(saved("in.csv", "x;d\n-1.234.567,5;31.01.2024\n0,25;01.02.2024\n"), tmp_path / "out")
    for name in ("back.csv", "back.jsonl"):
        shardmill.convert(tmp_path / "out", tmp_path / name)
    assert (tmp_path / "back.csv").read_text() == 'x,d\n"-1.234.567,5",31.01.2024\n"0,25",01.02.2024\n'
    assert (tmp_path / "back.jsonl").read_text().startswith('{"x":-1234567.5,"d":"31.01.2024"}\n')


def test_only_json_strings_follow_a_format(saved):
    source = saved("in.jsonl", '{"x": 1.234}\n{"x": "1.234"}\n{}\n')
    assert read(source, schema=Schema.of({"x": {"type": "float64", "format": "1.234,5"}}))[0]["x"] == [
        1.234,
        1234,
        None,
    ]


@pytest.mark.parametrize("to", ["csv", "jsonl"])
def test_each_folder_is_read_in_its_own_manifests_formats(saved, tmp_path, to):
    shardmill.convert(saved("a.csv", "d\n01/02/2024\n13/02/2024\n"), tmp_path / "days/1", to=to)
    shardmill.convert(saved("b.csv", "d\n02/01/2024\n02/13/2024\n"), tmp_path / "days/2", to=to)
    assert read(tmp_path / "days")[0]["d"] == [date(2024, 2, 1), date(2024, 2, 13)] * 2


NUMBERS = st.one_of(
    st.lists(st.sampled_from([None, float("nan")]) | st.floats(allow_nan=False), max_size=4).map(
        lambda values: pa.array(values, pa.float64())
    ),
    st.lists(st.integers(-(2**63), 2**63 - 1), max_size=4).map(lambda values: pa.array(values, pa.int64())),
    st.lists(st.decimals(-(10**9), 10**9, places=9), max_size=4).map(lambda v: pa.array(v, pa.decimal128(20, 9))),
)


@given(NUMBERS, st.sampled_from(["1234,5", "1.234,5", "1,234.5", "1 234,5", "1\u202f234.5", "1'234.5"]))
def test_numbers_come_back_through_any_format(tmp_path_factory, values, format):
    table, path = pa.table({"x": values}), tmp_path_factory.mktemp("numbers") / "out.csv"
    schema = Schema.of({"x": Schema.from_arrow(table.schema).features["x"].changed(format=format)})
    shardmill.write(table, path, schema=schema)
    assert_same(shardmill.read(path, schema=schema).read_all(), table)


def test_totals_and_rows_of_delimiters_are_kept_and_reported(saved):
    columns, _, notes = read(saved("in.csv", "item,n\npen,1\n,\nink,2\nTotal,3\n"))
    assert columns == {"item": ["pen", None, "ink", "Total"], "n": [1, None, 2, 3]}
    assert "1 row(s) hold only delimiters" in notes
    assert "looks like a total" in notes
    assert read(saved("in.csv", "item,n\nTotal,3\npen,1\n"), 3)[2] == ""
