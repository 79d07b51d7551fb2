"""Reads and writes Parquet files. A section is a range of row groups."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from shardmill.arrays.plain import to_plain
from shardmill.arrays.refusals import checked
from shardmill.arrays.text import first_not_utf8
from shardmill.errors import DataError, in_column
from shardmill.formats import base, sifting
from shardmill.formats.base import Advance, Reader, Section, TableFile, Wanted, Writer
from shardmill.formats.base import Batches as Batches
from shardmill.formats.base import Compact as Compact
from shardmill.formats.chunks import Chunk
from shardmill.formats.parquet.batches import batches_of, miscounted, open_parquet, worth_keeping
from shardmill.formats.typed import Categories, merged_columns
from shardmill.schema import types
from shardmill.schema.binding import needs_types
from shardmill.schema.model import Schema
from shardmill.storage.files import File

_SPARKS_KEY = b"org.apache.spark.sql.parquet.row.metadata"
_MOST_NANOSECOND_MS = 2**63 // 10**6


@dataclass(frozen=True, eq=False)
class Footer:
    schema: pa.Schema
    int96: tuple[str, ...]  # the columns that hold Spark's and Impala's old timestamps
    is_sparks: bool = False  # if so, those are instants in microseconds

    def __reduce__(self) -> tuple[Any, ...]:
        return _footer, (self._serialized, self.int96, self.is_sparks)

    @cached_property
    def _serialized(self) -> bytes:
        return bytes(self.schema.serialize())

    @cached_property
    def texts(self) -> set[str]:
        return {name for name in self.schema.names if _holds_text(self.schema, name)}


def _holds_text(schema: pa.Schema, column: str) -> bool:
    return (index := schema.get_field_index(column)) >= 0 and "string" in str(schema.field(index).type)


@dataclass
class ParquetFacts:
    categories: Categories = field(default_factory=Categories)
    far_timestamps: bool = False  # some INT96 value is beyond what nanoseconds can count

    def merged(self, other: "ParquetFacts") -> "ParquetFacts":
        return ParquetFacts(self.categories.merged(other.categories), self.far_timestamps or other.far_timestamps)


@lru_cache(maxsize=16)
def _footer(schema: bytes, int96: tuple[str, ...], is_sparks: bool) -> Footer:
    """Return one Footer for all files with the same columns, so that it is pickled and merged once."""
    return Footer(pa.ipc.read_schema(pa.py_buffer(schema)), int96, is_sparks)


def _is_far(milliseconds: pa.Array) -> bool:
    if pa.types.is_timestamp(milliseconds.type):
        counts = pc.abs(milliseconds.view(pa.int64()))
        return milliseconds.type.unit == "ms" and (pc.max(counts).as_py() or 0) >= _MOST_NANOSECOND_MS
    if isinstance(milliseconds.type, pa.StructType):
        return any(map(_is_far, milliseconds.flatten()))
    return hasattr(milliseconds, "values") and _is_far(milliseconds.values)


def _has_far_timestamps(section: Section) -> bool:
    """Arrow reads INT96 as nanoseconds, and lets a year such as 9999 wrap around."""
    if not section.detail.int96:
        return False
    with open_parquet(section.file, coerce_int96_timestamp_unit="ms", buffer_size=1 << 20) as handle:
        batches = batches_of(handle, section, list(section.detail.int96))
        return any(_is_far(column) for batch in batches for column in batch.columns)


def _with_checked_text(columns: list[str], chunk: Chunk) -> pa.RecordBatch:
    """Check that string columns hold UTF-8, since we could not read other bytes back as strings."""
    for name in columns:
        array = chunk.data.column(name)
        text = array.dictionary if isinstance(array, pa.DictionaryArray) else array
        is_usual = text.type == pa.string() and len(text) and not text.offset
        if not is_usual or first_not_utf8(text) >= 0:
            with in_column(name):
                checked(_validated, to_plain(array), pa.string(), "It is not UTF-8: declare it as binary.")
    return chunk.data


def _validated(array: pa.Array) -> pa.Array:
    pa.concat_arrays([array]).validate(full=True)  # a slice would be judged with all of its parent's values
    return array


def _in_microseconds(type_: pa.DataType) -> pa.DataType:
    return pa.timestamp("us", type_.tz) if pa.types.is_timestamp(type_) else type_


def _as_instants(type_: pa.DataType) -> pa.DataType:
    return types.map_scalars(type_, lambda own: pa.timestamp("us", "UTC") if own == pa.timestamp("ns") else own)


def _has_zone(type_: pa.DataType) -> bool:
    children = (type_.field(index).type for index in range(type_.num_fields))
    return bool(getattr(type_, "tz", None)) or any(map(_has_zone, children))


def _instants(footer: Footer, schema: Schema) -> dict[str, pa.DataType]:
    """Spark's INT96 columns that a schema reads with a zone, and their types."""
    features = schema.features.items() if footer.is_sparks else ()
    zoned = {column for name, each in features if _has_zone(each.value_type) for column in each.column_names(name)}
    return {name: _as_instants(footer.schema.field(name).type) for name in footer.int96 if name in zoned}


def _with_zones(batch: pa.RecordBatch, section: Section, instants: dict[str, pa.DataType]) -> pa.RecordBatch:
    """INT96 names no time zone, but it is UTC if Spark wrote it or a table's schema says so."""
    declared = section.declared.schema.features if section.declared else {}
    for name in section.detail.int96:
        type_ = declared[name].value_type if name in declared else instants.get(name)
        if type_ is not None and (index := batch.schema.get_field_index(name)) >= 0:
            batch = batch.set_column(index, name, batch.column(index).cast(type_))
    return batch


class ParquetReader(Reader):
    def sections(self, file: File) -> list[Section]:
        with open_parquet(file) as handle:
            metadata, paths = handle.metadata, handle.reader.column_paths
            schema = handle.schema_arrow.remove_metadata()
            Schema.refuse_repeats(schema.names)
            int96 = {
                path[0]: None
                for index, path in enumerate(paths)
                if handle.schema.column(index).physical_type == "INT96"
            }
        is_sparks = bool(int96) and _SPARKS_KEY in (metadata.metadata or {})
        footer = _footer(schema.serialize().to_pybytes(), tuple(int96), is_sparks)
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        if (rows := sum(group.num_rows for group in groups)) < metadata.num_rows:  # some writers leave the total at 0
            raise miscounted("its row groups hold", rows, metadata.num_rows, file)
        sections = [
            Section(file, index, index + 1, max(group.total_byte_size, group.num_rows), group.num_rows, footer)
            for index, group in enumerate(groups)
        ]
        return sections or [Section(file, 0, 0, 0, 0, footer)]

    def needs_survey(self, sections: list[Section], schema: Schema | None) -> bool:
        footers = {section.detail for section in sections if not section.declared}
        return needs_types(schema) and any(footer.int96 or Categories.columns(footer.schema) for footer in footers)

    def survey(self, section: Section, advance: Advance) -> tuple[int, Any]:
        if section.declared:
            advance(section.weight)
            return section.rows or 0, ParquetFacts()
        facts = ParquetFacts(far_timestamps=_has_far_timestamps(section))
        if columns := Categories.columns(section.detail.schema):
            with open_parquet(section.file, buffer_size=1 << 20) as handle:
                for batch in batches_of(handle, section, columns):
                    facts.categories.add(batch)
        advance(section.weight)
        return section.rows or 0, facts

    def found(self, sections: list[Section], facts: Any, wanted: Wanted) -> Schema:
        def typed(footer: Footer, field: pa.Field) -> pa.Field:
            known = self.known.schema.features.get(field.name) if self.known else None
            if footer.is_sparks and field.name in footer.int96 and (known is None or _has_zone(known.value_type)):
                return field.with_type(_as_instants(field.type))
            is_far = facts and facts.far_timestamps and field.name in footer.int96
            return field.with_type(types.map_scalars(field.type, _in_microseconds)) if is_far else field

        # A table's own schema stands for its files', which may be older, and which lack its partition columns.
        tables = {each: Footer(each.schema.to_arrow(), ()) for each in {own.declared for own in sections} if each}
        sections = [replace(each, detail=tables[each.declared]) if each.declared else each for each in sections]
        schema = merged_columns(sections, lambda footer: [typed(footer, field) for field in footer.schema], wanted)
        return facts.categories.applied(schema) if facts else schema

    def read(self, sections: list[Section], schema: Schema) -> Iterator[Chunk]:
        wanted = list(schema.sources())
        declared = cache(schema.to_arrow)  # slow where it is wide, and needed only for text
        instants = cache(partial(_instants, schema=schema))
        for section in base.coalesced(sections):
            present = set(section.detail.schema.names)
            columns = [name for name in wanted if name in present]
            texts = [name for name in columns if name in section.detail.texts and _holds_text(declared(), name)]
            unit = "us" if section.declared or _has_far_timestamps(section) else "ns"
            buffering = max(1 << 12, min(1 << 20, (32 << 20) // max(len(columns), 1)))
            groups = range(section.start, section.stop)
            choose = partial(worth_keeping, section.detail.schema, self.compact.dictionaries & present, groups)
            with open_parquet(section.file, choose, coerce_int96_timestamp_unit=unit, buffer_size=buffering) as handle:
                first = sum(handle.metadata.row_group(index).num_rows for index in range(section.start))
                end = None if section.most_rows is None else first + section.most_rows
                for batch in batches_of(handle, section, columns or section.detail.schema.names[:1]):
                    batch = batch if end is None else batch[: end - first]
                    batch = _with_zones(batch, section, instants(section.detail))
                    rows, batch = batch.num_rows, base.with_columns(batch, wanted)
                    chunk = Chunk(
                        batch, section.weight * rows // (section.rows or 1), section.file.path, base.rows_from(first)
                    )
                    yield from sifting.sifted(chunk, partial(_with_checked_text, texts), sifts=self.sifts)
                    if (first := first + rows) == end:
                        break


_ROW_GROUP_BYTES = 64 << 20


class ParquetWriter(Writer):
    def open(self, sink: Any) -> TableFile:
        return _RowGroups(sink, self.codec.arrow_schema)


class _RowGroups:
    """One Parquet file, which gathers batches into row groups."""

    def __init__(self, sink: Any, schema: pa.Schema) -> None:
        with _refusals():
            self._writer = parquet.ParquetWriter(sink, schema, write_page_checksum=True)
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = 0

    def write(self, batch: pa.RecordBatch) -> None:
        self._held.append(batch)
        self._held_bytes += batch.get_total_buffer_size()
        if self._held_bytes >= _ROW_GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._held:
            with _refusals():
                self._writer.write_table(pa.Table.from_batches(self._held))
        self._held, self._held_bytes = [], 0

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def __del__(self) -> None:
        with suppress(Exception):  # after a failure, pyarrow's own try at a footer would print its error
            self._writer.is_open = False
            self._writer.writer.close()


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        remedy = "Leave that column out, or write JSON Lines."
        raise DataError(f"Parquet cannot hold this table: {error}", remedy) from error
