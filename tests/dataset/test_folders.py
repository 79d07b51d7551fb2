"""Which files a folder gives: formats, side files, links, archives and named splits."""

import gzip
import io
import lzma
import os
import random
import re
import zipfile

import pyarrow as pa
import pytest
from pyarrow import parquet

import shardmill
from oracles import example, framed
from shardmill import DataError, StorageError, UsageError, formats
from shardmill.dataset.inputs import discover
from shardmill.storage.globs import natural_order


def ids(path, **options):
    return shardmill.read(path, **options).read_all()["id"].to_pylist()


def records(*numbers):
    return b"".join(framed(example({"id": [number]})) for number in numbers)


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(content := io.BytesIO(), "w", method) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


@pytest.mark.parametrize(
    ("train", "other", "split"),
    [
        ("train-00000-of-00003", "validation-00000-of-00001", "validation"),
        ("name-train.tfrecord-00000-of-00001", "name-test.tfrecord-00000-of-00001", "test"),
        ("Split-train/data_tfrecord-00000-of-00001", "Split-holdout/data_tfrecord-00000-of-00001", "holdout"),
        ("test_run_train2017.record", "test_run_val2017.record", "val"),
        ("train/test_run.tfrecord", "dev/test_run.tfrecord", "dev"),
    ],
)
def test_named_splits_are_kept_and_chosen_as_our_own(saved, tmp_path, cli, train, other, split):
    saved(f"in/{train}", records(1, 2))
    saved(f"in/{other}", records(3))
    assert set(shardmill.convert(tmp_path / "in", tmp_path / "out").splits) == {"train", split}
    for path in tmp_path / "in", tmp_path / "out":
        assert (ids(path, input_split="train"), ids(path, input_split=split)) == ([1, 2], [3])
    for command in "inspect", "stats":
        status, shown, _ = cli(command, tmp_path / "in")
        assert (status, split in shown, " 0 records" in shown) == (0, True, False)


@pytest.mark.parametrize(
    "names", [("train-0", "train-1"), ("latest-0", "contest-1", "train-2"), ("s=train/a", "s=test/a")]
)
def test_names_that_tell_no_splits(saved, tmp_path, names):
    for name in names:
        saved(f"in/{name}", records(1))
    assert shardmill.convert(tmp_path / "in", tmp_path / "out").splits == ()


def test_datasets_of_ours_are_splits_by_their_names(tmp_path):
    shardmill.write(pa.table({"id": [1]}), tmp_path / "in/train")
    shardmill.write(pa.table({"id": [2]}), tmp_path / "in/test.tfrecord")
    assert (ids(tmp_path / "in", input_split="train"), ids(tmp_path / "in", input_split="test")) == ([1], [2])


def test_a_file_outside_the_named_splits_is_refused(saved, tmp_path):
    for name in "train-0", "test-0", "extra-0":
        saved(f"in/{name}", records(1))
    with pytest.raises(StorageError, match="extra-0: it belongs to no split"):
        shardmill.convert(tmp_path / "in", tmp_path / "out")


def test_a_split_that_arrives_later_does_not_join_the_training_rows(saved, tmp_path):
    saved("in/train-0", records(1))
    shardmill.convert(tmp_path / "in", tmp_path / "out")
    saved("in/test-0", records(2))
    with pytest.raises(StorageError, match="has no splits"):
        shardmill.convert(tmp_path / "in", tmp_path / "out", mode="append", new_files=True)


def test_from_chooses_among_a_folders_files(saved, tmp_path, cli):
    saved("in/00000.tfrecord", records(1))
    saved("in/00000_stats.json", '{"id": 3}')
    parquet.write_table(pa.table({"id": [2]}), tmp_path / "in/00000.parquet")
    for name, expected in ("tfrecord", [1]), ("parquet", [2]), ("jsonl", [3]):
        status, *said = cli("convert", tmp_path / "in", tmp_path / name, "--from", name)
        assert (status, ids(tmp_path / name), f"not {name}" in "".join(said)) == (0, expected, True)
    with pytest.raises(DataError, match="mixes formats"):
        ids(tmp_path / "in")


def test_from_reads_all_where_no_name_has_its_suffix(saved, tmp_path, cli):
    saved("in/a.txt", "id\n1\n")
    saved("in/b.dat", "id\n2\n")
    assert cli("convert", tmp_path / "in", tmp_path / "out", "--from", "csv")[0] == 0
    assert ids(tmp_path / "out") == [1, 2]


def test_a_licence_is_data_only_among_files_like_it(saved, tmp_path):
    for name in "README.txt", "LICENSE", "LICENSE-MIT", "license.json", "features.json", "~$a.csv":
        saved(f"in/{name}", "words")
    saved("in/a.csv", "id\n1\n")
    saved("in/license.csv", "id\n2\n")
    assert ids(tmp_path / "in") == [1, 2]
    assert ids(saved("alone/license.csv", "id\n2\n").parent) == [2]
    saved("json/a.json", '{"id": 1}')
    assert ids(saved("json/features.json", '{"id": 2}').parent) == [1, 2]
    with pytest.raises(DataError, match=r"dataset_info\.json"):
        ids(saved("json/dataset_info.json", '{"id": 3}').parent)


@pytest.mark.parametrize(("suffixes", "expected"), [((), 4), ((".jpg",), 3)])
def test_a_format_of_whole_files(saved, tmp_path, monkeypatch, suffixes, expected):
    monkeypatch.setitem(formats.FORMATS, "whole", formats.Format("whole", suffixes, takes_any_file=True))
    names = ["a.csv", "b.jpg", "c.zip", "readme.md"]
    for name in *names, ".hidden":
        saved(f"in/{name}", "x")
    assert [each.name for each in discover([str(tmp_path / "in")], format_name="whole").entries] == names[:expected]
    saved("in/_shardmill/intent.json", "{}")
    with pytest.raises(DataError, match="incomplete"):
        discover([str(tmp_path / "in")], format_name="whole")


def test_a_datasets_own_files_are_not_reported(tmp_path):
    shardmill.write(pa.table({"id": [1]}), tmp_path / "out", index=True, tfds=True)
    (notes := tmp_path / "out/README.md").touch()
    assert discover([str(tmp_path / "out")]).skipped == [str(notes)]


@pytest.mark.parametrize("pattern", ["", "*", "**/*.csv"])
def test_a_link_is_skipped_only_where_its_target_is_listed(saved, tmp_path, pattern):
    saved("in/2027-01/a.csv", "id\n1\n")
    saved("in/.store/b.csv", "id\n2\n")
    saved("away/c.csv", "id\n3\n")
    targets = {"0-latest": "2027-01", "self": ".", "a.csv": "2027-01/a.csv", "b.csv": ".store/b.csv"}
    for name, target in (targets | {"far": "../away", "farther": "far"}).items():
        (tmp_path / "in" / name).symlink_to(target)
    assert ids(tmp_path / "in" / pattern) == [1, 2, 3]


@pytest.mark.parametrize("pattern", ["", "*.csv", "b.csv"])
def test_a_dangling_link_is_an_error(saved, tmp_path, pattern):
    saved("in/a.csv", "id\n1\n")
    (tmp_path / "in/b.csv").symlink_to("gone.csv")
    with pytest.raises(StorageError, match=r"b\.csv: it is a link that leads to no file"):
        ids(tmp_path / "in" / pattern)


def test_a_fifo_among_the_files_is_an_error(saved, tmp_path):
    os.mkfifo(saved("in/a.csv", "id\n1\n").with_name("b.csv"))
    with pytest.raises(StorageError, match="no regular file"):
        ids(tmp_path / "in")


@pytest.mark.parametrize("name", ["c.csv.gz", "c.jsonl.xz", "c.txt.zst", "c.csv.zip"])
def test_an_empty_compressed_file_is_an_error(saved, tmp_path, name):
    saved(f"in/a.{name.split('.')[1]}", '{"id": 1}\n' if "json" in name else "id\n1\n")
    saved(f"in/{name}", b"")
    with pytest.raises(DataError, match=f"{name}: .*damaged"):
        shardmill.convert(tmp_path / "in", tmp_path / "out")


def test_archives_and_splits_go_there_and_back(saved, tmp_path, engine):
    saved("in/a.csv.xz", lzma.compress(b"id\n1\n") + bytes(4) + lzma.compress(b"2\n"))
    members = {"d/": "", "d/10.csv": "id\n4\n", "d/9.csv.gz": gzip.compress(b"id\n3\n"), "README": "", "__MACOSX/x": ""}
    saved("in/b.zip", zipped(members))
    shardmill.convert(tmp_path / "in", tmp_path / "out", engine=engine)
    assert ids(tmp_path / "out") == [1, 2, 3, 4]
    path = saved("records.zip", zipped({"train-0": records(1, 2), "test-0": gzip.compress(records(3))}))
    shardmill.convert(path, tmp_path / "split", engine=engine)
    assert (ids(tmp_path / "split/train"), ids(tmp_path / "split/test")) == ([1, 2], [3])


def test_members_can_be_named(saved):
    path = saved("train.csv.zip", zipped({"a.csv": "id\n1\n", "b.csv": "id\n2\n", "c.jsonl": '{"id": 3}'}))
    assert (ids(f"{path}!/b.csv"), ids(f"{path}!/*.csv")) == ([2], [1, 2])


def test_an_archive_in_a_store(s3):
    path = s3.put("in/a.zip", zipped({"a.csv": "id\n1\n", "b.csv": "id\n2\n"}))
    assert ids(path) == [1, 2]


@pytest.mark.parametrize("name", ["t.jsonl.xz", "t.zip"])
def test_no_cut_or_flipped_archive_is_misread(saved, name):
    text = b'{"id": 1}\n{"id": 2}\n'
    whole = lzma.compress(text) if name.endswith("xz") else zipped({"t.jsonl": text})
    for at in range(len(whole)):
        with pytest.raises(DataError):
            ids(saved(f"cut{at}/{name}", whole[:at]))
        try:
            found = ids(saved(f"flip{at}/{name}", whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]))
        except (DataError, StorageError):
            continue
        assert found == [1, 2]


def test_archives_that_are_refused(saved, tmp_path):
    parquet.write_table(pa.table({"id": [1]}), content := io.BytesIO())
    with pytest.raises(DataError, match="Unpack"):
        ids(saved("p.zip", zipped({"a.parquet": content.getvalue()})))
    with pytest.raises(DataError, match="occurs twice"):
        ids(saved("twice.zip", zipped({"a.csv": "id\n1\n", "./a.csv": "id\n2\n"})))
    saved("in/a.csv", "id\n1\n")
    with pytest.raises(DataError, match="read twice"):
        ids(saved("in/a.zip", zipped({"a.csv": "id\n1\n"})).parent)
    with pytest.raises(DataError, match="another method"):
        ids(saved("bzip2.zip", zipped({"a.csv": "id\n1\n"}, zipfile.ZIP_BZIP2)))
    with pytest.raises(StorageError, match="input"):
        shardmill.convert(path := tmp_path / "in/a.zip", path, single_file=True, mode="overwrite")
    with pytest.raises(UsageError, match="cannot be written"):
        shardmill.convert(tmp_path / "in/a.csv", tmp_path / "p.zip!/out")


def test_an_append_takes_each_member_once(saved, tmp_path):
    def append(members, **options):
        shardmill.convert(saved("a.zip", zipped(members)), tmp_path / "out", mode="append", **options)
        return ids(tmp_path / "out")

    assert append({"a.csv": "id\n1\n"}) == append({"a.csv": "id\n1\n"}) == [1]
    assert append({"a.csv": "id\n1\n", "b.csv": "id\n2\n"}, new_files=True) == [1, 2]
    with pytest.raises(DataError, match="has changed since"):
        append({"a.csv": "id\n7\n", "b.csv": "id\n2\n"}, new_files=True)


def test_natural_order_compares_runs_of_digits_by_value():
    def plainly(path):
        parts = (re.findall("([^0-9]*)([0-9]*)", part) for part in path.split("/"))
        return [[(text, int(digits or -1), digits) for text, digits in part] for part in parts]

    chance = random.Random(1)
    paths = ["".join(chance.choices("001129a-./é", k=chance.randrange(9))) for _ in range(5000)]
    assert sorted(paths, key=natural_order) == sorted(paths, key=plainly)


def test_a_dataframe_of_one_named_split(saved, tmp_path, spark):
    from shardmill.spark import read_tfrecords

    saved("in/train-0", records(1, 2))
    saved("in/test-0", records(3))
    assert [row.id for row in read_tfrecords(spark, str(tmp_path / "in"), input_split="test").collect()] == [3]
