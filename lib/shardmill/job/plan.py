"""A job's plan: its run, its destination, and the state that its stages pass on."""

import logging
import re
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shardmill.dataset import commit, ledger, modes
from shardmill.dataset.buckets import Bucketed
from shardmill.dataset.catalog import Planned, StagedGroup
from shardmill.dataset.inputs import InputFile, Inputs, dataset_at, datasets_of
from shardmill.dataset.intents import Intent
from shardmill.dataset.manifest import Manifest, Taken
from shardmill.dataset.ownership import refuse_inside_dataset
from shardmill.dataset.pieces import Piece
from shardmill.dataset.places import Place
from shardmill.dataset.recipe import Dataset
from shardmill.errors import ShardmillError, StorageError, in_python
from shardmill.formats.base import Known
from shardmill.job import resume
from shardmill.job.converting import Writing
from shardmill.job.inheriting import Origin, inherited
from shardmill.job.reports import Report
from shardmill.job.sizing import Estimate
from shardmill.job.source import SECTION_BYTES, Source, find_inputs, resolved
from shardmill.job.spec import JobSpec
from shardmill.schema.model import Schema
from shardmill.steps import chain, chats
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
    reads_files: bool = False
    is_piped: bool = False  # whether the output is a pipe or a device, through which the one file is written

    @classmethod
    def of(cls, spec: JobSpec, *, reads_files: bool = True) -> "Run":
        spec = resolved(spec)
        if files.is_special(spec.output):
            return cls(JobSpec.of(**spec.given() | {"single_file": True}), reads_files=reads_files, is_piped=True)
        can_resume = reads_files and not spec.dry_run and spec.transform is None  # nothing shows if a function changed
        return cls(spec, key=resume.job_key(spec) if can_resume else None, reads_files=reads_files)

    @property
    def place(self) -> Place:
        if self.is_piped:
            folder = files.absolute(self.spec.temp_dir or tempfile.gettempdir())
            return Place(files.join(folder, f"shardmill-{self.id}", files.name(self.spec.output)), is_file=True)
        return Place(self.spec.output, self.spec.is_single_file, self.spec.manifest)

    @property
    def target(self) -> modes.Target:
        return modes.Target(self.place, self.spec.mode, self.spec.output_format, self.spec.drop_other_partitions)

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
    """What is at a job's output already, and the recipes that the records to come must follow."""

    run: Run  # with the options that it inherits
    present: dict[str, int]
    base: Dataset | None = None  # the dataset that the job adds to
    outcome: Outcome | None = None  # where there is nothing to do
    like: Dataset | None = None
    inputs: Inputs | None = None  # None where the rows come from no files. The intake takes its entries
    origin: Origin = field(default_factory=Origin)

    @classmethod
    def open(cls, run: Run) -> "Destination":
        spec, place = run.spec, run.place
        view = modes.View.of(place) if spec.dry_run else commit.settled(place)
        present, done = view.present, run.key and commit.unacknowledged(place, view, run.key)
        # An append goes by its files' content, and no fingerprint covers the files that rows name.
        trusts_fingerprint = spec.mode == "error" or not (spec.mode == "append" or spec.load_files)
        if done and trusts_fingerprint and done[0] == resume.inputs_now(spec):
            outcome = Outcome(done[1], ["An earlier run had already committed this."], done[1].runs[-1])
            return cls(run, {}, outcome=outcome)
        if present and spec.mode == "ignore":
            manifest = view.head.sound() or Manifest(spec.output_format.name, "none", (), Schema.of({}), ())
            return cls(run, {}, outcome=Outcome(manifest, ["The output already exists."]))
        run.target.check(view)
        for path in filter(None, (place.path, place.outside_manifest)):
            refuse_inside_dataset(path)
        base = Dataset(place, found) if (found := run.target.base(view)) else None
        if base and spec.mode == "append" and spec.run_id in base.manifest.run_ids and not spec.new_files:
            return cls(run, {}, outcome=Outcome(base.manifest, [f"The run {spec.run_id!r} is already in the dataset."]))
        if base:
            _check_layout(base, spec)
        like = None if spec.like is None else base if base and spec.like == place.path else dataset_at(spec.like)
        like = like and Dataset(like.place, like.manifest)  # never the same object as the base
        inputs = find_inputs(spec, spec.output, base if base and base.classes else like) if run.reads_files else None
        origin = _origin(inputs.entries if inputs else [], spec)
        run = replace(run, spec=inherited(spec, base, like, origin))
        if not run.spec.partition_by:
            run.target.refuse_dropping(present, None)
        return cls(run, present, base, None, like, inputs, origin)

    @property
    def model(self) -> Dataset | None:
        """The dataset whose types the new records must have."""
        return self.base or self.like

    @property
    def first_shard(self) -> int:
        """New shards are numbered after the old, so that name order stays the order of writing."""
        shards = self.base.manifest.shards if self.base else ()
        numbers = (re.match(r"part-(?:[mr]-)?([0-9]+)", files.name(shard.path)) for shard in shards)
        return max((int(number[1]) + 1 for number in numbers if number), default=0)


def _origin(entries: list[InputFile], spec: JobSpec) -> Origin:
    datasets = datasets_of(entries)
    is_whole = all(entry.dataset for entry in entries) and len(entries) == sum(
        len(each.manifest.shards) for each in datasets
    )
    return Origin(tuple(datasets), bool(datasets) and is_whole and spec.limit is None)


def _check_layout(base: Dataset, spec: JobSpec) -> None:
    asked = {"format": spec.output_format.name, "compression": spec.compression, "partition_by": spec.partition_by}
    causes = [
        f"the dataset's {option} is {getattr(base.manifest, option) or 'not set'}, and this job's is {value}"
        for option, value in asked.items()
        if value and value != getattr(base.manifest, option)
    ]
    if causes:
        raise StorageError("; ".join(causes), "Leave that out, or write a new dataset.", path=spec.output)
    if "tfds" in base.recipe.options:
        raise StorageError(
            "TFDS's metadata describes one run's shards", "Write the whole dataset again.", path=spec.output
        )
    if spec.new_files:
        ledger.check_known(base)


class Draft(NamedTuple):
    """What was written under the types of a sample."""

    writing: Writing
    formats: str  # a digest of the formats that files have of their own
    estimate: Estimate
    counts: list[int]  # of each task's sections
    fits: Sequence[bool] = ()  # whether each task finished, and had nothing that the sample lacks


@dataclass
class Job:
    destination: Destination
    outcome: Outcome | None = None  # set where the job ends without writing
    keeps_partitions: bool = True  # in the records, as well as in the folders' names
    source: Source = field(init=False)
    # The stages fill in the rest.
    taken: list[Taken] = field(default_factory=list)  # the input files, where the output keeps a ledger of them
    fingerprint: str | None = None  # of all the input files that were found, where the job can be run again
    splits_found: int = 0  # among those files, of which --new-files may read only some
    draft: Draft | None = None  # until the write stage has taken it up
    writing: Writing = field(init=False)
    manifest: Manifest = field(init=False)  # of what this job writes, without its shards
    keys: list[Bucketed] = field(default_factory=list)  # those of --dedup, between its two stages
    unranked: list[list[Bucketed]] = field(default_factory=list)  # the counts of each step that the tally left to rank
    reports: list[Report] = field(default_factory=list)  # of the last stage's tasks, until they are collated
    groups_staged: dict[str, StagedGroup] = field(default_factory=dict)  # the staged records that catalogs list
    pieces: list[Piece] = field(default_factory=list)  # or, where they are few, the pieces themselves
    shards: list[tuple[str, Piece | Planned]] = field(default_factory=list)  # each one's folder and blocks
    indexes: list[Piece] = field(default_factory=list)  # one for each shard, if any
    side_files: dict[str, Piece] = field(default_factory=dict)
    intent: Intent | None = None  # while some of its commit is left to do
    committed: Manifest | None = None  # the dataset's, once that has this job's rows

    @property
    def run(self) -> Run:
        return self.destination.run

    @property
    def has_ended(self) -> bool:
        return self.outcome is not None

    @property
    def classes(self) -> Sequence[str]:
        """The names of the classes that the input's folders give, if the job reads labels from them."""
        reader = self.source.whole_files
        return reader.tree.classes if reader and reader.label_column in self.source.settled.sources() else ()

    def read_from(self, source: Source) -> None:
        spec, model = self.run.spec, self.destination.model
        self.run.target.refuse_own_input(self.destination.present, source.paths)
        if model:
            declared = model.recipe.schema.features if model.recipe.schema and source.schema else {}
            inferred = {name: each for name, each in model.features_read.items() if name not in declared}
            record = "sequence_example" if model.manifest.schema.record == "sequence_example" else "example"
            source.reader.known = Known(Schema.of(inferred, record=record), model.recipe.undecided)
        if source.whole_files:
            source.whole_files.is_for_tfds = spec.tfds
        source.schema = chain.reading_schema(spec, source.schema)
        if "json_field" in source.format.options:
            source.schema = chats.with_chats_as_json(spec, source.schema)
        source.numbers_rows = chain.needs_row_numbers(spec)
        source.find_start(self.destination.base.rows_read if self.destination.base else 0)
        self.source = source

    @property
    def packed(self) -> list[Piece]:
        return [shard for _, shard in self.shards if isinstance(shard, Piece)]


def plan(run: Run, open_rows: Callable[[Run], Source] | None = None) -> Job:
    """Look at the output and at the input's files. `open_rows` gives rows that come from no files."""
    return start(Destination.open(run), open_rows)


def start(destination: Destination, open_rows: Callable[[Run], Source] | None) -> Job:
    job = Job(destination, destination.outcome)
    if open_rows and not job.has_ended:
        job.read_from(open_rows(destination.run))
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
