"""`stats`: the stage that summarises an input, and the report of plain JSON values that it ends in."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from itertools import chain, groupby
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill import arrays
from shardmill.cells.spelling import to_text
from shardmill.codec import Codec
from shardmill.dataset.places import Place
from shardmill.errors import DataError, UsageError
from shardmill.formats.base import Advance, Compact
from shardmill.job import Progress, driver, local
from shardmill.job.engine import run_program
from shardmill.job.source import ReadTask, Source, Tables, joined, open_source, read_tasks, resolved
from shardmill.job.spec import StatsSpec
from shardmill.job.stages import Stage, Work
from shardmill.schema import types
from shardmill.storage import files
from shardmill.storage.globs import is_hidden
from shardmill.summaries import page
from shardmill.summaries.inspection import listed_files, splits_read
from shardmill.summaries.sketches import Commonest, Key, KeySummary, Spread, Summariser, Summary, merge_all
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
    batches = source.batches
    if not batches.derives:  # or its columns would be expanded again
        batches = batches.compactly(Compact(sparse=Codec(source.settled).router.sparse_columns))
    return Work(partial(_summarise, Tables(batches, source.settled, None)), tasks, source.weight)


def _summarise(tables: Tables, task: ReadTask, advance: Advance) -> BySplit:
    summariser, row, results = Summariser(tables.schema), task.first_row, []
    for name, group in groupby(task.sections, lambda section: section.split):
        own = list(group)
        parts = map(summariser.summary, _enlarged(_reported(tables, ReadTask(own, row), advance)))
        summary = merge_all(chain([next(parts, None) or summariser.empty()], parts))
        results.append((name, summary))
        row += sum(section.rows or 0 for section in own)
    return results


def _reported(tables: Tables, task: ReadTask, advance: Advance) -> Iterator[pa.RecordBatch]:
    left = weight = task.weight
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
            yield from _joined(held)
            held, size = [], 0
    if held:
        yield from _joined(held)


def _joined(batches: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    yield from pa.Table.from_batches(batches).combine_chunks().to_batches()


def _merge(state: _State, results: list[BySplit]) -> None:
    parts: dict[str | None, list[Summary]] = {}
    for name, summary in chain.from_iterable(results):
        parts.setdefault(name, []).append(summary)
    state.summaries = {name: merge_all(summaries) for name, summaries in parts.items()}


_STAGE = Stage("stats", _work, _merge)


def _whole(state: _State) -> Summary:
    return merge_all(state.summaries.values()) if state.summaries else Summariser(state.source.settled).empty()


def summarised(source: Source, progress: Progress) -> Summary:
    """Summarise a settled input on this machine, with all its splits as one."""
    return _whole(driver.drive(_State(source), [_STAGE], local.in_threads(source.spec.workers, progress)))


def _start(spec: StatsSpec) -> _State:
    return _State(open_source(spec, defers=True))


def _report(inputs: list[str], state: _State) -> Report:
    source, own, summariser = state.source, state.summaries, Summariser(state.source.settled)
    whole = _whole(state)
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
        refuse_among_data(absolute.html, absolute.input)
    stages = [*driver.SETTLING, _STAGE]
    finish = partial(_report, list(spec.input))
    program: driver.Program[_State, Report] = driver.Program(spec, partial(_start, absolute), stages, finish, dict)
    if (report := run_program(program, progress)) is None:
        raise UsageError("a template gives no statistics back", "Run the pipeline itself.")
    if absolute.html:
        write_page(absolute.html, page.html(report))
    return report


def write_page(path: str, html: str) -> None:
    files.write_bytes(path, html.encode(), staging=files.parent(path))


def refuse_among_data(target: str, inputs: Sequence[str]) -> None:
    folders = [folder for folder in inputs if target.startswith(f"{folder}/")]
    if files.size(Place(files.parent(target)).manifest) is not None:
        folders.append(files.parent(target))
    if any(not is_hidden(files.relative(target, folder)) for folder in folders):
        cause = "the page would lie among the data, where readers would take it for more"
        raise UsageError(cause, "Write it elsewhere, or start its name with _.", path=target)


PERCENTS = (1, 5, 25, 50, 75, 95, 99)
_MOST_COMMON = 10
_SPREADS = ("values", "lengths", "byte_lengths")


def describe(keys: list[Key], whole: Summary, splits: Mapping[str, Summary]) -> list[dict[str, Any]]:
    features: list[dict[str, Any]] = [
        {"key": key.name, "type": types.spell(key.type), "shape": list(key.shape)} for key in keys
    ]
    axes = [_axes(key, summary) for key, summary in zip(keys, whole.keys, strict=True)]

    def figures(part: Summary) -> list[dict[str, Any]]:
        size = sum(summary.bytes for summary in part.keys)
        return [_figures(*each, part.records, size) for each in zip(keys, part.keys, axes, strict=True)]

    by_split = {name: figures(part) for name, part in splits.items()}
    for index, (feature, own) in enumerate(zip(features, figures(whole), strict=True)):
        feature |= own | {"splits": {name: each[index] for name, each in by_split.items()}}
    return features


def _figures(key: Key, summary: KeySummary, axes: Mapping[str, "_Axis"], records: int, size: int) -> dict[str, Any]:
    tally, finite = summary.tally, summary.count - summary.nan - summary.infinite
    return {
        "present": summary.present,
        "missing": records - summary.present,
        "count": summary.count,
        "nulls": summary.nulls,
        "nan": summary.nan,
        "infinite": summary.infinite,
        "bytes": summary.bytes,
        "byte_share": summary.bytes / max(size, 1),
        "distinct": len(tally.counts) if tally and tally.counts.sum() == finite else None,
        "commonest": _commonest(tally, key.type) if tally else [],
        "count_error": tally.error if tally else 0,
        **{name: axes[name].describe(getattr(summary, name)) if name in axes else None for name in _SPREADS},
    }


def _commonest(tally: Commonest, type_: pa.DataType) -> list[dict[str, Any]]:
    values, counts = tally.top(_MOST_COMMON)
    is_numbers = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    shown = _spelt(values.to_numpy(), type_) if is_numbers else _shown(values)
    return [{"value": value, "count": count} for value, count in zip(shown, counts.tolist(), strict=True)]


def _axes(key: Key, whole: KeySummary) -> dict[str, "_Axis"]:
    return {
        name: _Axis(spread, key.type if name == "values" else pa.int64())
        for name in _SPREADS
        if (spread := getattr(whole, name)) and spread.count
    }


class _Axis:
    """The bins that a key's splits share."""

    def __init__(self, whole: Spread, type_: pa.DataType) -> None:
        self._type = type_
        self._scale, self._edges = edges(whole, may_bend=not _is_moment(type_))
        self._shown_edges = _spelt(self._edges, type_)

    def describe(self, spread: Spread | None) -> dict[str, Any] | None:
        if not (spread and spread.count):
            return None
        type_, dtype = self._type, spread.points.dtype
        ends = [spread.low, spread.high]
        low, high = (
            _shown(pa.array(ends, type_)) if pa.types.is_decimal(type_) else _spelt(np.array(ends, dtype), type_)
        )
        counts = spread.histogram(self._edges[1:-1])
        mean = min(max(spread.total / spread.count, Fraction(spread.low)), Fraction(spread.high))
        return {
            "min": low,
            "max": high,
            "mean": _spelt(np.array([round(mean)]), type_)[0] if _is_moment(type_) else float(mean),
            "std": None if _is_moment(type_) else spread.deviation,
            "quantiles": dict(zip(map(str, PERCENTS), _spelt(spread.quantiles(PERCENTS), type_), strict=True)),
            "rank_error": spread.error / spread.count,
            "histogram": {"scale": self._scale, "edges": self._shown_edges, "counts": counts.tolist()},
        }


def _is_moment(type_: pa.DataType) -> bool:
    return bool(pa.types.is_temporal(type_) and not pa.types.is_duration(type_))


def _spelt(numbers: NDArray[Any], type_: pa.DataType) -> list[Any]:
    """A sketch's numbers as values of the type that they stand for."""
    if _is_moment(type_):
        return _shown(arrays.from_numbers(numbers.astype(f"i{type_.byte_width}"), type_=type_))
    if numbers.dtype == np.float32:  # 5.1, where widening gives 5.099999904632568
        return [float(str(number)) for number in numbers]
    return list((numbers.astype(bool) if type_ == pa.bool_() else numbers).tolist())


def _shown(values: pa.Array) -> list[Any]:
    try:
        return list(to_text(values).to_pylist())
    except DataError:  # a date that text cannot spell stays a count of its unit
        return [values[0].value] if len(values) == 1 else [_shown(values[at : at + 1])[0] for at in range(len(values))]


_MOST_BINS = 32
_SHARES = np.arange(_MOST_BINS) / _MOST_BINS


def edges(spread: Spread, *, may_bend: bool) -> tuple[Literal["linear", "log"], NDArray[Any]]:
    """The scale, and each bin's start followed by the end of the last."""
    dtype = spread.points.dtype
    is_float = dtype.kind == "f"
    number: Any = float if is_float else int  # a decimal's ends are Decimals
    low, high = number(spread.low), number(spread.high)
    first, lower, upper, last = spread.quantiles((1, 25, 75, 99)).tolist()
    is_short = not is_float and high - low < _MOST_BINS  # each integer has its own bin
    # Three quarters of the values would lie in the first two bars.
    is_log = may_bend and not is_short and low >= 0 and 0 <= upper - low < (last - low) / 16
    if first < last and not (is_short or is_log):  # a far tail would squeeze the rest, so the end bin takes it
        low, high = (first if first - low > last - first else low), (last if high - last > last - first else high)
    starts: Any
    if is_log:
        unit = max(lower - low or (last - low) / 1000, (high - low) / 1e12) if is_float else 1
        steps = np.expm1(_SHARES * np.log1p((high - low) / unit)) * unit if unit else np.zeros(1)
        starts = low + steps if is_float else [low + int(step) for step in steps]
    elif is_float:
        starts = np.clip(low * (1 - _SHARES) + high * _SHARES, low, high)
    else:
        starts = range(low, high + 1, (high - low) // _MOST_BINS + 1)
    return "log" if is_log else "linear", np.append(np.unique(np.array(starts, dtype)), np.array(high, dtype))


def _joins(batch: pa.RecordBatch) -> bool:
    return batch.num_columns > 0 and all(types.plain(type_) == type_ for type_ in batch.schema.types)
