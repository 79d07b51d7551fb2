"""A job's side of its output: what is there already, and what that means for the records to come."""

import re
import secrets
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from shardmill.dataset import commit, modes
from shardmill.dataset.manifest import Manifest
from shardmill.dataset.modes import Target
from shardmill.dataset.places import Place
from shardmill.errors import SchemaError, StorageError, did_you_mean
from shardmill.formats.names import Compression
from shardmill.job import resume, source
from shardmill.job.spec import JobSpec
from shardmill.schema import types
from shardmill.schema.appending import appended
from shardmill.schema.model import Feature, Schema
from shardmill.storage import files

_SPLITS_IN_A_SHARD = 24
_SMALLEST_SPLIT = 1024
_PATHS_SPLIT = 8192  # a few bytes of path stand for a whole file


@dataclass(frozen=True)
class Run:
    """One attempt at a job. Its paths are absolute, so that they mean the same on every worker."""

    spec: JobSpec
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    key: str | None = None  # the same for each attempt at a job that can resume

    @classmethod
    def of(cls, spec: JobSpec, *, reads_files: bool = True) -> "Run":
        spec = spec.with_paths(files.absolute).model_copy(update={"given_schema": source.given_schema(spec)})
        can_resume = reads_files and not spec.dry_run and spec.transform is None  # nothing shows if a function changed
        return cls(spec, key=resume.job_key(spec) if can_resume else None)

    @property
    def place(self) -> Place:
        return Place(self.spec.output, self.spec.is_single_file, self.spec.manifest)

    @property
    def target(self) -> Target:
        return Target(self.place, self.spec.mode, self.spec.drop_other_partitions)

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
        most = _PATHS_SPLIT if self.spec.load_files else source.SECTION_BYTES
        return max(_SMALLEST_SPLIT, min(most, self.spec.sizes.most // 2 // _SPLITS_IN_A_SHARD))


class Outcome(NamedTuple):
    manifest: Manifest
    notes: list[str]
    run: str | None = None  # the id in the names of the shards that were written, if any were


@dataclass(frozen=True)
class Destination:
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
            manifest = modes.stored_manifest(place) or Manifest(spec.output_format, "none", (), Schema.of({}), ())
            return cls(run, {}, outcome=Outcome(manifest, ["The output already exists."]))
        run.target.check(present, ())
        if files.size(Place(around := files.parent(spec.output)).manifest) is not None:
            cause = "the output would lie inside this dataset, and be read as part of it"
            raise StorageError(cause, "Choose another output, or add to the dataset with --mode.", path=around)
        base = run.target.base(present)
        if base and spec.mode == "append" and spec.run_id in base.run_ids:
            return cls(run, {}, outcome=Outcome(base, [f"The run {spec.run_id!r} is already in the dataset."]))
        if base:
            asked = {"format": "tfrecord", "compression": spec.compression, "partition_by": spec.partition_by or None}
            for option, value in asked.items():
                if value is not None and value != getattr(base, option):
                    cause = f"the dataset's {option} is {getattr(base, option) or 'not set'}, and this job's is {value}"
                    raise StorageError(cause, "Make them agree, or write a new dataset.", path=spec.output)
            _check_lasting(base.options, spec)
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
        numbers = (
            re.match(r"part-(?:[mr]-)?([0-9]+)", files.name(shard.path))
            for shard in (self.base.shards if self.base else ())
        )
        return max((int(number[1]) + 1 for number in numbers if number), default=0)

    def schemas(self, source: Schema, *, keeps_partitions: bool) -> tuple[Schema, dict[str, Feature | None]]:
        """The records' schema, and the partition columns that they leave out."""
        givers = source.givers()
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
        schema = Schema.of(
            {name: each for name, each in source.features.items() if name not in names}, record=source.record
        )
        return appended(self.base.schema, schema, self.run.spec.output) if self.base else schema, left_out


def _check_lasting(stored: dict[str, str], spec: JobSpec) -> None:
    if "tfds" in stored:
        raise StorageError(
            "TFDS's metadata describes one run's shards", "Write the whole dataset again.", path=spec.output
        )
    for option in stored.keys() | spec.lasting.keys():
        if (was := stored.get(option)) != (now := spec.lasting.get(option)):
            flag = option.replace("_", "-")
            cause = f"the dataset's --{flag} is {was or 'not set'}, and this job's is {now or 'not set'}"
            raise StorageError(cause, "Make them agree, or write a new dataset.", path=spec.output)
