"""Whole jobs on each engine, beside what that engine's users would otherwise run."""

import os
import shutil
import time
from collections.abc import Iterator
from functools import partial
from math import inf
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

import shardmill
from codec_speed import as_lists
from measuring import Settings, at_least, at_most, heading, in_turns, row, seconds
from shardmill.dataset import packing

PARQUET = ["clicks.parquet", "wide.parquet", "embeddings.parquet", "tokens.parquet"]
TWO_PROCESSES = ["--runner=FnApiRunner", "--direct_num_workers=2", "--direct_running_mode=multi_processing"]
SPARK_ROUNDS = 5  # as the JVM is still compiling in the first
_SMALL = 0.25  # a scale that gives one shard, or two
QUIET = ["--default_sdk_harness_log_level=ERROR"]


def convert(source: Path | str, output: Path | str, **options: Any) -> shardmill.Manifest:
    return shardmill.convert(source, output, mode="overwrite", **options)


def _read_and_write(source: Path, output: Path, size: int) -> None:
    """The baseline: pyarrow reads the input on all cores, and as many bytes go to disk."""
    if source.suffix == ".parquet":
        pq.read_table(source)
    else:
        csv.read_csv(source, parse_options=csv.ParseOptions(delimiter="," if source.suffix == ".csv" else "\t"))
    write_plainly(output, size)


def write_plainly(output: Path, size: int) -> None:
    block = os.urandom(10**6)
    with output.open("wb") as file:
        for _ in range(size // len(block)):
            file.write(block)


def _copied_share(source: Path, output: Path) -> tuple[shardmill.Manifest, float]:
    """How much of the output the pack stage wrote a second time."""
    with patch.object(packing, "assemble", wraps=packing.assemble) as assemble:
        manifest = convert(source, output)
    return manifest, sum(packing.size_of(call.args[0]) for call in assemble.call_args_list) / manifest.bytes


def _there(settings: Settings, source: Path, manifest: shardmill.Manifest) -> list[float]:
    """The baseline and the job. A CSV has two jobs: with a schema, and inferred."""
    out, ways = settings.output(), [{"schema": manifest.schema}, {}] if source.suffix == ".csv" else [{}]
    jobs = [partial(convert, source, out, **options) for options in ways]
    return in_turns(partial(_read_and_write, source, out, manifest.bytes), *jobs, before=settings.clear)


def _back(settings: Settings, shards: Path) -> list[float]:
    """The job, pyarrow, and pyarrow with page checksums."""
    theirs = partial(pq.write_table, shardmill.read(shards).read_all(), settings.output())
    works = partial(convert, shards, settings.output(), to="parquet"), theirs, partial(theirs, write_page_checksum=True)
    return in_turns(*works, rounds=2, before=settings.clear)


def local(settings: Settings) -> None:
    kept, kept_small, returns = settings.folder / "shards", settings.folder / "small-shards", []
    at_small = f"ratio at scale {_SMALL * settings.scale:g}"
    columns = "MB out", "% written once", "job", "pyarrow's baseline", "ratio", at_small
    heading(f"Local engine to TFRecord, scale {4 * settings.scale:g}, seconds", "input", *columns)
    for name in settings.chosen([*PARQUET, "blobs.parquet", "sessions.parquet", "clicks.csv", "wide.csv", "text.txt"]):
        source, small = settings.file(name, 4), settings.file(name, _SMALL)
        manifest, copied = _copied_share(source, kept)
        baseline, *jobs = _there(settings, source, manifest)
        small_baseline, *small_jobs = _there(settings, small, convert(small, kept_small))
        targets = {f"{name}, schema": 1.5, f"{name}, inferred": 2.5} if name.endswith(".csv") else {name: 1.5}
        for (label, target), job, small_job in zip(targets.items(), jobs, small_jobs, strict=True):
            written = manifest.bytes // 10**6, at_least(100 - 100 * copied, 80)
            row(label, *written, job, baseline, at_most(job / baseline, target), small_job / small_baseline)
        if not name.endswith(".csv"):
            (job, baseline, checked), (small_job, small_baseline, _) = (
                _back(settings, kept),
                _back(settings, kept_small),
            )
            returns.append(
                (Path(name).stem, job, baseline, checked, at_most(job / baseline, 1.5), small_job / small_baseline)
            )
    for folder in kept, kept_small:
        shutil.rmtree(folder)
    columns = "job", "pyarrow from memory", "with page checksums, as the job has", "ratio to the first", at_small
    heading("Local engine, back to Parquet, seconds", "workload", *columns)
    for cells in returns:
        row(*cells)


def _tensorflows_gzip(payloads: list[bytes], output: Path) -> None:
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(output), "GZIP") as writer:
        for payload in payloads:
            writer.write(payload)


def gzip(settings: Settings) -> None:
    columns = "job", "reading alone", "TensorFlow's writer", "ratio", "size over TensorFlow's"
    heading(f"gzip on one core, scale {settings.scale / 4:g}, seconds", "input", *columns)
    out, theirs = settings.output(), settings.output("theirs")
    for name in settings.chosen([*PARQUET, "text.txt"]):
        convert(source := settings.file(name, 0.25), out)
        payloads = shardmill.read(out, record_type="bytes").read_all().column(0).to_pylist()
        ours = partial(convert, source, out, compression="gzip", workers=1)
        job, peer = in_turns(ours, partial(_tensorflows_gzip, payloads, theirs), rounds=2)
        reading = seconds(partial(pq.read_table, source, use_threads=False)) if name in PARQUET else "-"
        row(name, job, reading, peer, at_least(peer / job, 5), at_most(ours().bytes / theirs.stat().st_size, 1.35))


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
    heading(f"Spark file job, warm session, scale {2 * settings.scale:g}, seconds", "input", "job", "drain", "ratio")
    for name in settings.chosen(PARQUET):
        source = settings.file(name, 2)
        ours = partial(convert, source, settings.output(), engine="spark")
        theirs = partial(drain, session.read.parquet(str(source)))
        job, baseline = in_turns(ours, theirs, rounds=SPARK_ROUNDS, before=settings.clear)
        row(name, job, baseline, at_most(job / baseline, 0.5))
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


def beam(settings: Settings) -> None:
    """Start-up is the least that each side ever takes on a few rows, so that a slow spell cannot flatter a job."""
    here = partial(convert, output=settings.output())
    ours = partial(here, engine="beam", engine_args=TWO_PROCESSES + QUIET)
    theirs = partial(_beams_own_path, output=settings.output())
    few, start, peer_start, results = settings.file("clicks.parquet", 0.002), inf, inf, {}
    for name in settings.chosen(PARQUET):
        source = settings.file(name, 4)
        runs = (partial(side, each) for side in (ours, theirs) for each in (few, source))
        empty, job, peer_empty, peer = in_turns(*runs, rounds=2, before=settings.clear)
        start, peer_start = min(start, empty), min(peer_start, peer_empty)
        # These wait as long before they write, as memory that has lain free is slower to fill in a virtual machine.
        works = partial(here, source), partial(write_plainly, settings.output(), here(source).bytes)
        results[name] = job, peer, *in_turns(*works, before=lambda pause=start: (settings.clear(), time.sleep(pause)))
    title = f"Beam file job, two processes, scale {4 * settings.scale:g}, seconds less start-up"
    columns = "job", "Beam's own path", "ratio", "ratio with start-up", "local engine", "ratio to that", "a plain write"
    heading(f"{title} ({start:.1f}, and {peer_start:.1f} for Beam's own)", "input", *columns)
    for name, (whole, peer_whole, local, plain) in results.items():
        job, peer = whole - start, peer_whole - peer_start
        ratio = at_least(peer / job, 6) if name in PARQUET[:2] else peer / job
        row(name, job, peer, ratio, peer_whole / whole, local, at_most(job / local, 1.2), plain)
