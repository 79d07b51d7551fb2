"""A look at an input's files, its splits and its first records."""

from typing import NamedTuple

import pyarrow as pa

from shardmill.formats.base import Section
from shardmill.formats.tfrecord.reader import TFRecordReader
from shardmill.job import local
from shardmill.job.progress import Progress
from shardmill.job.source import Source, open_input
from shardmill.job.spec import ReadSpec
from shardmill.schema.model import Schema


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


def split_names(source: Source) -> list[str]:
    """Those that are read, in the order in which their job named them."""
    read = set(map(split_name, source.sections))
    return list({name: None for manifest in source.manifests for name in manifest.splits if name in read})


def listed_files(source: Source) -> list[FileSummary]:
    last_parts = {section.file.path: section for section in source.sections}
    return [
        FileSummary(
            path, section.file.size, section.stored.end.records if section.stored else None, split_name(section)
        )
        for path, section in last_parts.items()
    ]


def inspect(spec: ReadSpec, count: int) -> Inspection:
    """Reads only the start of TFRecord files, however large they are."""
    source = open_input(spec)
    is_sampled = source.schema is None and not all(section.stored for section in source.sections)
    if isinstance(source.reader, TFRecordReader):
        is_sampled &= spec.record_type != "bytes"
        schema = source.settle(source.reader.glimpse(source.sections) if is_sampled else None)
    else:
        schema = local.settle(source, Progress())
        is_sampled = False
    head, rows = [], 0
    for batch in source.batches.tables(source.sections, schema, None) if count else ():
        head.append(batch.slice(0, count - rows))
        if (rows := rows + batch.num_rows) >= count or is_sampled:  # later records might not fit a sample's types
            break
    table = pa.Table.from_batches(head, schema.to_arrow())
    return Inspection(schema, is_sampled, listed_files(source), split_names(source), table)
