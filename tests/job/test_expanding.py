"""One large compressed file is expanded once, and many tasks convert it."""

import bz2
import gzip
import json
import random

import pytest

import shardmill
from shardmill import DataError
from shardmill.job import staging

SMALL = {"shard_size": "10-20kB"}
WORDS = [random.Random(row).randbytes(30).hex() for row in range(5000)]
TEXTS = {
    "csv": "\ufeffid,text\r\n" + "".join(f'{row},"é\n{word}"\r\n' for row, word in enumerate(WORDS)),
    "jsonl": "".join(json.dumps({"id": row, "text": word}) + "\n" for row, word in enumerate(WORDS)),
    "txt": "".join(f"{word}\n" + "\n" * (row % 3 == 0) for row, word in enumerate(WORDS)),
}


@pytest.fixture
def tasks(monkeypatch):
    writers, close = [], staging.TaskWriter.close
    monkeypatch.setattr(staging.TaskWriter, "close", lambda writer: writers.append(writer) or close(writer))
    return writers


def packed(path, text, encoding="utf-8"):
    path.write_bytes((bz2.compress if path.suffix == ".bz2" else gzip.compress)(text.encode(encoding)))
    return path


def checksums(manifest):
    return [each.crc32c for each in manifest.shards]


@pytest.mark.parametrize("suffix", ["gz", "bz2"])
@pytest.mark.parametrize(
    ("kind", "options"), [("csv", {}), ("jsonl", {}), ("txt", {}), ("txt", {"text_unit": "paragraph"})], ids=str
)
def test_it_gives_the_shards_of_the_plain_file_and_leaves_no_copy(tmp_path, tasks, kind, options, suffix):
    out = tmp_path / "out"
    ours = shardmill.convert(packed(tmp_path / f"in.{kind}.{suffix}", TEXTS[kind]), out, **SMALL | options)
    assert len(tasks) > 10
    assert sum(path.stat().st_size for path in out.rglob("*") if path.is_file()) < ours.bytes + 50_000
    (plain := tmp_path / f"in.{kind}").write_bytes(TEXTS[kind].encode())
    assert checksums(ours) == checksums(shardmill.convert(plain, tmp_path / "plain", **SMALL | options))


def test_every_engine_gives_the_same_shards_of_another_encoding(tmp_path, engine):
    source = packed(tmp_path / "in.csv.gz", TEXTS["csv"][1:], "utf-16")
    ours = shardmill.convert(source, tmp_path / "ours", encoding="utf-16", engine=engine, **SMALL)
    assert checksums(ours) == checksums(shardmill.convert(source, tmp_path / "local", encoding="utf-16", **SMALL))
    assert shardmill.read(tmp_path / "ours").read_all()["text"].to_pylist() == [f"é\n{word}" for word in WORDS]


def test_errors_name_the_file_itself(tmp_path):
    source = packed(tmp_path / "in.jsonl.gz", TEXTS["jsonl"] + "{\n")
    with pytest.raises(DataError, match=r"in\.jsonl\.gz, line 5001: it is not valid JSON"):
        shardmill.convert(source, tmp_path / "out", **SMALL)
    source.write_bytes(source.read_bytes()[:-999])
    with pytest.raises(DataError, match=r"in\.jsonl\.gz: it is damaged"):
        shardmill.convert(source, tmp_path / "out", **SMALL)
    assert not (tmp_path / "out").exists()


def test_an_array_of_objects_and_one_of_many_files_stay_whole(tmp_path, tasks):
    array = packed(tmp_path / "in.json.gz", json.dumps([{"text": word} for word in WORDS]))
    assert shardmill.convert(array, tmp_path / "array", **SMALL).records == len(WORDS)
    assert len(tasks) == 1
    sources = [packed(tmp_path / f"{number}.txt.gz", TEXTS["txt"]) for number in range(17)]
    shardmill.convert(sources, tmp_path / "many", **SMALL)
    assert len(tasks) == 1 + 17
