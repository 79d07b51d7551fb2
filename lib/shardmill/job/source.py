"""From paths to sections and a schema: the part of a job that needs no output."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import pyarrow as pa

from shardmill.dataset.cutting import even_cuts
from shardmill.dataset.inputs import InputFile, common_format, discover, of_split
from shardmill.dataset.manifest import Manifest
from shardmill.errors import ShardmillError, StorageFailedError, UsageError, listing
from shardmill.formats import FORMATS, IN_MEMORY, Format, folder_columns
from shardmill.formats.base import Batches, LineStyle, Reader, ReadSettings, Section
from shardmill.job.checksums import checked
from shardmill.job.spec import refuse_unused
from shardmill.options.reading import ParseOptions, ReadOptions
from shardmill.schema.binding import no_columns, with_float32
from shardmill.schema.merging import merge_schemas
from shardmill.schema.model import Feature, Schema
from shardmill.storage import files

SECTION_BYTES = 4 << 20
_MOST_SECTIONS = 1_000_000
_TASK_BYTES = 128 << 20
_FEWEST_TASKS = 16
_SMALLEST_TASK_BYTES = 1 << 18

T = TypeVar("T")
R = TypeVar("R", bound=ReadOptions)


@dataclass
class Source:
    """An input on its way through scan and survey."""

    spec: ReadOptions
    reader: Reader
    sections: list[Section]
    schema: Schema | None  # the given one until `settle`, and then the job's
    format: Format = IN_MEMORY
    notes: list[str] = field(default_factory=list)
    entries: list[InputFile] = field(default_factory=list)  # every file that was found, in any split
    manifests: list[Manifest] = field(default_factory=list)
    line_style: LineStyle | None = None
    numbers_rows: bool = False  # whether each section's first row must be known
    undecided: dict[str, Any] = field(default_factory=dict)  # what the survey left open, for the recipe
    batches: Batches = field(init=False)  # what reads the sections, once settled

    def __post_init__(self) -> None:
        refuse_unused(self.spec, self.format)
        self.batches = self.reader

    @property
    def paths(self) -> set[str]:
        return {section.file.path for section in self.sections} - {""}

    @property
    def files_schema(self) -> Schema | None:
        """The schema for the files themselves, which need not have the columns that their folders give."""
        return self.schema and folder_columns.relaxed(self.schema, folder_columns.names(self.sections))

    @property
    def settled(self) -> Schema:
        return cast(Schema, self.schema)

    @property
    def weight(self) -> int:
        return weight_of(self.sections)

    def settle(self, facts: Any) -> Schema:
        """Fix the schema and the reader of batches, given what the survey found."""
        if not self.sections and self.schema is not None:
            return self.schema
        own = self.reader.resolve(self.sections, facts, self.files_schema)
        typed = {name: feature for manifest in self.manifests for name, feature in manifest.folder_columns.items()}
        if (named := self.spec.source_field) is not None:
            if self.schema is None and named in own.schema.sources():
                raise UsageError("the input already has this column", "Give --source-field another name.", column=named)
            typed[named] = Feature(type="string")
        self.batches, (schema, left_out) = folder_columns.extend(self.reader, self.sections, self.schema, own, typed)
        self.batches = checked(self.batches, self.sections, self.format)
        self.schema = with_float32(schema) if self.spec.floats == "float32" else schema
        self.undecided = self.reader.undecided(self.sections, facts)
        self.notes += self.reader.notes(self.sections, facts)
        if left_out:
            self.notes.append(f"The schema leaves out {len(left_out)} column(s): {listing(left_out)}.")
        return self.schema


@contextmanager
def unchanged(sections: list[Section], *, checks_success: bool = True) -> Iterator[None]:
    """Fail if a file changes meanwhile, which would give a mixture of its versions or an error that misleads."""

    def check() -> None:
        for file in dict.fromkeys(section.file for section in sections):
            if file.path and files.described(file.path) != file:
                raise StorageFailedError("it changed while the job ran", "Run the job again.", path=file.path)

    try:
        yield
    except ShardmillError:
        check()
        raise
    if checks_success:
        check()


def weight_of(sections: list[Section]) -> int:
    return sum(section.weight for section in sections)


def grouped(sections: list[Section]) -> list[list[Section]]:
    return in_groups(sections, [section.weight for section in sections])


def in_groups(items: list[T], sizes: list[int]) -> list[list[T]]:
    """Consecutive items as tasks: large enough to be worth one, and enough to share among workers."""
    if not items:
        return []
    total = sum(sizes)
    count = min(max(total // _TASK_BYTES, _FEWEST_TASKS), len(items), 1 + total // _SMALLEST_TASK_BYTES)
    return [items[first:stop] for first, stop in pairwise(even_cuts(np.array(sizes) + 1, count).tolist())]


def resolved(spec: R) -> R:
    """The options with absolute paths and a loaded schema, so that they mean the same on every worker."""
    return spec.with_paths(files.absolute).model_copy(update={"given_schema": given_schema(spec)})


def settings_of(spec: ReadOptions, section_bytes: int) -> ReadSettings:
    return ReadSettings(spec.only(ParseOptions), section_bytes, spec.most_bad_rows)


def given_schema(spec: ReadOptions) -> Schema | None:
    given: Any = spec.given_schema
    if isinstance(given, str):
        given = Schema.load(given)
    elif isinstance(given, pa.Schema):
        given = Schema.from_arrow(given, spec.record_type or "example")
    elif isinstance(given, Mapping):
        given = Schema.from_dict(given)
    elif not isinstance(given, Schema | None):
        raise UsageError(f"a {type(given).__name__} is not a schema", "Give a path, a Schema or an Arrow schema.")
    if given is not None and spec.record_type not in (None, given.record):
        raise UsageError(f"the schema's records are {given.record}", "Set `record` there, and leave out --record-type.")
    return cast(Schema | None, given)


def open_source(spec: ReadOptions, output: str | None = None, section_bytes: int = SECTION_BYTES) -> Source:
    """Find the input's files and cut them into sections. `output` is the job's, whose files are no input."""
    schema, salvages = given_schema(spec), spec.most_bad_rows is not None
    inputs = discover(map(files.absolute, spec.input), output, spec.input_manifest, checks_sizes=not salvages)
    entries = inputs.entries if spec.input_split is None else of_split(inputs.entries, spec.input_split)
    if not entries:
        raise UsageError(f"the input has no file in the split {spec.input_split!r}", "Choose another split.")
    if (named := spec.source_field) is not None:
        entries = [replace(entry, folders=(*entry.folders, (named, entry.name))) for entry in entries]
    format = FORMATS[spec.input_format] if spec.input_format else common_format(entries)
    section_bytes = max(section_bytes, sum(entry.file.size for entry in entries) // _MOST_SECTIONS)
    reader: Reader = format.load(format.reader)(settings_of(spec, section_bytes))

    def sections_of(entry: InputFile) -> list[Section]:
        own = reader.sections(entry.file)
        stored = entry.stored if entry.manifest and entry.manifest.format == format.name else None
        if stored or entry.folders:
            own = [part for each in own for part in reader.divided(replace(each, stored=stored, folders=entry.folders))]
        return own

    sections = [each for own in files.in_parallel(sections_of, entries) for each in own]
    listed = {id(entry.manifest): (entry.file.path, entry.manifest) for entry in entries if entry.manifest}.values()
    are_ours = reader.reads_as_written and sections and all(each.stored for each in sections)
    if schema is None and are_ours and not format.has_records:  # a reader of records merges the schemas itself
        schema = merge_schemas([(path, manifest.schema) for path, manifest in listed])
        schema = schema.as_record(spec.record_type or schema.record)
    if not sections and schema is None:
        raise no_columns(entries[0].file.path)
    source = Source(spec, reader, sections, schema, format, [], inputs.entries, [manifest for _, manifest in listed])
    if inputs.skipped:
        source.notes.append(f"Skipped files that hold no rows: {listing(map(files.name, inputs.skipped), 4)}.")
    styles = {manifest.line_style for manifest in source.manifests} or set(map(reader.line_style, sections))
    if len(styles) == 1 and styles != {LineStyle()} and reader.reads_as_written:
        (source.line_style,) = styles
    return source


class ReadTask(NamedTuple):
    sections: list[Section]
    first_row: int

    @property
    def weight(self) -> int:
        return weight_of(self.sections)


class Tables(NamedTuple):
    """A settled input, which tasks read as the table that its schema gives back."""

    batches: Batches
    schema: Schema
    columns: list[str] | None

    def read(self, task: ReadTask) -> Iterator[pa.RecordBatch]:
        return self.batches.tables(task.sections, self.schema, self.columns, task.first_row)


def joined(neighbours: list[ReadTask]) -> ReadTask:
    """Neighbouring tasks as one, which prepares the schema only once."""
    return ReadTask([section for task in neighbours for section in task.sections], neighbours[0].first_row)


def read_tasks(source: Source) -> list[ReadTask]:
    tasks, row = [], 0
    for sections in grouped(source.sections):
        tasks.append(ReadTask(sections, row))
        row += sum(section.rows or 0 for section in sections)
    return tasks
