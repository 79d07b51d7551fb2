"""A job as plain functions over picklable values: plan, the stages, commit.

An engine calls `plan` once. For each stage it maps `stage.run` over `job.tasks` and hands the results, in
order, to `stage.then`, which sets the next tasks. Then it calls `commit`.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardmill.dataset import commit as publishing
from shardmill.dataset import packing
from shardmill.dataset.manifest import Manifest, Shard
from shardmill.dataset.packing import Recipe, Span
from shardmill.dataset.pieces import SIZE, Piece
from shardmill.dataset.places import Place
from shardmill.formats.base import Advance
from shardmill.formats.lines import LineStyle
from shardmill.formats.names import without_codec
from shardmill.formats.tfrecord import TFRecordReader
from shardmill.job import planning, reading, writing
from shardmill.job.reading import Reading
from shardmill.job.spec import JobSpec
from shardmill.job.writing import Receipt, Writing
from shardmill.storage import files

_SPLITS_IN_A_SHARD = 24
_SMALLEST_SPLIT = 1024


@dataclass(frozen=True)
class Run:
    """One attempt at a job. Its paths are absolute, so that they mean the same on every worker."""

    spec: JobSpec
    id: str = field(default_factory=lambda: secrets.token_hex(6))

    @classmethod
    def of(cls, spec: JobSpec) -> "Run":
        return cls(spec.with_paths(files.absolute).model_copy(update={"given_schema": reading.given_schema(spec)}))

    @property
    def place(self) -> Place:
        return Place(self.spec.output, self.spec.is_single_file)

    @property
    def staging(self) -> str:
        return self.place.staging(self.id)

    @property
    def split_bytes(self) -> int:
        return max(_SMALLEST_SPLIT, min(reading.SPLIT_BYTES, self.spec.sizes.most // 2 // _SPLITS_IN_A_SHARD))


@dataclass
class Job:
    run: Run
    reading: Reading
    shared: Any  # what all the next stage's tasks need
    tasks: list[Any]
    recipes: list[Recipe] = field(default_factory=list)
    companion_share: float = 0


class Outcome(NamedTuple):
    manifest: Manifest
    notes: list[str]


class Stage(NamedTuple):
    name: str
    run: Callable[[Any, Any, Advance], Any]  # (job.shared, task, advance)
    then: Callable[[Job, list[Any]], None]
    weigh: Callable[[Any], int]


def plan(run: Run, source: Reading | None = None) -> Job:
    """`source` stands in for input files."""
    source = source or reading.open_input(run.spec, run.spec.output, run.split_bytes)
    publishing.make_way(run.place, run.spec.mode, _inputs(source))
    return Job(run, source, source.reader, source.scan_tasks())


def _inputs(source: Reading) -> set[str]:
    return {split.file.path for split in source.splits}


def _after_scan(job: Job, scans: list[Any]) -> None:
    job.reading.align(scans)
    job.tasks = job.reading.survey_tasks()


def _after_survey(job: Job, summaries: list[Any]) -> None:
    spec, source = job.run.spec, job.reading
    reader, format = source.reader, spec.output_format
    is_as_it_is = source.schema is None and spec.floats == "exact" and format == "tfrecord"
    schema = source.settle(source.count(summaries))
    job.shared = Writing(
        reader,
        schema,
        job.run.staging,
        format,
        spec.output_compression,
        spec.sizes if format == "tfrecord" and not (spec.is_single_file or spec.num_shards) else None,
        is_as_it_is and isinstance(reader, TFRecordReader) and reader.passes_through(source.splits, schema),
        source.line_style or LineStyle(),
        "\t" if without_codec(spec.output)[0].endswith((".tsv", ".tab")) else ",",
    )
    # Parquet files do not concatenate, so one task writes a single one.
    in_one = spec.is_single_file and format == "parquet"
    job.tasks = planning.write_tasks(job.shared, source.splits, spec.sizes, in_one=in_one)


def _after_write(job: Job, receipts: list[Receipt]) -> None:
    shared: Writing = job.shared
    written = [piece for receipt in receipts for piece in receipt.pieces]
    pieces = [piece for piece in written if piece.rows]
    companions = sum(receipt.companion_share * piece.size for receipt in receipts for piece in receipt.pieces)
    job.companion_share = companions / max(sum(piece.size for piece in pieces), 1)
    spec = job.run.spec
    if shared.sizes:
        job.recipes = packing.by_size(pieces, *shared.sizes, shared.compression)
    elif spec.is_single_file and shared.lines and shared.lines.unended:
        job.recipes = [packing.without_ending(pieces, shared.lines.unended)]
    elif shared.format != "parquet" and (spec.is_single_file or spec.num_shards or not pieces):
        job.recipes = packing.by_count(pieces, spec.num_shards or 1)
    else:
        job.recipes = list(pieces or written[:1])
    job.tasks = [recipe for recipe in job.recipes if not isinstance(recipe, Piece)]


def _pack(shared: Writing, spans: list[Span], advance: Advance) -> Piece:
    return packing.assemble(spans, shared.staging, shared.compression, shared.header, advance)


def _after_pack(job: Job, assembled: list[Piece]) -> None:
    fresh = iter(assembled)
    job.recipes = [recipe if isinstance(recipe, Piece) else next(fresh) for recipe in job.recipes]
    job.tasks = []


def _weigh_splits(splits: list[Any]) -> int:
    return sum(split.weight for split in splits)


STAGES = (
    Stage("scan", reading.scan, _after_scan, _weigh_splits),
    Stage("survey", reading.survey, _after_survey, _weigh_splits),
    Stage("write", writing.write, _after_write, lambda task: _weigh_splits(task.splits)),
    Stage("pack", _pack, _after_pack, lambda spans: sum(int(span.blocks[:, SIZE].sum()) for span in spans)),
)


def commit(job: Job) -> Outcome:
    run, shared, notes = job.run, job.shared, job.reading.notes
    pieces = [recipe for recipe in job.recipes if isinstance(recipe, Piece)]
    names = run.place.shard_names(len(pieces), run.id, shared.format, shared.compression)
    shards = tuple(Shard(name, piece.rows, piece.size, piece.crc32c) for name, piece in zip(names, pieces, strict=True))
    manifest = Manifest(shared.format, shared.compression, (run.id,), shared.schema, shards, job.reading.line_style)
    publishing.commit(run.place, run.spec.mode, manifest, pieces, _inputs(job.reading))
    if job.companion_share:
        notes.append(
            f"Companions, which keep doubles and nulls exact, are about {max(job.companion_share, 0.01):.0%} of the"
            " bytes. --floats float32 rounds doubles instead."
        )
    return Outcome(manifest, notes)


def run_stages(job: Job, map_tasks: Callable[[Stage, Any, list[Any]], list[Any]]) -> Outcome:
    """The driver's loop, for an engine that has a driver."""
    for stage in STAGES:
        stage.then(job, map_tasks(stage, job.shared, job.tasks) if job.tasks else [])
    return commit(job)
