"""An append gives the table that converting all the inputs at once would give, or is refused."""

import json
import random
from datetime import date, datetime

import pyarrow as pa
import pytest

import shardmill
from shardmill import ShardmillError


def table_of(path):
    return shardmill.read(path).read_all()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved_in(folder, texts):
    """A file for each text, in which `|` ends a line."""
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{index}.{'jsonl' if text[0] == '{' else 'csv'}" for index, text in enumerate(texts)]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text.replace("|", "\n") + "\n")
    return paths


def append(path, out, **options):
    """Return the error, if it is refused."""
    before = contents(out)
    try:
        shardmill.convert(path, out, mode="append", **options)
    except ShardmillError as error:
        assert contents(out) == before
        return error
    return None


def assert_as_at_once(out, paths):
    found, expected = table_of(out), table_of(paths)
    assert found.schema == expected.schema, [path.read_text() for path in paths]
    assert found.to_pylist() == expected.to_pylist(), [path.read_text() for path in paths]


JOINED = [
    (['{"v":{"age":3}}', '{"v":{"age":4,"email":"x"}}'], [{"age": 3, "email": None}, {"age": 4, "email": "x"}]),
    (
        ['{"v":[{"a":1},null]}|{"v":[]}|{}', '{"v":[{"b":[0.1]}]}'],
        [[{"a": 1, "b": None}, None], [], None, [{"a": None, "b": [0.1]}]],
    ),
    (['{"v":{"a":null}}', '{"v":{"a":{"b":"x"}}}'], [{"a": None}, {"a": {"b": "x"}}]),
    (['{"v":[]}|{"v":[null]}', '{"v":[1]}'], [[], [None], [1]]),
    (['{"v":[]}|{"v":[null]}', '{"v":[{"a":"x"}]}'], [[], [None], [{"a": "x"}]]),
    (['{"v":1.5}', '{"v":3}'], [1.5, 3.0]),
    (["v|abc", "v|123|007"], ["abc", "123", "007"]),
    (["v|1.5", "v|3"], [1.5, 3.0]),
    (["v,q|,x", 'v,q|"2,5",x'], [None, 2.5]),
    (["v|NA", "v|abc", "v|1"], ["NA", "abc", "1"]),
    (["v;q|1.234,5;x", "v,q|1.500,z"], [1234.5, 1.5]),
    (["v;q|1.234,5;x", "v,q|1.500,z", "v;q|1.500;z"], [1234.5, 1.5, 1500.0]),
    (["v,q|1.25,x", "v;q|2,5;z"], [1.25, 2.5]),
    (["v|13/01/2024", "v|2024-01-14", "v|01/02/2024"], [date(2024, 1, 13), date(2024, 1, 14), date(2024, 2, 1)]),
    (["v|13/01/2024", "v|01/14/2024"], [date(2024, 1, 13), date(2024, 1, 14)]),
]


@pytest.mark.parametrize(("texts", "values"), JOINED)
def test_an_append_equals_one_job(tmp_path, texts, values):
    paths, out = saved_in(tmp_path, texts), tmp_path / "out"
    for path in paths:
        assert append(path, out) is None
    assert table_of(out)["v"].to_pylist() == values
    assert_as_at_once(out, paths)


@pytest.mark.parametrize("shape", ["%s", "[%s,null]", '{"a":%s}', '[{"a":[%s]}]'])
def test_keys_are_added_to_an_empty_struct(tmp_path, shape):
    texts = [f'{{"v":{shape % "{}"}}}|{{}}', f'{{"v":{shape % json.dumps({"b": "x"})}}}']
    paths, out = saved_in(tmp_path, texts), tmp_path / "out"
    for path in paths:
        assert append(path, out) is None
    assert_as_at_once(out, paths)


REFUSED = [
    ["v|10001", "v|02134"],
    ["v|1.5", "v|9007199254740993"],
    ['{"v":1.5}', '{"v":9007199254740993}'],
    ['{"v":[{"zip":10001}]}', '{"v":[{"zip":"02134"}]}'],
    ['{"v":"a"}', '{"v":1}'],
    ["v|1", "v|2.5"],
    ["v|true", "v|yes"],
    ["v|NA", "v|NA", "v|1"],
    ["v|01/02/2024", "v|13/01/2024"],
    ["v|13/01/2024", "v|01/02/2024", "v|01/13/2024"],
    ["v;q|1.500;x", "v;q|1.234,5;x"],
    ["v;q|1.500;x", "q;r|x;2,5"],
]


@pytest.mark.parametrize("texts", REFUSED)
def test_what_would_change_old_or_new_values_is_refused(tmp_path, texts):
    *paths, last = saved_in(tmp_path, texts)
    for path in paths:
        assert append(path, tmp_path / "out") is None
    error = append(last, tmp_path / "out")
    assert error.column == "v"
    assert last.name in str(error)
    assert "at once" in error.remedy


def test_a_file_in_many_sections_has_one_spelling(tmp_path):
    paths = saved_in(tmp_path, ["v;q" + "|1.500;x" * 2000 + "|2,5;x", "v,q" + "|1.500,x" * 2000])
    shardmill.convert(paths, tmp_path / "out", shard_size="10kB-20kB")
    assert table_of(tmp_path / "out")["v"].to_pylist() == [1500.0] * 2000 + [2.5] + [1.5] * 2000


def test_declared_columns_follow_each_file_too(tmp_path):
    paths = saved_in(tmp_path, ["v;q|1.234,5;x", "v,q|1.500,z"])
    table = shardmill.read(paths, schema={"features": {"v": "float64"}}).read_all()
    assert table["v"].to_pylist() == [1234.5, 1.5]


def test_names_match_loosely_unless_a_file_has_both(tmp_path):
    for path in saved_in(tmp_path, ["id,price|1,2", "PRICE,Id|3,4", "price,Price|5,6"]):
        assert append(path, tmp_path / "out") is None
    assert table_of(tmp_path / "out").to_pydict() == {"id": [1, 4, None], "price": [2, 3, 5], "Price": [None, None, 6]}


POINT = pa.struct({"x": pa.int32()})
TYPED = [
    (pa.int32(), "v|7", 7, "v|02134"),
    (pa.float32(), "v|0.5", 0.5, "v|007"),
    (pa.dictionary(pa.int32(), pa.string()), "v|007", "007", '{"v":[]}'),
    (pa.timestamp("ms"), "v|13/01/2024 10:00", datetime(2024, 1, 13, 10), "v|2024-01-13 10:00:00.000001"),
    (pa.binary(), '{"v":"YQ=="}', b"a", '{"v":1}'),
    (pa.list_(pa.int8(), 2), '{"v":[1,2]}', [1, 2], '{"v":[1,"02"]}'),
    (pa.map_(pa.string(), pa.int32()), '{"v":{"k":1}}', [("k", 1)], '{"v":{"k":"01"}}'),
    (POINT, '{"v":{"x":1,"y":2}}', {"x": 1, "y": 2}, '{"v":{"x":1.5}}'),
    (POINT, 'v|"{""x"":1}"', {"x": 1}, 'v|"{""x"":1,""y"":2}"'),
]


@pytest.mark.parametrize(("type_", "good", "value", "bad"), TYPED)
def test_text_is_read_as_a_type_that_inference_never_gives(tmp_path, type_, good, value, bad):
    out = tmp_path / "out"
    shardmill.write(pa.table({"v": pa.nulls(1, type_)}), out)
    good_path, bad_path = saved_in(tmp_path, [good, bad])
    assert append(bad_path, out).column == "v"
    assert append(good_path, out) is None
    assert table_of(out)["v"].to_pylist() == [None, value]
    assert type_ == POINT or table_of(out)["v"].type == type_


def test_feature_lists_take_new_fields(tmp_path):
    paths, out = saved_in(tmp_path, ['{"v":[[{"a":1}],[]]}', '{"v":[[{"b":"x"}]]}']), tmp_path / "out"
    assert append(paths[0], out, record_type="sequence_example") is None
    assert append(paths[1], out) is None
    assert_as_at_once(out, paths)


def test_typed_data_keeps_its_new_fields(tmp_path):
    shardmill.write([{"v": [{"a": 1.5}]}], tmp_path / "out")
    shardmill.write([{"v": [{"b": "x", "a": 2}]}], tmp_path / "out", mode="append")
    assert table_of(tmp_path / "out")["v"].to_pylist() == [[{"a": 1.5, "b": None}], [{"a": 2.0, "b": "x"}]]


@pytest.mark.parametrize("change", [{"fill": 1}, {"derive": "row_number"}])
def test_a_changed_fill_or_derive_is_refused(tmp_path, change):
    first, second = saved_in(tmp_path, ["v|1", "v|2"])
    assert append(first, tmp_path / "out", schema={"features": {"v": "int64"}}) is None
    assert append(second, tmp_path / "out", schema={"features": {"v": {"type": "int64", **change}}})


@pytest.mark.parametrize(("first", "second", "values"), [("a", "1", ["a", "1"]), ("10001", "02134", None)])
def test_folder_columns_join_the_dataset_too(tmp_path, first, second, values):
    errors = []
    for name, value in (("a", first), ("b", second)):
        (tmp_path / name).mkdir()
        saved_in(tmp_path / name / f"v={value}", ["q|x"])
        errors.append(append(tmp_path / name, tmp_path / "out"))
    assert table_of(tmp_path / "out")["v"].to_pylist() == values if values else errors[1].column == "v"


CELLS = [
    ["1", "-20", "300", "NA", ""],
    ["0.25", "1.5", "2.75"],
    ["2,5", "1.234,5", "7,25"],
    ["13/01/2024", "25/12/2023"],
    ["abc", "x y"],
    ["true", "false"],
    ["1.500", "2"],
    ["1,500"],
    ["1,234.5", "1,234,567"],
    ["1.234.567"],
    ["01/02/2024"],
    ["01/14/2024"],
    ["2024-01-14", ""],
    ["NA", ""],
    ["02134", "9007199254740993", "12345678901234567890123"],
]
STEADY = 6  # the first kinds of cell give one type, whichever of them a file has


def random_csv(rng, kinds, is_steady):
    delimiter, names = rng.choice(",;\t"), rng.sample(sorted(kinds), 2)
    pools = [kinds[name] if is_steady or rng.random() < 0.5 else rng.choice(CELLS) for name in names]
    rows = [[f'"{cell}"' if (cell := rng.choice(pool)) else "" for pool in pools] for _ in range(rng.randint(2, 3))]
    return "|".join(delimiter.join(row) for row in [["id", *names], *(["1", *row] for row in rows)])


def random_shape(rng, depth=0):
    kind = rng.choice(["scalar", "list", "object"] if depth < 3 else ["scalar"])
    if kind == "scalar":
        return rng.choice([1, 0.1, "x", True])
    return [random_shape(rng, depth + 1)] if kind == "list" else {key: random_shape(rng, depth + 1) for key in "abc"}


def random_value(rng, shape, gaps):
    if rng.random() < gaps / 2:
        return rng.choice([None, None, None, 3])
    if isinstance(shape, list):
        return [random_value(rng, shape[0], gaps) for _ in range(rng.randint(rng.random() > gaps, 2))]
    if isinstance(shape, dict):
        keys = rng.sample(sorted(shape), rng.randint(rng.random() > gaps, 3))
        return {key: random_value(rng, shape[key], gaps) for key in keys}
    return shape


def random_texts(rng, is_json, is_steady):
    if is_json:
        shape = {"u": random_shape(rng), "v": [random_shape(rng, 1)]}
        return [
            json.dumps({"id": 1} | {k: random_value(rng, shape[k], 0.3 * (not is_steady)) for k in shape})
            for _ in "123"
        ]
    kinds = {name: rng.choice(CELLS[:STEADY] if is_steady else CELLS) for name in "abc"}
    return [random_csv(rng, kinds, is_steady) for _ in "123"]


@pytest.mark.parametrize("is_steady", [False, True])
@pytest.mark.parametrize("is_json", [False, True])
def test_random_appends_equal_one_job_or_change_nothing(tmp_path, is_json, is_steady):
    seeds, refusals = range(25), 0
    for seed in seeds:
        folder, taken = tmp_path / str(seed), []
        for path in saved_in(folder, random_texts(random.Random(seed), is_json, is_steady)):
            if append(path, folder / "out"):
                refusals += 1
            else:
                taken.append(path)
        if taken:
            assert_as_at_once(folder / "out", taken)
    assert refusals <= len(seeds) * (0.1 if is_steady else 1.75)
