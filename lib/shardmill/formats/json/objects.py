"""Lines of JSON parsed as objects, and the survey of those."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from shardmill.arrays import Ints
from shardmill.arrays.text import split_lines
from shardmill.cells.json_facts import JsonFacts
from shardmill.cells.json_finding import FactFinder
from shardmill.cells.json_values import Documents
from shardmill.formats.chunks import Chunk, located
from shardmill.formats.line_rows import Lines
from shardmill.schema.model import MOST_COLUMNS, Schema


@dataclass(frozen=True)
class Objects:
    lines: Lines
    documents: Documents
    nodes: Ints

    @classmethod
    def of(cls, lines: Lines, *, is_checked: bool) -> "Objects":
        """`is_checked` finds now what a survey would refuse, so that every pass sets aside the same rows."""
        documents = Documents(split_lines(lines.data))
        documents.expect_objects(f"Make each {lines.unit} one JSON object.")
        nodes = documents.roots[documents.roots >= 0]
        if is_checked:
            FactFinder(documents, int).of_rows(nodes, {})
        return cls(lines, documents, nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    def take(self, rows: Ints | slice) -> "Objects":
        return replace(self, nodes=self.nodes[rows])

    __getitem__ = take


class _Place:
    """Names a line of a file, but counts the lines before it only if it is ever shown."""

    def __init__(self, path: str, lines: Lines, row: int = 0) -> None:
        self._path, self._lines, self._row = path, lines, row

    def __call__(self, row: int) -> "_Place":
        return _Place(self._path, self._bare, self._lines.as_read(row))

    @cached_property
    def _bare(self) -> Lines:
        return self._lines._replace(data=None, as_read=int)

    def __str__(self) -> str:
        return f"{self._path}, {self._lines.place(self._row)}"


class JsonSurvey:
    def __init__(self, guides: Mapping[str, pa.DataType], *, infers: bool) -> None:
        self._guides, self._infers, self.facts = guides, infers, JsonFacts()

    @property
    def is_exact(self) -> bool:
        return not any(each.may_hold_map for each in self.facts.members.values())

    def follow(self, path: str, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Pass on a file's chunks of objects, and add them to the facts."""
        for chunk in chunks:
            if isinstance(objects := chunk.data, Objects):
                with located(path, objects.lines.place):
                    finder = FactFinder(objects.documents, _Place(path, objects.lines))
                    more = finder.of_rows(objects.nodes, self._guides, infers=self._infers)
                    self.facts = self.facts.merged(more) if self.facts.objects else more
                    Schema.refuse_width(MOST_COLUMNS + bool(self.facts.pool))
            yield chunk
