"""Holds the files of a dataset of tables against its manifest. A reader of records does that as it goes."""

from collections.abc import Iterator
from itertools import groupby

from shardmill.dataset.ownership import file_checksum
from shardmill.errors import DataError
from shardmill.formats import Format
from shardmill.formats.base import Batches, Compact, Section
from shardmill.formats.chunks import Chunk
from shardmill.schema.model import Schema


def checked(batches: Batches, sections: list[Section], format: Format) -> Batches:
    """The same batches, but the task that reads the end of a listed file also compares its checksum."""
    last_starts = {} if format.has_records else {each.file.path: each.start for each in sections if each.stored}
    if sections and sections[-1].most_rows is not None:  # that file's end is not read
        last_starts.pop(sections[-1].file.path, None)
    return _Checked(batches, last_starts) if last_starts else batches


class _Checked(Batches):
    def __init__(self, batches: Batches, last_starts: dict[str, int]) -> None:
        self._batches, self._last_starts = batches, last_starts
        self.can_reread, self.derives = batches.can_reread, batches.derives

    def compactly(self, forms: Compact) -> Batches:
        return _Checked(self._batches.compactly(forms), self._last_starts)

    def read(self, sections: list[Section], schema: Schema) -> Iterator[Chunk]:
        for path, group in groupby(sections, lambda section: section.file.path):
            yield from self._batches.read(own := list(group), schema)
            # Afterwards, so that a sample or a look at the first rows does not read the whole file.
            stored = own[-1].stored if own[-1].start == self._last_starts.get(path) else None
            if stored and file_checksum(path) != stored.end.crc32c:
                raise DataError(
                    "its checksum is not the manifest's, so it was altered",
                    "Restore it. If the change is meant, delete the manifest to read it as any other file.",
                    path=path,
                )
