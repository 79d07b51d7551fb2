"""What the formats made of lines share: CSV, JSON Lines and text."""

import codecs
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.arrays.plain import to_plain
from shardmill.arrays.sparse import is_sparse
from shardmill.arrays.text import after_last_line_feed, count_line_feeds, utf8_prefix
from shardmill.codec import Codec
from shardmill.codec.records import Block
from shardmill.errors import DataError, refuse_any
from shardmill.formats import base, sifting, without_codec
from shardmill.formats.base import Advance, LineStyle, Reader, ReadSettings, Section, Writer
from shardmill.formats.chunks import Chunk, located
from shardmill.formats.compression import Stream, decompressed, whole_rows
from shardmill.formats.line_rows import CR, LF, LineRows, Lines, RowBounds
from shardmill.schema.binding import Binding, is_one_column, like_known, with_made_features
from shardmill.schema.model import Feature, Schema
from shardmill.schema.types import axes, plain, shaped
from shardmill.storage import files, many
from shardmill.storage.files import File

Readings = dict[str, tuple[pa.DataType, str | None]]

BOM = codecs.BOM_UTF8
_ENCODING_REMEDY = "Name its encoding with --encoding, such as cp1252 or utf-16."
_SIGNS = (
    (rb"\xff\xfe|\xfe\xff", "it is not UTF-8 text", _ENCODING_REMEDY),
    (rb"\0?(?:[^\0]\0){4}", "it is not UTF-8 text", "Name its encoding with --encoding: utf-16-le or utf-16-be."),
    (BOM.decode("cp1252").encode(), "it starts with UTF-8's byte-order mark", "Leave out --encoding."),
    (rb"\x1f\x8b", "it is compressed with gzip", "End its name with .gz."),
    (rb"PK\x03\x04", "it is a zip archive or a workbook", "End its name with .zip, or save the sheet as CSV."),
)
_NOT_TEXT = [(re.compile(start), cause, remedy) for start, cause, remedy in _SIGNS]


class LineReader(Reader):
    """A section is a range of bytes, and holds the lines that start in it.

    A compressed or transcoded file is one section, whose `start` counts decoded bytes. So is text with CR line ends.
    Once a file has a copy, its sections are ranges of that.
    """

    def __init__(self, settings: ReadSettings) -> None:
        super().__init__(settings)
        self._lines_at: dict[File, dict[int, int]] = {}
        self._copies: dict[str, File] = {}  # of files' text as plain UTF-8, by the files' paths

    def is_seekable(self, file: File) -> bool:
        is_packed = without_codec(file.path)[1] or files.is_packed(file)
        return file.path in self._copies or (not is_packed and codecs.lookup(self.options.encoding).name == "utf-8")

    def can_expand(self, section: Section) -> bool:
        return section.stop < 0 and not _has_cr_ends(section.detail)

    def expanded(self, file: File, advance: Advance) -> Iterator[pa.Buffer]:
        with self._decoded(file) as (stream, raw):
            weighed = 0
            while (text := stream.read_buffer(base.batch_bytes(1))).size:
                yield text
                advance(raw.tell() - weighed)
                weighed = raw.tell()

    def of_copy(self, section: Section, copy: File) -> list[Section]:
        self._copies[section.file.path] = copy
        parts = self.ranges(section.file, section.start, section.detail)
        return [replace(section, start=each.start, stop=each.stop, weight=each.weight) for each in parts]

    def ranges(self, file: File, start: int, detail: object) -> list[Section]:
        if not self.is_seekable(file) or _has_cr_ends(detail):
            return [Section(file, start, -1, file.size, detail=detail)]
        size = self._copies.get(file.path, file).size
        cuts = [*range(start, max(size, start + 1), self.section_bytes), size]
        return [Section(file, a, b, b - a, detail=detail) for a, b in pairwise(cuts)]

    @contextmanager
    def opened(self, file: File) -> Iterator[pa.NativeFile]:
        with self._decoded(file) as (stream, _):
            yield stream

    @contextmanager
    def _decoded(self, file: File) -> Iterator[tuple[pa.NativeFile, pa.NativeFile]]:
        """The file's text as UTF-8, and the file as it is stored."""
        encoding = self.options.encoding
        if copy := self._copies.get(file.path):
            with located(file.path), files.reporting(copy.path, "read"), files.open_read(copy.path) as raw:
                yield raw, raw
            return
        try:
            with self._unpacked(file) as (stream, raw):
                yield pa.transcoding_input_stream(stream, encoding, "utf-8"), raw
        except UnicodeError as error:
            with self._unpacked(file) as (stream, _):
                place = f"line {_undecodable_line(stream, encoding)}"
            cause = f"it is not {encoding} text: {getattr(error, 'reason', error)}"
            raise DataError(cause, _ENCODING_REMEDY, path=file.path, place=place) from error

    @contextmanager
    def _unpacked(self, file: File) -> Iterator[tuple[pa.NativeFile, pa.NativeFile]]:
        codec = without_codec(file.path)[1]
        with located(file.path), files.reporting(file.path, "read"), files.open_read(file.path) as raw:
            try:
                yield decompressed(raw, codec) if codec else raw, raw
            except OSError as error:
                if codec is None or error.errno:
                    raise
                cause = f"it is damaged, or is not the {codec} file that its name says: {error}"
                raise DataError(cause, "Restore it from its source, or rename it.") from error

    def head(self, file: File, size: int) -> bytes:
        if file.size < size and self.is_seekable(file):
            head = many.contents([file])[0][:size]
        else:
            with self.opened(file) as stream:
                head = bytes(stream.read(size))
        for start, cause, remedy in _NOT_TEXT:
            if start.match(head):
                raise DataError(cause, remedy, path=file.path, place="line 1")
        return head

    def has_only_cr(self, file: File, head: bytes) -> bool:
        """Whether lines end with CR alone. In a file that has any LF, a lone CR is part of its line."""
        if b"\n" in head or b"\r" not in head:
            return False
        with self.opened(file) as stream:
            return not any(b"\n" in part for part in iter(partial(stream.read, 1 << 20), b""))

    def line_at(self, file: File, offset: int) -> int:
        """Counts on from the nearest place that was asked for before, as each bad row asks."""
        known = self._lines_at.setdefault(file, {0: 1})
        if offset in known:
            return known[offset]
        start = max(each for each in list(known) if each <= offset)
        feeds = returns = 0
        if start < offset:
            with self.opened(file) as stream:
                start = stream.seek(start) if self.is_seekable(file) else 0
                for part in whole_rows(stream, offset - start, base.batch_bytes(1), lambda buffer, _: int(buffer.size)):
                    feeds += count_line_feeds(part)
                    returns += 0 if feeds else part.to_pybytes().count(b"\r")
        return known.setdefault(offset, known[start] + (feeds or returns))

    def bounds(self, stream: pa.NativeFile, section: Section) -> tuple[int, int]:
        return line_start(stream, section.start), line_start(stream, section.stop)

    def whole_lines(self, buffer: pa.Buffer, is_last: bool) -> int:
        return int(buffer.size if is_last else after_last_line_feed(buffer))

    def as_lines(self, stream: pa.NativeFile, section: Section) -> tuple[Stream, str]:
        """The section's text with LF between its lines, and what messages call those."""
        return _WithLineFeeds(stream) if _has_cr_ends(section.detail) else stream, "line"

    def _blocks(
        self, section: Section, size: int, cut: Callable[[pa.Buffer, bool], int]
    ) -> Iterator[tuple[Lines, int]]:
        """The section's text in stretches of whole rows, each with the share of the section's weight that it is."""
        file, weighed = section.file, 0
        with self._decoded(file) as (stream, raw):
            if section.stop < 0:
                offset, limit = len(stream.read(section.start)), None
            else:
                offset, stop = self.bounds(stream, section)
                limit = stop - stream.seek(offset)
            first_line, passed = partial(self.line_at, file, offset), 0
            text, unit = self.as_lines(stream, section)
            with located(file.path, lambda lines: f"{unit} {first_line() + passed + lines}"):
                for data in whole_rows(text, limit, size, cut):
                    skipped = len(BOM) if offset == 0 and data[:3].to_pybytes() == BOM else 0
                    weight = raw.tell() - weighed if limit is None else data.size
                    weighed += weight
                    yield Lines(data.slice(skipped), first_line, passed, unit), weight
                    offset += data.size
                    passed += count_line_feeds(data)

    def row_bounds(self, section: Section, lines: Lines) -> RowBounds:
        """Where each row lies among the lines. It is only used to find bad rows."""
        ends = np.flatnonzero(np.frombuffer(lines.data, np.uint8) == LF) + 1
        cuts = np.concatenate([[0], ends[ends < lines.data.size], [lines.data.size]])[: lines.data.size + 1]
        return RowBounds(np.arange(len(cuts) - 1), cuts[:-1], cuts[1:])

    def parsed(
        self,
        section: Section,
        parse: Callable[[Lines], Any],
        size: int = base.batch_bytes(1),
        cut: Callable[[pa.Buffer, bool], int] | None = None,
    ) -> Iterator[Chunk]:
        """A section's rows, as `parse` gives them. Its errors count lines for their `row`."""

        # A bad row is found by itself where it may lie beyond the last that is read.
        sifts = self.sifts or section.most_rows is not None

        def convert(chunk: Chunk) -> Any:
            rows: LineRows = chunk.data

            def placed(error: DataError) -> None:
                if error.row is not None:
                    error.place, error.row = rows.lines.place(error.row), rows.row_at(error.row) if sifts else error.row

            try:
                refuse_any(_not_utf8(rows.lines.data))
                return parse(rows.lines)
            except DataError as error:
                error.amend(placed)
                raise

        def chunks() -> Iterator[Chunk]:
            for lines, weight in self._blocks(section, size, cut or self.whole_lines):
                rows = LineRows(lines, partial(self.row_bounds, section))
                yield Chunk(rows, weight, section.file.path, rows.place, rows.original)

        parsed = sifting.converted(chunks(), convert, sifts=sifts)
        return sifting.within_limit(base.cut_short(parsed, section), self.most_bad_rows)


def _not_utf8(data: pa.Buffer) -> Iterator[DataError]:
    """An error for each byte that is not UTF-8, with its line for its `row`."""
    start = line = 0
    while (at := start + utf8_prefix(data.slice(start))) < data.size:
        line += count_line_feeds(data[start:at])
        yield DataError(f"the byte {data[at]:#04x} is not UTF-8 text", _ENCODING_REMEDY, row=line)
        start = at + 1


class InferringReader(LineReader):
    """Lines whose types are inferred, together with those of the dataset that they are to join."""

    @property
    def known_features(self) -> dict[str, Feature]:
        features = self.known.schema.features if self.known else {}
        return {name: feature for name, feature in features.items() if is_one_column(name, feature)}

    def completed(self, schema: Schema | None) -> Schema | None:
        return with_made_features(schema, self.known.schema) if self.known else schema

    def resolve(self, sections: list[Section], facts: Any, schema: Schema | None) -> Binding:
        if self.known is None:
            return super().resolve(sections, facts, schema)
        known, schema = self.known.schema, self.completed(schema)
        bound, left_out = super().resolve(sections, facts, schema)
        bound = bound if schema else bound.as_record(self.options.record_type or known.record)
        return Binding(like_known(bound, schema, known), left_out)

    def undecided(self, sections: list[Section], facts: Any) -> dict[str, Any]:
        return dict(self.known.undecided) if self.known else {}


def with_readings(sections: list[Section], schema: Schema) -> Iterator[tuple[Section, Readings]]:
    """Neighbouring sections joined, with each column's type and format. A file's manifest knows its formats."""
    declared = source_readings(schema)
    for _, group in groupby(base.coalesced(sections), lambda section: id(section.stored and section.stored.schema)):
        own, readings = list(group), dict(declared)
        if stored := own[0].stored:
            for column, (_, name) in stored.schema.givers().items():
                if column in readings and (feature := stored.schema.features[name]).takes_format:
                    readings[column] = readings[column][0], feature.format
        yield from ((section, readings) for section in own)


def _has_cr_ends(detail: object) -> bool:
    return isinstance(detail, LineStyle) and detail.cr


class _WithLineFeeds:
    """Passes a stream on with each CR replaced by LF."""

    def __init__(self, stream: pa.NativeFile) -> None:
        self._stream = stream

    def readinto(self, buffer: memoryview, /) -> int:
        count = int(self._stream.readinto(buffer))
        data = np.frombuffer(buffer, np.uint8, count)
        data[data == CR] = LF
        return count


def _undecodable_line(stream: pa.NativeFile, encoding: str) -> int:
    decoder, line, step = codecs.getincrementaldecoder(encoding)(), 1, 1 << 16
    while part := stream.read(step):
        state = decoder.getstate()
        try:
            line += decoder.decode(part).count("\n")
        except UnicodeError:
            decoder.setstate(state)
            with suppress(UnicodeError):
                for index in range(len(part)):
                    line += decoder.decode(part[index : index + 1]).count("\n")
            break
    return line


def line_start(stream: pa.NativeFile, offset: int) -> int:
    """The first offset, from this one on, at which a line starts."""
    if offset in (0, stream.size()):
        return offset
    position = stream.seek(offset - 1)
    while window := stream.read(1 << 16):
        if (found := window.find(b"\n")) >= 0:
            return int(position + found + 1)
        position += len(window)
    return int(position)


class LineWriter(Writer, ABC):
    """Spells a table's rows as lines."""

    def __init__(self, codec: Codec, path: str, style: LineStyle) -> None:
        super().__init__(codec, path, style)
        schema = codec.schema
        self.formats = {column: schema.features[name].format for column, (_, name) in schema.givers().items()}

    @abstractmethod
    def lines(self, columns: dict[str, pa.Array], rows: int) -> pa.Array:
        """A line for each row of these plain or sparse columns, with its line end."""

    def blocks(self, batch: pa.RecordBatch, size: int) -> Iterator[Block]:
        columns = {
            name: column if name in self.sparse_columns and is_sparse(column.type) else to_plain(column)
            for name, column in zip(batch.schema.names, batch.columns, strict=True)
        }
        yield Block(arrays.content(self.lines(columns, batch.num_rows)), batch.num_rows)


def source_readings(schema: Schema) -> Readings:
    """The plain type and the format in which to parse each source column of a text file."""
    readings: Readings = {}
    for name, feature in schema.features.items():
        own = {} if feature.derive else {field.name: plain(field.type) for field in feature.columns(name)}
        if feature.derive and feature.source is not None:
            own = {feature.source: pa.string()}
        for column, type_ in own.items():
            reading = type_, feature.format
            if readings.setdefault(column, reading) != reading:
                # Features that differ each cast the text for themselves.
                readings[column] = shaped(pa.string(), tuple(None for _ in axes(type_)[1])), None
    return readings
