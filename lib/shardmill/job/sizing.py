"""Cuts an input into write tasks. The cuts depend on neither the engine nor its number of workers."""

from collections import Counter
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.arrays import Ints, offsets_from
from shardmill.codec.records import Block
from shardmill.dataset.cutting import cut, even_cuts
from shardmill.dataset.pieces import stored_form
from shardmill.dataset.shuffling import Keyed
from shardmill.formats.base import Section
from shardmill.job.converting import Converter, Mixed, Writing
from shardmill.job.resume import Receipts
from shardmill.job.source import weight_of
from shardmill.options.writing import SizeRange

_SAMPLE_BYTES = 1 << 20
_SAMPLE_WEIGHT = 16 << 20  # a filter may leave no bytes to judge by
_SAMPLE_BLOCKS = 4
_MARGIN = 0.05  # for the error of an estimate
_SMALL_TASK_BYTES = 32_000_000
_MOST_SMALL_TASKS = 64
_COPIED_TASK_BYTES = 100_000_000
_FILTERED_TASK_WEIGHT = 256 << 20
_SLOW_TASK_BYTES, _MOST_SLOW_TASKS = 8_000_000, 16
_FEW_TASKS = 4


class WriteTask(NamedTuple):
    sections: list[Section]
    first_row: int = 0
    expected_bytes: int | None = None  # of what it writes to its largest split
    expected_total: int | None = None
    cores: int = 1  # that it may use
    receipts: Receipts | None = None  # a draft's, where those hold for it
    contents: str = ""  # a digest of its files, where the job has read them all


class Estimate(NamedTuple):
    """Output bytes for each unit of a section's weight."""

    raw: float = 1.0
    stored: float = 1.0
    largest_share: float = 1.0  # of a split of the output


def estimate(writing: Writing, sections: list[Section], sizes: SizeRange | None) -> Estimate:
    """Sample the start and the middle. Given `sizes`, the start will do where it points to half a shard or less."""
    little = sizes.least // 2 if sizes and not writing.chain.steps else 0
    weight = deflated = sampled = 0
    raw: Counter[str] = Counter()
    for index in sorted({0, len(sections) // 2}):
        if weight and raw.total() * weight_of(sections) < little * weight:
            break
        converter = Converter(writing, 0)
        enough_bytes = raw.total() + (1 if writing.chain.is_slow else _SAMPLE_BYTES)
        enough_weight = weight + _SAMPLE_WEIGHT
        for chunk in converter.chunks([sections[index]]):
            for count, (folder, output) in enumerate(converter.outputs([chunk])):
                output = output.block if isinstance(output, Keyed | Mixed) else output
                split = folder.partition("/")[0] if writing.chain.splitting else ""
                if isinstance(output, pa.RecordBatch):
                    raw[split] += output.get_total_buffer_size()
                elif isinstance(output, Block):
                    raw[split] += output.data.size
                    if count < _SAMPLE_BLOCKS:
                        sampled += output.data.size
                        deflated += len(stored_form(output, writing.compression)[0])
            weight += chunk.weight
            if raw.total() >= enough_bytes or weight >= enough_weight:
                break
    if not weight:
        return Estimate()
    rate = raw.total() / weight
    is_mixed = len(raw) > 1 and not all(step.keeps_records for step in writing.chain.steps if step.only_routes)
    largest_share = max(raw.values()) / raw.total() if is_mixed else 1
    return Estimate(rate, rate * (deflated / sampled if sampled else 1), largest_share)


def write_tasks(
    writing: Writing,
    sections: list[Section],
    sizes: SizeRange,
    known: Estimate | None,
    *,
    in_one: bool,
    is_dry: bool,
) -> list[WriteTask]:
    if (in_one and not is_dry) or not writing.reader.can_reread:
        return [WriteTask(sections)]
    weights = np.array([section.weight for section in sections], np.int64)
    if not sections or (len(sections) == 1 and weights.sum() < sizes.least // 16 and not is_dry):
        return [WriteTask(sections)]
    rates = known or estimate(writing, sections, None if is_dry else sizes)
    expected = (weights * rates.stored * rates.largest_share).astype(np.int64)
    cuts = cut(expected, int(sizes.least * (1 + _MARGIN)), int(sizes.most * (1 - _MARGIN)))
    raw_bytes = int(weights.sum() * rates.raw)
    has_few_large_tasks = len(cuts) <= _FEW_TASKS and raw_bytes > 2 * _COPIED_TASK_BYTES * (len(cuts) - 1)
    if writing.compression != "none" and has_few_large_tasks:
        # Deflating costs far more than copying, so a few shards are better shared among more workers.
        cuts = even_cuts(weights, raw_bytes // _COPIED_TASK_BYTES)
    if len(cuts) - 1 > (most := max(_MOST_SMALL_TASKS, raw_bytes // _SMALL_TASK_BYTES)):
        cuts = even_cuts(weights, most)
    # Where little of the input is kept, or a step is slow, the output's size says little about the work.
    fewest = int(weights.sum()) // _FILTERED_TASK_WEIGHT if rates.raw < 1 / 4 else 0
    fewest = max(fewest, min(raw_bytes // _SLOW_TASK_BYTES, _MOST_SLOW_TASKS) * writing.chain.is_slow)
    if len(cuts) - 1 < fewest:
        cuts = even_cuts(weights, fewest)
    ends = offsets_from(expected)
    return [
        task._replace(expected_bytes=size, expected_total=int(size / rates.largest_share))
        for task, size in zip(tasks_between(sections, cuts), np.diff(ends[cuts]).tolist(), strict=True)
    ]


def tasks_between(sections: list[Section], cuts: Ints) -> list[WriteTask]:
    rows = offsets_from(np.array([section.rows or 0 for section in sections]))
    return [WriteTask(sections[first:stop], int(rows[first])) for first, stop in pairwise(cuts.tolist())]
