"""A task that has a second core reads on it."""

import sqlite3
import threading
import time

import pytest

import shardmill
from shardmill import DataError, Schema
from shardmill.formats.csv.reader import CsvReader
from shardmill.formats.lookahead import mapped, one_ahead, sharing

SCHEMA = Schema.of({"id": "int8", "text": "string"})


def table_text(bad_row=None):
    """Several batches long."""
    return "id,text\n" + "".join(f"{'bad' if row == bad_row else row % 100},{'x' * 1000}\n" for row in range(20_000))


@pytest.fixture
def reading_threads(monkeypatch):
    threads, read = set(), CsvReader.read

    def watched(*arguments):
        for chunk in read(*arguments):
            threads.add(threading.current_thread())
            yield chunk

    monkeypatch.setattr(CsvReader, "read", watched)
    return threads


def test_one_worker_stays_on_one_thread_and_two_write_the_same(saved, tmp_path, reading_threads):
    source = saved("in.csv", table_text())
    one = shardmill.convert(source, tmp_path / "one", schema=SCHEMA, workers=1)
    assert reading_threads == {threading.current_thread()}
    two = shardmill.convert(source, tmp_path / "two", schema=SCHEMA, workers=2)
    assert len(reading_threads) == 2
    assert [(each.records, each.crc32c) for each in two.shards] == [(20_000, one.shards[0].crc32c)]


def test_a_reading_error_names_its_line_and_no_thread_outlives_it(saved, tmp_path, reading_threads):
    with pytest.raises(DataError, match=r"line 19002.*'bad'"):
        shardmill.convert(saved("in.csv", table_text(bad_row=19_000)), tmp_path / "out", schema=SCHEMA, workers=2)
    assert [thread.is_alive() for thread in reading_threads - {threading.current_thread()}] == [False]


def test_a_row_that_is_set_aside_keeps_its_place(saved, tmp_path):
    source = saved("in.csv", table_text(bad_row=6000))
    manifest = shardmill.convert(source, tmp_path / "out", schema=SCHEMA, workers=2, on_bad_rows="quarantine")
    assert (manifest.records, manifest.quarantined) == (19_999, 1)
    assert "line 6002" in next((tmp_path / "out").glob("_quarantine*")).read_text()


def test_tiny_files_are_read_in_place(saved, tmp_path, reading_threads):
    shardmill.convert([saved(f"{name}.csv", "id,text\n1,a\n") for name in "abc"], tmp_path / "out", workers=2)
    assert reading_threads == {threading.current_thread()}


def test_an_error_ahead_waits_its_turn():
    has_failed = threading.Event()

    def chunks():
        yield "first"
        has_failed.set()
        raise DataError("in the second")

    with one_ahead(chunks()) as taken:
        assert next(taken) == "first"
        assert has_failed.wait(60)
    with one_ahead(chunks()) as taken, pytest.raises(DataError, match="in the second"):
        list(taken)


def test_a_callers_iterator_stays_in_its_thread(tmp_path):
    database = sqlite3.connect(":memory:")  # which refuses any other thread
    rows = ({"id": id_, "text": text} for id_, text in database.execute("select 1, 'a' union select 2, 'b'"))
    assert shardmill.write(rows, tmp_path / "out", schema=SCHEMA, workers=2).records == 2
    database.close()


def test_spare_cores_keep_the_order_of_results_and_of_errors():
    def items():
        yield from range(20)
        raise DataError("after the last")

    def slow_where_even(item):
        time.sleep(0.002 * (item % 2 == 0))
        return item, threading.current_thread()

    taken = []
    with sharing(3), pytest.raises(DataError, match="after the last"):
        taken.extend(mapped(slow_where_even, items()))
    assert [item for item, _ in taken] == list(range(20))
    assert threading.current_thread() not in {thread for _, thread in taken}


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_one_file_of_lines_is_written_once_on_all_cores(saved, tmp_path, monkeypatch, name):
    monkeypatch.setattr("shardmill.dataset.pieces.MARK_BYTES", 5_000_000)
    shardmill.convert(saved("in.csv", table_text()), tmp_path / "shards", schema=SCHEMA)
    one = shardmill.convert(tmp_path / "shards", tmp_path / f"one-{name}", workers=1)
    monkeypatch.delattr("shardmill.dataset.packing.assemble")
    three = shardmill.convert(tmp_path / "shards", tmp_path / name, workers=3)
    assert (tmp_path / name).read_bytes() == (tmp_path / f"one-{name}").read_bytes()
    assert (three.records, three.rows_read) == (one.records, one.rows_read) == (20_000, 20_000)
