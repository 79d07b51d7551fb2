"""What must hold on every set of versions that scripts/test-versions installs."""

import hashlib
import json
import pickle
import random
import re
import tomllib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from oracles import ROOT, shards
from shardmill.schema import types

# Every set must give these digests of the shards' bytes. Change one only with a deliberate change of the output.
JOBS = {
    "csv": ("in.csv", {}, "5af86c7bca9fb3d5"),
    "json": ("in.jsonl", {}, "89592cc5ad1dfa66"),
    "parquet": ("in.parquet", {}, "459c7fcd68c0afa6"),
    "gzip": ("in.csv", {"compression": "gzip"}, "525cfd9f9af9bfc7"),
    "shuffled": ("in.csv", {"shuffle": True, "seed": 7, "split": {"train": 0.8, "test": 0.2}}, "fb21dfcc69f754bf"),
    "prepared": ("in.parquet", {"vocabulary": {"word": None}, "sample": 0.5, "where": "id > 10"}, "a3cd022ca9e86ce9"),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("inputs"), random.Random(1).random  # only `random` is the same everywhere
    rows = [
        {
            "id": number,
            "price": draw() * 10 ** int(draw() * 9),
            "word": f"wörd {int(draw() * 50)}" if draw() < 0.9 else None,
            "at": f"2024-02-{1 + number % 29:02}T10:00:{number % 60:02}Z",
            "items": [{"n": int(draw() * 2**40), "ok": draw() < 0.5} for _ in range(number % 3)],
        }
        for number in range(6000)
    ]
    lines = [f"{row['id']},{row['price']},{row['word'] or ''},{row['at']}\n" for row in rows]
    (folder / "in.csv").write_bytes("".join(["id,price,word,at\n", *lines]).encode())
    (folder / "in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    pq.write_table(pa.Table.from_pylist(rows), folder / "in.parquet", row_group_size=2500)
    return folder


@pytest.mark.parametrize("name", JOBS)
def test_every_set_of_versions_writes_the_same_shards(inputs, tmp_path, name):
    source, options, expected = JOBS[name]
    shardmill.convert(inputs / source, tmp_path / "out", shard_size="40kB-80kB", workers=1, **options)
    each = [hashlib.sha256(shard.read_bytes()).digest() for shard in shards(tmp_path / "out")]
    assert len(each) > 1
    assert hashlib.sha256(b"".join(each)).hexdigest()[:16] == expected


def test_the_oldest_set_holds_each_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = dict(re.findall(r"(\S+)==(\S+)", (ROOT / "constraints-oldest.txt").read_text()))
    pins["tensorflow"] = pins["tensorflow-cpu"]
    apart = ("airflow", "torch")
    extras = [each for name, own in project["optional-dependencies"].items() if name not in apart for each in own]
    for name, bound in re.findall(r"([\w-]+)>=([\d.]+)", " ".join([*project["dependencies"], *extras])):
        assert f"{pins[name]}.".startswith(f"{bound}."), name


def test_json_is_arrows_own_type_and_reaches_workers():
    assert types.JSON.extension_name == "arrow.json"
    schema = pa.schema({"x": pa.list_(types.JSON)})
    assert pickle.loads(pickle.dumps(schema)) == schema


def test_a_type_that_pyarrow_lacks_is_refused_with_a_remedy(monkeypatch):
    monkeypatch.setitem(types._DECIMALS, "decimal32", None)
    with pytest.raises(ValueError, match=r"has no decimal32\. Upgrade pyarrow"):
        types.parse("list<decimal32(5, 1)>")


@pytest.mark.parametrize(
    ("private", "users"),
    [
        (r"\b(pa|pc|pq|pyarrow)\.(lib\b|_[a-z])", []),
        (r"numba\.(core|np|cpython)\b", ["translation.py"]),
        (r"pyspark\.sql\.(pandas|connect|classic)\b|\._j(vm|sc|df|sparkSession)\b", ["columns.py"]),
    ],
    ids=["arrow", "kernels", "frames"],
)
def test_private_interfaces_stay_in_one_place(private, users):
    sources = (ROOT / "lib").rglob("*.py")
    assert [path.name for path in sources if re.search(private, path.read_text())] == users
