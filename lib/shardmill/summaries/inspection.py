"""A look at an input's files, its splits and its first records."""

from typing import NamedTuple

import pyarrow as pa

from shardmill.dataset.inputs import split_names
from shardmill.dataset.manifest import Manifest
from shardmill.formats.base import Section
from shardmill.job import local
from shardmill.job.source import Source, open_source
from shardmill.job.spec import ReadSpec
from shardmill.schema.model import Schema
from shardmill.storage import files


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


def split_name(section: Section) -> str | None:
    return section.stored.split if section.stored else None


def splits_read(source: Source) -> list[str]:
    """The splits that are read, in the order in which their job named them."""
    read = set(map(split_name, source.sections))
    return [name for name in split_names(source.entries) if name in read]


def listed_files(source: Source) -> list[FileSummary]:
    last_sections = {section.file.path: section for section in source.sections}
    return [
        FileSummary(
            path, section.file.size, section.stored.end.records if section.stored else None, split_name(section)
        )
        for path, section in last_sections.items()
    ]


def inspect(spec: ReadSpec, count: int) -> Inspection:
    """Reads only the start of TFRecord files, however large they are."""
    source = open_source(spec)
    is_sampled = source.schema is None and not all(section.stored for section in source.sections)
    if source.format.has_records:
        is_sampled &= spec.record_type != "bytes"
        schema = source.settle(source.reader.glimpse(source.sections) if is_sampled else None)
    else:
        schema = local.settle(source)
        is_sampled = False
    head, rows = [], 0
    for batch in source.batches.tables(source.sections, schema, None) if count else ():
        head.append(batch.slice(0, count - rows))
        if (rows := rows + batch.num_rows) >= count or is_sampled:  # later records might not fit a sample's types
            break
    table = pa.Table.from_batches(head, schema.to_arrow())
    return Inspection(schema, is_sampled, listed_files(source), splits_read(source), table)


def schema_at(path: str) -> Schema:
    """The schema in a schema file, or that of some data."""
    if path.lower().endswith((".yaml", ".yml", ".json", ".pbtxt")):
        return Manifest.load(files.absolute(path)).schema if path.endswith("manifest.json") else Schema.load(path)
    return local.settle(open_source(ReadSpec.of(input=path)))
