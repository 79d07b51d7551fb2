"""`stats`: the stage that summarises an input, and the program around it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby

import pyarrow as pa

from shardmill.dataset.places import Place
from shardmill.errors import UsageError
from shardmill.formats.base import Advance
from shardmill.job import Progress, driver
from shardmill.job.engine import run_program
from shardmill.job.source import ReadTask, Tables, joined, open_source, read_tasks, resolved, weight_of
from shardmill.job.spec import StatsSpec
from shardmill.job.stages import Stage, Work
from shardmill.schema import types
from shardmill.storage import files
from shardmill.storage.listing import is_hidden
from shardmill.summaries import page
from shardmill.summaries.inspection import listed_files, split_name, splits_read
from shardmill.summaries.keys import Summariser, Summary
from shardmill.summaries.report import describe
from shardmill.summaries.sketches import merge_all
from shardmill.summaries.wording import Report

_MOST_KEY_SUMMARIES = 16_000  # that all the tasks give the driver, at 16 to 32 kB each for most keys
_FEWEST_TASKS = 16
_BYTES_PER_COLUMN = 1 << 18
_MOST_BATCH_BYTES = 32 << 20

BySplit = list[tuple[str | None, Summary]]


@dataclass
class _State(driver.Reading):
    summaries: dict[str | None, Summary] = field(default_factory=dict)  # of each split


def _work(state: _State) -> Work[ReadTask, BySplit]:
    """The tasks are few enough that their summaries fit the driver, however large the input is."""
    source, tasks = state.source, read_tasks(state.source)
    most = max(_MOST_KEY_SUMMARIES // max(len(Summariser(source.settled).keys), 1), _FEWEST_TASKS)
    step = -(-len(tasks) // most) or 1
    tasks = [joined(tasks[first : first + step]) for first in range(0, len(tasks), step)]
    return Work(partial(_summarise, Tables(source.batches, source.settled, None)), tasks, source.weight)


def _summarise(tables: Tables, task: ReadTask, advance: Advance) -> BySplit:
    summariser, row, results = Summariser(tables.schema), task.first_row, []
    for name, group in groupby(task.sections, split_name):
        parts = map(summariser.summary, _enlarged(_reported(tables, ReadTask(list(group), row), advance)))
        summary = merge_all(chain([next(parts, None) or summariser.empty()], parts))
        results.append((name, summary))
        row += summary.records
    return results


def _reported(tables: Tables, task: ReadTask, advance: Advance) -> Iterator[pa.RecordBatch]:
    left = weight = weight_of(task.sections)
    rows = sum(section.rows or (section.stored.records if section.stored else 0) for section in task.sections)
    for batch in tables.read(task):
        yield batch
        step = min(weight * batch.num_rows // rows, left) if rows else 0
        advance(step)
        left -= step
    advance(left)


def _enlarged(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Join short batches. Each key of each batch has a fixed cost, which those of wide tables would not repay."""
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


def _merge(state: _State, results: list[BySplit]) -> None:
    parts: dict[str | None, list[Summary]] = {}
    for name, summary in chain.from_iterable(results):
        parts.setdefault(name, []).append(summary)
    state.summaries = {name: merge_all(summaries) for name, summaries in parts.items()}


def _start(spec: StatsSpec) -> _State:
    return _State(open_source(spec))


def _report(inputs: list[str], state: _State) -> Report:
    source, own, summariser = state.source, state.summaries, Summariser(state.source.settled)
    whole = merge_all(own.values()) if own else summariser.empty()
    splits = {name: own[name] for name in splits_read(source) if name in own}
    ranges = {manifest.shard_size for manifest in source.manifests}
    shard_size = ranges.pop() if len(ranges) == 1 else None
    shards = listed_files(source)
    return {
        "input": inputs,
        "records": whole.records,
        "bytes": sum(shard.bytes for shard in shards),
        "splits": {name: summary.records for name, summary in splits.items()},
        "shard_size": shard_size and list(shard_size),
        "shards": [shard._asdict() for shard in shards],
        "features": describe(summariser.keys, whole, splits),
        "notes": source.notes,
    }


def statistics(spec: StatsSpec, progress: Progress) -> Report:
    """Summarise the input on the chosen engine, and write the page if one is asked for."""
    absolute = resolved(spec)
    if absolute.html:
        _refuse_among_data(absolute.html, absolute.input)
    stages = [*driver.SETTLING, Stage("stats", _work, _merge)]
    finish = partial(_report, list(spec.input))
    program: driver.Program[_State, Report] = driver.Program(spec, partial(_start, absolute), stages, finish, dict)
    if (report := run_program(program, progress)) is None:
        raise UsageError("a template gives no statistics back", "Run the pipeline itself.")
    if absolute.html:
        files.write_bytes(absolute.html, page.html(report).encode(), staging=files.parent(absolute.html))
    return report


def _refuse_among_data(target: str, inputs: Sequence[str]) -> None:
    folders = [folder for folder in inputs if target.startswith(f"{folder}/")]
    if files.size(Place(files.parent(target)).manifest) is not None:
        folders.append(files.parent(target))
    if any(not is_hidden(files.relative(target, folder)) for folder in folders):
        cause = "the page would lie among the data, where readers would take it for more"
        raise UsageError(cause, "Write it elsewhere, or start its name with _.", path=target)
