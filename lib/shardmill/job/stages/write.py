"""Write: each task takes its sections through the steps and stages the result, as pieces."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from shardmill.dataset import packing
from shardmill.dataset.pieces import staged_bytes
from shardmill.dataset.places import QUARANTINE
from shardmill.errors import DataError, listing
from shardmill.formats import lookahead
from shardmill.formats.base import Advance
from shardmill.formats.chunks import Chunk
from shardmill.formats.sifting import too_many
from shardmill.job import reports, resume
from shardmill.job.converting import Writing
from shardmill.job.plan import Draft, Job, Outcome
from shardmill.job.reports import Report
from shardmill.job.sizing import Estimate, WriteTask, write_tasks
from shardmill.job.source import unchanged, weight_of
from shardmill.job.stages import Stage, Work
from shardmill.job.staging import TaskWriter
from shardmill.options.commands import cores
from shardmill.schema.layout import stores_alike
from shardmill.steps import splitting
from shardmill.storage.globs import natural_order

_LEAST_WEIGHT_AHEAD = 1 << 20  # tinier files are mostly Python's work, and two threads would only trade the GIL
_MOST_WEIGHT_IN_ONE = 8 << 30  # a longer job should have tasks to resume from


def formats_of(job: Job) -> str:
    reader = job.source.reader
    return resume.digest({each.file.path: own for each in job.source.sections if (own := reader.own_formats(each))})


def receipts_of(job: Job) -> resume.Receipts | None:
    """Named after all that the tasks' results depend on in common. None where the job cannot resume."""
    source, writing = job.source, job.writing
    if not (job.run.key and all(step.can_resume for step in writing.chain.steps)):
        return None
    output, steps = writing.output, [(step.settings, step.learnt) for step in writing.chain.steps]
    layout = output.schema, output.compression, output.partition_by, output.line_style, writing.sizes
    basis = writing.source_schema, formats_of(job), layout, steps, writing.chain.side_files(), writing.first_row
    tree = [source.whole_files.tree] if source.whole_files else []  # other tasks' files can change a label
    return resume.Receipts.of(job.run.place.staging(job.run.key), *basis, *tree)


def tasks_of(job: Job, estimate: Estimate | None) -> list[WriteTask]:
    spec, writing = job.run.spec, job.writing
    in_one = spec.is_single_file and (not writing.format.has_blocks or _is_quicker_in_one(job))
    tasks = write_tasks(writing, job.source.sections, spec.sizes, estimate, in_one=in_one, is_dry=spec.dry_run)
    if not job.source.counts_rows:  # so that a task is the same, whether or not a survey has counted them
        tasks = [task._replace(first_row=0) for task in tasks]
    if checksums := {file.path: file.checksum or file.stamp for file in job.taken}:
        own = ([checksums[path] for path in dict.fromkeys(each.file.path for each in task.sections)] for task in tasks)
        tasks = [task._replace(contents=resume.digest(each)) for task, each in zip(tasks, own, strict=True)]
    # The last round's tasks share all the cores. A caller's own iterator may have to stay in its thread.
    workers = spec.workers or cores()
    if spec.engine == "local" and writing.reader.can_reread and (last := len(tasks) % workers):
        tasks[-last:] = [task._replace(cores=-(-workers // last)) for task in tasks[-last:]]
    return tasks


def _after_draft(job: Job, draft: Draft) -> list[WriteTask]:
    """Where the schema has only gained features, the tasks that had no values for them keep their records."""
    writing, guessed, receipts = job.writing, draft.writing, draft.writing.receipts
    assert receipts and writing.receipts
    if receipts.basis == writing.receipts.basis:
        return tasks_of(job, draft.estimate)
    tasks = tasks_of(job, None)
    is_plain = writing.format.has_records and not (writing.chain.steps or writing.output.partition_by)
    schemas = (guessed.source_schema, writing.source_schema), (guessed.output.schema, writing.output.schema)
    is_alike = is_plain and draft.formats == formats_of(job) and all(stores_alike(*pair) for pair in schemas)
    if not is_alike or draft.counts != [len(task.sections) for task in tasks]:
        return tasks
    kept = replace(receipts, are_there=True)
    return [task._replace(receipts=kept) if fits else task for task, fits in zip(tasks, draft.fits, strict=True)]


def _work(job: Job) -> Work[WriteTask, Report]:
    source, writing = job.source, job.writing
    writing.receipts = receipts_of(job)
    tasks = _after_draft(job, job.draft) if job.draft else tasks_of(job, None)
    if job.run.spec.dry_run:
        expected, features = [task.expected_total for task in tasks], len(job.manifest.schema.features)
        size = "" if None in expected else f" about {sum(each or 0 for each in expected) / 1e6:,.1f} MB with"
        note = f"A real run would write{size} {features} feature(s), in {len(tasks)} task(s)."
        job.outcome = Outcome(job.manifest, [*source.notes, note])
    return Work(partial(_run, writing, len(tasks)), tasks, source.weight)


def _is_quicker_in_one(job: Job) -> bool:
    """Whether one task with all the cores writes a file's text sooner than many, whose pieces must then be copied."""
    writing, source = job.writing, job.source
    is_light = not (writing.format.has_records or writing.chain.steps) and writing.compression == "none"
    is_short = source.weight <= _MOST_WEIGHT_IN_ONE and not job.run.spec.shuffle
    return job.run.spec.engine == "local" and source.format.has_records and is_light and is_short


def _run(writing: Writing, tasks: int, task: WriteTask, advance: Advance) -> Report:
    return reports.of(written(writing, task, advance), writing, tasks, are_spills=writing.shuffle_seed is not None)


def written(writing: Writing, task: WriteTask, advance: Advance) -> resume.Receipt:
    def work() -> resume.Receipt:
        writer = TaskWriter(writing, task.first_row, task.expected_bytes)
        cores = task.cores if weight_of(task.sections) > _LEAST_WEIGHT_AHEAD * len(task.sections) else 1
        with unchanged(task.sections), read_ahead(writer.converter.chunks(task.sections), cores) as chunks:
            writer.add(chunks, advance)
        return writer.close()

    ranges = [(section.file, section.start, section.stop) for section in task.sections]
    described = [ranges, task.contents, task.first_row, task.expected_bytes]
    receipt = (task.receipts and task.receipts.found(described)) or writing.recalled(described, work)
    advance(weight_of(task.sections) * receipt.was_resumed)
    return receipt


@contextmanager
def read_ahead(chunks: Iterator[Chunk], cores: int) -> Iterator[Iterator[Chunk]]:
    """With spare cores, one thread reads, some convert, and the task's own writes."""
    with lookahead.sharing(cores), lookahead.one_ahead(chunks) if cores > 1 else nullcontext(chunks) as taken:
        yield taken


def _merge(job: Job, results: list[Report]) -> None:
    job.reports, receipts = results, [each.receipt for each in results]
    rows, least = sum(each.rows for each in results), job.run.spec.min_rows
    _report_steps(job, receipts, {name for each in results for name in each.top_folders})
    _gather_quarantine(job, receipts, rows or job.manifest.filtered)
    was_drafted, job.draft = job.draft is not None, None
    if (resumed := sum(receipt.was_resumed for receipt in receipts)) and not was_drafted:
        job.source.notes.append(f"Resumed: an earlier run had finished {resumed} of {len(receipts)} write task(s).")
    if rows < least:
        cause = f"the job has {rows:,} rows, and --min-rows is {least:,}, so the output is left as it was"
        raise DataError(cause, "Check the input.", path=job.run.spec.output)
    if companions := sum(each.receipt.companion_share * each.size for each in results):
        share = max(companions / sum(each.size for each in results), 0.01)
        job.source.notes.append(
            f"Companions, which keep doubles and nulls exact, are about {share:.0%} of the bytes."
            " `--floats float32` rounds doubles instead."
        )


def _report_steps(job: Job, receipts: list[resume.Receipt], top_folders: set[str]) -> None:
    chain, spec, notes = job.writing.chain, job.run.spec, job.source.notes
    counts: Counter[str] = Counter()
    for receipt in receipts:
        counts.update(receipt.counts)
    steps, splits = chain.report(counts), job.manifest.splits
    if spec.shuffle:
        steps.append({"step": "shuffle", "seed": spec.seed})
    if chain.splitting:
        found = sorted(top_folders, key=lambda name: natural_order(f"{name}/"))
        splitting.refuse_too_many(len(found))
        splits = splits or tuple(sorted(found, key=lambda name: name not in chain.training)) or ("train",)
        chain.check_training(splits)
        if empty := [name for name in splits if name not in found]:
            notes.append(f"No row fell in the split(s) {listing(empty)}.")
    filtered = 0
    for step, report in zip(chain.steps, steps, strict=False):
        filtered += (report["rows_in"] - report["rows_out"]) * step.is_filter
        notes += filter(None, [step.remark(report)])
    for name, content in chain.side_files().items():
        job.side_files[job.run.place.side_name(name)] = staged_bytes(job.run.staging, content)
        notes.append(f"Saved {job.run.place.side_path(job.run.place.side_name(name))}.")
    steps = [{"run": job.run.id, **report} for report in steps]
    recipe, rows_read = job.manifest.recipe, sum(receipt.rows_read for receipt in receipts)
    recipe = recipe and replace(recipe, encodings=recipe.encodings | chain.encodings())  # now that they are learnt
    job.manifest = replace(
        job.manifest, splits=splits, steps=tuple(steps), filtered=filtered, recipe=recipe, rows_read=rows_read
    )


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
