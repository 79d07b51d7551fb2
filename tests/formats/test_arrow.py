"""Arrow IPC, in its file form and its stream form, both ways."""

import tempfile
from pathlib import Path

import polars
import pyarrow as pa
import pytest
from hypothesis import given, settings
from pyarrow import feather

import shardmill
from oracles import assert_same
from shardmill import DataError
from strategies import tables

TABLE = pa.table({"id": range(30_000), "price": [0.1, None, 2.5] * 10_000, "tags": [["a"], None, []] * 10_000})


def save(table, path, opener=pa.ipc.new_file, rows=1000):
    with opener(path, table.schema) as writer:
        writer.write_table(table, rows)
    return path


@pytest.mark.parametrize(
    ("name", "opener"), [("in.arrow", pa.ipc.new_stream), ("in.ipc", pa.ipc.new_file), ("in", pa.ipc.new_file)]
)
def test_there_and_back_on_every_engine(tmp_path, engine, name, opener):
    source = save(TABLE, tmp_path / name, opener)
    manifest = shardmill.convert(source, tmp_path / "shards", shard_size="400kB", engine=engine)
    assert len(manifest.shards) > 2
    shardmill.convert(tmp_path / "shards", tmp_path / "back.feather", engine=engine)
    assert feather.read_table(tmp_path / "back.feather") == TABLE


def test_other_tools_files_and_a_folder_of_ours(tmp_path):
    feather.write_feather(TABLE, tmp_path / "a.feather", compression="zstd")
    polars.from_arrow(TABLE).write_ipc(tmp_path / "b.arrow")
    shardmill.convert(tmp_path / "a.feather", tmp_path / "folder", to="arrow", shard_size="200kB")
    for name in ("a.feather", "b.arrow", "folder"):
        assert shardmill.read(tmp_path / name).read_all().to_pydict() == TABLE.to_pydict()


def test_rows_are_numbered_across_sections(tmp_path):
    schema = shardmill.Schema.of({"id": "int64", "row": {"type": "int64", "derive": "row_number"}})
    shardmill.convert(save(TABLE, tmp_path / "in.arrow"), tmp_path / "out", schema=schema, shard_size="100kB")
    assert shardmill.read(tmp_path / "out").read_all()["row"] == TABLE["id"]


@settings(max_examples=60)
@given(tables())
def test_any_table_comes_back(table):
    with tempfile.TemporaryDirectory() as folder:
        for name, opener in (("out.arrow", pa.ipc.open_file), ("out.arrows", pa.ipc.open_stream)):
            shardmill.write(table, path := Path(folder, name))
            assert_same(opener(path).read_all(), table)
            assert_same(shardmill.read(path).read_all(), table)


def test_a_file_holds_dictionaries_that_change_from_batch_to_batch(tmp_path):
    kind = pa.dictionary(pa.int8(), pa.string())
    schema = pa.schema({"plain": kind, "inner": pa.list_(pa.struct({"word": kind}))})
    words = [[None], ["b", "a"], ["c", None, "a"]]
    rows = [[{"plain": word, "inner": [{"word": word}]} for word in own] for own in words]
    table = pa.Table.from_batches([pa.RecordBatch.from_pylist(own, schema) for own in rows])
    shardmill.convert(save(table, tmp_path / "in.arrows", pa.ipc.new_stream), tmp_path / "out.arrow")
    back = pa.ipc.open_file(tmp_path / "out.arrow").read_all()
    assert (back.schema, back.to_pylist()) == (schema, table.to_pylist())


def test_errors_name_the_file_and_the_place(tmp_path, saved):
    whole = save(TABLE, tmp_path / "in.arrow")
    with pytest.raises(DataError, match=r"in.arrow, row 129 of batch 1, column 'id'"):
        shardmill.convert(whole, tmp_path / "out", schema=shardmill.Schema.of({"id": "int8"}))
    stream = save(TABLE, tmp_path / "in.arrows", pa.ipc.new_stream)
    words = save(pa.table({"a": ["word"]}), tmp_path / "words.arrow").read_bytes()
    for content in (b"", whole.read_bytes()[:-99], stream.read_bytes()[:-99], words.replace(b"word", b"\xff" * 4)):
        with pytest.raises(DataError, match=r"bad.arrow: it is not readable Arrow IPC"):
            shardmill.convert(saved("bad.arrow", content), tmp_path / "out")
