import json
import random
from dataclasses import replace

import pyarrow as pa
import pytest

import shardmill
from shardmill import DataError, Schema
from shardmill.formats.json import wrapping
from shardmill.job.source import open_source
from shardmill.job.spec import ReadSpec

CHATS = [
    {"messages": [{"role": "user", "content": "Hi"}, {"role": "bot", "content": [{"type": "text", "text": "é\n"}]}]},
    {"messages": [{"role": "bot", "content": None, "calls": [{"name": "f", "arguments": {"x": 1}}]}, {"role": "tool"}]},
    {"messages": [{"role": "bot", "calls": [{"name": "g", "arguments": {"y": None}}]}], "id": 3},
]
SPANS = [{"text": "Oslo ]}", "spans": [[0, 4, "CITY"]]}, {"text": '\\"', "spans": []}]
ANNOTATIONS = [
    {"id": 1, "bbox": [1, 2.5, 3, 4], "segmentation": [[1.5, 2]]},
    {"id": 2, "bbox": [0, 0, 1, 1], "segmentation": {"counts": [3, 4], "size": [2, 2]}},
]
COCO = {"info": {"annotations": "]"}, "n": 1, "images": [{"id": 1}], "annotations": ANNOTATIONS, "last": None}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def back(dataset, **options):
    path = dataset.with_name("back.jsonl")
    shardmill.convert(dataset, path, mode="overwrite", **options)
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def there_and_back(source, **options):
    shardmill.convert(source, source.with_name("out"), mode="overwrite", **options)
    return back(source.with_name("out"))


LAYOUTS = [
    (lines, None),
    (json.dumps, None),
    (lambda rows: "\ufeff" + json.dumps(rows, indent=2).replace("\n", "\r\n"), None),
    (lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows), None),
    (lambda rows: json.dumps({"v": 1, "é": rows, "z": ['"]']}, indent="\t"), "é"),
]


@pytest.mark.parametrize("rows", [CHATS, SPANS, ANNOTATIONS, [{"a": 1}, {"b": 2}, {}, {"a": None}]])
@pytest.mark.parametrize(("spell", "field"), LAYOUTS)
def test_the_same_documents_come_back(saved, rows, spell, field):
    assert there_and_back(saved("in.json", spell(rows)), json_field=field) == rows


def test_a_document_goes_there_and_back_on_every_engine(saved, tmp_path, engine):
    source = saved("in.json", json.dumps(COCO | {"annotations": ANNOTATIONS + CHATS}, indent=1))
    shardmill.convert(source, tmp_path / "out", json_field="annotations", engine=engine)
    assert back(tmp_path / "out", engine=engine) == ANNOTATIONS + CHATS


def test_one_object_with_an_array_of_objects_needs_a_choice(saved):
    source = saved("in.json", json.dumps(COCO))
    with pytest.raises(DataError, match=r"'images', 'annotations'.*json_field"):
        shardmill.read(source)
    assert there_and_back(source, json_field=".") == [COCO]


@pytest.mark.parametrize(
    ("text", "field", "message"),
    [
        ('[{"a": 1},\n{"a": 2}', None, "line 2: it is not valid JSON, as it ends too soon"),
        ('[{"a": 1}\n{"a": 2}]', None, "line 2: it is not valid JSON"),
        ('[{"a": 1},]', None, "line 1: it is not valid JSON"),
        ('[{"a": 1}, {"a": [1\n2]}]', None, "row 2: it is not valid JSON"),
        ('[{"a": 1}, 2]', None, "row 2: it holds a number, not an object"),
        ('[{"a": 1}]\n[{"a": 2}]', None, "line 2: more follows its array"),
        ('{"data": []}', "date", "no key 'date'.*Did you mean 'data'"),
        ('{"data": 1}', "data", "holds no array"),
        ('{"data": [{}], "data": []}', "data", "given twice"),
        ('{"u": [{"v": {"w": 1}}]}\n{"u": [{"v": {"w": "n/a"}}]}', None, r"column 'u': its field '\[\].v.w' holds a"),
    ],
)
def test_a_bad_document_names_its_place(saved, text, field, message):
    with pytest.raises(DataError, match=message):
        shardmill.read(saved("in.json", text), json_field=field).read_all()


def test_declared_json_takes_any_value(saved):
    rows = [{"a": 1}, {"a": "n/a"}, {"a": {"b": [None]}}, {"a": None}, {}]
    assert there_and_back(saved("in.jsonl", lines(rows)), schema=Schema.of({"a": "json"})) == rows


def test_rare_keys_make_a_map_unless_the_dataset_has_a_struct(saved, tmp_path):
    rows = [{"scores": {f"u{row}": 3, f"v{row}": 5}} for row in range(600)]
    source = saved("in.jsonl", lines(rows))
    assert there_and_back(source) == rows
    assert shardmill.read(tmp_path / "out").schema.types == [pa.map_(pa.string(), pa.int64())]
    shardmill.convert(saved("few.jsonl", lines(rows[:2])), tmp_path / "few")
    assert shardmill.read(source).schema.types[0].num_fields == 1
    shardmill.convert(source, tmp_path / "few", mode="append")
    assert shardmill.read(tmp_path / "few").schema.types[0].num_fields == 1200


def test_a_key_with_one_habit_adds_nothing_to_the_records(saved, tmp_path):
    shardmill.convert(saved("in.jsonl", lines([{"a": 1, "b": None}, {"b": 2}])), tmp_path / "in.tfrecord")
    shardmill.write({"a": [1, None], "b": [None, 2]}, tmp_path / "table.tfrecord")
    assert (tmp_path / "in.tfrecord").read_bytes() == (tmp_path / "table.tfrecord").read_bytes()


def test_exceptions_are_no_column(saved, tmp_path):
    there_and_back(saved("in.jsonl", lines([{"a": 1}, {}, {"a": None}])))
    shardmill.convert(tmp_path / "out", tmp_path / "out.csv")
    assert shardmill.read(tmp_path / "out").read_all().column_names == ["a"]
    assert (tmp_path / "out.csv").read_text().splitlines()[0] == "a"


def test_appends_keep_each_row_as_it_was(saved, tmp_path):
    parts = [[{"a": None, "u": {"x": 1}}, {"a": 1, "u": {"x": 2}}], [{"b": None, "u": {"y": None}}], [{"a": 2, "b": 1}]]
    for index, rows in enumerate(parts):
        shardmill.convert(saved(f"{index}.jsonl", lines(rows)), tmp_path / "out", mode="append")
    assert back(tmp_path / "out") == [row for rows in parts for row in rows]


def random_value(rng, depth):
    kind = rng.randrange(6 if depth else 3)
    if kind < 3:
        return rng.choice([None, None, rng.choice([7, -0.5, 2**70, 1e300]), rng.choice([True, "", 'é\n"]', "7", 1])])
    if kind == 3:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return random_object(rng, depth - 1)


def random_object(rng, depth):
    return {key: random_value(rng, depth) for key in ("a", "b/~", "") if rng.random() < 0.6}


def test_random_documents_come_back_equal_or_are_refused(saved):
    read = 0
    for seed in range(60):
        rng = random.Random(seed)
        rows = [{"id": row} | random_object(rng, 3) for row in range(rng.randrange(2, 5))]
        spell, field = rng.choice(LAYOUTS)
        try:
            found = there_and_back(saved("in.json", spell(rows)), json_field=field)
        except DataError as error:
            assert "declares it as json" in str(error), seed
            continue
        assert found == rows, seed
        read += 1
    assert read > 30


@pytest.mark.parametrize(("spell", "field"), LAYOUTS)
def test_rows_do_not_depend_on_where_a_file_is_cut(saved, monkeypatch, spell, field):
    source = saved("in.json", spell([*SPANS, {"n": 10}, {"n": None}]))

    def read(size):
        monkeypatch.setattr(wrapping, "_READ_BYTES", size)
        opened = open_source(ReadSpec.of(input=source, json_field=field), section_bytes=size)
        surveys = [opened.reader.survey(section, lambda _: None)[1] for section in opened.sections]
        facts = surveys[0]
        for more in surveys[1:]:
            facts = facts.merged(more)
        schema = opened.reader.resolve([replace(each, rows=1) for each in opened.sections], facts, None).schema
        return schema, [row for chunk in opened.reader.read(opened.sections, schema) for row in chunk.data.to_pylist()]

    whole = read(1 << 20)
    assert len(whole[1]) == 4
    for size in range(1, source.stat().st_size):
        assert read(size) == whole, size
