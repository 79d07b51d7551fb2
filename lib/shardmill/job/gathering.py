"""The driver's work once records are staged: from receipts to shards, and their commit."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from shardmill.dataset import commit as publishing
from shardmill.dataset import indexes, packing, tfds
from shardmill.dataset.manifest import Shard
from shardmill.dataset.packing import ShardPlan, Span
from shardmill.dataset.pieces import Piece, staged_bytes
from shardmill.dataset.places import QUARANTINE
from shardmill.errors import DataError, listing
from shardmill.formats.base import Advance
from shardmill.formats.sifting import too_many
from shardmill.job import resume, shuffling, source
from shardmill.job.converting import Writing
from shardmill.job.destination import Outcome
from shardmill.job.resume import Receipt
from shardmill.job.state import Job
from shardmill.steps import splitting
from shardmill.storage import files
from shardmill.storage.listing import natural_order


def after_write(job: Job, receipts: list[Receipt]) -> None:
    written = [piece for receipt in receipts for piece in receipt.pieces]
    rows, least = sum(piece.rows for piece in written), job.run.spec.min_rows
    _report_steps(job, receipts, written)
    _gather_quarantine(job, receipts, rows or job.manifest.filtered)
    if resumed := sum(receipt.was_resumed for receipt in receipts):
        job.reading.notes.append(f"Resumed: an earlier run had finished {resumed} of {len(receipts)} write task(s).")
    if rows < least:
        cause = f"the job has {rows:,} rows, and --min-rows is {least:,}, so the output is left as it was"
        raise DataError(cause, "Check the input.", path=job.run.spec.output)
    if companions := sum(receipt.companion_share * piece.size for receipt in receipts for piece in receipt.pieces):
        share = max(companions / sum(piece.size for piece in written), 0.01)
        job.reading.notes.append(
            f"Companions, which keep doubles and nulls exact, are about {share:.0%} of the bytes."
            " --floats float32 rounds doubles instead."
        )
    if job.run.spec.shuffle and rows:
        job.runs, tasks = shuffling.spread_tasks(by_group(written))
        job.schedule("spread", tasks)
    else:
        _schedule_packing(job, written)


def by_group(pieces: Iterable[Piece]) -> dict[str, list[Piece]]:
    groups: dict[str, list[Piece]] = {}
    for piece in pieces:
        if piece.rows:
            groups.setdefault(piece.group, []).append(piece)
    return {group: groups[group] for group in sorted(groups, key=natural_order)}


def _report_steps(job: Job, receipts: list[Receipt], written: list[Piece]) -> None:
    steps, spec, notes = job.shared.steps, job.run.spec, job.reading.notes
    counts: Counter[str] = Counter()
    for receipt in receipts:
        counts.update(receipt.counts)
    reports, splits = steps.report(counts), job.manifest.splits
    if spec.shuffle:
        reports.append({"step": "shuffle", "seed": spec.seed})
    if steps.splitting:
        found = dict.fromkeys(group.partition("/")[0] for group in by_group(written))
        splitting.refuse_too_many(len(found))
        splits = splits or tuple(sorted(found, key=lambda name: name not in steps.training)) or ("train",)
        steps.check_training(splits)
        if empty := [name for name in splits if name not in found]:
            notes.append(f"No row fell in the split(s) {listing(empty)}.")
    filtered = 0
    for report in reports:
        if report["step"] in ("where", "sample", "rebalance"):
            filtered += report["rows_in"] - report["rows_out"]
            notes.append(f"--{report['step']} kept {report['rows_out']:,} of {report['rows_in']:,} rows.")
    for name, content in steps.side_files().items():
        job.side_files[job.run.place.side_name(name)] = staged_bytes(job.run.staging, content)
        notes.append(f"Saved {job.run.place.side_path(job.run.place.side_name(name))}.")
    reports = [{"run": job.run.id, **report} for report in reports]
    job.manifest = replace(job.manifest, splits=splits, steps=tuple(reports), filtered=filtered)


def _gather_quarantine(job: Job, receipts: list[Receipt], good_rows: int) -> None:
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
    spans = [Span(piece.path, 0, piece.blocks) for piece in pieces]
    job.side_files[name] = packing.assemble(spans, run.staging, "none", b"", lambda _: None)
    job.manifest = replace(job.manifest, quarantined=count)
    job.reading.notes.append(f"Quarantined {count:,} bad row(s) in {run.place.side_path(name)}. The first: {first}")


def after_spread(job: Job, receipts: list[Receipt]) -> None:
    runs, job.runs = by_group([*job.runs, *(piece for receipt in receipts for piece in receipt.pieces)]), []
    job.schedule("shuffle", shuffling.sort_tasks(runs, job.shared))


def after_shuffle(job: Job, receipts: list[Receipt]) -> None:
    _schedule_packing(job, [piece for receipt in receipts for piece in receipt.pieces])


def _schedule_packing(job: Job, written: list[Piece]) -> None:
    first = "".join(f"{split}/" for split in job.manifest.splits[:1])
    groups = by_group(written) or {first: written[:1] if job.shared.format == "parquet" else []}
    job.recipes = [(group, recipe) for group, pieces in groups.items() for recipe in _recipes(job, pieces)]
    # Thousands of small shards are not worth a task each.
    shards = [recipe for _, recipe in job.recipes if not isinstance(recipe, Piece)]
    job.schedule("pack", source.in_groups(shards, list(map(packing.size_of, shards))))


def _recipes(job: Job, pieces: list[Piece]) -> Sequence[ShardPlan]:
    shared, spec = job.shared, job.run.spec
    if shared.sizes:
        return packing.by_size(pieces, shared.sizes.least, shared.sizes.most, shared.compression)
    if spec.is_single_file and shared.lines and shared.lines.unended:
        return [packing.without_ending(pieces, shared.lines.unended)]
    if shared.format != "parquet" and (spec.is_single_file or spec.num_shards or not pieces):
        return packing.by_count(pieces, spec.num_shards or 1)
    return pieces


def pack(shared: Writing, shards: list[list[Span]], advance: Advance) -> list[Piece]:
    def work() -> Receipt:
        return Receipt(
            [packing.assemble(spans, shared.staging, shared.compression, shared.header, advance) for spans in shards]
        )

    return shared.recalled([list(map(vars, spans)) for spans in shards], work).pieces


def after_pack(job: Job, assembled: list[list[Piece]]) -> None:
    fresh = (piece for pieces in assembled for piece in pieces)
    job.recipes = [(group, recipe if isinstance(recipe, Piece) else next(fresh)) for group, recipe in job.recipes]
    shards = _shards(job) if job.run.spec.index else []
    job.schedule("index", source.in_groups(shards, [shard.size for shard in shards]))


def index(shared: Writing, shards: list[Piece], advance: Advance) -> list[Piece]:
    def work() -> Receipt:
        return Receipt([indexes.write(shard, shared.staging, advance) for shard in shards])

    return shared.recalled(["index", [shard.path for shard in shards]], work).pieces


def after_index(job: Job, written: list[list[Piece]]) -> None:
    job.indexes = [piece for pieces in written for piece in pieces]
    job.schedule(None, [])


def _shards(job: Job) -> list[Piece]:
    return [recipe for _, recipe in job.recipes if isinstance(recipe, Piece)]


def commit(job: Job) -> Outcome:
    if job.outcome is not None:
        return job.outcome
    run, new, pieces, side_files = job.run, job.manifest, _shards(job), dict(job.side_files)
    names = run.place.shard_names([group for group, _ in job.recipes], job.destination.first_shard, run.id, new)
    shards = tuple(
        Shard(name, piece.rows, piece.size, piece.crc32c, piece.marks if new.format == "tfrecord" else ())
        for name, piece in zip(names, pieces, strict=True)
    )
    new = replace(new, shards=shards)
    if run.spec.tfds:
        described = tfds.metadata(new, files.name(run.spec.output))
        side_files |= {name: staged_bytes(run.staging, content) for name, content in described.items()}
    staged = publishing.Staged(
        run.home,
        replace(new, side_files=tuple(side_files)),
        pieces,
        job.indexes,
        list(side_files.values()),
        sorted(job.reading.paths),
        run.key and resume.fingerprint(job.reading.files),
    )
    return Outcome(publishing.commit(run.target, job.destination.base, staged), job.reading.notes, run.id)
