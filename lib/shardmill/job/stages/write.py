"""Write: each task takes its sections through the steps and stages the result, as pieces.

Where the input is cut into tasks depends on neither the engine nor its number of workers.
"""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.arrays import Ints, offsets_from
from shardmill.codec.records import Block
from shardmill.dataset import packing
from shardmill.dataset.manifest import QUARANTINE
from shardmill.dataset.shuffling import Keyed
from shardmill.errors import DataError, listing
from shardmill.formats.base import Advance, Chunk, Section, too_many
from shardmill.job import resume
from shardmill.job.converting import Converter, Mixed, Writing
from shardmill.job.plan import Job, Outcome
from shardmill.job.source import unchanged, weight_of
from shardmill.job.stages import Stage, Work
from shardmill.job.staging import TaskWriter
from shardmill.options.commands import cores
from shardmill.options.writing import SizeRange
from shardmill.steps import splitting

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
    has_spare_core: bool = False


class Estimate(NamedTuple):
    """Output bytes for each unit of a section's weight."""

    raw: float = 1.0
    stored: float = 1.0
    largest_share: float = 1.0  # of a split of the output


def _estimate(writing: Writing, sections: list[Section]) -> Estimate:
    weight = deflated = sampled = 0
    raw: Counter[str] = Counter()
    for index in sorted({0, len(sections) // 2}):
        converter = Converter(writing, 0)
        enough_bytes = raw.total() + (1 if writing.chain.is_slow else _SAMPLE_BYTES)
        enough_weight = weight + _SAMPLE_WEIGHT
        for chunk in converter.chunks([sections[index]]):
            for count, (folder, output) in enumerate(converter.outputs(chunk)):
                output = output.block if isinstance(output, Keyed | Mixed) else output
                split = folder.partition("/")[0] if writing.chain.splitting else ""
                if isinstance(output, pa.RecordBatch):
                    raw[split] += output.get_total_buffer_size()
                elif isinstance(output, Block):
                    raw[split] += output.data.size
                    if count < _SAMPLE_BLOCKS:
                        sampled += output.data.size
                        deflated += len(packing.stored_form(output, writing.compression)[0])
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
    writing: Writing, sections: list[Section], sizes: SizeRange, *, in_one: bool, estimates: bool
) -> list[WriteTask]:
    if (in_one and not estimates) or not writing.reader.can_reread:
        return [WriteTask(sections)]
    weights = np.array([section.weight for section in sections], np.int64)
    if not sections or (len(sections) == 1 and weights.sum() < sizes.least // 16 and not estimates):
        return [WriteTask(sections)]
    estimate = _estimate(writing, sections)
    expected = (weights * estimate.stored * estimate.largest_share).astype(np.int64)
    cuts = packing.cut(expected, int(sizes.least * (1 + _MARGIN)), int(sizes.most * (1 - _MARGIN)))
    raw_bytes = int(weights.sum() * estimate.raw)
    has_few_large_tasks = len(cuts) <= _FEW_TASKS and raw_bytes > 2 * _COPIED_TASK_BYTES * (len(cuts) - 1)
    if writing.compression != "none" and has_few_large_tasks:
        # Deflating costs far more than copying, so a few shards are better shared among more workers.
        cuts = packing.even_cuts(weights, raw_bytes // _COPIED_TASK_BYTES)
    if len(cuts) - 1 > (most := max(_MOST_SMALL_TASKS, raw_bytes // _SMALL_TASK_BYTES)):
        cuts = packing.even_cuts(weights, most)
    # Where little of the input is kept, or a step is slow, the output's size says little about the work.
    fewest = int(weights.sum()) // _FILTERED_TASK_WEIGHT if estimate.raw < 1 / 4 else 0
    fewest = max(fewest, min(raw_bytes // _SLOW_TASK_BYTES, _MOST_SLOW_TASKS) * writing.chain.is_slow)
    if len(cuts) - 1 < fewest:
        cuts = packing.even_cuts(weights, fewest)
    ends = offsets_from(expected)
    return [
        task._replace(expected_bytes=size, expected_total=int(size / estimate.largest_share))
        for task, size in zip(tasks_between(sections, cuts), np.diff(ends[cuts]).tolist(), strict=True)
    ]


def tasks_between(sections: list[Section], cuts: Ints) -> list[WriteTask]:
    rows = offsets_from(np.array([section.rows or 0 for section in sections]))
    return [WriteTask(sections[first:stop], int(rows[first])) for first, stop in pairwise(cuts.tolist())]


_LEAST_WEIGHT_AHEAD = 1 << 20  # tinier files are mostly Python's work, and two threads would only trade the GIL


def _work(job: Job) -> Work[WriteTask, resume.Receipt]:
    spec, source, writing = job.run.spec, job.source, job.writing
    if job.run.key:
        folder, chain = job.run.place.staging(job.run.key), writing.chain
        output = writing.output.schema, writing.compression, writing.output.partition_by, writing.output.line_style
        basis = resume.digest(
            writing.source_schema, output, [step.settings for step in chain.steps], chain.side_files()
        )
        writing.receipts = resume.Receipts(folder, basis, resume.may_have_receipts(folder))
    in_one = spec.is_single_file and not writing.format.has_blocks  # such files cannot be joined afterwards
    tasks = write_tasks(writing, source.sections, spec.sizes, in_one=in_one, estimates=spec.dry_run)
    # A caller's own iterator may have to stay in its thread.
    if spec.engine == "local" and writing.reader.can_reread and len(tasks) < (spec.workers or cores()):
        tasks = [task._replace(has_spare_core=True) for task in tasks]
    if spec.dry_run:
        expected, features = [task.expected_total for task in tasks], len(job.manifest.schema.features)
        size = "" if None in expected else f" about {sum(each or 0 for each in expected) / 1e6:,.1f} MB with"
        note = f"A real run would write{size} {features} feature(s), in {len(tasks)} task(s)."
        job.outcome = Outcome(job.manifest, [*source.notes, note])
    return Work(partial(_run, writing), tasks, source.weight)


def _run(writing: Writing, task: WriteTask, advance: Advance) -> resume.Receipt:
    def work() -> resume.Receipt:
        writer = TaskWriter(writing, task.first_row, task.expected_bytes)
        reads_ahead = task.has_spare_core and weight_of(task.sections) > _LEAST_WEIGHT_AHEAD * len(task.sections)
        reading = one_ahead if reads_ahead else nullcontext
        with unchanged(task.sections), reading(writer.converter.chunks(task.sections)) as chunks:
            for chunk in chunks:
                writer.add(chunk)
                advance(chunk.weight)
        return writer.close()

    ranges = [(section.file, section.start, section.stop) for section in task.sections]
    receipt = writing.recalled([ranges, task.first_row, task.expected_bytes], work)
    advance(weight_of(task.sections) * receipt.was_resumed)
    return receipt


@contextmanager
def one_ahead(chunks: Iterator[Chunk]) -> Iterator[Iterator[Chunk]]:
    """Read the next chunk in a second thread while the last is written. Chunks and errors keep their order."""

    def taken() -> Iterator[Chunk]:
        coming = reader.submit(next, chunks, None)
        while (chunk := coming.result()) is not None:
            coming = reader.submit(next, chunks, None)
            yield chunk

    with ThreadPoolExecutor(1) as reader:
        yield taken()


def _merge(job: Job, receipts: list[resume.Receipt]) -> None:
    written = job.pieces = [piece for receipt in receipts for piece in receipt.pieces]
    rows, least = sum(piece.rows for piece in written), job.run.spec.min_rows
    _report_steps(job, receipts, written)
    _gather_quarantine(job, receipts, rows or job.manifest.filtered)
    if resumed := sum(receipt.was_resumed for receipt in receipts):
        job.source.notes.append(f"Resumed: an earlier run had finished {resumed} of {len(receipts)} write task(s).")
    if rows < least:
        cause = f"the job has {rows:,} rows, and --min-rows is {least:,}, so the output is left as it was"
        raise DataError(cause, "Check the input.", path=job.run.spec.output)
    if companions := sum(receipt.companion_share * piece.size for receipt in receipts for piece in receipt.pieces):
        share = max(companions / sum(piece.size for piece in written), 0.01)
        job.source.notes.append(
            f"Companions, which keep doubles and nulls exact, are about {share:.0%} of the bytes."
            " `--floats float32` rounds doubles instead."
        )


def _report_steps(job: Job, receipts: list[resume.Receipt], written: list[packing.Piece]) -> None:
    chain, spec, notes = job.writing.chain, job.run.spec, job.source.notes
    counts: Counter[str] = Counter()
    for receipt in receipts:
        counts.update(receipt.counts)
    reports, splits = chain.report(counts), job.manifest.splits
    if spec.shuffle:
        reports.append({"step": "shuffle", "seed": spec.seed})
    if chain.splitting:
        found = dict.fromkeys(group.partition("/")[0] for group in packing.by_group(written))
        splitting.refuse_too_many(len(found))
        splits = splits or tuple(sorted(found, key=lambda name: name not in chain.training)) or ("train",)
        chain.check_training(splits)
        if empty := [name for name in splits if name not in found]:
            notes.append(f"No row fell in the split(s) {listing(empty)}.")
    filtered = 0
    for report in (report for step, report in zip(chain.steps, reports, strict=False) if step.is_filter):
        filtered += report["rows_in"] - report["rows_out"]
        notes.append(f"--{report['step']} kept {report['rows_out']:,} of {report['rows_in']:,} rows.")
    for name, content in chain.side_files().items():
        job.side_files[job.run.place.side_name(name)] = packing.staged_bytes(job.run.staging, content)
        notes.append(f"Saved {job.run.place.side_path(job.run.place.side_name(name))}.")
    reports = [{"run": job.run.id, **report} for report in reports]
    job.manifest = replace(job.manifest, splits=splits, steps=tuple(reports), filtered=filtered)


def _gather_quarantine(job: Job, receipts: list[resume.Receipt], good_rows: int) -> None:
    pieces = [receipt.quarantine for receipt in receipts if receipt.quarantine]
    if not pieces:
        return
    run, count = job.run, sum(piece.rows for piece in pieces)
    first = next(receipt.first_bad_row for receipt in receipts if receipt.quarantine)
    if count > run.spec.max_bad_rows:
        raise too_many(run.spec.max_bad_rows, first)
    if not good_rows:
        raise DataError(f"no row is left once the bad ones are set aside. One is at {first}")
    name = run.place.side_name(f"{run.id}.{QUARANTINE}" if job.destination.base else QUARANTINE)
    spans = [packing.Span(piece.path, 0, piece.blocks) for piece in pieces]
    job.side_files[name] = packing.assemble(spans, run.staging, "none", b"", lambda _: None)
    job.manifest = replace(job.manifest, quarantined=count)
    job.source.notes.append(f"Quarantined {count:,} bad row(s) in {run.place.side_path(name)}. The first: {first}")


STAGE = Stage("write", _work, _merge)
