"""CSV. Cells are read as strings and cast by the schema, since Arrow's own guesses change data."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property, partial
from itertools import groupby, pairwise
from typing import Any

import pyarrow as pa

from shardmill.cells.casting import parse_cells
from shardmill.cells.inference import ColumnFacts
from shardmill.cells.joining import check_documents
from shardmill.cells.json_finding import FactFinder
from shardmill.cells.json_values import Documents
from shardmill.errors import DataError, SchemaError
from shardmill.formats import base, sifting
from shardmill.formats.base import Advance, LineStyle, Section, Surveying, Wanted
from shardmill.formats.chunks import BadRow, Chunk, located
from shardmill.formats.compression import whole_rows
from shardmill.formats.csv import dialects, parsing, quotes, tiny
from shardmill.formats.csv.facts import CsvFacts, FileFacts, Findings, count_empty_rows
from shardmill.formats.csv.survey import CsvSurvey, is_part
from shardmill.formats.line_rows import Lines, RowBounds
from shardmill.formats.lines import InferringReader, Readings, line_start, with_readings
from shardmill.schema.binding import Binding, needs_types
from shardmill.schema.dialect import NONE, CsvDialect
from shardmill.schema.model import Schema
from shardmill.schema.types import is_nested, is_text, plain
from shardmill.storage.files import File

_PROBE_BYTES = 1 << 16
_OURS = CsvDialect(quote='"', null=("",), header=True)  # the files of a dataset leave nothing to guess


@dataclass(frozen=True)
class _Spelt(dialects.Dialect):
    """The dialect of a file that spells some columns otherwise than the schema does."""

    formats: tuple[tuple[str, str | None], ...] = ()


class CsvReader(InferringReader):
    _findings: Findings | None = None  # once resolved
    _checked: tuple[str, ...] = ()  # known nested columns, whose JSON no survey looks into

    _stated = CsvDialect()  # by the schema
    _stored: Collection[str] = ()
    _expected: Collection[str] = ()  # the schema's columns, folded

    def __getstate__(self) -> dict[str, Any]:
        # Workers need only their sections.
        return self.__dict__ | {"_findings": None, "_stored": (), "_expected": (), "_lookalikes": tiny.Lookalikes()}

    @cached_property
    def _lookalikes(self) -> tiny.Lookalikes:
        return tiny.Lookalikes()

    def expect(self, schema: Schema | None, stored: Collection[str]) -> None:
        self._stored = stored
        if schema is not None:
            self._stated, self._expected = schema.csv or CsvDialect(), set(map(_folded, schema.sources()))

    @cached_property
    def _asked(self) -> dict[str, Any]:
        """The dialect's settings that options give."""
        return {
            name: value for name in CsvDialect.model_fields if (value := getattr(self.options, name)) not in (None, ())
        }

    def _detect(self, file: File, head: bytes, is_whole: bool) -> dialects.Dialect | None:
        stated = (_OURS if file.path in self._stored else self._stated).model_copy(update=self._asked)
        with located(file.path, lambda line: f"line {line + 1}"):
            dialect = dialects.detect(
                head, is_whole, file.path, stated, self.options.skip_rows, lambda name: _folded(name) in self._expected
            )
            Schema.refuse_width(len(dialect.names) if dialect else 0)
        if dialect and dialect.awaits_scan and is_whole:  # which saves opening a small file again
            body = pa.py_buffer(head)[dialect.data_start :]
            dialect, _ = quotes.settled(dialect, [quotes.scan(dialect, 0, [body], is_first=True)])
        return dialect

    def line_style(self, section: Section) -> LineStyle | None:
        """What was stated, and the absence of quotes. A delimiter that was merely detected is not kept."""
        syntax, usual = section.detail.syntax, dialects.usual_delimiter(section.file.path)
        settings = vars(self._stated) | self._asked | ({} if syntax.quote else {"quote": NONE})
        needless = {"delimiter": usual, "quote": '"', "escape": NONE, "null": ("",), "header": True}
        if not (own := {name: each for name, each in settings.items() if each not in (None, (), needless[name])}):
            return None
        return LineStyle(dialect=CsvDialect.model_validate(own | {"delimiter": syntax.delimiter}), named_for=usual)

    def sections(self, file: File) -> list[Section]:
        size = 1 << 16
        while True:
            head = self.head(file, size)
            is_whole = len(head) < size
            # Enough rows to judge by, unless they are very long.
            if is_whole or head.count(b"\n") > 4 + (self.options.skip_rows or 0) or size >= 1 << 24:
                detect = partial(self._detect, file, head, is_whole)
                is_tiny = is_whole and size == 1 << 16 and file.path not in self._stored
                if dialect := self._lookalikes.dialect(file.path, head, detect) if is_tiny else detect():
                    return self.ranges(file, dialect.data_start, dialect)
                if is_whole:
                    return []
                if size >= 1 << 24:
                    raise DataError("its first 16 MB hold no whole row", "Look for an unclosed quote.", path=file.path)
            size *= 16

    def needs_scan(self, section: Section) -> bool:
        return section.detail.awaits_scan or is_part(section)

    def scan(self, section: Section) -> quotes.Scan:
        is_first = section.start == section.detail.data_start
        with self.opened(section.file) as stream:
            if section.stop < 0:
                start, limit = len(stream.read(section.start)), None
            else:
                start = section.start if is_first else line_start(stream, section.start)
                limit = line_start(stream, section.stop) - stream.seek(start)
            parts = whole_rows(stream, limit, 1 << 20, self.whole_lines)
            return quotes.scan(section.detail, start, parts, is_first=is_first)

    def align(self, sections: list[Section], scans: list[Any]) -> list[Section]:
        aligned, results = [], iter(scans)
        for _, group in groupby(sections, lambda section: id(section.file)):
            first, *others = own = list(group)
            if self.needs_scan(first):
                dialect, starts = quotes.settled(first.detail, [next(results) for _ in own])
                first, cuts = replace(first, detail=dialect), pairwise([*starts, own[-1].stop])
                own = [replace(first, start=a, stop=b, weight=b - a) for a, b in cuts] if others else [first]
            aligned += own
        return aligned

    def bounds(self, stream: pa.NativeFile, section: Section) -> tuple[int, int]:
        return section.start, section.stop

    def _cells(
        self, section: Section, names: list[str], size: int | None = None, facts: FileFacts | None = None
    ) -> Generator[Chunk, None, None]:
        """Some of a section's columns, as strings. Given `facts`, it leaves out those that can add nothing to them."""
        dialect: dialects.Dialect = section.detail

        def parse(lines: Lines) -> pa.RecordBatch:
            take = partial(parsing.strings, dialect, lines, parsing.cut(dialect, lines))
            if facts and not count_empty_rows(batch := take(facts.open_columns())):
                return batch
            return take(names or dialect.names[:1])

        size = size or base.batch_bytes(len(dialect.names))
        chunks = self.parsed(section, parse, size, partial(quotes.whole_records, dialect))
        yield from (chunk for chunk in chunks if chunk.rows)

    def row_bounds(self, section: Section, lines: Lines) -> RowBounds:
        return parsing.row_bounds(section.detail, lines)

    def needs_survey(self, sections: list[Section], schema: Schema | None) -> bool:
        if schema is None or needs_types(schema):
            return True
        own = [section for section in sections if section.stored is None]
        features = _open_to_formats(schema)
        if not own or not features:
            return False
        if _has_semicolons(own):  # where decimal commas are usual, the first may come at any row
            return True
        if self.known and self.known.undecided:
            return True
        # Elsewhere the first rows tell, so that plain files are read once.
        columns = [column for columns in features.values() for column in columns]
        names = _matched(own[0], set(columns), _spellings(list(schema.sources())))
        with closing(self._cells(own[0], list(names.values()), _PROBE_BYTES)) as chunks:
            batch = next((chunk.data for chunk in chunks if not isinstance(chunk.data, BadRow)), None)
        return batch is not None and any(ColumnFacts.of(cells).formatted for cells in batch.columns)

    def survey(self, section: Section, advance: Advance) -> tuple[int, Any]:
        (count,), facts = self._survey([section], advance)
        return count, facts

    def surveyor(self, schema: Schema | None) -> Surveying:
        return self._survey

    def open_survey(self, schema: Schema | None) -> CsvSurvey:
        return CsvSurvey()

    def _survey(self, sections: list[Section], advance: Advance) -> tuple[list[int], CsvFacts]:
        counts, survey = [], CsvSurvey()
        for run, joined in tiny.runs(sections, self._may_join):
            if joined:
                counts += survey.add(joined)
                advance(sum(section.weight for section in run))
                continue
            for section in run:
                facts = survey.begin(section)
                chunks = self._cells(section, list(section.detail.names), facts=facts)
                counts.append(base.counted(survey.follow(section, facts, chunks), advance)[0])
        return counts, survey.facts

    def own_formats(self, section: Section) -> object:
        return section.detail.formats if isinstance(section.detail, _Spelt) else None

    def _may_join(self, section: Section) -> bool:
        is_whole = section.stop >= 0 and section.most_rows is None and not is_part(section)
        return is_whole and not (self.sifts or section.stored)

    def count(self, section: Section, advance: Advance) -> tuple[int, None]:
        return base.counted(self._cells(section, []), advance)

    def _names(self, sections: list[Section], schema: Schema | None) -> dict[str, str]:
        """The column of each header: a declared one, a known one, or its own."""
        headers = dict.fromkeys(section.detail.names for section in sections)
        names = {name: name for header in headers for name in header}
        if known := self.known_features:
            spellings = _spellings([*(known | (schema.sources() if schema else {}))])
            # Where one file has two spellings of a name, they are two columns.
            twice = {name for header in headers for name, count in Counter(map(_folded, header)).items() if count > 1}
            names = {name: name if _folded(name) in twice else spellings.get(_folded(name), name) for name in names}
        if schema is not None:
            sources = schema.sources()
            declared = _columns_of([name for name in names if name not in known or name in sources], schema)
            names |= {name: column for name, column in declared.items() if column in sources}
        return names

    def found(self, sections: list[Section], facts: Any, wanted: Wanted) -> Schema:
        findings = self._findings
        names = findings.names if findings else self._names(sections, None)
        if findings is None:
            return Schema.of(dict.fromkeys(names.values(), "string"))
        unnamed = {name for dialect in {section.detail for section in sections} for name in dialect.unnamed}
        found = {column: findings.type(column) for column in names.values()}
        # A spreadsheet's stray delimiters make columns with neither a name nor a value.
        kept = {name: type_ for name, type_ in found.items() if name not in unnamed or type_ != pa.null()}
        return Schema.from_arrow(pa.schema(kept))

    def resolve(self, sections: list[Section], facts: Any, schema: Schema | None) -> Binding:
        """It also notes in `sections` the formats of each file that has its own."""
        if facts is None:
            return super().resolve(sections, facts, schema)
        schema = self.completed(schema)
        declared = {*schema.features, *schema.sources()} if schema else set()
        infers = schema is None or schema.extra_columns == "include"
        known = {name: each for name, each in self.known_features.items() if infers and name not in declared}
        undecided = self.known.undecided if self.known else {}
        findings = self._findings = Findings(facts, self._names(sections, schema), known, undecided)
        bound, left_out = super().resolve(sections, facts, schema)
        features, open_to_formats = dict(bound.features), _open_to_formats(bound)
        are_ours = all(section.stored for section in sections)
        with located(sections[0].file.path):
            for column in known:
                findings.check(column)
            for name, feature in bound.features.items():
                if name not in declared:
                    features[name] = findings.inferred(name, feature)
                elif name in open_to_formats and not are_ours:
                    features[name] = findings.declared(feature, open_to_formats[name])
        self._checked = tuple(name for name, each in known.items() if is_nested(plain(each.value_type)))
        if formats := findings.own_formats():
            settings = [each.name for each in fields(dialects.Dialect)]
            spelt = cache(lambda old, own: _Spelt(**{name: getattr(old, name) for name in settings}, formats=own))
            sections[:] = [
                replace(each, detail=spelt(each.detail, formats.get(each.file.path, formats[None])))
                for each in sections
            ]
        return Binding(Schema.of(features, record=bound.record), left_out)

    def undecided(self, sections: list[Section], facts: Any) -> dict[str, Any]:
        return self._findings.undecided() if self._findings else super().undecided(sections, facts)

    def renamed(self, found: Schema, schema: Schema) -> Schema:
        if self._findings:  # which has matched the names already
            return found
        names = _columns_of(found.features, schema)
        return Schema.of({names[name]: feature for name, feature in found.features.items()})

    def notes(self, sections: list[Section], facts: Any) -> list[str]:
        found_dialects = {section.detail: section.file.path for section in reversed(sections)}
        notes = {
            f"Cells are separated by {dialects.DELIMITERS.get(delimiter, repr(delimiter))}."
            for dialect in found_dialects
            if (delimiter := dialect.syntax.delimiter) != ","
        }
        if any(dialect.doubts_quotes and not dialect.syntax.quote for dialect in found_dialects):
            notes.add("Quotes are read as ordinary characters, since they do not enclose cells.")
        if any(dialect.is_spaced for dialect in found_dialects):
            notes.add("The space after each delimiter is left out. Pass --delimiter to keep it.")
        titled = [
            f"Skipped {dialect.skipped} row(s) above the header of {path}."
            for dialect, path in found_dialects.items()
            if dialect.skipped
        ]
        return sorted(notes) + titled[:3] + (self._findings.notes() if self._findings else [])

    def read(self, sections: list[Section], schema: Schema) -> Iterator[Chunk]:
        wanted = list(schema.sources())
        spellings = _spellings(wanted)

        def typed(dialect: dialects.Dialect, names: dict[str, str], readings: Readings, chunk: Chunk) -> pa.RecordBatch:
            strings = dict(zip(chunk.data.schema.names, chunk.data.columns, strict=True))

            def column(name: str) -> pa.Array:
                parsed = parse_cells(cells := strings[names[name]], *readings[name])
                if dialect.doubts_null and is_text(readings[name][0]):
                    parsing.refuse_dump_null(dialect, names[name], cells, chunk)
                if name in self._checked:
                    documents, type_ = Documents(cells.fill_null("")), schema.features[name].value_type
                    check_documents(
                        type_, FactFinder(documents, lambda _: chunk.path).of_values(documents.roots, type_)
                    )
                return parsed

            return base.batch_of(sifting.by_column(names, column), wanted, chunk.length)

        for _, group in groupby(with_readings(sections, schema), lambda pair: id(pair[1])):
            own, (readings, *_) = zip(*group, strict=True)
            for run, joined in tiny.runs(own, self._may_join):
                first, dialect = run[0], run[0].detail
                names, spelt = _matched(first, readings.keys(), spellings), dict(readings)
                if isinstance(dialect, _Spelt) and first.stored is None:
                    spelt |= {name: (spelt[name][0], format) for name, format in dialect.formats if name in spelt}
                convert, headers = partial(typed, dialect, names, spelt), list(names.values())
                if joined and (chunk := self._of_tiny_files(joined, headers, convert)):
                    if first.survey:
                        first.survey.add(joined)
                    yield from [chunk] * bool(chunk.rows)
                    continue
                for section in run:
                    survey = section.survey
                    strings = self._cells(section, list(dialect.names) if survey else headers)
                    chunks = survey.follow(section, survey.begin(section), strings) if survey else strings
                    yield from sifting.converted(chunks, convert, sifts=self.sifts)

    def _of_tiny_files(
        self, joined: tiny.Joined, names: list[str], convert: Callable[[Chunk], pa.RecordBatch]
    ) -> Chunk | None:
        """Their rows as one batch, or None if something is wrong, which reading them one by one will then place."""

        def place(row: int) -> str:
            section, own = joined.owner(row)
            with closing(self._cells(section, [])) as chunks:
                return next(chunks).place(own)

        batch, weight = joined.batch.select(names), sum(section.weight for section in joined.sections)
        chunk = Chunk(batch, weight, joined.sections[0].file.path, place, paths=joined.paths())
        try:
            return chunk._replace(data=convert(chunk))
        except DataError:
            return None


def _has_semicolons(sections: list[Section]) -> bool:
    return any(section.detail.syntax.delimiter == ";" for section in sections)


def _open_to_formats(schema: Schema) -> dict[str, list[str]]:
    """The features that could have a format and have none, each with its columns."""
    return {
        name: [field.name for field in feature.columns(name) if field.type != pa.bool_()]
        for name, feature in schema.features.items()
        if feature.takes_format and feature.format is None
    }


def _columns_of(names: Iterable[str], schema: Schema) -> dict[str, str]:
    """The schema's column for each name. Files may spell one in several ways, so each is matched by itself."""
    sources = schema.sources()
    spellings = _spellings(list(sources))
    return {name: name if name in sources else spellings.get(_folded(name), name) for name in names}


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _spellings(columns: list[str]) -> dict[str, str]:
    """The columns by their folded names, where those are distinct."""
    spellings: dict[str, str | None] = {}
    for column in columns:
        spellings[_folded(column)] = None if _folded(column) in spellings else column
    return {folded: column for folded, column in spellings.items() if column is not None}


def _matched(section: Section, wanted: Any, spellings: dict[str, str]) -> dict[str, str]:
    """Each wanted column that the file has, with the header's name for it."""
    exact = {name: name for name in section.detail.names if name in wanted}
    loose: dict[str, str] = {}
    for name in section.detail.names:
        column = spellings.get(_folded(name))
        if name not in exact and column is not None and column not in exact:
            if column in loose:
                cause = f"both {loose[column]!r} and {name!r} could be it"
                raise SchemaError(cause, "Name one exactly, with `from`.", path=section.file.path, column=column)
            loose[column] = name
    return exact | loose
