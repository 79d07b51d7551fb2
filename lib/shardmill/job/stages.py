"""A job as plain functions over picklable values: plan, the stages, commit.

An engine calls `plan` once. For each stage it maps `stage.run` over `job.tasks` and hands the results, in
order, to `job.advance`, which sets the next tasks. Then it calls `commit`.
"""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any, NamedTuple

from shardmill.dataset import commit as publishing
from shardmill.dataset import packing
from shardmill.dataset.manifest import Manifest, Shard
from shardmill.dataset.packing import Recipe, Span
from shardmill.dataset.pieces import SIZE, Piece
from shardmill.dataset.places import QUARANTINE
from shardmill.errors import DataError
from shardmill.formats.base import Advance
from shardmill.formats.lines import LineReader, LineStyle
from shardmill.formats.names import without_codec
from shardmill.formats.sifting import too_many
from shardmill.formats.tfrecord import TFRecordReader
from shardmill.job import planning, reading, resuming, writing
from shardmill.job.destination import Destination, Outcome, Run
from shardmill.job.reading import Reading
from shardmill.job.resuming import Receipt, Receipts
from shardmill.job.writing import Writing
from shardmill.schema.appending import for_text
from shardmill.schema.model import Schema
from shardmill.storage.listing import natural_order


@dataclass
class Job:
    destination: Destination
    reading: Reading = field(init=False)
    shared: Any = None  # what all the next stage's tasks need
    tasks: list[Any] = field(default_factory=list)
    outcome: Outcome | None = None  # set where the job ends without writing
    keeps_partitions: bool = True  # in the records, as well as in the folders' names
    manifest: Manifest = field(init=False)  # of what this job writes, without its shards
    recipes: list[tuple[str, Recipe]] = field(default_factory=list)  # each shard's, after its folder
    side_files: dict[str, Piece] = field(default_factory=dict)

    @property
    def run(self) -> Run:
        return self.destination.run

    def advance(self, stage: "Stage", results: list[Any]) -> None:
        if self.outcome is None:
            stage.then(self, results)


class Stage(NamedTuple):
    name: str
    run: Callable[[Any, Any, Advance], Any]  # (job.shared, task, advance)
    then: Callable[[Job, list[Any]], None]
    weigh: Callable[[Any], int]


def plan(run: Run, source: Reading | None = None) -> Job:
    """`source` stands in for input files."""
    return start(Destination.open(run), source)


def start(destination: Destination, source: Reading | None) -> Job:
    job, run = Job(destination, outcome=destination.outcome), destination.run
    if job.outcome is None:
        source = job.reading = source or reading.open_input(run.spec, run.spec.output, run.split_bytes)
        if inputs := _inputs(source):
            run.target.check(destination.present, inputs)
        if destination.base and source.schema is None and isinstance(source.reader, LineReader):
            source.schema = for_text(destination.base.schema)
        job.shared, job.tasks = source.reader, source.scan_tasks()
    return job


def _inputs(source: Reading) -> set[str]:
    return {split.file.path for split in source.splits} - {""}


def _after_scan(job: Job, scans: list[Any]) -> None:
    job.reading.align(scans)
    job.tasks = job.reading.survey_tasks()


def _after_survey(job: Job, summaries: list[Any]) -> None:
    spec, source, destination = job.run.spec, job.reading, job.destination
    format, partition_by = spec.output_format, destination.partition_by
    is_as_it_is = source.schema is None and spec.floats == "exact" and format == "tfrecord" and not partition_by
    source_schema = source.settle(source.count(summaries))
    schema, folder_columns = destination.schemas(source_schema, keeps_partitions=job.keeps_partitions)
    reader = source.batches
    is_as_it_is = is_as_it_is and schema == source_schema
    sizes = spec.sizes if format == "tfrecord" and not (spec.is_single_file or spec.num_shards) else None
    job.manifest = Manifest(
        format,
        destination.compression,
        (job.run.id,),
        schema,
        (),
        source.line_style,
        run_ids=(spec.run_id,) if spec.run_id else (),
        partition_by=partition_by,
        folder_columns=folder_columns,
        shard_size=sizes,
    )
    receipts = None
    if job.run.key:
        folder = job.run.place.staging(job.run.key)
        basis = resuming.digest(source_schema, schema, destination.compression, partition_by, source.line_style)
        receipts = Receipts(folder, basis, resuming.may_have_receipts(folder))
    job.shared = Writing(
        reader,
        source_schema,
        schema,
        job.run.staging,
        format,
        destination.compression,
        sizes,
        is_as_it_is and isinstance(reader, TFRecordReader) and reader.passes_through(source.splits, schema),
        source.line_style or LineStyle(),
        "\t" if without_codec(spec.output)[0].endswith((".tsv", ".tab")) else ",",
        partition_by,
        spec.most_bad_rows,
        receipts,
    )
    # Parquet files do not concatenate, so one task writes a single one.
    in_one = spec.is_single_file and format == "parquet"
    job.tasks = planning.write_tasks(job.shared, source.splits, spec.sizes, in_one=in_one, estimates=spec.dry_run)
    if spec.dry_run:
        expected = [task.expected_bytes for task in job.tasks]
        size = "" if None in expected else f" about {sum(each or 0 for each in expected) / 1e6:,.1f} MB with"
        note = f"A real run would write{size} {len(schema.features)} feature(s), in {len(job.tasks)} task(s)."
        job.outcome, job.tasks = Outcome(job.manifest, [*source.notes, note]), []


def _after_write(job: Job, receipts: list[Receipt]) -> None:
    written = [piece for receipt in receipts for piece in receipt.pieces]
    rows, least = sum(piece.rows for piece in written), job.run.spec.min_rows
    _gather_quarantine(job, receipts, rows)
    if resumed := sum(receipt.was_resumed for receipt in receipts):
        job.reading.notes.append(f"Resumed: an earlier run had finished {resumed} of {len(receipts)} write task(s).")
    if rows < least:
        cause = f"the input has {rows:,} rows, and --min-rows is {least:,}, so the output is left as it was"
        raise DataError(cause, "Check the input.", path=job.run.spec.output)
    if companions := sum(receipt.companion_share * piece.size for receipt in receipts for piece in receipt.pieces):
        share = max(companions / sum(piece.size for piece in written), 0.01)
        job.reading.notes.append(
            f"Companions, which keep doubles and nulls exact, are about {share:.0%} of the bytes."
            " --floats float32 rounds doubles instead."
        )
    groups: dict[str, list[Piece]] = {} if rows else {"": written[:1] if job.shared.format == "parquet" else []}
    for piece in written:
        if piece.rows:
            groups.setdefault(piece.group, []).append(piece)
    job.recipes = [
        (group, recipe) for group in sorted(groups, key=natural_order) for recipe in _recipes(job, groups[group])
    ]
    job.tasks = _batched([recipe for _, recipe in job.recipes if not isinstance(recipe, Piece)])


def _gather_quarantine(job: Job, receipts: list[Receipt], written: int) -> None:
    pieces = [receipt.quarantine for receipt in receipts if receipt.quarantine]
    if not pieces:
        return
    run, count = job.run, sum(piece.rows for piece in pieces)
    first = next(receipt.first_bad_row for receipt in receipts if receipt.quarantine)
    if count > run.spec.max_bad_rows:
        raise too_many(run.spec.max_bad_rows, first)
    if not written:
        raise DataError(f"no row is left once the bad ones are set aside. One is at {first}")
    name = run.place.side_name(f"{run.id}.{QUARANTINE}" if job.destination.base else QUARANTINE)
    spans = [Span(piece.path, 0, piece.blocks) for piece in pieces]
    job.side_files[name] = packing.assemble(spans, run.staging, "none", b"", lambda _: None)
    job.manifest = replace(job.manifest, quarantined=count)
    job.reading.notes.append(f"Quarantined {count:,} bad row(s) in {run.place.side_path(name)}. The first: {first}")


def _recipes(job: Job, pieces: list[Piece]) -> Sequence[Recipe]:
    shared, spec = job.shared, job.run.spec
    if shared.sizes:
        return packing.by_size(pieces, shared.sizes.least, shared.sizes.most, shared.compression)
    if spec.is_single_file and shared.lines and shared.lines.unended:
        return [packing.without_ending(pieces, shared.lines.unended)]
    if shared.format != "parquet" and (spec.is_single_file or spec.num_shards or not pieces):
        return packing.by_count(pieces, spec.num_shards or 1)
    return pieces


def _weigh_shards(shards: list[list[Span]]) -> int:
    return sum(int(span.blocks[:, SIZE].sum()) for spans in shards for span in spans)


def _batched(shards: list[list[Span]]) -> list[list[list[Span]]]:
    """Thousands of small shards are not worth a task each."""
    return reading.in_groups(shards, [_weigh_shards([spans]) for spans in shards])


def _pack(shared: Writing, shards: list[list[Span]], advance: Advance) -> list[Piece]:
    def work() -> Receipt:
        return Receipt(
            [packing.assemble(spans, shared.staging, shared.compression, shared.header, advance) for spans in shards]
        )

    return shared.recalled([list(map(astuple, spans)) for spans in shards], work).pieces


def _after_pack(job: Job, assembled: list[list[Piece]]) -> None:
    fresh = (piece for pieces in assembled for piece in pieces)
    job.recipes = [(group, recipe if isinstance(recipe, Piece) else next(fresh)) for group, recipe in job.recipes]
    job.tasks = []


def _weigh_splits(splits: list[Any]) -> int:
    return sum(split.weight for split in splits)


STAGES = SCAN, SURVEY, WRITE, PACK = (
    Stage("scan", reading.scan, _after_scan, _weigh_splits),
    Stage("survey", reading.survey, _after_survey, _weigh_splits),
    Stage("write", writing.write, _after_write, lambda task: _weigh_splits(task.splits)),
    Stage("pack", _pack, _after_pack, _weigh_shards),
)


def commit(job: Job) -> Outcome:
    if job.outcome is not None:
        return job.outcome
    run, new = job.run, job.manifest
    pieces = [recipe for _, recipe in job.recipes if isinstance(recipe, Piece)]
    folders = [group for group, _ in job.recipes]
    names = run.place.shard_names(folders, job.destination.first_shard, run.id, new.format, new.compression)
    shards = tuple(
        Shard(name, piece.rows, piece.size, piece.crc32c, piece.marks if new.format == "tfrecord" else ())
        for name, piece in zip(names, pieces, strict=True)
    )
    staged = publishing.Staged(
        run.home,
        replace(new, shards=shards, side_files=tuple(job.side_files)),
        pieces,
        list(job.side_files.values()),
        sorted(_inputs(job.reading)),
        run.key and resuming.fingerprint(job.reading.files),
    )
    return Outcome(publishing.commit(run.target, job.destination.base, staged), job.reading.notes, run.id)


MapTasks = Callable[[Stage, Any, list[Any]], list[Any]]


def run_stages(job: Job, map_tasks: MapTasks, stages: Sequence[Stage] = STAGES) -> Outcome:
    """The driver's loop, for an engine that has a driver."""
    for stage in stages:
        job.advance(stage, map_tasks(stage, job.shared, job.tasks) if job.tasks else [])
    return commit(job)


def settle(source: Reading, map_tasks: MapTasks) -> Schema:
    """Scan and survey an input that no job will write, and give its schema."""
    source.align(map_tasks(SCAN, source.reader, tasks) if (tasks := source.scan_tasks()) else [])
    summaries = map_tasks(SURVEY, source.reader, tasks) if (tasks := source.survey_tasks()) else []
    return source.settle(source.count(summaries))
