"""DataFrames and PCollections, in both directions."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import shardmill
from job_speed import PARQUET, SPARK_ROUNDS, convert, drain, spark_session
from measuring import Settings, at_least, at_most, heading, in_turns, row

_DICTS_SHARE = 0.25  # of a workload, as rows in Python are slow on every side


def _ready_made(paths: list[Path], indices: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in indices:
        for index in batch["id"].to_pylist():
            yield from pa.ipc.open_stream(pa.memory_map(str(paths[index])))


def _use_every_column(frame: Any) -> None:
    frame.write.format("noop").mode("overwrite").save()


def _time_spark(session: Any, source: Path, folder: Path) -> list[float]:
    frame, out = session.read.parquet(str(source)), str(folder / "out")
    writing = [
        partial(drain, frame),
        partial(shardmill.spark.write_tfrecords, frame, out, mode="overwrite"),
        partial(frame.write.format("tfrecord").mode("overwrite").save, out),
    ]
    times = in_turns(*writing, rounds=SPARK_ROUNDS, before=partial(shutil.rmtree, out, ignore_errors=True))
    batches, paths = list(shardmill.read(out)), [folder / f"{half}.arrow" for half in range(2)]
    for half, path in enumerate(paths):
        with pa.ipc.new_stream(path, batches[0].schema) as writer:
            for batch in batches[half::2]:
                writer.write(batch)
    reading = [
        lambda: session.range(2, numPartitions=2).mapInArrow(partial(_ready_made, paths), frame.schema),
        lambda: shardmill.spark.read_tfrecords(session, out),
        lambda: session.read.format("tfrecord").load(out),
    ]
    return times + in_turns(*(lambda each=each: _use_every_column(each()) for each in reading), rounds=SPARK_ROUNDS)


def spark(settings: Settings) -> None:
    session = spark_session()
    shardmill.spark.register(session)
    columns = "drain", "write_tfrecords", "ratio", "format", "ready-made batches", "read_tfrecords", "ratio", "format"
    heading(f"Spark DataFrames, warm session, scale {settings.scale:g}, seconds", "input", *columns)
    for name in settings.chosen(PARQUET):
        floor, write, source, ready, read, load = _time_spark(session, settings.file(name), settings.output().parent)
        row(name, floor, write, at_most(write / floor, 1.2), source, ready, read, at_most(read / ready, 1.3), load)
    session.stop()


def _to_example(values: dict[str, Any]) -> bytes:
    from tensorflow.core.example import example_pb2

    example = example_pb2.Example()
    for key, value in values.items():
        items = value if isinstance(value, list) else [] if value is None else [value]
        if items and isinstance(items[0], str):
            example.features.feature[key].bytes_list.value.extend(item.encode() for item in items)
        elif items:
            feature = example.features.feature[key]
            (feature.int64_list if isinstance(items[0], int) else feature.float_list).value.extend(items)
    return example.SerializeToString()


def _from_example(record: bytes) -> dict[str, Any]:
    from tensorflow.core.example import example_pb2

    features = example_pb2.Example.FromString(record).features.feature
    return {key: list(getattr(each, each.WhichOneof("kind")).value) for key, each in features.items()}


_ROWS: list[dict[str, Any]] = []  # in this process, so that no side pays for making or shipping them


def _rows(_: object) -> Iterator[dict[str, Any]]:
    from adapter_speed import _ROWS

    yield from _ROWS


def _time_beam(source: Path, folder: Path) -> list[float]:
    import apache_beam as beam

    _ROWS[:] = pq.read_table(source).to_pylist()
    out, schema = str(folder / "out"), convert(source, folder / "out").schema
    steps = [
        lambda: (
            beam.Impulse() | beam.FlatMap(_rows) | beam.Map(_to_example) | beam.io.WriteToTFRecord(str(folder / "beam"))
        ),
        lambda: (
            beam.Impulse() | beam.FlatMap(_rows) | shardmill.beam.WriteTFRecords(out, schema=schema, mode="overwrite")
        ),
        lambda: beam.io.ReadFromTFRecord(f"{out}/part-*") | beam.Map(_from_example),
        lambda: shardmill.beam.ReadTFRecords(out, output="dicts"),
        lambda: shardmill.beam.ReadTFRecords(out, output="batches"),
    ]

    def run(step: Any) -> None:
        with beam.Pipeline("FnApiRunner") as pipeline:
            _ = pipeline | "Step" >> step()

    return in_turns(*(partial(run, step) for step in steps), rounds=2)


def beam(settings: Settings) -> None:
    columns = (
        "protobuf and WriteToTFRecord",
        "WriteTFRecords",
        "ratio",
        "ReadFromTFRecord and protobuf",
        "ReadTFRecords, dicts",
    )
    heading(
        f"Beam on dicts, one thread, scale {_DICTS_SHARE * settings.scale:g}, seconds",
        "input",
        *columns,
        "ReadTFRecords, batches",
    )
    for name in settings.chosen(PARQUET):
        peer, ours, *reading = _time_beam(settings.file(name, _DICTS_SHARE), settings.output().parent)
        row(name, peer, ours, at_least(peer / ours, 5), *reading)
