"""What every format's reader and writer offer to a job."""

import pickle
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, Protocol, Self

import pyarrow as pa

from shardmill import arrays
from shardmill.codec import Codec
from shardmill.codec.records import Block
from shardmill.errors import DataError, SchemaError
from shardmill.formats.chunks import BadRow, Chunk
from shardmill.options.reading import ParseOptions
from shardmill.schema.binding import Binding, bind
from shardmill.schema.dialect import CsvDialect
from shardmill.schema.model import Schema
from shardmill.storage.files import File


class SharedSchema:
    """A dataset's schema, pickled once for its thousands of tasks. In a process they share it, and so a decoder."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    @cached_property
    def _packed(self) -> bytes:
        return zlib.compress(pickle.dumps(self.schema), 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (self._packed,)


@lru_cache(maxsize=16)
def _unpacked(packed: bytes) -> SharedSchema:
    return SharedSchema(pickle.loads(zlib.decompress(packed)))


Wanted = Callable[[str], bool]  # whether a column needs its true type
Advance = Callable[[int], None]  # reports progress, in the weight of sections


class Known(NamedTuple):
    """What a dataset says about the columns of an input that is to join it, or to be like it."""

    schema: Schema  # its features as they were read, less those that a user declared
    undecided: Mapping[str, Any]  # what `Reader.undecided` gave when it was last written


class ReadSettings(NamedTuple):
    options: ParseOptions
    section_bytes: int  # about how much of a file one section should hold
    most_bad_rows: int | None = None  # None where a bad row is an error


@dataclass(frozen=True)
class LineStyle:
    """What a text file has besides its lines."""

    bom: bool = False
    crlf: bool = False
    final_newline: bool = True
    cr: bool = False  # its lines end with CR alone
    dialect: CsvDialect | None = None
    named_for: str | None = None  # the delimiter that the names of the dialect's files suggest

    def to_dict(self) -> dict[str, Any]:
        content = vars(self) | {"dialect": self.dialect and self.dialect.settings()}
        return {key: value for key, value in content.items() if value is not None}

    @property
    def newline(self) -> str:
        return "\r" if self.cr else "\r\n" if self.crlf else "\n"


class Mark(NamedTuple):
    """A place in a shard at which a record starts, with the count and the checksum of all before it."""

    offset: int
    records: int
    crc32c: int


@dataclass(frozen=True)
class Stored:
    """What a manifest says about a file, or about a part of one."""

    shared: SharedSchema
    end: Mark
    start: Mark = Mark(0, 0, 0)  # noqa: RUF009
    marks: tuple[Mark, ...] = ()
    has_checksums: bool = True  # unlike a file that only a loader has counted
    quotes_json: bool = False  # JSON Lines from an early release, which wrote json values as strings

    @property
    def schema(self) -> Schema:
        return self.shared.schema

    @property
    def records(self) -> int:
        return self.end.records - self.start.records


@dataclass(slots=True, unsafe_hash=True)  # never changed, but a frozen one takes three times as long to make
class Section:
    """A part of a file that can be read by itself. Its format gives `start` and `stop` their meaning."""

    file: File
    start: int
    stop: int
    weight: int  # about its bytes
    rows: int | None = None
    detail: Any = None  # the same for all of a file's sections
    stored: Stored | None = None
    folders: tuple[tuple[str, str | None], ...] = ()  # what the `column=value` folders above it say
    split: str | None = None  # train, test or the like
    declared: SharedSchema | None = None  # the types that another tool keeps beside the file
    most_rows: int | None = None  # after which reading stops
    survey: Any = None  # from `Reader.open_survey`, if it is to hear of the rows as they are read


Surveying = Callable[[list[Section], Advance], tuple[list[int], Any]]  # each one's count of rows, and their facts


class Facts(Protocol):
    """What a survey has found. Facts merge in the order of the input."""

    def merged(self, other: Self) -> Self: ...


class Survey(Protocol):
    """Gathers the facts of the sections that carry it, while they are read."""

    @property
    def facts(self) -> Facts: ...

    @property
    def is_exact(self) -> bool:
        """Whether a pass of its own, which cuts the rows into other batches, would find the same."""


def merged_facts(first: Facts | None, second: Facts | None) -> Facts | None:
    return first if second is None else second if first is None else first.merged(second)


class Compact(NamedTuple):
    """The columns that a caller takes in other forms than the schema's."""

    dictionaries: frozenset[str] = frozenset()
    sparse: frozenset[str] = frozenset()  # run-end encoded


class Batches(ABC):
    """Reads sections under a settled schema. Instances are pickled to workers."""

    can_reread = True
    derives = True  # whether its batches still lack a schema's derived columns and casts

    @abstractmethod
    def read(self, sections: list[Section], schema: Schema) -> Iterator[Chunk]:
        """Batches with each of the schema's source columns."""

    def compactly(self, forms: Compact) -> "Batches":
        """A reader that may give some columns in other forms, where its files make that cheaper."""
        return self

    def passes_through(self, sections: list[Section], schema: Schema) -> bool:
        """Whether it has records that, just as they are, mean the same under the job's schema."""
        return False

    def read_blocks(self, sections: list[Section], schema: Schema) -> Iterator[Chunk]:
        """Read the records of sections that pass through, checked but not decoded."""
        raise NotImplementedError

    def tables(
        self, sections: list[Section], schema: Schema, columns: list[str] | None, first_row: int = 0
    ) -> Iterator[pa.RecordBatch]:
        """The table that the schema gives back, or some of its columns."""
        codec = Codec(schema, columns)
        for chunk in self.read(sections, schema):
            with chunk.located():
                batch = codec.conform(chunk.data, first_row)
            yield batch
            first_row += batch.num_rows


class Reader(Batches):
    """A format's way in. It also cuts files into sections, and finds their schema."""

    reads_as_written = True  # whether its rows are those that the format's writer wrote, so that a manifest fits them

    known: Known | None = None  # a job sets it before the survey
    named: Collection[str] | None = None  # the columns that the options name, where no others are read
    compact = Compact()

    def __init__(self, settings: ReadSettings) -> None:
        self.options, self.section_bytes, self.most_bad_rows = settings
        self.sifts = self.most_bad_rows is not None

    def compactly(self, forms: Compact) -> Batches:
        reader = copy(self)
        reader.compact = forms
        return reader

    def expect(self, schema: Schema | None, stored: Collection[str]) -> None:
        """Hear of the given schema, and of the paths that manifests list, before any file is cut into sections."""

    @abstractmethod
    def sections(self, file: File) -> list[Section]: ...

    def divided(self, section: Section) -> list[Section]:
        """A section of a file that a manifest lists, cut further where the manifest allows it."""
        return [section]

    def line_style(self, section: Section) -> LineStyle | None:
        """Return the line ends and byte-order mark that writing the text back needs."""
        return None

    def glimpse(self, sections: list[Section]) -> Any:
        """The facts of the first records alone, where the format holds records."""

    def keys_seen(self, sections: list[Section]) -> dict[tuple[str, bool], None]:
        """The keys that the manifests and the first records show, each with whether it is a feature list."""
        return {}

    def can_expand(self, section: Section) -> bool:
        """Whether it is a whole file that cannot be cut, although an expanded copy of it could."""
        return False

    def expanded(self, file: File, advance: Advance) -> Iterator[pa.Buffer]:
        raise NotImplementedError

    def of_copy(self, section: Section, copy: File) -> list[Section]:
        """Read a section's file from a copy of what `expanded` gave. Return the sections that take its place."""
        raise NotImplementedError

    def needs_scan(self, section: Section) -> bool:
        """Whether the section's true start depends on the bytes before it."""
        return False

    def scan(self, section: Section) -> Any:
        raise NotImplementedError

    def align(self, sections: list[Section], scans: list[Any]) -> list[Section]:
        """The sections at their true starts, given a scan for each that needs one."""
        return sections

    @abstractmethod
    def needs_survey(self, sections: list[Section], schema: Schema | None) -> bool: ...

    @abstractmethod
    def survey(self, section: Section, advance: Advance) -> tuple[int, Any]:
        """The section's count of rows, and its facts or None."""

    def surveyor(self, schema: Schema | None) -> Surveying:
        """Return what surveys a task's sections, and skips any work that the schema makes needless."""
        return partial(one_by_one, self.survey)

    def open_survey(self, schema: Schema | None) -> "Survey | None":
        """A survey that needs no pass of its own, if the format has one."""
        return None

    def own_formats(self, section: Section) -> object:
        """How the section spells values otherwise than the settled schema says, if it does."""
        return None

    def count(self, section: Section, advance: Advance) -> tuple[int, None]:
        """Count a section's rows without finding its types."""
        return self.survey(section, advance)[0], None

    @abstractmethod
    def found(self, sections: list[Section], facts: Any, wanted: Wanted) -> Schema:
        """The schema that the input gets by itself. Only wanted columns need their true types."""

    def inferred(self, sections: list[Section], facts: Any) -> Schema:
        """The schema where none is given. A column that has no one type does not matter unless it is read."""
        try:
            return self.found(sections, facts, lambda _: True)
        except (DataError, SchemaError):
            if self.named is None:
                raise
            return self.found(sections, facts, self.named.__contains__)

    def resolve(self, sections: list[Section], facts: Any, schema: Schema | None) -> Binding:
        """The job's schema: the given one, fitted to the input, or else the input's own."""
        if schema is None:
            found = self.inferred(sections, facts)
            record = self.options.record_type
            return Binding(found.as_record(record) if record else found, [])
        packed = {member.column for feature in schema.features.values() for member in feature.members}
        declared = schema.sources().keys() - packed
        ranged = any(".." in column for column in packed) or schema.extra_columns == "include"
        found = self.found(sections, facts, lambda column: column in packed or (ranged and column not in declared))
        return bind(schema, self.renamed(found, schema), (sections[0].file.path or None) if sections else None)

    def renamed(self, found: Schema, schema: Schema) -> Schema:
        """Return `found` with its columns spelt as the schema spells them."""
        return found

    def undecided(self, sections: list[Section], facts: Any) -> dict[str, Any]:
        """What a later append must know about inferred columns beyond their types, as JSON by column."""
        return dict(self.known.undecided) if self.known else {}

    def notes(self, sections: list[Section], facts: Any) -> list[str]:
        """Return notes on what was detected, for the summary."""
        return []


class TableFile(Protocol):
    def write(self, batch: pa.RecordBatch) -> None: ...

    def close(self) -> None: ...


class Writer:
    """A format's way out. Where the format `has_blocks`, its writer gives those; otherwise it opens whole files."""

    header = b""  # what stands before a file's first block
    unended = 0  # how many bytes to take off the end of a whole output
    takes_exceptions = False  # whether its batches keep the columns of exceptions to JSON habits
    sparse_columns: frozenset[str] = frozenset()  # that it takes run-end encoded

    def __init__(self, codec: Codec, path: str, style: LineStyle) -> None:
        """The codec has the output's schema, and the output's path may choose a variant of the format."""
        self.codec, self.path = codec, path

    def blocks(self, batch: pa.RecordBatch, size: int) -> Iterable[Block]:
        """The batch's rows, in blocks of about `size` bytes where rows can be cut apart."""
        raise NotImplementedError

    def named(self, batch: pa.RecordBatch) -> list[tuple[str, Block]]:
        """Each row's path in the output and its content, where a row is a whole file."""
        raise NotImplementedError

    def open(self, sink: Any) -> TableFile:
        raise NotImplementedError


def one_by_one(
    survey: Callable[[Section, Advance], tuple[int, Any]], sections: list[Section], advance: Advance
) -> tuple[list[int], Facts | None]:
    counts, facts = [], None
    for section in sections:
        rows, more = survey(section, advance)
        counts.append(rows)
        facts = merged_facts(facts, more)
    return counts, facts


def unnumbered(schema: Schema, keys: Collection[tuple[str, bool]]) -> tuple[str, ...]:
    """The features for row numbers that an input with these keys does not already hold."""
    numbers = (name for name, feature in schema.features.items() if feature.derive == "row_number")
    return tuple(name for name in numbers if (schema.key(name), False) not in keys)


def counted(chunks: Iterable[Chunk], advance: Advance) -> tuple[int, None]:
    rows = 0
    for chunk in chunks:
        rows += chunk.rows
        advance(chunk.weight)
    return rows, None


def coalesced(sections: list[Section]) -> list[Section]:
    """Neighbouring sections joined, so that their file is opened once."""
    joined: list[Section] = []
    for section in sections:
        last = joined[-1] if joined else None
        if last and last.file is section.file and last.stop == section.start and section.most_rows is None:
            rows = None if last.rows is None or section.rows is None else last.rows + section.rows
            joined[-1] = replace(last, stop=section.stop, weight=last.weight + section.weight, rows=rows)
        else:
            joined.append(section)
    return joined


def cut_short(chunks: Iterable[Chunk], section: Section) -> Iterator[Chunk]:
    """A section's chunks, up to its most rows."""
    if (left := section.most_rows) is None:
        yield from chunks
        return
    for chunk in chunks:
        yield from [chunk] if chunk.rows <= left or isinstance(chunk.data, BadRow) else chunk.first(left)
        if (left := left - chunk.rows) <= 0:
            return


def batch_of(columns: dict[str, pa.Array], wanted: list[str], rows: int) -> pa.RecordBatch:
    """Make a batch of the wanted columns, with nulls for any that is missing."""
    if not wanted:
        return arrays.make_batch([], pa.schema([]), rows)
    return pa.RecordBatch.from_arrays([columns[name] if name in columns else pa.nulls(rows) for name in wanted], wanted)


def with_columns(batch: pa.RecordBatch, wanted: list[str]) -> pa.RecordBatch:
    if (names := batch.schema.names) == wanted:
        return batch
    return batch_of(dict(zip(names, batch.columns, strict=True)), wanted, batch.num_rows)


def batch_bytes(columns: int) -> int:
    """Return a batch size that stays in the CPU's cache, yet hides Python's cost for each column."""
    return min(max(4 << 20, columns << 15), 64 << 20)


def rows_from(first: int, where: str = "") -> Callable[[int], str]:
    return lambda row: f"row {first + row + 1}{where}"
