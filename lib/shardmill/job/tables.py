"""A settled input, cut into tasks that an engine reads as tables."""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from shardmill.formats.base import Batches, Split
from shardmill.job.reading import Reading, grouped
from shardmill.schema.model import Schema


class ReadTask(NamedTuple):
    splits: list[Split]
    first_row: int


class Tables(NamedTuple):
    """What all the tasks share."""

    batches: Batches
    schema: Schema
    columns: list[str] | None

    def read(self, task: ReadTask) -> Iterator[pa.RecordBatch]:
        return self.batches.tables(task.splits, self.schema, self.columns, task.first_row)


def joined(neighbours: list[ReadTask]) -> ReadTask:
    """As one, they prepare the schema once."""
    return ReadTask([split for task in neighbours for split in task.splits], neighbours[0].first_row)


def read_tasks(source: Reading) -> list[ReadTask]:
    tasks, row = [], 0
    for splits in grouped(source.splits):
        tasks.append(ReadTask(splits, row))
        row += sum(split.rows or 0 for split in splits)
    return tasks
