"""Whole jobs on each engine, beside what that engine's users would otherwise run."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

import shardmill
from codec_speed import as_lists
from measuring import Settings, heading, row, seconds

PARQUET = ["clicks.parquet", "wide.parquet", "embeddings.parquet", "tokens.parquet"]
TWO_PROCESSES = ["--runner=FnApiRunner", "--direct_num_workers=2", "--direct_running_mode=multi_processing"]
QUIET = ["--default_sdk_harness_log_level=ERROR"]


def convert(source: Path, output: Path, **options: Any) -> shardmill.Manifest:
    return shardmill.convert(source, output, mode="overwrite", **options)


def _read_and_write(source: Path, output: Path, size: int) -> None:
    """The floor: pyarrow reads the input on all cores, and as many bytes go to disk."""
    if source.suffix == ".parquet":
        pq.read_table(source)
    else:
        csv.read_csv(source, parse_options=csv.ParseOptions(delimiter="," if source.suffix == ".csv" else "\t"))
    block = bytes(10**6)
    with output.open("wb") as file:
        for _ in range(size // len(block)):
            file.write(block)
    output.unlink()


def local(settings: Settings) -> None:
    heading(
        "Local engine, seconds",
        "input",
        "MB out",
        "job",
        "pyarrow's floor",
        "ratio",
        "back to Parquet",
        "its floor",
        "ratio",
    )
    out, back = settings.folder / "out", settings.folder / "back"
    for name in settings.chosen([*PARQUET, "blobs.parquet", "sessions.parquet", "clicks.csv", "wide.csv", "text.txt"]):
        source = settings.file(name)
        size = convert(source, out).bytes
        job = seconds(partial(convert, source, out))
        floor = seconds(partial(_read_and_write, source, settings.folder / "floor", size))
        returning = seconds(partial(convert, out, back, to="parquet"))
        writing = seconds(partial(pq.write_table, pq.read_table(back), settings.folder / "floor.parquet"))
        row(
            name,
            size // 10**6,
            f"{job:.2f}",
            f"{floor:.2f}",
            job / floor,
            f"{returning:.2f}",
            f"{writing:.2f}",
            returning / writing,
        )


def _count(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    yield pa.record_batch({"rows": [sum(batch.num_rows for batch in batches)]})


def spark_session() -> Any:
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.master("local[2]").config("spark.driver.memory", "4g")
    return builder.config("spark.ui.enabled", "false").config("spark.ui.showConsoleProgress", "false").getOrCreate()


def drain(frame: Any) -> None:
    frame.mapInArrow(_count, "rows long").collect()


def spark(settings: Settings) -> None:
    session = spark_session()
    heading("Spark file job, warm session, seconds", "input", "job", "drain", "share of the drain")
    for name in settings.chosen(PARQUET):
        source = settings.file(name)
        job = seconds(partial(convert, source, settings.folder / "out", engine="spark"))
        floor = seconds(partial(drain, session.read.parquet(str(source))))
        row(name, job, floor, f"{job / floor:.2f}")
    session.stop()


def _encode_with_tfx(table: pa.Table) -> Iterator[bytes]:
    from tfx_bsl.coders import example_coder

    for batch in table.to_batches(4096):
        yield from example_coder.RecordBatchToExamples(as_lists(batch))


def _beams_own_path(source: Path, output: Path) -> None:
    import apache_beam as beam

    with beam.Pipeline(argv=TWO_PROCESSES + QUIET) as pipeline:
        tables = pipeline | beam.io.ReadFromParquetBatched(str(source))
        _ = tables | beam.FlatMap(_encode_with_tfx) | beam.io.WriteToTFRecord(str(output))
    for written in output.parent.glob(f"{output.name}-*"):
        written.unlink()


def beam(settings: Settings) -> None:
    """Start-up is what each side takes on a few rows."""
    ours = partial(convert, output=settings.folder / "out", engine="beam", engine_args=TWO_PROCESSES + QUIET)
    theirs = partial(_beams_own_path, output=settings.folder / "beam")
    columns = "job", "its start-up", "Beam's own path", "its start-up", "ratio", "ratio without start-up"
    heading("Beam file job, two processes, seconds", "input", *columns)
    for name in settings.chosen(PARQUET):
        sources = settings.file(name), settings.file(name, 0.002)
        job, start, peer, peer_start = (
            seconds(partial(side, source), 1 + (side is ours)) for side in (ours, theirs) for source in sources
        )
        row(name, job, start, peer, peer_start, peer / job, (peer - peer_start) / max(job - start, 0.1))


def _peak(*arguments: object) -> tuple[float, int]:
    """The seconds and the peak MB of one command."""
    # Started through a small process, as a child inherits its parent's high-water mark.
    script = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1000)"
    )
    elapsed, peak = subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)]).split()
    return float(elapsed), int(peak)


def memory(settings: Settings) -> None:
    heading(
        "The command with one worker, at the scale and at ten times it", "input", "peak MB", "seconds", "peak MB, back"
    )
    out, back = settings.folder / "out", settings.folder / "back"
    options = "--mode", "overwrite", "--workers", "1"
    for name in settings.chosen(["clicks.parquet", "clicks.csv", "embeddings.parquet", "text.txt"]):
        results = []
        for times in (0.01, 1, 10):  # the first fills the kernel cache
            elapsed, peak = _peak("shardmill", "convert", settings.file(name, times), out, *options)
            results.append(
                (peak, f"{elapsed:.1f}", _peak("shardmill", "convert", out, back, "--to", "parquet", *options)[1])
            )
        os.remove(settings.file(name, 10))
        row(name, *(f"{small} to {large}" for small, large in zip(*results[1:], strict=True)))


def startup(settings: Settings) -> None:
    heading("Start-up, seconds", "command", "time", "share of importing pyarrow.csv and numba")
    source = settings.file("clicks.csv", 100 / 800_000 / settings.scale)
    commands = {
        "importing": [sys.executable, "-c", "import pyarrow.csv, numba"],
        "`--help`": ["shardmill", "--help"],
        "a CSV of 100 rows": ["shardmill", "convert", source, settings.folder / "out", "--mode", "overwrite"],
    }
    times = {name: min(_peak(*command)[0] for _ in range(5)) for name, command in commands.items()}
    for name, elapsed in times.items():
        row(name, f"{elapsed:.2f}", elapsed / times["importing"])
