"""What lies under a limit works. What lies over it is refused, in bounded memory."""

import gzip
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import shardmill
from oracles import assert_same, field, framed
from shardmill.errors import DataError, SchemaError

# Through a small process, as a child inherits its parent's high-water mark.
MEASURED = """
import resource, subprocess, sys
resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, resource.getrlimit(resource.RLIMIT_DATA)[1]))
print(subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // (2**20 if sys.platform == "darwin" else 2**10))
"""


def measured(*arguments):
    """The command's exit status, its peak MB and its errors."""
    command = [sys.executable, "-c", MEASURED, sys.executable, "-m", "shardmill", "convert", *map(str, arguments)]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    return *map(int, ended.stdout.split()), ended.stderr


@pytest.mark.slow
def test_a_record_of_500_mb(tmp_path):
    table = pa.table({"blob": [b"small", np.random.default_rng(0).bytes(1000) * 500_000]})
    shardmill.write(table, tmp_path / "out")
    assert shardmill.read(tmp_path / "out").read_all().equals(table)


def test_20_000_columns(tmp_path, saved):
    names = [f"c{index}" for index in range(20_000)]
    source = saved("in.csv", ",".join(names) + "\n" + ",".join(map(str, range(20_000))) + "\n")
    shardmill.convert(source, tmp_path / "out")
    assert shardmill.read(tmp_path / "out").read_all().to_pylist() == [dict(zip(names, range(20_000), strict=True))]


def _example(key):
    return field(1, field(1, field(1, key.encode()) + field(2, field(3, field(1, b"\1")))))


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("in.csv", lambda keys: ",".join(keys) + "\n" + "," * (len(keys) - 1) + "\n"),
        ("in.jsonl", lambda keys: "".join(f'{{"{key}": 1}}\n' for key in keys)),
        ("in.tfrecord", lambda keys: framed(*map(_example, keys))),
    ],
)
def test_over_100_000_columns(tmp_path, saved, name, make):
    with pytest.raises((SchemaError, DataError), match="over 100,000"):
        shardmill.convert(saved(name, make([f"k{index}" for index in range(100_001)])), tmp_path / "out")


def test_objects_with_any_number_of_keys_can_be_a_map(saved):
    source = saved("in.jsonl", "".join(f'{{"a": {{"k{index}": 1}}}}\n' for index in range(100_001)))
    found = shardmill.read(source, schema={"features": {"a": "map<string, int8>"}}).read_all()
    assert found["a"][100_000].as_py() == [("k100000", 1)]


def test_sparse_json_takes_memory_by_its_values_and_not_by_its_cells(tmp_path, saved):
    source = saved("in.jsonl", "".join(f'{{"k{index % 1000}": 1}}\n' for index in range(200_000)))
    status, peak, _ = measured(source, tmp_path / "out")
    assert (status, peak < 1000) == (0, True)


@pytest.mark.parametrize("wrap", [lambda value: [value], lambda value: {"x": value}], ids=["lists", "structs"])
def test_nesting_to_60_and_no_deeper(tmp_path, saved, wrap):
    value = 1
    for _ in range(59):
        value = wrap(value)
    table = pa.table({"a": [wrap(value)]})
    shardmill.write(table, tmp_path / "out")
    assert_same(shardmill.read(tmp_path / "out").read_all(), table)
    assert shardmill.read(saved("in.jsonl", json.dumps({"a": value}))).read_all().to_pylist() == [{"a": value}]
    with pytest.raises(SchemaError, match="column 'a': it nests more than 60 deep"):
        shardmill.write({"a": [wrap(wrap(value))]}, tmp_path / "no")
    with pytest.raises(DataError, match="line 1: it nests more than 64 deep"):
        shardmill.read(saved("in.jsonl", '{"a":' + "[" * 100_000))
    with pytest.raises(SchemaError, match="nests more than 60 deep"):
        shardmill.Schema.of({"a": "list<" * 2000 + "int8" + ">" * 2000})


@pytest.mark.parametrize(
    ("name", "message", "most"),
    [
        ("in.txt.gz", "line 1: one row is over 1 GiB", 3200),
        ("in.tfrecord.gz", "record 1 at byte 0", 500),
    ],
)
@pytest.mark.slow
def test_a_compression_bomb(tmp_path, saved, name, message, most):
    source = saved(name, gzip.compress(b"a" * 2**24) * 1000)
    status, peak, errors = measured(source, tmp_path / "out")
    assert (status, message in errors, peak < most, (tmp_path / "out").exists()) == (1, True, True, False)
