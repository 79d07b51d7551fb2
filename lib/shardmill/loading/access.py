"""Finds any record by its number."""

import mmap
import tempfile
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.arrays import Ints
from shardmill.codec import records
from shardmill.codec.picks import Shelf
from shardmill.errors import DataError, StorageFailedError
from shardmill.formats.chunks import located
from shardmill.loading import fetching
from shardmill.loading.rows import Picked
from shardmill.loading.shards import Stretch, indexed
from shardmill.storage import files

_MOST_OFFSETS = 1 << 24  # beyond that, only every n-th record's is kept
# What is mapped costs page tables, and what is expanded takes the temporary folder's space.
_MOST_MAPPED_BYTES, _MOST_EXPANDED_BYTES, _MOST_MAPS = 64 << 30, 4 << 30, 8192


def is_mappable(stretch: Stretch) -> bool:
    return stretch.is_plain and "://" not in stretch.section.file.path


class RandomAccess:
    """Offsets are found when a stretch is first needed. No lock guards that, so a fork finds none held."""

    def __init__(self, stretches: list[Stretch], first_stretch: int = 0) -> None:
        self._stretches, self._first_stretch = stretches, first_stretch
        counts = np.array([each.records for each in stretches], np.int64)
        self._firsts = arrays.offsets_from(counts)
        self.records = int(self._firsts[-1])
        self._stride = self.records // _MOST_OFFSETS + 1
        self._slots = arrays.offsets_from(-(-counts // self._stride) + 1)  # each stretch's last holds its size
        self._is_known = np.zeros(len(stretches), bool)
        self._reached = np.zeros(len(stretches), np.int64)  # how many records of each can be found
        self._is_remote = np.array([each.is_plain and not is_mappable(each) for each in stretches], bool)
        self._most_bytes = _MOST_MAPPED_BYTES if all(each.is_plain for each in stretches) else _MOST_EXPANDED_BYTES
        self._shelf = Shelf(len(stretches))
        self._offsets = np.zeros(self._slots[-1], np.int64)

    def __reduce__(self) -> tuple[Any, ...]:
        return RandomAccess, (self._stretches, self._first_stretch)

    @cached_property
    def _neighbours(self) -> dict[str, list[int]]:
        """The stretches of each file."""
        paths = [each.section.file.path for each in self._stretches]
        return {path: list(own) for path, own in groupby(range(len(paths)), paths.__getitem__)}

    def pick(self, rows: Ints) -> Picked:
        stretches = np.searchsorted(self._firsts, rows, "right") - 1
        numbers = rows - self._firsts[stretches]
        steps, skips = np.divmod(numbers, self._stride) if self._stride > 1 else (numbers, 0)
        slots, is_remote = self._slots[stretches] + steps, self._is_remote[stretches]
        if not is_remote.any():
            picks = self._filled(stretches, numbers).picks(stretches, self._offsets[slots], skips)
        elif is_remote.all():
            picks = self._fetched(stretches, slots).picks(np.arange(len(rows)), 0, skips)
        else:
            places = [np.flatnonzero(is_remote), np.flatnonzero(~is_remote)]
            return Picked.joined([self.pick(rows[own]) for own in places], places)
        return Picked(picks, stretches + self._first_stretch, numbers)

    def _filled(self, stretches: Ints, numbers: Ints) -> Shelf:
        shelf = self._shelf
        if shelf.lacks(stretches).any() and (shelf.size > self._most_bytes or len(shelf) > _MOST_MAPS):
            shelf = self._shelf = Shelf(len(self._stretches))
        if (lacking := shelf.lacks(stretches) | (numbers >= self._reached[stretches])).any():
            lasts = dict(sorted(zip(stretches[lacking].tolist(), numbers[lacking].tolist(), strict=True)))
            by_file = groupby(lasts.items(), lambda pair: self._stretches[pair[0]].section.file.path)
            files.in_parallel(partial(self._shelve, shelf), [dict(own) for _, own in by_file])
        return shelf

    def _shelve(self, shelf: Shelf, lasts: dict[int, int]) -> None:
        """Put stretches of one file on the shelf, given the last record that is wanted of each."""
        first = self._stretches[min(lasts)]
        whole = _mapped(first.section.file) if first.is_plain else None
        self._use_index(list(lasts))
        for number, last in lasts.items():
            section = self._stretches[number].section
            if (data := shelf.get(number)) is None:
                data = _expanded(first) if whole is None else whole.slice(section.start, section.weight)
            # The first batch touches most stretches, and should not wait for all their records.
            self._learn(number, data, None if self._reached[number] else last + 1)
            shelf.put(number, data)

    def _fetched(self, stretches: Ints, slots: Ints) -> Shelf:
        def learn(number: int) -> None:
            self._use_index([number])
            if not self._is_known[number]:
                section = self._stretches[number].section
                self._learn(number, files.read_range(section.file.path, section.start, section.weight))

        def fetch(place: int) -> None:
            section, (start, stop) = (
                self._stretches[stretches[place]].section,
                self._offsets[slots[place] :][:2].tolist(),
            )
            shelf.put(place, files.read_range(section.file.path, section.start + start, stop - start))

        shelf = Shelf(len(slots))
        files.in_parallel(learn, np.unique(stretches[~self._is_known[stretches]]).tolist())
        files.in_parallel(fetch, range(len(slots)))
        return shelf

    def _use_index(self, numbers: list[int]) -> None:
        first = self._stretches[numbers[0]]
        if self._is_known[numbers].all() or not first.is_plain or (offsets := indexed(first.section.file)) is None:
            return
        for number in self._neighbours[first.section.file.path]:
            stretch = self._stretches[number]
            self._keep(number, offsets[stretch.first : stretch.first + stretch.records + 1] - stretch.section.start)

    def _learn(self, number: int, data: pa.Buffer, most: int | None = None) -> None:
        stretch = self._stretches[number]
        if self._is_known[number]:
            return
        wanted = most if most is not None and most < stretch.records else stretch.records + 1  # one more is a fault
        with located(stretch.section.file.path, lambda row: f"record {stretch.first + row + 1}"):
            offsets = records.offsets(records.Block(data, wanted))
        if len(offsets) - 1 == wanted < stretch.records:
            kept = offsets[: -1 : self._stride]
            self._offsets[self._slots[number] :][: len(kept)] = kept
            self._reached[number] = max(wanted, self._reached[number])
        else:
            self._keep(number, offsets)

    def _keep(self, number: int, offsets: Ints) -> None:
        stretch, own = self._stretches[number], self._offsets[self._slots[number] : self._slots[number + 1]]
        is_whole = len(offsets) == stretch.records + 1 and offsets[0] == 0
        if not is_whole or (stretch.is_plain and offsets[-1] != stretch.section.weight):
            cause = "its records are not where its manifest or its index says"
            raise DataError(cause, "Restore the file, or write the dataset again.", path=stretch.section.file.path)
        own[:-1], own[-1] = offsets[: -1 : self._stride], offsets[-1]
        self._reached[number], self._is_known[number] = stretch.records, True


def _mapped(file: files.File) -> pa.Buffer:
    with files.reporting(file.path, "read"), pa.memory_map(file.path) as source:  # the buffer keeps no handle open
        whole = source.read_buffer()
    if files.described(file.path) != file:
        raise StorageFailedError("it has changed since it was listed", "Open the dataset again.", path=file.path)
    return whole


def _expanded(stretch: Stretch) -> pa.Buffer:
    """A compressed file has no place to start but its beginning, so it is expanded into a file without a name."""
    with files.reporting(tempfile.gettempdir(), "write"), tempfile.TemporaryFile() as copy:
        copy.writelines(chunk.data.data for chunk in fetching.read(stretch.section, stretch.signature, 1 << 20, None))
        copy.flush()
        return pa.py_buffer(mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ))
