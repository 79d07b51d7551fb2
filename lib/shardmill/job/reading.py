"""From paths to splits and a schema: the part of a job that needs no output."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import pairwise
from typing import Any, TypeVar, cast

import numpy as np
import pyarrow as pa

from shardmill.dataset import cutting
from shardmill.dataset.inputs import Source, common_format, discover, of_split
from shardmill.dataset.manifest import Manifest
from shardmill.errors import DataError, ShardmillError, StorageFailedError, UsageError, listing
from shardmill.formats import folder_columns, tfrecord
from shardmill.formats.base import Advance, Batches, Reader, ReadOptions, Split, Surveying
from shardmill.formats.lines import LineStyle
from shardmill.formats.registry import reader_class
from shardmill.job.spec import ReadSpec
from shardmill.schema.binding import with_float32
from shardmill.schema.merging import merge_schemas
from shardmill.schema.model import Feature, Schema
from shardmill.storage import files
from shardmill.storage.files import File

SPLIT_BYTES = 4 << 20
_MOST_SPLITS = 1_000_000
_TASK_BYTES = 128 << 20
_FEWEST_TASKS = 16
_SMALLEST_TASK_BYTES = 1 << 18

T = TypeVar("T")


@dataclass
class Reading:
    """An input on its way through scan and survey."""

    spec: ReadSpec
    reader: Reader
    splits: list[Split]
    schema: Schema | None  # the given one until `settle`, and then the job's
    notes: list[str] = field(default_factory=list)
    files: list[File] = field(default_factory=list)
    manifests: list[Manifest] = field(default_factory=list)
    line_style: LineStyle | None = None
    numbers_rows: bool = False  # whether each split's first row must be known
    batches: Batches = field(init=False)  # what reads the splits, once settled

    def __post_init__(self) -> None:
        self.batches = self.reader

    @property
    def paths(self) -> set[str]:
        return {split.file.path for split in self.splits} - {""}

    @property
    def _files_schema(self) -> Schema | None:
        return self.schema and folder_columns.relaxed(self.schema, folder_columns.names(self.splits))

    def scan_tasks(self) -> list[list[Split]]:
        return grouped([split for split in self.splits if self.reader.needs_scan(split)])

    def align(self, results: list[list[Any]]) -> None:
        self.splits = self.reader.align(self.splits, [scan for result in results for scan in result])

    def survey_work(self) -> tuple[Surveying, list[list[Split]]]:
        """What surveys a split, and the tasks."""
        if self.reader.needs_survey(self.splits, self._files_schema):
            return self.reader.surveyor(self._files_schema), grouped(self.splits)
        features = self.schema.features.values() if self.schema else ()
        derives_numbers = any(feature.derive == "row_number" for feature in features) and self.reader.derives
        lacks_counts = (self.numbers_rows or derives_numbers) and any(split.rows is None for split in self.splits)
        return self.reader.count, grouped(self.splits) if lacks_counts else []

    def count(self, results: list[tuple[list[int], Any]]) -> Any:
        """Note each split's rows, and return the merged facts."""
        if results:
            counts = [rows for result, _ in results for rows in result]
            self.splits = [replace(split, rows=rows) for split, rows in zip(self.splits, counts, strict=True)]
        return _merged([facts for _, facts in results])

    def settle(self, facts: Any) -> Schema:
        if not self.splits and self.schema is not None:
            return self.schema
        own = self.reader.resolve(self.splits, facts, self._files_schema)
        typed = {name: feature for manifest in self.manifests for name, feature in manifest.folder_columns.items()}
        if (named := self.spec.source_field) is not None:
            if self.schema is None and named in own.schema.sources():
                raise UsageError("the input already has this column", "Give --source-field another name.", column=named)
            typed[named] = Feature(type="string")
        self.batches, (schema, left_out) = folder_columns.extend(self.reader, self.splits, self.schema, own, typed)
        self.schema = with_float32(schema) if self.spec.floats == "float32" else schema
        self.notes += self.reader.notes(self.splits, facts)
        if left_out:
            self.notes.append(f"The schema leaves out {len(left_out)} column(s): {listing(left_out)}.")
        return self.schema


@contextmanager
def unchanged(splits: list[Split], *, checks_success: bool = True) -> Iterator[None]:
    """A file that changes under a job gives a mixture of its versions, or an error that would mislead."""

    def check() -> None:
        for file in dict.fromkeys(split.file for split in splits):
            if file.path and files.described(file.path) != file:
                raise StorageFailedError("it changed while the job ran", "Run the job again.", path=file.path)

    try:
        yield
    except ShardmillError:
        check()
        raise
    if checks_success:
        check()


def scan(reader: Reader, splits: list[Split], advance: Advance) -> list[Any]:
    scans = []
    with unchanged(splits, checks_success=False):
        for split in splits:
            scans.append(reader.scan(split))
            advance(split.weight)
    return scans


def survey(surveying: Surveying, splits: list[Split], advance: Advance) -> tuple[list[int], Any]:
    counts, facts = [], None
    with unchanged(splits, checks_success=False):
        for split in splits:
            rows, more = surveying(split, advance)
            counts.append(rows)
            facts = _merged([facts, more])
    return counts, facts


def _merged(facts: list[Any]) -> Any:
    known = [each for each in facts if each is not None]
    return reduce(lambda first, second: first.merged(second), known) if known else None


def grouped(splits: list[Split]) -> list[list[Split]]:
    return in_groups(splits, [split.weight for split in splits])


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


def read_options(spec: ReadSpec, split_bytes: int) -> ReadOptions:
    shared = {"record_type", "text_field", "text_unit", "encoding", "delimiter", "header", "skip_rows"}
    return ReadOptions(split_bytes, most_bad_rows=spec.most_bad_rows, **spec.model_dump(include=shared))


def open_input(spec: ReadSpec, output: str | None = None, split_bytes: int = SPLIT_BYTES) -> Reading:
    schema = given_schema(spec)
    salvages = spec.most_bad_rows is not None
    inputs = discover(map(files.absolute, spec.input), output, spec.input_manifest, checks_sizes=not salvages)
    sources = inputs.sources
    if spec.input_split is not None:
        sources = of_split(sources, spec.input_split)
    if (named := spec.source_field) is not None:
        sources = [replace(source, folders=(*source.folders, (named, source.name))) for source in sources]
    format = spec.input_format or common_format(sources)
    if spec.text_unit != "line" and format != "text":
        raise UsageError(f"--text-unit is for text, and the input is {format}", "Add --from text, or leave it out.")
    split_bytes = max(split_bytes, sum(source.file.size for source in sources) // _MOST_SPLITS)
    reader = reader_class(format, spec.text_unit)(read_options(spec, split_bytes))

    def split(source: Source) -> list[Split]:
        own = reader.split(source.file)
        is_ours = source.manifest is not None and source.manifest.format == format
        if is_ours or source.folders:
            own = [replace(each, stored=source.stored if is_ours else None, folders=source.folders) for each in own]
        # Damage can move the records away from their marks.
        return tfrecord.divided(own[0]) if format == "tfrecord" and not salvages else own

    splits = [each for own in files.in_parallel(split, sources) for each in own]
    manifests: dict[int, tuple[str, Manifest]] = {
        id(source.manifest): (source.file.path, source.manifest) for source in sources if source.manifest
    }
    if (
        schema is None
        and format != "tfrecord"
        and spec.text_unit == "line"
        and splits
        and all(each.stored for each in splits)
    ):
        schema = merge_schemas([(path, manifest.schema) for path, manifest in manifests.values()])
        schema = schema.as_record(spec.record_type or schema.record)
    if not splits and schema is None:
        raise DataError(
            "it is empty, so it has no columns", "Check the path, or give a schema.", path=sources[0].file.path
        )
    reading = Reading(spec, reader, splits, schema, manifests=[manifest for _, manifest in manifests.values()])
    reading.files = [source.file for source in inputs.sources]
    if inputs.skipped:
        reading.notes.append(f"Skipped files that hold no rows: {listing(map(files.name, inputs.skipped), 4)}.")
    styles = {manifest.line_style for _, manifest in manifests.values()} or {
        each.detail if format == "text" else None for each in splits
    }
    if len(styles) == 1 and styles != {LineStyle()} and spec.text_unit == "line":
        (reading.line_style,) = styles
    return reading
