import gzip
import json
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import DataError, Schema, SchemaError
from shardmill.cells.json_values import Documents
from shardmill.cells.spelling import TEXT


def rows_of(path, **options):
    return shardmill.read(path, **options).read_all().to_pylist()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "one\n\n two\u2028ü \n"),
        ("a.TXT", "\ufeffone\r\n\r\n two\u2028ü "),
        ("a.txt", "one\r\r two\u2028ü \r"),
        ("a.txt.gz", gzip.compress("one\n\n two\u2028ü \n".encode())),
    ],
)
def test_text_is_a_row_for_each_line(saved, name, content):
    assert rows_of(saved(name, content), text_field="line") == [{"line": line} for line in ("one", "", " two\u2028ü ")]


def test_one_text_file_is_cut_into_tasks_and_numbered_as_a_whole(saved, tmp_path):
    lines = ["x" * (index % 50 if index != 777 else 30_000) for index in range(9000)]
    sources = [saved("a.txt", "\n".join(lines[:5000]) + "\n"), saved("b.txt", "\n".join(lines[5000:]) + "\n")]
    schema = Schema.of({"n": {"type": "int64", "derive": "row_number"}, "line": "string"})
    shardmill.convert(sources, tmp_path / "out", schema=schema, shard_size="60kB")
    assert rows_of(tmp_path / "out") == [{"n": index, "line": line} for index, line in enumerate(lines)]
    assert len(shardmill.convert(sources[0], tmp_path / "parts", to="text", shard_size="30kB").shards) > 2


@pytest.mark.parametrize(
    ("content", "rows"),
    [("a\r\rb\r", 3), ("a\rb", 2), ("line\r" * 30_000, 30_000), ("a\rb" * 30_000 + "\nc\n", 2), ("a\r\r\nb\r\n", 2)],
    ids=range(5),
)
def test_cr_ends_lines_only_in_a_file_without_lf(saved, tmp_path, content, rows):
    shardmill.convert(saved("in.txt", content), tmp_path / "out", shard_size="200kB")
    assert len(rows_of(tmp_path / "out")) == rows
    shardmill.convert(tmp_path / "out", tmp_path / "back.txt")
    assert (tmp_path / "back.txt").read_bytes() == content.encode()


def test_json_lines_may_end_with_cr(saved):
    assert rows_of(saved("in.jsonl", '{"a": 1}\r{"a": 2}\r')) == [{"a": 1}, {"a": 2}]
    with pytest.raises(DataError, match="line 2: it is not valid JSON"):
        rows_of(saved("in.jsonl", '{"a": 1}\r{"a": \r'))


def test_a_json_number_is_not_base64(saved):
    with pytest.raises(DataError, match="line 1, column 'a': it holds a number where binary belongs"):
        rows_of(saved("in.jsonl", '{"a": 1234}'), schema=Schema.of({"a": "binary"}))


def test_empty_json_lines_need_a_schema(saved):
    assert rows_of(saved("in.jsonl", "\n"), schema=Schema.of({"a": "int64"})) == []
    with pytest.raises(DataError, match=r"in.jsonl: it is empty"):
        rows_of(saved("in.jsonl", ""))


def test_text_errors_name_their_line(saved, tmp_path):
    with pytest.raises(DataError, match=r"a.txt, line 9001: the byte 0xe9 is not UTF-8.*`encoding`"):
        shardmill.convert(saved("a.txt", b"fine\n" * 9000 + b"caf\xe9\n"), tmp_path / "out", shard_size="30kB")
    with pytest.raises(DataError, match=r"a.txt.gz: it is damaged"):
        rows_of(saved("a.txt.gz", gzip.compress(b"line\n" * 99)[:-9]))


@pytest.mark.parametrize(
    ("data", "kind", "message"),
    [
        ({"t": ["a", "b\nc"]}, DataError, "row 2, column 't': it holds a line break"),
        ({"t": ["a\rb", "c\r"]}, DataError, "row 2, column 't': it holds a line break"),
        ({"t": ["a", None]}, DataError, "row 2, column 't': it is null"),
        ({"t": ["a"], "u": ["b"]}, SchemaError, "one column, but there are 2"),
    ],
)
def test_text_output_refuses_what_would_not_come_back(tmp_path, data, kind, message):
    with pytest.raises(kind, match=message):
        shardmill.write(data, tmp_path / "out.txt")
    assert not list(tmp_path.iterdir())


def test_json_lines_are_typed_by_all_their_values(saved):
    lines = [
        '\ufeff{"id": 9007199254740993, "x": 1, "day": "2024-01-01", "l": [null, "a"], "o": {"a": 1}}\r',
        "",
        *["{}"] * 3,
        '{"x": 1e2, "big": 12345678901234567890123, "o": {"b": [[], [true]]}, "s": "\\ud83d\\ude00\\n"}',
    ]
    first, *_, last = rows = rows_of(saved("in.jsonl", "\n".join(lines)))
    assert len(rows) == 5
    assert first == {
        "id": 2**53 + 1,
        "x": 1,
        "day": "2024-01-01",
        "l": [None, "a"],
        "o": {"a": 1, "b": None},
        "big": None,
        "s": None,
    }
    assert (last["x"], last["big"], last["o"]["b"], last["s"]) == (
        100,
        Decimal("12345678901234567890123"),
        [[], [True]],
        "😀\n",
    )


def test_a_schema_reads_objects_as_maps_and_skips_unruly_keys(saved):
    source = saved("in.jsonl", '{"m": {"a": 1, "b": 2}, "odd": 1, "id": 7}\n{"m": {}, "odd": [], "id": "x"}\n')
    schema = Schema.of({"m": "map<string, int8>", "id": "string"})
    assert rows_of(source, schema=schema) == [{"m": [("a", 1), ("b", 2)], "id": "7"}, {"m": [], "id": "x"}]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 1', "line 3: it is not valid JSON, as it ends too soon"),
        ('{"a": 1} {"a": 2}', "line 3: it is not valid JSON"),
        ('{"a": "\\ud800"}', "line 3: it has an escape"),
        ("null", "line 3: it holds null, not an object"),
        ('{"a": 1, "a": 2}', "line 3: the key 'a' is given twice"),
        ('{"a": ' + "[" * 9999, "line 3: it nests more than 64"),
        ('{"a": "x"}', "column 'a': it holds a (number|string) at .*in.jsonl, line [13] but a .*line [13]"),
    ],
)
def test_bad_json_names_its_line(saved, line, message):
    with pytest.raises(DataError, match=message):
        rows_of(saved("in.jsonl", f'{{"a": 1}}\n\n{line}\n'))


def test_a_value_that_does_not_fit_names_its_line(saved):
    with pytest.raises(DataError, match="line 3, column 'a': '1.5' is not a valid int64"):  # noqa: RUF043
        rows_of(saved("in.jsonl", '{"a": [1]}\n\n{"a": [2, 1.5]}\n'), schema=Schema.of({"a": "list<int64>"}))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=6,
)


@given(JSON, st.integers(0, 99), st.sampled_from(["", "", *'"\\,:[]{}0-.e u']), st.integers(0, 1))
def test_the_tokenizer_accepts_what_pythons_json_accepts(value, at, inserted, removed):
    text = json.dumps(value)
    text = text[: at % len(text)] + inserted + text[at % len(text) + removed :]
    try:
        json.dumps(json.loads(text) if text.strip() else None, ensure_ascii=False).encode()
    except ValueError:
        with pytest.raises(DataError):
            Documents(pa.array([text], TEXT))
    else:
        assert len(Documents(pa.array([text], TEXT)).roots) == 1


def test_json_lines_output_is_what_python_reads(tmp_path):
    rows = [
        {"s": 'q"\\\x01\u2028é', "f": 1e-7, "l": [{"a": None}], "b": True},
        {"s": None, "f": -float("inf"), "l": [], "b": None},
    ]
    shardmill.write(rows, tmp_path / "out.jsonl")
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines())) == rows
