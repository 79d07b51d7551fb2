"""Some rows on their way through a task, with where they came from and the bad rows that lay among them."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.arrays import Ints
from shardmill.codec import records
from shardmill.codec.records import Block
from shardmill.errors import DataError, ShardmillError


class BadRow(NamedTuple):
    """A row that is set aside, with the error that it caused."""

    error: DataError
    content: bytes | pa.RecordBatch | None  # as the input has it
    rows: int = 1  # damage can cost several


class Chunk(NamedTuple):
    data: Any  # a batch, a block of records, or a BadRow
    weight: int
    path: str | None
    place: Callable[[int], str]  # of a row in the file
    original: Callable[[int], bytes] | None = None  # a row as the file has it
    first_row: int = 0  # among all the input's rows, once a task has numbered them
    paths: Sequence[str] = ()  # each row's file, where they come from several
    aside: Sequence[tuple[int, BadRow]] = ()  # rows taken out of the data, each with how many of the data's precede it

    def located(self) -> Any:
        return located(self.path, self.place, self.paths)

    @property
    def length(self) -> int:
        """The rows that the data stands for."""
        return self.data.rows if isinstance(self.data, Block | BadRow) else len(self.data)

    @property
    def rows(self) -> int:
        """The input's rows, those set aside too."""
        return self.length + len(self.aside)

    @property
    def bad_rows(self) -> list[BadRow]:
        return [self.data] if isinstance(self.data, BadRow) else [bad for _, bad in self.aside]

    def numbers(self) -> Ints:
        """The number of each of the data's rows. A bad row keeps its own, since the survey has counted it."""
        own = np.arange(self.length)
        skipped = np.searchsorted([before for before, _ in self.aside], own, "right") if self.aside else 0
        return own + skipped + self.first_row

    def rows_at(self, numbers: Ints) -> Ints:
        """The indices in the data of the rows that have these numbers."""
        return np.searchsorted(self.numbers(), numbers) if self.aside else numbers - self.first_row

    def part(self, start: int, stop: int) -> "Chunk":
        data, rows, place, original = self.data, self.length, self.place, self.original
        if isinstance(data, Block):
            skipped = records.whole_records(data.data, start).data.size
            data = records.whole_records(data.data.slice(skipped), stop - start)
        else:
            data = data[start:stop]
        first, last = (bisect_left(self.aside, row, key=itemgetter(0)) for row in (start, stop + (stop == rows)))
        return Chunk(
            data,
            self.weight * stop // rows - self.weight * start // rows,
            self.paths[start] if self.paths else self.path,
            lambda row: place(start + row),
            original and (lambda row: original(start + row)),
            self.first_row + start + first,
            self.paths[start:stop],
            [(before - start, bad) for before, bad in self.aside[first:last]],
        )

    def first(self, count: int) -> Iterator["Chunk"]:
        """Fewer than all of the input's rows, from the start."""
        if not (good := int(np.searchsorted(self.numbers(), self.first_row + count))):
            return self._replace(aside=self.aside[:count]).all_bad({})
        return iter([self.part(0, good)._replace(aside=self.aside[: count - good])])

    def without(self, bad: Mapping[int, BadRow]) -> "Chunk | None":
        """Set some of the data's rows aside, or return None if it can only be sliced."""
        place, original, kept = self.place, self.original, np.delete(np.arange(self.length), list(bad))
        try:
            data = self.data.take(arrays.from_numbers(kept) if isinstance(self.data, pa.RecordBatch) else kept)
        except NotImplementedError:
            return None
        aside = sorted([*self.aside, *bad.items()], key=itemgetter(0))
        befores = np.searchsorted(kept, [before for before, _ in aside]).tolist()
        return self._replace(
            data=data,
            place=lambda row: place(kept.item(row)),
            original=original and (lambda row: original(kept.item(row))),
            paths=[self.paths[row] for row in kept.tolist()] if self.paths else (),
            aside=list(zip(befores, (each for _, each in aside), strict=True)),
        )

    def all_bad(self, bad: Mapping[int, BadRow]) -> Iterator["Chunk"]:
        """A chunk for each row, where none of the data's is left."""
        for index, (_, each) in enumerate(sorted([*self.aside, *bad.items()], key=itemgetter(0))):
            yield Chunk(each, self.weight * (index == 0), self.path, self.place, first_row=self.first_row + index)


@contextmanager
def located(path: str | None, place: Callable[[int], str] | None = None, paths: Sequence[str] = ()) -> Iterator[None]:
    """Say where in a file an error is."""
    try:
        yield
    except ShardmillError as error:
        if error.path is None:
            error.path = paths[error.row] if paths and error.row is not None else path
            if error.row is not None and place is not None:
                error.place, error.row = error.place or place(error.row), None
        raise
