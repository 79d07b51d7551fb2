"""The codec on one core, in memory, beside tfx-bsl and `tf.io.parse_example`."""

import os
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import crc32c
import numpy as np
import pyarrow as pa

import workloads
from measuring import Settings, at_least, heading, in_turns, row
from shardmill import Schema
from shardmill.codec import Codec, records
from shardmill.codec.inference import Surveyor
from shardmill.formats.base import batch_bytes
from shardmill.formats.typed import Categories
from shardmill.schema import types

_SHARE = 0.25  # of a workload, which is enough to leave the CPU's caches
_BLOCK = 10**6
_REPEATS = 2  # in each turn, as the first finds the memory as another contender left it
_MAIN = ("clicks", "wide", "embeddings", "text")
_NESTED = ("sessions", "structs")  # which tfx-bsl's encoder refuses


def as_lists(batch: pa.RecordBatch) -> pa.RecordBatch:
    """The only form that tfx-bsl takes. It has no doubles, so they are rounded for it."""
    columns = []
    for column in batch.columns:
        element, shape = types.axes(types.plain(column.type))
        element = {pa.string(): pa.binary(), pa.float64(): pa.float32()}.get(element, element)
        if shape:
            columns.append(column.cast(pa.list_(element)))
        else:
            offsets = np.concatenate([[0], np.cumsum(column.is_valid().to_numpy(False))]).astype(np.int32)
            columns.append(pa.ListArray.from_arrays(offsets, column.drop_null().cast(element), mask=column.is_null()))
    return pa.record_batch(columns, batch.schema.names)


def _each(call: Callable[[Any], object], items: Iterable[Any]) -> Callable[[], object]:
    # Results are dropped at once: keeping them makes every contender slower.
    return lambda: deque(map(call, items), 0)


def _copy_and_checksum(buffer: pa.Buffer, target: np.ndarray) -> None:
    """The least that a codec must do with its bytes."""
    for start in range(0, buffer.size, _BLOCK):
        part = np.frombuffer(buffer[start : start + _BLOCK], np.uint8)
        target[: len(part)] = part
        crc32c.crc32c(target[: len(part)])


def _measure(name: str, settings: Settings) -> tuple[list[object], list[object]]:
    import tensorflow as tf
    from tfx_bsl.coders import example_coder

    from shardmill.tensorflow import parse_spec

    table = workloads.table(name, settings.scale * _SHARE, settings.seed).combine_chunks()
    categories = Categories()
    categories.add(table.to_batches()[0])
    codec = Codec(categories.applied(Schema.from_arrow(table.schema)))  # the schema that a job would find
    row_bytes = codec.encode(table.slice(0, 100)).size / min(len(table), 100)
    batches = table.to_batches(max(1, int(batch_bytes(table.num_columns) / row_bytes)))
    buffers = [codec.encode(batch) for batch in batches]
    blocks = list(map(records.whole_records, buffers))
    payloads = [records.payloads(block).to_pylist() for block in blocks]
    megabytes = sum(buffer.size for buffer in buffers) / 1e6
    if codec.decode(buffers[0]).to_pylist() != batches[0].to_pylist():
        raise SystemExit(f"{name} did not come back")

    in_blocks = _each(lambda batch: deque(codec.encode_blocks(batch, _BLOCK), 0), batches)  # as a job encodes
    encoders = [in_blocks, _each(codec.encode, batches)]
    if name not in _NESTED:
        encoders.append(_each(example_coder.RecordBatchToExamples, list(map(as_lists, batches))))
    bare, reusing, encode, *peer = in_turns(
        _each(partial(_copy_and_checksum, target=np.empty(_BLOCK, np.uint8)), buffers), *encoders, repeats=_REPEATS
    )
    encoded: list[object] = [name, round(megabytes / encode), "-", "-"]
    encoded += [round(megabytes / reusing), round(megabytes / bare)]
    if peer:
        target = 12 if name in _MAIN else 5 if name == "blobs" else 6
        encoded[2:4] = round(megabytes / peer[0]), at_least(peer[0] / encode, target)

    # Neither peer checks UTF-8, so the ratio is taken on bytes.
    unchecked = [field.with_type(types.map_scalars(field.type, _as_bytes)) for field in table.schema]
    tensors = list(map(tf.constant, payloads))

    def parsing(schema: pa.Schema) -> Callable[[], object]:
        spec, signature = parse_spec(Schema.from_arrow(schema)), [tf.TensorSpec([None], tf.string)]
        return _each(tf.function(lambda batch: tf.io.parse_example(batch, spec), signature), tensors)

    as_bytes, decode, infer, frames, by_tfx, *parsed = in_turns(
        _each(Codec(pa.schema(unchecked)).decode, buffers),
        _each(codec.decode, buffers),
        _each(lambda buffer: Surveyor().add(records.whole_records(buffer)), buffers),
        _each(lambda buffer: records.check(records.whole_records(buffer)), buffers),
        _each(example_coder.ExamplesToRecordBatchDecoder().DecodeBatch, payloads),
        *map(parsing, {table.schema, pa.schema(_fixed(field, table) for field in table.schema)}),
        rounds=2,
        repeats=_REPEATS,
    )
    speeds = [round(megabytes / each) for each in (as_bytes, decode, infer, frames, min(parsed), by_tfx)]
    fastest = min(*parsed, by_tfx)
    on_bytes = at_least(fastest / as_bytes, 5 if name in _MAIN else 1.5 if name == "blobs" else 4)
    return encoded, [name, *speeds, on_bytes, at_least(fastest / decode, 2.5) if name == "text" else fastest / decode]


def _as_bytes(type_: pa.DataType) -> pa.DataType:
    return pa.binary() if type_ == pa.string() else type_


def _fixed(field: pa.Field, table: pa.Table) -> pa.Field:
    """TensorFlow is quickest with a dense spec, so it is also timed with one wherever the data allows."""
    if pa.types.is_list(field.type) and pa.types.is_floating(field.type.value_type):
        lengths = np.unique(np.diff(table[field.name].chunk(0).offsets))
        if len(lengths) == 1:
            return field.with_type(pa.list_(field.type.value_type, int(lengths[0])))
    return field


def run(settings: Settings) -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    results = [_measure(name, settings) for name in settings.chosen(workloads.WORKLOADS)]
    others = "in a job's reused blocks", "a bare copy and CRC"
    heading("Encode, MB/s on one core", "workload", "`Codec.encode`", "tfx-bsl", "ratio", *others)
    for encoded, _ in results:
        row(*encoded)
    peers = "parse_example", "tfx-bsl", "ratio as bytes", "ratio as typed"
    heading("Decode, MB/s on one core", "workload", "as bytes", "as typed", "inference", "frames alone", *peers)
    for _, decoded in results:
        row(*decoded)
