"""The same job on each engine, in this process and through the launchers."""

import csv
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from oracles import ROOT, assert_same, shards
from shardmill import DataError, Schema, StorageError
from shardmill.job.driver import conversion, drive
from shardmill.job.plan import Run
from shardmill.job.spec import JobSpec

ROWS = 20_000
TABLE = pa.table(
    {
        "id": np.arange(ROWS),
        "price": np.random.default_rng(0).random(ROWS),
        "note": [None if row % 7 == 0 else f'line {row}\n"quoted", {"x" * (row % 40)}' for row in range(ROWS)],
    }
)
NUMBERED = Schema.of({"n": {"type": "int64", "derive": "row_number"}}, extra_columns="include")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    pq.write_table(TABLE, folder / "in.parquet", row_group_size=1500)
    with (folder / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([TABLE.column_names, *(row.values() for row in TABLE.to_pylist())])
    return folder


def contents(path):
    return [shard.read_bytes() for shard in shards(path)]


@pytest.mark.parametrize(
    ("name", "options"),
    [("in.csv", {"shard_size": "400kB"}), ("in.parquet", {"num_shards": 3, "compression": "gzip"})],
    ids=["csv", "parquet"],
)
def test_every_engine_writes_the_same_shards_and_reads_them_back(inputs, tmp_path, engine, name, options):
    shardmill.convert(inputs / name, tmp_path / "reference", schema=NUMBERED, workers=1, **options)
    manifest = shardmill.convert(inputs / name, tmp_path / "out", schema=NUMBERED, engine=engine, **options)
    assert len(manifest.shards) > 2
    assert contents(tmp_path / "out") == contents(tmp_path / "reference")
    assert {path.name for path in (tmp_path / "out").glob("_*")} == {"_SUCCESS", "_manifest.json"}
    shardmill.convert(tmp_path / "out", tmp_path / "back", to="parquet", engine=engine, shard_size="400kB")
    assert_same(pq.read_table(tmp_path / "back"), TABLE.add_column(0, "n", TABLE["id"]))


def test_bad_data_gives_the_same_error_and_no_output(saved, tmp_path, engine):
    source = saved("in.csv", "a\n" + "1\n" * 30_000 + "x\n" + "1\n" * 9000)
    with pytest.raises(DataError, match=r"in.csv, line 30002, column 'a': 'x' is not a valid int64"):
        shardmill.convert(
            source, tmp_path / "new/out", schema=Schema.of({"a": "int64"}), engine=engine, shard_size="300kB"
        )
    assert list(tmp_path.iterdir()) == [source]


def test_commit_fails_where_workers_wrote_to_another_disk(inputs, tmp_path):
    def elsewhere(_, work):
        results = [work.run(task, lambda _: None) for task in work.tasks]
        for staged in (tmp_path / "out").rglob("*.tmp"):
            staged.unlink()
        return results

    program = conversion(Run.of(JobSpec.of(input=inputs / "in.parquet", output=tmp_path / "out")))
    with pytest.raises(StorageError, match="every worker and the driver share"):
        program.finish(drive(program.start(), program.stages, elsewhere))
    assert not (tmp_path / "out/_SUCCESS").exists()


def test_a_task_that_ran_twice_adds_no_rows(inputs, tmp_path):
    spec = JobSpec.of(input=inputs / "in.csv", output=tmp_path / "out", shard_size="400kB")
    program = conversion(Run.of(spec))

    def twice(_, work):
        return [work.run(task, lambda _: None) for task in work.tasks * 2][: len(work.tasks)]

    job = drive(program.start(), program.stages, twice)
    program.finish(job)
    program.finish(job)
    assert_same(shardmill.read(tmp_path / "out").read_all(), TABLE)


def launched(*command, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests/loopback")} | environment
    return subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)


@pytest.fixture
def taxi_pipeline(samples, saved):
    return saved(
        "pipeline.yaml",
        f"""
        defaults: {{shard_size: 1MB}}
        jobs:
          csv: {{input: {samples}/public/chicago_taxi.csv, output: from-csv}}
          csv-back: {{input: from-csv, output: back.csv, shard_size: 100MB-200MB}}
          parquet: {{input: {samples}/public/chicago_taxi.parquet, output: from-parquet}}
          parquet-back: {{input: from-parquet, output: back.parquet, shard_size: 100MB-200MB}}
        """,
    )


def assert_taxi_is_back(samples, folder):
    from pyarrow.csv import read_csv

    assert_same(read_csv(folder / "back.csv"), read_csv(samples / "public/chicago_taxi.csv"))
    assert_same(pq.read_table(folder / "back.parquet"), pq.read_table(samples / "public/chicago_taxi.parquet"))
    assert len(shards(folder / "from-csv")) > 2


def test_the_command(samples, taxi_pipeline):
    assert launched("shardmill", "run", taxi_pipeline).returncode == 0
    assert_taxi_is_back(samples, taxi_pipeline.parent)


def test_spark_submit_on_executor_processes(samples, taxi_pipeline):
    import pyspark

    master = "--master", "local-cluster[2,1,1024]", "--conf", "spark.ui.enabled=false"
    home = {"SPARK_HOME": os.path.dirname(pyspark.__file__), "SPARK_SCALA_VERSION": "2.13"}
    done = launched("spark-submit", *master, ROOT / "jobs/spark_job.py", "run", taxi_pipeline, **home)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert ("Executor added" in done.stderr, done.stderr.count("Submitted application")) == (True, 1)
    assert_taxi_is_back(samples, taxi_pipeline.parent)


TWO_PROCESSES = "--runner=FnApiRunner", "--direct_num_workers=2", "--direct_running_mode=multi_processing"


def test_beam_on_two_worker_processes(samples, taxi_pipeline):
    done = launched(sys.executable, ROOT / "jobs/beam_job.py", "run", taxi_pipeline, "--", *TWO_PROCESSES)
    assert done.returncode == 0, done.stderr[-3000:]
    assert_taxi_is_back(samples, taxi_pipeline.parent)


def test_the_beam_launcher_takes_only_flags_as_dataflow_passes_them(inputs, tmp_path):
    flags = (f"--input={inputs / 'in.csv'}", f"--output={tmp_path / 'out'}", "--num_shards=2", "--job_name=nightly")
    assert launched(sys.executable, ROOT / "jobs/beam_job.py", *flags).returncode == 0
    assert len(shards(tmp_path / "out")) == 2
    again = launched(sys.executable, ROOT / "jobs/beam_job.py", *flags)
    assert (again.returncode, "already exists" in again.stderr, "Traceback" in again.stderr) == (1, True, False)
