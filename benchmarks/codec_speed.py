"""The codec on one core, in memory, beside tfx-bsl and `tf.io.parse_example`."""

import os
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

import workloads
from measuring import Settings, at_least, heading, row, seconds
from shardmill import Schema
from shardmill.codec import Codec, records
from shardmill.codec.inference import Surveyor
from shardmill.formats.base import batch_bytes
from shardmill.schema import types

_SHARE = 0.25  # of a workload, which is enough to leave the CPU's caches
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


def _time_each(call: Callable[[Any], object], items: Iterable[Any], repeats: int) -> float:
    def work() -> None:
        for item in items:
            call(item)  # dropped at once: keeping results makes every contender slower

    return seconds(work, repeats)


def _measure(name: str, settings: Settings) -> tuple[list[object], list[object]]:
    import tensorflow as tf
    from tfx_bsl.coders import example_coder

    from shardmill.tensorflow import parse_spec

    table = workloads.table(name, settings.scale * _SHARE, settings.seed).combine_chunks()
    codec = Codec(table.schema)
    row_bytes = codec.encode(table.slice(0, 100)).size / min(len(table), 100)
    batches = table.to_batches(max(1, int(batch_bytes(table.num_columns) / row_bytes)))
    buffers = [codec.encode(batch) for batch in batches]
    blocks = list(map(records.whole_records, buffers))
    payloads = [records.payloads(block).to_pylist() for block in blocks]
    megabytes = sum(buffer.size for buffer in buffers) / 1e6
    if codec.decode(buffers[0]).to_pylist() != batches[0].to_pylist():
        raise SystemExit(f"{name} did not come back")

    # In blocks, as a job encodes.
    encode = _time_each(lambda batch: deque(codec.encode_blocks(batch, 10**6), 0), batches, 5)
    encoded: list[object] = [name, round(megabytes / encode), "-", "-"]
    if name not in _NESTED:
        peer = _time_each(example_coder.RecordBatchToExamples, list(map(as_lists, batches)), 2)
        encoded[2:] = (
            round(megabytes / peer),
            at_least(peer / encode, 12 if name in _MAIN else 5 if name == "blobs" else 6),
        )

    # Neither peer checks UTF-8, so the ratio is taken on bytes.
    unchecked = [field.with_type(types.map_scalars(field.type, _as_bytes)) for field in table.schema]
    as_bytes = _time_each(Codec(pa.schema(unchecked)).decode, buffers, 5)
    decode = _time_each(codec.decode, buffers, 5)
    infer = _time_each(lambda buffer: Surveyor().add(records.whole_records(buffer)), buffers, 5)
    tensors = list(map(tf.constant, payloads))

    def time_parsing(schema: pa.Schema) -> float:
        spec, signature = parse_spec(Schema.from_arrow(schema)), [tf.TensorSpec([None], tf.string)]
        return _time_each(tf.function(lambda batch: tf.io.parse_example(batch, spec), signature), tensors, 3)

    dense = pa.schema(_fixed(field, table) for field in table.schema)
    by_tensorflow = min(map(time_parsing, {table.schema, dense}))
    by_tfx = _time_each(example_coder.ExamplesToRecordBatchDecoder().DecodeBatch, payloads, 2)
    speeds = [round(megabytes / each) for each in (as_bytes, decode, infer, by_tensorflow, by_tfx)]
    fastest = min(by_tensorflow, by_tfx)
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
    heading("Encode, MB/s on one core", "workload", "Shardmill", "tfx-bsl", "ratio")
    for encoded, _ in results:
        row(*encoded)
    peers = "parse_example", "tfx-bsl", "ratio as bytes", "ratio as typed"
    heading("Decode, MB/s on one core", "workload", "as bytes", "as typed", "inference", *peers)
    for _, decoded in results:
        row(*decoded)
