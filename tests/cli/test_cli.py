import json
import os
import pty
import re
import subprocess
import sys

import pytest
import yaml

import shardmill
from oracles import example, framed, shards


def test_the_summary(cli, saved, tmp_path):
    source = saved("in.csv", "a;b\n" + "1;0.123456789\n" * 2000)
    status, text, _ = cli("convert", source, tmp_path / "out", "--shard-size", "20-40kB")
    assert status == 0
    assert re.match(
        r"Wrote 2,000 rows to \d shards, [\d.]+ kB \([\d.]+ kB to [\d.]+ kB each\), in [\d.]+ s \(.*/s\)", text
    )
    assert "separated by semicolons" in text
    assert re.search(r"Companions.* about 3\d% of the bytes", text)
    assert text.endswith(f"For trainers: {tmp_path}/out/part-*.tfrecord\n")
    summary = json.loads(cli("convert", source, tmp_path / "zipped", "--compression", "gzip", "--json")[1])
    assert (summary["rows"], summary["shards"], summary["glob"]) == (2000, 1, f"{tmp_path}/zipped/part-*.tfrecord.gz")


def test_bad_input_is_status_1_with_a_remedy_and_no_output(saved, tmp_path):
    source, schema = saved("in.csv", "a\n1\n\x1b[2J\n"), saved("schema.yaml", "features: {a: int64}")
    done = subprocess.run(
        ["shardmill", "convert", source, tmp_path / "out", "--schema", schema], capture_output=True, text=True
    )
    message = f"error: {source}, line 3, column 'a': '\\x1b[2J' is not a valid int64."
    message += " Mend the value, or declare a type that holds it."
    assert (done.returncode, done.stdout, done.stderr.splitlines()[-1]) == (1, "", message)
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in.csv"], "an input and an output"),
        (["in.csv", "out", "--shard-size", "100MB-150MB"], "at least twice"),
        (["in.csv", "out", "--shard-size", "150"], "Add a unit"),
        (["in.csv", "out", "--compression", "gz"], "Did you mean 'gzip'?"),
        (["in.csv", "out", "--num-shards", "0"], "--num-shards"),
        (["in.csv", "out", "--num-shards", "2", "--shard-size", "1MB"], "exclude each other"),
        (["in.csv", "out.tfrecord", "--num-shards", "2"], "one file"),
        (["in.csv", "out.tfrecord.gz", "--compression", "zlib"], "name says gzip"),
        (["in.csv", "out", "--", "--master", "x"], "local engine takes no arguments"),
        (["in.csv", "out", "--shards", "2"], "No such option"),
    ],
)
def test_bad_usage_is_status_2(cli, arguments, message):
    status, _, log = cli("convert", *arguments)
    assert (status, message in log) == (2, True), log


@pytest.mark.parametrize(
    ("names", "message"),
    [([], "no file, folder or glob"), (["a.csv", "b.txt"], "mixes formats"), (["a.dat"], "--from")],
)
def test_an_input_that_cannot_be_told(cli, saved, tmp_path, names, message):
    for name in names:
        saved(f"in/{name}", "some words, and more\n")
    status, _, log = cli("convert", tmp_path / "in", tmp_path / "out")
    assert (status, message in log) == (1, True), log


def test_an_inferred_schema_is_a_schema_file(cli, saved, tmp_path):
    source = saved("in.csv", "no,when\n007,2024-01-01T00:00:00Z\n")
    _, text, _ = cli("schema", "infer", source)
    assert yaml.safe_load(text) == {"record": "example", "features": {"no": "string", "when": "timestamp(us, UTC)"}}
    assert cli("convert", source, tmp_path / "out", "--schema", saved("schema.yaml", text))[0] == 0


def test_inspect(cli, tmp_path):
    shardmill.write({"[red]id": range(7), "s": ["\x9b\x1b[2J"] * 7}, tmp_path / "out", num_shards=2)
    _, text, _ = cli("inspect", tmp_path / "out", "--head", "2")
    assert "7 records in 2 files" in text
    assert re.search(r"\[red\]id +int64 +0 +1 *\n", text)
    assert not {"\x1b", "\x9b"} & set(text)
    found = json.loads(cli("inspect", tmp_path / "out", "--json")[1])
    assert (found["records"], [shard["records"] for shard in found["shards"]]) == (7, [4, 3])
    assert [row["[red]id"] for row in found["head"]] == [0, 1, 2, 3, 4]


def test_inspect_reads_only_the_start(cli, saved):
    path = saved("a.tfrecord", framed(example({"x": [1]})) * 400_000 + b"damage at the far end")
    found = json.loads(cli("inspect", path, "--json", "--head", "1")[1])
    assert (found["head"], found["schema_is_sampled"], found["records"]) == ([{"x": 1}], True, None)


def test_verify_reports_every_faulty_shard(cli, tmp_path):
    shardmill.write({"id": range(9)}, tmp_path / "out", num_shards=3)
    first, _, last = shards(tmp_path / "out")
    first.unlink()
    last.write_bytes(last.read_bytes()[:-1] + b"!")
    status, text, _ = cli("verify", tmp_path / "out", "--json")
    missing, damaged = json.loads(text)["faults"]
    assert (status, first.name in missing, f"{last.name}, record 3 at byte" in damaged) == (1, True, True)


PIPELINE = """
variables: {day: null, size: 1MB}
defaults: {shard-size: "${size}", mode: overwrite}
jobs:
  first: {input: "in/${day}.csv", output: "out/${day}", schema: {features: {id: int8}}}
  second: {input: "out/${day}", output: "costs $$5", to: jsonl}
"""


def test_a_pipeline_with_defaults_and_variables(cli, saved, tmp_path):
    saved("in/a: {b}.csv", "id\n1\n")
    pipeline = saved("pipeline.yaml", PIPELINE)
    assert cli("run", pipeline, "--set", "day=a: {b}", "--job", "first")[0] == 0
    assert not (tmp_path / "costs $5").exists()
    _, text, _ = cli("run", pipeline, "--set", "day=a: {b}", "--json")
    assert [json.loads(line)["job"] for line in text.splitlines()] == ["first", "second"]
    assert shards(tmp_path / "costs $5")[0].read_text() == '{"id":1}\n'


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("to: jsonl", "to: jsnol", "line 6: jobs.second.to: .*Did you mean 'jsonl'"),
        ("mode: over", "mode: ovr", "line 3: .*Did you mean 'overwrite'"),
        ("size: 1MB", "size: big", "line 3: .*'big' is not a size"),
        ("int8", "int9", "line 5: .*'int9' is not a type"),
        ('"costs', '"${dya}', "line 6: .*Did you mean 'day'"),
        ('"in/${day}.csv"', '"costs $$5"', "line 5: .*runs before it"),
    ],
)
def test_a_pipeline_is_checked_whole_before_any_job_runs(cli, saved, tmp_path, old, new, message):
    saved("in/x.csv", "id\n1\n")
    status, _, log = cli("run", saved("pipeline.yaml", PIPELINE.replace(old, new)), "--set", "day=x")
    assert (status, bool(re.search(message, log)), (tmp_path / "out").exists()) == (1, True, False), log


def run_python(script, **options):
    return subprocess.run([sys.executable, "-c", script], text=True, stdout=subprocess.PIPE, **options)


def test_help_imports_nothing_heavy():
    script = "import atexit, sys; atexit.register(lambda: print({'pyarrow', 'numba', 'numpy'} & set(sys.modules)))"
    text = run_python(f"{script}; from shardmill.cli import main; main(['convert', '--help'])").stdout
    assert ("--shard-size" in text, text.splitlines()[-1]) == (True, "set()")


@pytest.mark.parametrize(("engine", "module"), [("spark", "pyspark"), ("beam", "apache_beam")], ids=["one", "other"])
def test_a_missing_extra_names_its_install_command(engine, module):
    script = f"import sys; sys.modules[{module!r}] = None; from shardmill.cli import main;"
    script += f"main(['convert', 'a', 'b', '--engine', {engine!r}])"
    done = run_python(script, stderr=subprocess.PIPE)
    assert (done.returncode, f"pip install '.[{engine}]'" in done.stderr) == (2, True)


SLOW_WORK = """
import sys
from shardmill.cli import rendering
rendering.LOG_SECONDS = 0.05
with rendering.shown_progress() as shown:
    shown.begin("write", 4)
    shown.advance(1)
    sys.stdin.read()
"""


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_a_bar_on_a_terminal_and_lines_in_a_log(is_terminal):
    reading, writing = pty.openpty() if is_terminal else os.pipe()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen([sys.executable, "-c", SLOW_WORK], stdin=subprocess.PIPE, stderr=writing, env=environment):
        os.close(writing)
        seen = b""
        while b"25%" not in seen:
            seen += (more := os.read(reading, 999))
            assert more
    os.close(reading)
    assert ("━".encode() in seen, b"write: 25% after" in seen) == (is_terminal, not is_terminal)
