"""A job's plan: its run, its destination, and the state that its stages pass on."""

import logging
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from shardmill.dataset import commit, modes
from shardmill.dataset.manifest import Manifest
from shardmill.dataset.packing import ShardPlan
from shardmill.dataset.pieces import Piece
from shardmill.dataset.places import Place
from shardmill.errors import SchemaError, ShardmillError, StorageError, did_you_mean, in_python
from shardmill.formats.base import Known
from shardmill.job import resume
from shardmill.job.converting import Writing
from shardmill.job.source import SECTION_BYTES, Source, open_source, resolved
from shardmill.job.spec import JobSpec
from shardmill.options.writing import Compression
from shardmill.schema import types
from shardmill.schema.appending import appended
from shardmill.schema.model import Feature, Schema
from shardmill.steps import chain
from shardmill.storage import files

_SECTIONS_IN_A_SHARD = 24
_SMALLEST_SECTION = 1024
_PATHS_SECTION = 8192  # a few bytes of path stand for a whole file


@dataclass(frozen=True)
class Run:
    """One attempt at a job. Its paths are absolute, so that they mean the same on every worker."""

    spec: JobSpec
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    key: str | None = None  # the same for each attempt at a job that can resume

    @classmethod
    def of(cls, spec: JobSpec, *, reads_files: bool = True) -> "Run":
        spec = resolved(spec)
        can_resume = reads_files and not spec.dry_run and spec.transform is None  # nothing shows if a function changed
        return cls(spec, key=resume.job_key(spec) if can_resume else None)

    @property
    def place(self) -> Place:
        return Place(self.spec.output, self.spec.is_single_file, self.spec.manifest)

    @property
    def target(self) -> modes.Target:
        return modes.Target(self.place, self.spec.mode, self.spec.drop_other_partitions)

    @property
    def home(self) -> str:
        """The name of the folder that the job's attempts share."""
        return self.key or self.id

    @property
    def own_folder(self) -> str:
        return f"{self.key}/{self.id}" if self.key else self.id

    @property
    def staging(self) -> str:
        return self.place.staging(self.own_folder)

    @property
    def section_bytes(self) -> int:
        most = _PATHS_SECTION if self.spec.load_files else SECTION_BYTES
        return max(_SMALLEST_SECTION, min(most, self.spec.sizes.most // 2 // _SECTIONS_IN_A_SHARD))


class Outcome(NamedTuple):
    manifest: Manifest
    notes: list[str]
    run: str | None = None  # the id in the names of the shards that were written, if any were

    def logged(self) -> Manifest:
        """Send the notes to the `shardmill` logger, as Python's callers see no summary."""
        for note in self.notes:
            logging.getLogger("shardmill").info(in_python(note))
        return self.manifest


@dataclass(frozen=True)
class Destination:
    """What is at a job's output already, and what that means for the records to come."""

    run: Run
    present: dict[str, int]
    base: Manifest | None = None  # the dataset that the job adds to
    outcome: Outcome | None = None  # where there is nothing to do

    @classmethod
    def open(cls, run: Run) -> "Destination":
        spec = run.spec
        if run.key and (done := commit.unacknowledged(run.target, run.key, lambda: resume.inputs_now(spec))):
            return cls(run, {}, outcome=Outcome(done, ["An earlier run had already committed this."], done.runs[-1]))
        with nullcontext() if spec.dry_run else commit.settled(run.place):
            return cls._found(run)

    @classmethod
    def _found(cls, run: Run) -> "Destination":
        spec, place = run.spec, run.place
        present = modes.present_files(place)
        if present and spec.mode == "ignore":
            manifest = modes.stored_manifest(place) or Manifest(spec.output_format.name, "none", (), Schema.of({}), ())
            return cls(run, {}, outcome=Outcome(manifest, ["The output already exists."]))
        run.target.check(present, ())
        if files.size(Place(around := files.parent(spec.output)).manifest) is not None:
            cause = "the output would lie inside this dataset, and be read as part of it"
            raise StorageError(cause, "Choose another output, or add to the dataset with --mode.", path=around)
        base = run.target.base(present)
        if base and spec.mode == "append" and spec.run_id in base.run_ids:
            return cls(run, {}, outcome=Outcome(base, [f"The run {spec.run_id!r} is already in the dataset."]))
        if base:
            _check_agreement(base, spec)
        return cls(run, present, base)

    @property
    def compression(self) -> Compression:
        return self.base.compression if self.base else self.run.spec.output_compression

    @property
    def partition_by(self) -> tuple[str, ...]:
        return self.base.partition_by if self.base else self.run.spec.partition_by

    @property
    def first_shard(self) -> int:
        """New shards are numbered after the old, so that name order stays the order of writing."""
        shards = self.base.shards if self.base else ()
        numbers = (re.match(r"part-(?:[mr]-)?([0-9]+)", files.name(shard.path)) for shard in shards)
        return max((int(number[1]) + 1 for number in numbers if number), default=0)

    def schemas(self, rows: Schema, *, keeps_partitions: bool) -> tuple[Schema, dict[str, Feature | None]]:
        """The records' schema, and the partition columns that they leave out."""
        givers = rows.givers()
        for column in self.partition_by:
            if column not in givers:
                raise SchemaError(
                    "there is no such column to partition by", did_you_mean(column, givers), column=column
                )
            if types.plain(givers[column][0].type).num_fields:
                raise SchemaError("a nested column cannot name a folder", "Partition by another.", column=column)
        outside = self.base.folder_columns if self.base else () if keeps_partitions else self.partition_by
        left_out: dict[str, Feature | None] = {
            column: Feature(type=types.spell(givers[column][0].type)) for column in outside
        }
        names = {givers[column][1] for column in outside}
        kept = {name: each for name, each in rows.features.items() if name not in names}
        schema = Schema.of(kept, record=rows.record)
        return appended(self.base.schema, schema, self.run.spec.output) if self.base else schema, left_out


def _check_agreement(base: Manifest, spec: JobSpec) -> None:
    """Refuse to add to a dataset that was written with other options."""
    remedy = "Make them agree, or write a new dataset."
    asked = {"format": spec.output_format.name, "compression": spec.compression, "partition_by": spec.partition_by}
    for option, value in asked.items():
        if value and value != getattr(base, option):
            cause = f"the dataset's {option} is {getattr(base, option) or 'not set'}, and this job's is {value}"
            raise StorageError(cause, remedy, path=spec.output)
    if "tfds" in base.options:
        cause = "TFDS's metadata describes one run's shards"
        raise StorageError(cause, "Write the whole dataset again.", path=spec.output)
    for option in base.options.keys() | spec.lasting.keys():
        if (was := base.options.get(option)) != (now := spec.lasting.get(option)):
            flag = option.replace("_", "-")
            cause = f"the dataset's --{flag} is {was or 'not set'}, and this job's is {now or 'not set'}"
            raise StorageError(cause, remedy, path=spec.output)


@dataclass
class Job:
    destination: Destination
    outcome: Outcome | None = None  # set where the job ends without writing
    keeps_partitions: bool = True  # in the records, as well as in the folders' names
    source: Source = field(init=False)
    # The stages fill in the rest, from `prepare` on.
    writing: Writing = field(init=False)
    manifest: Manifest = field(init=False)  # of what this job writes, without its shards
    pieces: list[Piece] = field(default_factory=list)  # the staged records
    shards: list[tuple[str, ShardPlan]] = field(default_factory=list)  # each one's folder and blocks
    indexes: list[Piece] = field(default_factory=list)  # one for each shard, if any
    side_files: dict[str, Piece] = field(default_factory=dict)

    @property
    def run(self) -> Run:
        return self.destination.run

    @property
    def has_ended(self) -> bool:
        return self.outcome is not None

    @property
    def packed(self) -> list[Piece]:
        return [shard for _, shard in self.shards if isinstance(shard, Piece)]


def plan(run: Run, source: Source | None = None) -> Job:
    """Look at the output and the input. `source` stands in for input files."""
    return start(Destination.open(run), source)


def start(destination: Destination, source: Source | None) -> Job:
    job, run, base = Job(destination, destination.outcome), destination.run, destination.base
    if not job.has_ended:
        source = job.source = source or open_source(run.spec, run.spec.output, run.section_bytes)
        if source.paths:
            run.target.check(destination.present, source.paths)
        if base:
            read = {name: each for name, each in (base.schema.features | base.before_steps).items() if each}
            source.reader.known = Known(Schema.of(read, record=base.schema.record), base.undecided)
        source.schema = chain.reading_schema(run.spec, source.schema)
        source.numbers_rows = chain.needs_row_numbers(run.spec)
    return job


@contextmanager
def tidied(run: Run) -> Iterator[Run]:
    """Clean up after a run, leaving only what it committed or what the next run can resume from."""
    new_folders = commit.missing_folders(run.place)
    try:
        yield run
    except BaseException as error:
        if run.key and resume.is_passing(error) and resume.may_have_receipts(run.place.staging(run.key)):
            if isinstance(error, ShardmillError):
                error.remedy += " The same command resumes from the tasks that finished."
        else:
            commit.abandon(run.place, run.own_folder if resume.is_passing(error) else run.home, new_folders)
        raise
    commit.abandon(run.place, run.own_folder, new_folders)
