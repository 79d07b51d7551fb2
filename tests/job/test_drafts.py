"""Text is read once where a sample has its types, and the result is always that of a survey and then a write."""

import gzip
import json
import logging
import random

import pytest

import shardmill
from shardmill import DataError
from shardmill.formats.lines import LineReader
from shardmill.job import staging
from shardmill.job.stages import draft

ROWS, LATE = 6000, 4400  # no sample has that row
SMALL = {"shard_size": "60-120kB", "workers": 1}


def csv_text(late=None, seed=0):
    chance = random.Random(seed)
    rows = [
        f"{row},{chance.random():.3f},w{chance.randrange(99)},,{1 + row % 12}/0{1 + row % 9}/2024"
        for row in range(ROWS)
    ]
    rows[LATE] = late or rows[LATE]
    return "id,score,word,empty,day\n" + "\n".join(rows) + "\n"


def json_text(late=None):
    rows = [
        {"id": row, "user": {"name": f"w{row % 99}"}, "tags": [row] * (row % 3), "none": None} for row in range(ROWS)
    ]
    rows[LATE] = rows[LATE] if late is None else late
    return "".join(json.dumps(row) + "\n" for row in rows)


USUAL = {"id": 1, "user": {"name": "a"}, "tags": [], "none": None}
INPUTS = {
    "plain.csv": csv_text(),
    "float.csv": csv_text("1.5,0.5,a,,"),
    "zeros.csv": csv_text("007,0.5,a,,"),
    "long.csv": csv_text("1,0.12345678901234567890123,a,,"),
    "filled.csv": csv_text("1,0.5,a,3,"),
    "word.csv": csv_text("1,0.5,a,NA,"),
    "dated.csv": csv_text("1,0.5,a,,31/01/2024"),
    "blank.csv": csv_text(",,,,"),
    "plain.jsonl": json_text(),
    "key.jsonl": json_text(USUAL | {"more": "x"}),
    "double.jsonl": json_text(USUAL | {"more": 0.1}),
    "field.jsonl": json_text(USUAL | {"user": {"name": "a", "age": 3}}),
    "filled.jsonl": json_text(USUAL | {"none": 2}),
    "omitted.jsonl": json_text({}),
    "explicit.jsonl": json_text(USUAL | {"id": None, "more": None}),
    "mixed.jsonl": json_text(USUAL | {"tags": ["x"]}),
    "map.jsonl": json_text(USUAL | {"user": {f"k{key}": "a" for key in range(1500)}}),
}


@pytest.fixture
def written(monkeypatch):
    """The count of rows that each finished task wrote."""
    counts, close = [], staging.TaskWriter.close

    def counted(writer):
        counts.append((receipt := close(writer)).rows_read)
        return receipt

    monkeypatch.setattr(staging.TaskWriter, "close", counted)
    return counts


def outcome(source, out, caplog, **options):
    caplog.clear()
    with caplog.at_level(logging.INFO, "shardmill"):
        manifest = shardmill.convert(source, out, **SMALL | options)
    shards = [(each.records, each.crc32c) for each in manifest.shards]
    notes = [each for each in caplog.messages if "Compiling" not in each]
    assert sorted(path.name for path in out.iterdir() if path.name.startswith(".")) == []
    return manifest.schema, manifest.recipe.undecided, shards, notes


def assert_as_two_passes(source, tmp_path, caplog, monkeypatch, **options):
    guesses, guess = [], draft._guess
    monkeypatch.setattr(draft, "_guess", lambda source: guesses.append(found := guess(source)) or found)
    ours = outcome(source, tmp_path / "drafted", caplog, **options)
    assert any(guesses)
    monkeypatch.setattr(draft, "_is_worth_trying", lambda _: False)
    assert ours == outcome(source, tmp_path / "surveyed", caplog, **options)


@pytest.mark.parametrize("name", INPUTS)
def test_the_result_is_that_of_two_passes(saved, tmp_path, caplog, monkeypatch, name):
    assert_as_two_passes(saved(name, INPUTS[name]), tmp_path, caplog, monkeypatch)


@pytest.mark.parametrize("name", ["plain.csv", "zeros.csv", "key.jsonl"])
def test_so_it_is_for_one_compressed_file_on_two_cores(tmp_path, caplog, monkeypatch, name):
    monkeypatch.setattr(draft, "_STREAM_SAMPLE_ROWS", 100)
    monkeypatch.setattr("shardmill.job.stages.write._LEAST_WEIGHT_AHEAD", 0)
    (source := tmp_path / f"{name}.gz").write_bytes(gzip.compress(INPUTS[name].encode()))
    assert_as_two_passes(source, tmp_path, caplog, monkeypatch, workers=2)


def test_so_it_is_where_one_file_has_a_format_of_its_own(saved, tmp_path, caplog, monkeypatch):
    for number in range(9):
        day = "01/13/2024" if number == 6 else "13/01/2024"
        saved(f"in/{number}.csv", "id,day\n" + f"1,01/02/2024\n2,{day}\n" * 200)
    assert_as_two_passes(tmp_path / "in", tmp_path, caplog, monkeypatch)


def test_an_input_that_keeps_its_types_is_read_once(saved, tmp_path, monkeypatch):
    read, blocks = [], LineReader._blocks

    def counted(*arguments):
        for lines, weight in blocks(*arguments):
            read.append(weight)
            yield lines, weight

    monkeypatch.setattr(LineReader, "_blocks", counted)
    shardmill.convert(source := saved("in.csv", INPUTS["plain.csv"]), tmp_path / "out", **SMALL)
    assert 0.99 < sum(read) / source.stat().st_size < 1.15


def test_a_new_key_spoils_only_its_own_task(saved, tmp_path, written):
    shardmill.convert(saved("in.jsonl", INPUTS["key.jsonl"]), tmp_path / "out", **SMALL)
    assert len(written) > 4
    assert ROWS < sum(written) <= ROWS + max(written)


def test_a_wider_type_stops_the_draft(saved, tmp_path, written):
    shardmill.convert(saved("in.csv", INPUTS["zeros.csv"]), tmp_path / "out", **SMALL)
    assert ROWS + LATE < sum(written) < 2 * ROWS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("in.csv", csv_text("1,2"), f"line {LATE + 2}: the row has 2 cell"),
        ("in.jsonl", json_text({"id": "x"}), f"a number at .*line 1 but a string at .*line {LATE + 1}"),
    ],
    ids=["csv", "json"],
)
def test_an_error_is_the_surveys_and_leaves_nothing(saved, tmp_path, name, text, message):
    with pytest.raises(DataError, match=message):
        shardmill.convert(saved(name, text), tmp_path / "out", **SMALL)
    assert not (tmp_path / "out").exists()


def test_a_job_that_dies_in_its_draft_resumes(saved, tmp_path, caplog, monkeypatch, written):
    source, add = saved("in.csv", INPUTS["plain.csv"]), staging.TaskWriter.add
    whole = outcome(source, tmp_path / "whole", caplog)
    written.clear()

    def dying(*arguments):
        if len(written) == 2:
            raise KeyboardInterrupt
        add(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(staging.TaskWriter, "add", dying)
        shardmill.convert(source, tmp_path / "out", **SMALL)
    resumed = outcome(source, tmp_path / "out", caplog)
    assert (resumed[:3], sum(written)) == (whole[:3], ROWS)
    assert any("had finished 2 of" in note for note in resumed[3])


def test_every_engine_drafts_the_same_shards(saved, tmp_path, engine):
    source = saved("in.jsonl", INPUTS["key.jsonl"])
    ours = shardmill.convert(source, tmp_path / "ours", shard_size=SMALL["shard_size"], engine=engine)
    local = shardmill.convert(source, tmp_path / "local", **SMALL)
    assert [each.crc32c for each in ours.shards] == [each.crc32c for each in local.shards]
