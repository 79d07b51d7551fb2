"""Cuts an input into write tasks. The cuts depend on neither the engine nor its number of workers."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.codec.arrays import offsets_from
from shardmill.codec.records import Block
from shardmill.dataset import cutting
from shardmill.dataset.pieces import stored_form
from shardmill.formats.base import Split
from shardmill.job.spec import SizeRange
from shardmill.job.writing import Converter, WriteTask, Writing

_SAMPLE_BYTES = 1 << 20
_SAMPLE_BLOCKS = 4
_MARGIN = 0.05  # for the error of an estimate
_SMALL_TASK_BYTES = 32_000_000
_MOST_SMALL_TASKS = 64
_COPIED_TASK_BYTES = 100_000_000
_FEW_TASKS = 4


class Estimate(NamedTuple):
    """Output bytes for each unit of a split's weight."""

    raw: float = 1.0
    stored: float = 1.0


def _estimate(writing: Writing, splits: list[Split]) -> Estimate:
    weight = raw = deflated = sampled = 0
    for index in sorted({0, len(splits) // 2}):
        converter, taken = Converter(writing, 0), 0
        for chunk in converter.chunks([splits[index]]):
            for count, (_, output) in enumerate(converter.outputs(chunk)):
                if isinstance(output, pa.RecordBatch):
                    taken += output.get_total_buffer_size()
                elif isinstance(output, Block):
                    taken += output.data.size
                    if count < _SAMPLE_BLOCKS:
                        sampled += output.data.size
                        deflated += len(stored_form(output, writing.compression)[0])
            weight += chunk.weight
            if taken >= _SAMPLE_BYTES:
                break
        raw += taken
    if not weight:
        return Estimate()
    return Estimate(raw / weight, raw / weight * (deflated / sampled if sampled else 1))


def write_tasks(
    writing: Writing, splits: list[Split], sizes: SizeRange, *, in_one: bool, estimates: bool
) -> list[WriteTask]:
    if (in_one and not estimates) or not writing.reader.can_reread:
        return [WriteTask(splits)]
    weights = np.array([split.weight for split in splits], np.int64)
    if not splits or (len(splits) == 1 and weights.sum() < sizes.least // 16 and not estimates):
        return [WriteTask(splits)]
    estimate = _estimate(writing, splits)
    expected = (weights * estimate.stored).astype(np.int64)
    cuts = cutting.cut(expected, int(sizes.least * (1 + _MARGIN)), int(sizes.most * (1 - _MARGIN)))
    raw_bytes = int(weights.sum() * estimate.raw)
    if (
        writing.compression != "none"
        and len(cuts) <= _FEW_TASKS
        and raw_bytes > 2 * _COPIED_TASK_BYTES * (len(cuts) - 1)
    ):
        # Deflating costs far more than copying, so a few shards are better shared among more workers.
        cuts = cutting.even_cuts(weights, raw_bytes // _COPIED_TASK_BYTES)
    if len(cuts) - 1 > (most := max(_MOST_SMALL_TASKS, raw_bytes // _SMALL_TASK_BYTES)):
        cuts = cutting.even_cuts(weights, most)
    rows, ends = offsets_from(np.array([split.rows or 0 for split in splits])), offsets_from(expected)
    return [
        WriteTask(splits[first:stop], int(rows[first]), int(ends[stop] - ends[first]))
        for first, stop in pairwise(cuts.tolist())
    ]
