"""`inspect` and `verify`, which look at an input's files and records without converting them."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from shardmill.cells.json_text import to_json
from shardmill.dataset.inputs import InputFile, discover, split_names
from shardmill.dataset.manifest import Recipe
from shardmill.dataset.ownership import file_checksum
from shardmill.errors import DataError, ShardmillError
from shardmill.formats.base import Advance, Section, batch_bytes
from shardmill.formats.chunks import BadRow
from shardmill.formats.tfrecord.framing import blocks
from shardmill.job import Progress, local
from shardmill.job.inheriting import Origin
from shardmill.job.source import Source, open_source, stored_schema
from shardmill.job.spec import ReadSpec
from shardmill.job.stages import Work
from shardmill.schema.model import Schema
from shardmill.storage import files

_SHOWN = 5


class FileSummary(NamedTuple):
    path: str
    bytes: int
    records: int | None  # known only from a manifest
    split: str | None


class Inspection(NamedTuple):
    schema: Schema
    is_sampled: bool  # the schema comes from the first records alone
    files: list[FileSummary]
    splits: list[str]
    head: pa.Table
    recipe: Recipe | None  # where the input is datasets of ours


def splits_read(source: Source) -> list[str]:
    """The splits that are read, in the order in which their job named them."""
    read = {section.split for section in source.sections}
    return [name for name in split_names(source.entries) if name in read]


def listed_files(source: Source) -> list[FileSummary]:
    """The files that are read."""
    paths = set(source.paths)
    return _summaries(entry for entry in source.entries if entry.file.path in paths)


def _summaries(entries: Iterable[InputFile]) -> list[FileSummary]:
    return [
        FileSummary(each.file.path, each.file.size, each.stored.end.records if each.stored else None, each.split)
        for each in entries
    ]


def inspect(spec: ReadSpec, count: int | None) -> Inspection:
    """Describe an input and read its first `count` records. Only the start of TFRecord files is read."""
    count = min((each for each in (count, spec.limit) if each is not None), default=_SHOWN)
    source = open_source(spec.with_values(limit=count) if spec.where or spec.limit is not None else spec)
    is_inferred = source.schema is None or (spec.where is not None and source.schema.extra_columns == "include")
    is_sampled = is_inferred and not all(section.stored for section in source.sections)
    if source.start:
        schema = local.settle(source)
        is_sampled &= not source.start.is_all
    elif source.format.has_records:
        is_sampled &= spec.record_type != "bytes"
        schema = source.settle(source.reader.glimpse(source.sections) if is_sampled else None)
    else:
        schema = local.settle(source)
        is_sampled = False
    head, rows = [], 0
    sections = source.sections
    if source.format.has_records and not source.start:  # a whole batch of a wide table is slow to decode
        sections = [replace(section, most_rows=count) for section in sections]
    for batch in source.batches.tables(sections, schema, None) if count else ():
        head.append(batch.slice(0, count - rows))
        if (rows := rows + batch.num_rows) >= count:
            break
        if is_sampled and not source.start:  # later records might not fit a sample's types
            break
    table = pa.Table.from_batches(head, schema.to_arrow())
    recipe = Origin(tuple(source.datasets)).recipe if source.datasets else None
    if source.start:  # the files and the splits are still the whole input's
        return Inspection(schema, is_sampled, _summaries(source.entries), split_names(source.entries), table, recipe)
    return Inspection(schema, is_sampled, listed_files(source), splits_read(source), table, recipe)


def as_json(array: pa.Array, declared: pa.DataType | None = None) -> list[str]:
    """Spell each value of a plain array as JSON. `declared` shows which are maps or json."""
    try:
        return [text or "null" for text in to_json(array, None, declared).to_pylist()]
    except DataError:  # a date that text cannot spell, or json that is not valid
        return [json.dumps(array.slice(row, 1).to_string(skip_new_lines=True)) for row in range(len(array))]


def schema_at(path: str) -> Schema:
    """The schema in a schema file, or that of some data."""
    if path.lower().endswith((".yaml", ".yml", ".json", ".pbtxt")):
        return stored_schema(path)
    return local.settle(open_source(ReadSpec.of(input=path)))


_MOST_FAULTS = 10_000  # for one file


class Verdict(NamedTuple):
    files: int
    records: int
    bytes: int
    unlisted: int  # files that no manifest vouches for
    faults: list[ShardmillError]


def verify(paths: list[str], manifest: str | None, workers: int | None, progress: Progress) -> Verdict:
    """Checks every checksum, and every file against its manifest. It goes on past each fault."""
    faults: list[ShardmillError] = []
    entries = discover(map(files.absolute, paths), None, manifest, on_fault=faults.append).entries
    size = sum(entry.file.size for entry in entries)
    results = local.in_threads(workers, progress)("verify", Work(_verify_file, entries, size))
    faults += [fault for _, found in results for fault in found]
    count = sum(count for count, _ in results)
    return Verdict(len(entries), count, size, sum(entry.stored is None for entry in entries), faults)


def _verify_file(entry: InputFile, advance: Advance) -> tuple[int, list[ShardmillError]]:
    """Count a file's intact records, and list its faults."""
    count, path = 0, entry.file.path
    faults: list[ShardmillError] = []
    try:
        if entry.manifest and entry.stored and not entry.manifest.has_records:
            if file_checksum(path) != entry.stored.end.crc32c:
                cause = "its checksum is not the manifest's, so it was altered"
                raise DataError(cause, "Write the dataset again.", path=path)
            return entry.stored.records, []
        for chunk in blocks(Section(entry.file, 0, -1, 0, stored=entry.stored), batch_bytes(1), salvages=True):
            if not isinstance(chunk.data, BadRow):
                count += chunk.rows
            elif len(faults) < _MOST_FAULTS:
                faults.append(chunk.data.error)
            else:
                raise DataError(f"it has over {_MOST_FAULTS:,} faults", "Restore it from its source.", path=path)
            advance(chunk.weight)
    except ShardmillError as error:
        faults.append(error)
    return count, faults
