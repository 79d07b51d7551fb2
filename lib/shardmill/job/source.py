"""From paths to sections and a schema: the part of a job that needs no output."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, pairwise, product
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import pyarrow as pa

from shardmill.arrays import Ints
from shardmill.dataset.cutting import even_cuts
from shardmill.dataset.inputs import (
    InputFile,
    Inputs,
    common_format,
    dataset_at,
    datasets_of,
    discover,
    of_split,
    refuse_passed_over,
)
from shardmill.dataset.manifest import Manifest
from shardmill.dataset.recipe import Dataset, refuse_mixed
from shardmill.errors import ShardmillError, StorageFailedError, UsageError, listing
from shardmill.formats import FORMATS, IMAGES, IN_MEMORY, RECORDS, Format, by_name, folder_columns
from shardmill.formats.base import Batches, Facts, LineStyle, Reader, ReadSettings, Section, Stored, unnumbered
from shardmill.formats.files import FilesReader
from shardmill.job.checksums import checked
from shardmill.job.choosing import Chosen, filtering, step_options
from shardmill.job.limiting import Start, find_start, first_rows
from shardmill.job.spec import refuse_unused
from shardmill.job.whole_files import FilesInTree, file_sections, in_tree, with_full_names
from shardmill.options.commands import ConvertOptions
from shardmill.options.reading import ParseOptions, ReadOptions
from shardmill.schema.binding import Binding, no_columns, with_float32
from shardmill.schema.merging import merge_schemas
from shardmill.schema.model import Feature, Schema
from shardmill.schema.nested import prefixes
from shardmill.steps.chain import named, reading_schema
from shardmill.storage import files, many

SECTION_BYTES = 4 << 20
_MOST_SECTIONS = 1_000_000
_TASK_BYTES = 128 << 20
_CHECKED_AT_ONCE = 1024
_FEWEST_TASKS = 16
_MOST_TASKS = 16_384  # beyond that they grow, so that workers merge more and the driver less
_MOST_OPENED_BY_DRIVER = 256
_SMALLEST_TASK_BYTES = 1 << 18

T = TypeVar("T")
R = TypeVar("R", bound=ReadOptions)


class Surveyed(NamedTuple):
    """Some consecutive sections, and their facts if a draft has found them."""

    sections: int
    facts: Facts | None


@dataclass
class Source:
    """An input on its way through scan and survey."""

    spec: ReadOptions
    reader: Reader
    sections: list[Section]
    schema: Schema | None  # the given one until `settle`, and then the job's
    format: Format = IN_MEMORY
    notes: list[str] = field(default_factory=list)
    entries: list[InputFile] = field(default_factory=list)
    datasets: list[Dataset] = field(default_factory=list)  # those that the files which are read belong to
    columns: Collection[str] | None = None  # those that a caller will take, if not all
    line_style: LineStyle | None = None
    numbers_rows: bool = False  # whether each section's first row must be known
    undecided: dict[str, Any] = field(default_factory=dict)  # what the survey left open, for the recipe
    unopened: list[InputFile] = field(default_factory=list)  # the files that are not yet cut into sections
    start: Start | None = None  # the part that --limit leaves, which is already scanned and surveyed
    surveyed: list[Surveyed] = field(default_factory=list)  # all the sections, after a draft
    batches: Batches = field(init=False)  # what reads the sections, once settled

    def __post_init__(self) -> None:
        refuse_unused(self.spec, self.format)
        self.batches = self.reader
        if self.spec.columns is not None:
            self.reader.named = {each for name in named(step_options(self.spec)) for each in prefixes(name)}

    @property
    def manifests(self) -> list[Manifest]:
        return [dataset.manifest for dataset in self.datasets]

    @property
    def whole_files(self) -> FilesReader | None:
        """The reader, where a row is a whole file."""
        return cast(FilesReader, self.reader) if self.format.takes_any_file else None

    @property
    def paths(self) -> list[str]:
        found = chain((each.file for each in self.sections), (each.file for each in self.unopened))
        return [path for path, _ in groupby(each.path for each in found) if path]

    def outlined(self, found: Iterable[list[Section]], count: int | None = None) -> None:
        """Take the sections of each unopened file, or of the first few, and add what manifests and folders say."""
        entries = self.unopened[:count]
        self.unopened = self.unopened[len(entries) :]
        for entry, own in zip(entries, found, strict=True):
            stored = _stored(entry, self.format)
            if stored or entry.folders or entry.split or entry.declared:
                told: dict[str, Any] = {"folders": entry.folders, "split": entry.split, "declared": entry.declared}
                own = [part for each in own for part in self.reader.divided(replace(each, stored=stored, **told))]
            self.sections += own
        if not (self.sections or self.unopened) and self.schema is None:
            raise no_columns(entries[0].file.path)

    def _every_section(self) -> Iterator[Section]:
        """Open files only as their sections are asked for, twice as many each time."""
        yield from list(self.sections)
        count = 1
        while self.unopened:
            known, opened = len(self.sections), [entry.file for entry in self.unopened[:count]]
            self.outlined(many.opened(self.reader.sections, opened), count)
            yield from self.sections[known:]
            count *= 2

    def find_start(self, first_row: int = 0) -> None:
        """Leave out what lies beyond --limit. `first_row` is the number that the input's first row will get."""
        if (limit := self.spec.limit) is None:
            return

        def counting(start: Start) -> int | None:
            _, batches, (schema, _) = self._bound(sections := list(start.sections), start.facts)
            rows = filtering(batches, schema, step_options(self.spec), self.datasets)
            return rows.rows_for(limit, sections, first_row, sifts=self.reader.sifts)

        self.start = find_start(
            self.reader, self._every_section(), lambda: self.files_schema, limit, counting if self.spec.where else None
        )
        self.sections, self.unopened = self.start.sections, []

    @property
    def files_schema(self) -> Schema | None:
        """The schema for the files themselves, which need not have the columns that their folders give."""
        return self.schema and folder_columns.relaxed(self.schema, folder_columns.names(self.sections))

    @property
    def settled(self) -> Schema:
        return cast(Schema, self.schema)

    @property
    def counts_rows(self) -> bool:
        """Whether a step or the schema may use a row's number."""
        return self.numbers_rows or bool(self.schema and unnumbered(self.schema, ()))

    @property
    def weight(self) -> int:
        return weight_of(self.sections)

    def settle(self, facts: Any) -> Schema:
        """Fix the schema and the reader of batches, given what the survey found."""
        self.line_style, spec = self._line_style(), self.spec
        if self.sections or self.schema is None:
            self._bind(self.start.facts if self.start else facts)
        # A conversion has these steps among its others.
        if (spec.where or spec.columns is not None) and not isinstance(spec, ConvertOptions):
            self.batches = chosen = Chosen(self.batches, self.settled, step_options(spec))
            self.schema = chosen.schema
        return self.settled

    def _bound(self, sections: list[Section], facts: Any) -> tuple[Schema, Batches, Binding]:
        """The files' own schema, and then the reader and the schema that have the folders' columns too."""
        own = self.reader.resolve(sections, facts, self.files_schema)
        typed = {name: feature for manifest in self.manifests for name, feature in manifest.folder_columns.items()}
        if (added := self.spec.source_field) is not None:
            if self.schema is None and added in own.schema.sources():
                raise UsageError("the input already has this column", "Give --source-field another name.", column=added)
            typed[added] = Feature(type="string")
        batches, (schema, left_out) = folder_columns.extend(self.reader, sections, self.schema, own, typed)
        return own.schema, batches, Binding(with_float32(schema) if self.spec.floats == "float32" else schema, left_out)

    def _bind(self, facts: Any) -> None:
        own, batches, (self.schema, left_out) = self._bound(self.sections, facts)
        refuse_mixed(self.datasets, self._is_read)
        self.undecided = self.reader.undecided(self.sections, facts)
        self.undecided |= folder_columns.undecided(self.reader, self.sections, own)
        self.notes += self.reader.notes(self.sections, facts)
        if left_out:
            self.notes.append(f"The schema leaves out {len(left_out)} column(s): {listing(left_out)}.")
        if self.start:
            self.sections = first_rows(self.sections, self.start.rows)
        self.batches = checked(batches, self.sections, self.format)

    def _line_style(self) -> LineStyle | None:
        """What the way back needs, if the whole input agrees on it."""
        styles = {each.line_style for each in self.manifests} or set(map(self.reader.line_style, self.sections))
        style = styles.pop() if len(styles) == 1 and self.reader.reads_as_written else None
        stated = given.csv if (given := given_schema(self.spec)) else None
        if stated is not None and not self.format.is_text:
            return replace(style or LineStyle(), dialect=stated, named_for=None)
        return None if style == LineStyle() else style

    def _is_read(self, stored: str) -> bool:
        """Whether the job reads a stored feature, which its schema may know by another name."""
        schema, asked = self.settled, self.reader.named or self.columns
        for name, feature in schema.features.items():
            names = {name, schema.key(name), *feature.column_names(name)}
            if stored in names and (asked is None or not names.isdisjoint(asked)):
                return True
        return schema.record == "bytes"


def _stored(entry: InputFile, format: Format) -> Stored | None:
    return entry.stored if entry.manifest and entry.manifest.format == format.name else None


@contextmanager
def unchanged(sections: list[Section], *, checks_success: bool = True) -> Iterator[None]:
    """Fail if a file changes meanwhile, which would give a mixture of its versions or an error that misleads."""

    def check() -> None:
        every = [file for file, _ in groupby(section.file for section in sections) if file.path]
        for before in (every[start : start + _CHECKED_AT_ONCE] for start in range(0, len(every), _CHECKED_AT_ONCE)):
            for file, now in zip(before, many.described([file.path for file in before]), strict=True):
                if now != file:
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


def in_groups(items: list[T], sizes: list[int] | Ints, fewest: int = _FEWEST_TASKS) -> list[list[T]]:
    """Consecutive items as tasks: large enough to be worth one, and enough to share among workers."""
    if not items:
        return []
    total = int(np.sum(sizes))
    count = min(max(total // _TASK_BYTES, fewest), _MOST_TASKS, len(items), 1 + total // _SMALLEST_TASK_BYTES)
    return [items[first:stop] for first, stop in pairwise(even_cuts(np.asarray(sizes) + 1, count).tolist())]


def resolved(spec: R) -> R:
    """The options with absolute paths and a loaded schema, so that they mean the same on every worker."""
    return spec.with_paths(files.absolute).with_values(given_schema=given_schema(spec))


def settings_of(spec: ReadOptions, section_bytes: int) -> ReadSettings:
    return ReadSettings(spec.only(ParseOptions), section_bytes, spec.most_bad_rows)


def stored_schema(path: str) -> Schema:
    """The schema in a schema file, or that of a dataset."""
    path = files.absolute(path)
    is_dataset = path.endswith("manifest.json") or files.is_folder(path) or by_name(path) == RECORDS
    return dataset_at(path).manifest.schema if is_dataset else Schema.load(path)


def given_schema(spec: ReadOptions) -> Schema | None:
    given: Any = spec.given_schema
    if isinstance(given, str):
        given = stored_schema(given)
    elif isinstance(given, pa.Schema):
        given = Schema.from_arrow(given, spec.record_type or "example")
    elif isinstance(given, Mapping):
        given = Schema.from_dict(given)
    elif not isinstance(given, Schema | None):
        raise UsageError(f"a {type(given).__name__} is not a schema", "Give a path, a Schema or an Arrow schema.")
    if given is not None and spec.record_type not in (None, given.record):
        raise UsageError(f"the schema's records are {given.record}", "Set `record` there, and leave out --record-type.")
    return cast(Schema | None, given)


def find_inputs(spec: ReadOptions, output: str | None = None, model: Dataset | None = None) -> Inputs:
    """Find the input's files. `output` is the job's, whose files are no input, and `model` has the classes to keep."""
    paths, salvages = map(files.absolute, spec.input), spec.most_bad_rows is not None
    inputs = discover(paths, output, spec.input_manifest, checks_sizes=not salvages, format_name=spec.input_format)
    if (format := _early_format(spec, inputs.entries)).takes_any_file:
        inputs = in_tree(inputs, format, model.classes if model else ())
    if spec.input_split is not None:
        inputs.entries = of_split(inputs.entries, spec.input_split)
    if not inputs.entries:
        raise UsageError(f"the input has no file in the split {spec.input_split!r}", "Choose another split.")
    if inputs.in_output:
        refuse_passed_over(inputs, _format(spec, inputs))
    return inputs


def _early_format(spec: ReadOptions, entries: list[InputFile]) -> Format:
    """The format, as far as is needed to tell whether rows are whole files."""
    if spec.input_format:
        return FORMATS[spec.input_format]
    if all(entry.file.path.lower().endswith(IMAGES.suffixes) for entry in entries):
        return IMAGES
    first = next((entry for entry in entries if entry.file.size), entries[0])
    own = FORMATS[first.manifest.format] if first.manifest else by_name(first.file.path) or RECORDS
    return common_format(entries) if own.takes_any_file else own


def _format(spec: ReadOptions, inputs: Inputs) -> Format:
    if isinstance(inputs, FilesInTree):
        return inputs.format
    return FORMATS[spec.input_format] if spec.input_format else common_format(inputs.entries)


def _source_names(entries: list[InputFile], earlier: Iterable[str]) -> list[str]:
    """Each file's name below what was named or, where two files would share one, below the folder that has all."""
    owners: dict[str, set[str]] = {}
    for entry in entries:
        owners.setdefault(entry.name, set()).add(entry.file.path)
    depths = {name.count("/") + 1 for name in owners}
    for path, depth in product(earlier, depths):
        owners.get("/".join(path.split("/")[-depth:]), set()).add(path)
    if all(len(paths) == 1 for paths in owners.values()):
        return [entry.name for entry in entries]
    parts = [path.split("/") for paths in owners.values() for path in paths]
    shared = next(depth for depth, own in enumerate(zip(*parts, strict=False)) if len(set(own)) > 1)
    return ["/".join(entry.file.path.split("/")[shared:]) for entry in entries]


def open_source(
    spec: ReadOptions,
    inputs: Inputs | None = None,
    section_bytes: int = SECTION_BYTES,
    *,
    columns: Collection[str] | None = None,
    earlier: Iterable[str] = (),
    defers: bool = False,
) -> Source:
    """Cut the input's files into sections. `earlier` has the paths of files whose rows these will join.

    If it `defers`, many files are left unopened, for the outline stage.
    """
    schema, inputs = given_schema(spec), inputs or find_inputs(spec)
    entries, format = inputs.entries, _format(spec, inputs)
    if (added := spec.source_field) is not None:
        full = with_full_names(entries) if format.takes_any_file else entries
        names = zip(entries, _source_names(full, earlier), strict=True)
        entries = [replace(entry, folders=(*entry.folders, (added, name))) for entry, name in names]
    section_bytes = max(section_bytes, sum(entry.file.size for entry in entries) // _MOST_SECTIONS)
    reader: Reader = format.load(format.reader)(settings_of(spec, section_bytes))
    reader.expect(schema, {entry.file.path for entry in entries if entry.stored})

    datasets = datasets_of(entries)
    source = Source(
        spec.with_values(given_schema=schema), reader, [], schema, format, [], inputs.entries, datasets, columns
    )
    waits = spec.limit is not None or (defers and len(entries) > _MOST_OPENED_BY_DRIVER)
    if isinstance(inputs, FilesInTree):
        source.sections, cast(FilesReader, reader).tree = file_sections(entries), inputs.tree
    elif waits and not format.has_records:  # those need no opening
        source.unopened = entries
    else:
        source.unopened = entries
        source.outlined(many.opened(reader.sections, [entry.file for entry in entries]))
    stored = [each.stored for each in source.sections]
    stored += [_stored(entry, format) for entry in source.unopened if entry.file.size]
    are_ours = reader.reads_as_written and stored and all(stored)
    if schema is None and are_ours and not format.has_records:  # a reader of records merges the schemas itself
        schema = merge_schemas([(dataset.place.path, dataset.manifest.schema) for dataset in datasets])
        source.schema = schema.as_record(spec.record_type or schema.record)
    if inputs.skipped:
        source.notes.append(f"Skipped files that hold no rows: {listing(map(files.name, inputs.skipped), 4)}.")
    if others := inputs.other_formats:
        source.notes.append(f"Skipped files that are not {format.name}: {listing(map(files.name, others), 4)}.")
    if not isinstance(spec, ConvertOptions):  # a job does this once it has added what its dataset knows
        source.schema = reading_schema(step_options(source.spec), source.schema)
        source.find_start()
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
