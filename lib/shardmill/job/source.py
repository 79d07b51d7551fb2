"""From paths to sections and a schema: the part of a job that needs no output."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import pyarrow as pa

from shardmill.dataset import cutting
from shardmill.dataset.inputs import InputFile, common_format, discover, of_split
from shardmill.dataset.manifest import Manifest
from shardmill.errors import DataError, ShardmillError, StorageFailedError, UsageError, listing
from shardmill.formats import folder_columns
from shardmill.formats.base import Advance, Batches, Reader, ReadOptions, Section, Surveying
from shardmill.formats.lines import LineStyle
from shardmill.formats.registry import reader_class
from shardmill.formats.tfrecord.reader import divided
from shardmill.job.spec import ReadSpec
from shardmill.schema.binding import with_float32
from shardmill.schema.merging import merge_schemas
from shardmill.schema.model import Feature, Schema
from shardmill.storage import files
from shardmill.storage.files import File

SECTION_BYTES = 4 << 20
_MOST_SECTIONS = 1_000_000
_TASK_BYTES = 128 << 20
_FEWEST_TASKS = 16
_SMALLEST_TASK_BYTES = 1 << 18

T = TypeVar("T")


@dataclass
class Source:
    """An input on its way through scan and survey."""

    spec: ReadSpec
    reader: Reader
    sections: list[Section]
    schema: Schema | None  # the given one until `settle`, and then the job's
    notes: list[str] = field(default_factory=list)
    files: list[File] = field(default_factory=list)
    manifests: list[Manifest] = field(default_factory=list)
    line_style: LineStyle | None = None
    numbers_rows: bool = False  # whether each section's first row must be known
    batches: Batches = field(init=False)  # what reads the sections, once settled

    def __post_init__(self) -> None:
        self.batches = self.reader

    @property
    def paths(self) -> set[str]:
        return {section.file.path for section in self.sections} - {""}

    @property
    def _files_schema(self) -> Schema | None:
        return self.schema and folder_columns.relaxed(self.schema, folder_columns.names(self.sections))

    def scan_tasks(self) -> list[list[Section]]:
        return grouped([section for section in self.sections if self.reader.needs_scan(section)])

    def align(self, results: list[list[Any]]) -> None:
        self.sections = self.reader.align(self.sections, [scan for result in results for scan in result])

    def survey_work(self) -> tuple[Surveying, list[list[Section]]]:
        """What surveys a section, and the tasks."""
        if self.reader.needs_survey(self.sections, self._files_schema):
            return self.reader.surveyor(self._files_schema), grouped(self.sections)
        features = self.schema.features.values() if self.schema else ()
        derives_numbers = any(feature.derive == "row_number" for feature in features) and self.reader.derives
        lacks_counts = (self.numbers_rows or derives_numbers) and any(section.rows is None for section in self.sections)
        return self.reader.count, grouped(self.sections) if lacks_counts else []

    def count(self, results: list[tuple[list[int], Any]]) -> Any:
        """Note each section's rows, and return the merged facts."""
        if results:
            counts = [rows for result, _ in results for rows in result]
            self.sections = [replace(section, rows=rows) for section, rows in zip(self.sections, counts, strict=True)]
        return _merged([facts for _, facts in results])

    def settle(self, facts: Any) -> Schema:
        if not self.sections and self.schema is not None:
            return self.schema
        own = self.reader.resolve(self.sections, facts, self._files_schema)
        typed = {name: feature for manifest in self.manifests for name, feature in manifest.folder_columns.items()}
        if (named := self.spec.source_field) is not None:
            if self.schema is None and named in own.schema.sources():
                raise UsageError("the input already has this column", "Give --source-field another name.", column=named)
            typed[named] = Feature(type="string")
        self.batches, (schema, left_out) = folder_columns.extend(self.reader, self.sections, self.schema, own, typed)
        self.schema = with_float32(schema) if self.spec.floats == "float32" else schema
        self.notes += self.reader.notes(self.sections, facts)
        if left_out:
            self.notes.append(f"The schema leaves out {len(left_out)} column(s): {listing(left_out)}.")
        return self.schema


@contextmanager
def unchanged(sections: list[Section], *, checks_success: bool = True) -> Iterator[None]:
    """A file that changes under a job gives a mixture of its versions, or an error that would mislead."""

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


def scan(reader: Reader, sections: list[Section], advance: Advance) -> list[Any]:
    scans = []
    with unchanged(sections, checks_success=False):
        for section in sections:
            scans.append(reader.scan(section))
            advance(section.weight)
    return scans


def survey(surveying: Surveying, sections: list[Section], advance: Advance) -> tuple[list[int], Any]:
    counts, facts = [], None
    with unchanged(sections, checks_success=False):
        for section in sections:
            rows, more = surveying(section, advance)
            counts.append(rows)
            facts = _merged([facts, more])
    return counts, facts


def _merged(facts: list[Any]) -> Any:
    known = [each for each in facts if each is not None]
    return reduce(lambda first, second: first.merged(second), known) if known else None


def grouped(sections: list[Section]) -> list[list[Section]]:
    return in_groups(sections, [section.weight for section in sections])


def in_groups(items: list[T], sizes: list[int]) -> list[list[T]]:
    """Consecutive items as tasks: large enough to be worth one, and enough to share among workers."""
    if not items:
        return []
    total = sum(sizes)
    count = min(max(total // _TASK_BYTES, _FEWEST_TASKS), len(items), 1 + total // _SMALLEST_TASK_BYTES)
    return [items[first:stop] for first, stop in pairwise(cutting.even_cuts(np.array(sizes) + 1, count).tolist())]


def given_schema(spec: ReadSpec) -> Schema | None:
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


def read_options(spec: ReadSpec, section_bytes: int) -> ReadOptions:
    shared = {"record_type", "text_field", "text_unit", "encoding", "delimiter", "header", "skip_rows"}
    return ReadOptions(section_bytes, most_bad_rows=spec.most_bad_rows, **spec.model_dump(include=shared))


def open_input(spec: ReadSpec, output: str | None = None, section_bytes: int = SECTION_BYTES) -> Source:
    schema = given_schema(spec)
    salvages = spec.most_bad_rows is not None
    inputs = discover(map(files.absolute, spec.input), output, spec.input_manifest, checks_sizes=not salvages)
    sources = inputs.entries
    if spec.input_split is not None:
        sources = of_split(sources, spec.input_split)
    if (named := spec.source_field) is not None:
        sources = [replace(source, folders=(*source.folders, (named, source.name))) for source in sources]
    format = spec.input_format or common_format(sources)
    if spec.text_unit != "line" and format != "text":
        raise UsageError(f"--text-unit is for text, and the input is {format}", "Add --from text, or leave it out.")
    section_bytes = max(section_bytes, sum(source.file.size for source in sources) // _MOST_SECTIONS)
    reader = reader_class(format, spec.text_unit)(read_options(spec, section_bytes))

    def section(source: InputFile) -> list[Section]:
        own = reader.sections(source.file)
        is_ours = source.manifest is not None and source.manifest.format == format
        if is_ours or source.folders:
            own = [replace(each, stored=source.stored if is_ours else None, folders=source.folders) for each in own]
        # Damage can move the records away from their marks.
        return divided(own[0]) if format == "tfrecord" and not salvages else own

    sections = [each for own in files.in_parallel(section, sources) for each in own]
    manifests: dict[int, tuple[str, Manifest]] = {
        id(source.manifest): (source.file.path, source.manifest) for source in sources if source.manifest
    }
    if (
        schema is None
        and format != "tfrecord"
        and spec.text_unit == "line"
        and sections
        and all(each.stored for each in sections)
    ):
        schema = merge_schemas([(path, manifest.schema) for path, manifest in manifests.values()])
        schema = schema.as_record(spec.record_type or schema.record)
    if not sections and schema is None:
        raise DataError(
            "it is empty, so it has no columns", "Check the path, or give a schema.", path=sources[0].file.path
        )
    reading = Source(spec, reader, sections, schema, manifests=[manifest for _, manifest in manifests.values()])
    reading.files = [source.file for source in inputs.entries]
    if inputs.skipped:
        reading.notes.append(f"Skipped files that hold no rows: {listing(map(files.name, inputs.skipped), 4)}.")
    styles = {manifest.line_style for _, manifest in manifests.values()} or {
        each.detail if format == "text" else None for each in sections
    }
    if len(styles) == 1 and styles != {LineStyle()} and spec.text_unit == "line":
        (reading.line_style,) = styles
    return reading


class ReadTask(NamedTuple):
    sections: list[Section]
    first_row: int


class Tables(NamedTuple):
    """What all the tasks share."""

    batches: Batches
    schema: Schema
    columns: list[str] | None

    def read(self, task: ReadTask) -> Iterator[pa.RecordBatch]:
        return self.batches.tables(task.sections, self.schema, self.columns, task.first_row)


def joined(neighbours: list[ReadTask]) -> ReadTask:
    """As one, they prepare the schema once."""
    return ReadTask([section for task in neighbours for section in task.sections], neighbours[0].first_row)


def read_tasks(source: Source) -> list[ReadTask]:
    tasks, row = [], 0
    for sections in grouped(source.sections):
        tasks.append(ReadTask(sections, row))
        row += sum(section.rows or 0 for section in sections)
    return tasks
