"""Gathers the facts of CSV sections, in their order."""

from collections.abc import Iterable, Iterator

from shardmill.formats.base import Section
from shardmill.formats.chunks import BadRow, Chunk
from shardmill.formats.csv import tiny
from shardmill.formats.csv.facts import CsvFacts, FileFacts


def is_part(section: Section) -> bool:
    return section.stop >= 0 and (section.start, section.stop) != (section.detail.data_start, section.file.size)


class CsvSurvey(tiny.Pool):
    is_exact = True
    _last: tuple[str, FileFacts] | None = None

    def begin(self, section: Section) -> FileFacts:
        """A column that an earlier part of the file has shown to be text needs no further look."""
        path, dialect, last = section.file.path, section.detail, self._last
        texts = last[1].texts() if last and last[0] == path else ()
        self._last = path, FileFacts.blank(dialect.syntax.delimiter, dialect.names, texts)
        return self._last[1]

    def follow(self, section: Section, facts: FileFacts, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Pass on a section's chunks of strings, and add them to the facts that `begin` gave."""
        for chunk in chunks:
            if not isinstance(chunk.data, BadRow):
                facts.add(chunk.data)
            yield chunk
        path = section.file.path
        self.facts.merged(CsvFacts(parts={path: facts}) if is_part(section) else CsvFacts.of_whole(path, facts))
