"""What the formats whose files state their own types share."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any

import pyarrow as pa

from shardmill.arrays.plain import to_plain
from shardmill.cells.spelling import to_text
from shardmill.errors import DataError
from shardmill.formats import base
from shardmill.formats.base import Advance, Reader, Section, Wanted
from shardmill.formats.chunks import Chunk, located
from shardmill.schema import types
from shardmill.schema.binding import needs_types
from shardmill.schema.merging import merge_fields
from shardmill.schema.model import Schema
from shardmill.storage import files

Parts = Iterator[tuple[str, pa.RecordBatch]]
_MOST_UNORDERED = 1024


def _texts(values: pa.Array) -> Iterator[str]:
    for value in to_text(to_plain(values)).drop_null():
        with suppress(UnicodeDecodeError):  # it is refused later, where a row that has it can be named
            yield value.as_py()


@dataclass
class Categories:
    """Each dictionary column's values as text, or None for too many. The schema keeps them for the way back."""

    values: dict[str, dict[str, None] | None] = field(default_factory=dict)
    ordered: set[str] = field(default_factory=set)

    @staticmethod
    def columns(schema: pa.Schema) -> list[str]:
        def is_listable(type_: pa.DataType) -> bool:
            return types.is_text(type_) or pa.types.is_integer(type_) or pa.types.is_floating(type_)

        dictionaries = (field for field in schema if pa.types.is_dictionary(field.type))
        return [field.name for field in dictionaries if is_listable(types.plain(field.type))]

    def add(self, batch: pa.RecordBatch) -> None:
        for name in self.columns(batch.schema):
            column = batch.column(name)
            if column.type.ordered:
                self.ordered.add(name)
            is_short = name in self.ordered or len(column.dictionary) <= _MOST_UNORDERED
            self._extend(name, dict.fromkeys(_texts(column.dictionary)) if is_short else None)

    def _extend(self, name: str, more: dict[str, None] | None) -> None:
        known = self.values.get(name, {})
        both = None if known is None or more is None else known | more
        self.values[name] = both if both is None or name in self.ordered or len(both) <= _MOST_UNORDERED else None

    def merged(self, other: "Categories") -> "Categories":
        both = Categories(dict(self.values), self.ordered | other.ordered)
        for name, values in other.values.items():
            both._extend(name, values)
        return both

    def applied(self, schema: Schema) -> Schema:
        features = dict(schema.features)
        for name, values in self.values.items():
            if values and pa.types.is_dictionary(features[name].value_type):
                features[name] = features[name].changed(categories=list(values))
        return Schema.of(features, record=schema.record)


def slices(table: pa.Table | pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Batches of a useful size, however the table is chunked."""
    target = base.batch_bytes(table.num_columns)
    is_small = table.get_total_buffer_size() <= target  # which is far quicker to ask than its exact size
    step = max(1, table.num_rows if is_small else target * table.num_rows // max(size_of(table), 1))
    for start in range(0, table.num_rows, step):
        part = table.slice(start, step)
        batches = [part] if isinstance(part, pa.RecordBatch) else part.to_batches()
        # Joined, the chunks could overflow a narrow index or run end.
        if len(batches) > 1 and not re.search("dictionary<|run_end_encoded<", str(part.schema.types)):
            batches = part.combine_chunks().to_batches()
        yield from batches


def size_of(table: pa.Table) -> int:
    try:
        return int(table.nbytes)
    except pa.ArrowTypeError:  # which does not count views
        return int(table.get_total_buffer_size())


def merged_columns(sections: list[Section], columns_of: Callable[[Any], Iterable[pa.Field]], wanted: Wanted) -> Schema:
    """Merge all the files' columns, which `columns_of` finds in a section's detail. Unwanted ones are typed null."""
    tables: dict[int, tuple[str, list[pa.Field]]] = {}
    for section in sections:
        if id(section.detail) not in tables:
            own = [each if wanted(each.name) else pa.field(each.name, pa.null()) for each in columns_of(section.detail)]
            tables[id(section.detail)] = section.file.path, own
    return Schema.from_arrow(pa.schema(merge_fields(tables.values())))


@lru_cache(maxsize=16)
def _shared(columns: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(columns))


@contextmanager
def opened(file: files.File, title: str) -> Iterator[pa.NativeFile]:
    """Open a file, and report Arrow's complaints about it as damage. `title` names its format."""
    with located(file.path), files.reporting(file.path, "read"), files.open_read(file.path) as handle:
        try:
            yield handle
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise DataError(f"it is not readable {title}: {error}", "Restore it from its source.") from error


class TypedReader(Reader):
    """A file that is a row of numbered parts, such as batches or stripes. A section is a range of those."""

    title: str  # the format's name in messages

    @abstractmethod
    def outline(self, handle: pa.NativeFile) -> tuple[pa.Schema, int | None]:
        """The file's columns and its count of parts, which is None if it can only be read from the start."""

    @abstractmethod
    def parts(self, handle: pa.NativeFile, section: Section, columns: list[str]) -> Parts:
        """The section's parts, with at least these columns. Each comes with its name, such as "stripe 3"."""

    def sections(self, file: files.File) -> list[Section]:
        with opened(file, self.title) as handle:
            columns, count = self.outline(handle)
            Schema.refuse_repeats(columns.names)
        columns = _shared(columns.remove_metadata().serialize().to_pybytes())  # so it is pickled and merged once
        if not count:
            return [Section(file, 0, -1 if count is None else 0, file.size, detail=columns)]
        cuts = [*range(0, count, max(1, self.section_bytes * count // file.size)), count]
        return [Section(file, a, b, file.size * (b - a) // count, detail=columns) for a, b in pairwise(cuts)]

    def _chunks(self, section: Section, wanted: list[str]) -> Iterator[Chunk]:
        return base.cut_short(self._all_chunks(section, wanted), section)

    def _all_chunks(self, section: Section, wanted: list[str]) -> Iterator[Chunk]:
        left, present = section.weight, set(section.detail.names)
        with opened(section.file, self.title) as handle:
            for name, part in self.parts(handle, section, [column for column in wanted if column in present]):
                part, first = base.with_columns(part, wanted), 0
                part.validate(full=True)  # the kernels trust a batch's offsets and indices
                for batch in slices(part):
                    weight = min(left, part.get_total_buffer_size() * batch.num_rows // part.num_rows)
                    yield Chunk(batch, weight, section.file.path, base.rows_from(first, f" of {name}"))
                    first, left = first + batch.num_rows, left - weight

    def needs_survey(self, sections: list[Section], schema: Schema | None) -> bool:
        distinct = {id(section.detail): section.detail for section in sections}
        return needs_types(schema) and any(map(Categories.columns, distinct.values()))

    def survey(self, section: Section, advance: Advance) -> tuple[int, Any]:
        rows, categories = 0, Categories()
        for chunk in self._chunks(section, Categories.columns(section.detail)):
            categories.add(chunk.data)
            rows += chunk.rows
        advance(section.weight)
        return rows, categories

    def found(self, sections: list[Section], facts: Any, wanted: Wanted) -> Schema:
        schema = merged_columns(sections, list, wanted)
        return facts.applied(schema) if facts else schema

    def read(self, sections: list[Section], schema: Schema) -> Iterator[Chunk]:
        for section in base.coalesced(sections):
            yield from self._chunks(section, list(schema.sources()))
