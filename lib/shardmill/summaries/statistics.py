"""The stage that summarises an input, and the driver's part around it."""

from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any

import pyarrow as pa

from shardmill.formats.base import Advance
from shardmill.job import stages
from shardmill.job.source import ReadTask, Source, Tables, read_tasks
from shardmill.job.stages import MapTasks, Stage
from shardmill.schema import types
from shardmill.summaries.inspection import listed_files, split_name, split_names
from shardmill.summaries.keys import Summariser, Summary
from shardmill.summaries.report import describe
from shardmill.summaries.sketches import merge_all

_MOST_KEY_SUMMARIES = 16_000  # that all the tasks give the driver, at 16 to 32 kB each for most keys
_FEWEST_TASKS = 16
_BYTES_PER_COLUMN = 1 << 18
_MOST_BATCH_BYTES = 32 << 20


def _summarise(tables: Tables, task: ReadTask, advance: Advance) -> list[tuple[str | None, Summary]]:
    summariser, row, results = Summariser(tables.schema), task.first_row, []
    for name, group in groupby(task.sections, split_name):
        parts = map(summariser.summary, _enlarged(_reported(tables, ReadTask(list(group), row), advance)))
        summary = merge_all(chain([next(parts, None) or summariser.empty()], parts))
        results.append((name, summary))
        row += summary.records
    return results


def _reported(tables: Tables, task: ReadTask, advance: Advance) -> Iterator[pa.RecordBatch]:
    left = weight = _weigh(task)
    rows = sum(section.rows or (section.stored.records if section.stored else 0) for section in task.sections)
    for batch in tables.read(task):
        yield batch
        step = min(weight * batch.num_rows // rows, left) if rows else 0
        advance(step)
        left -= step
    advance(left)


def _enlarged(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Each key of each batch has a fixed cost, which short batches of wide tables would not repay."""
    held, size = [], 0
    for batch in batches:
        own = batch.get_total_buffer_size()
        # Dictionaries and run ends can outgrow their indices when joined.
        if own >= (enough := min(batch.num_columns * _BYTES_PER_COLUMN, _MOST_BATCH_BYTES)) or not _joins(batch):
            yield batch
            continue
        held.append(batch)
        if (size := size + own) >= enough:
            yield pa.concat_batches(held)
            held, size = [], 0
    if held:
        yield pa.concat_batches(held)


def _joins(batch: pa.RecordBatch) -> bool:
    return batch.num_columns > 0 and all(types.plain(type_) == type_ for type_ in batch.schema.types)


def _weigh(task: ReadTask) -> int:
    return sum(section.weight for section in task.sections)


STATS = Stage("stats", _summarise, lambda *_: None, _weigh)


def _tasks(source: Source, keys: int) -> list[ReadTask]:
    """Few enough that their summaries fit the driver, however large the input is."""
    tasks = read_tasks(source)
    step = -(-len(tasks) // max(_MOST_KEY_SUMMARIES // max(keys, 1), _FEWEST_TASKS)) or 1
    return [
        ReadTask([section for task in tasks[first : first + step] for section in task.sections], tasks[first].first_row)
        for first in range(0, len(tasks), step)
    ]


def statistics(source: Source, map_tasks: MapTasks) -> dict[str, Any]:
    schema = stages.settle(source, map_tasks)
    summariser = Summariser(schema)
    tasks = _tasks(source, len(summariser.keys))
    results = map_tasks(STATS, Tables(source.batches, schema, None), tasks) if tasks else []
    parts: dict[str | None, list[Summary]] = {}
    for name, summary in chain.from_iterable(results):
        parts.setdefault(name, []).append(summary)
    own = {name: merge_all(summaries) for name, summaries in parts.items()}
    whole = merge_all(own.values()) if own else summariser.empty()
    splits = {name: own[name] for name in split_names(source) if name in own}
    ranges = {manifest.shard_size for manifest in source.manifests}
    shard_size = ranges.pop() if len(ranges) == 1 else None
    shards = listed_files(source)
    return {
        "input": list(source.spec.input),
        "records": whole.records,
        "bytes": sum(shard.bytes for shard in shards),
        "splits": {name: summary.records for name, summary in splits.items()},
        "shard_size": shard_size and list(shard_size),
        "shards": [shard._asdict() for shard in shards],
        "features": describe(summariser.keys, whole, splits),
        "notes": source.notes,
    }
