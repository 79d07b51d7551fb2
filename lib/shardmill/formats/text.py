"""Text files, with a row for each line, for each paragraph or for each file."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import arrays
from shardmill.arrays.text import split_lines
from shardmill.cells import spelling
from shardmill.cells.casting import cast
from shardmill.codec import Codec
from shardmill.errors import SchemaError, in_column, listing
from shardmill.formats import base
from shardmill.formats.base import Advance, LineStyle, ReadSettings, Section, Wanted
from shardmill.formats.chunks import Chunk
from shardmill.formats.compression import MOST_LINE_BYTES
from shardmill.formats.line_rows import Lines, RowBounds
from shardmill.formats.lines import BOM, LineReader, LineWriter, line_start
from shardmill.schema.model import Schema
from shardmill.storage.files import File

# What would be read as a line end, or as part of one, in a file with each kind.
_BREAKS = {"\n": r"\n|\r$", "\r\n": r"\n", "\r": r"\n|\r"}


_BLANK = " \t\r\f"
_BLANK_LINE = re.compile(f"(?m)^[{_BLANK}]*\n".encode())
_TO_LAST_BLANK_LINE = re.compile(f"(?s).*\n[{_BLANK}]*\n".encode())
_PARAGRAPH = re.compile(f"(?m)(?:^[{_BLANK}]*[^\n{_BLANK}].*\n?)+".encode())


def reader_for_unit(settings: ReadSettings) -> "TextReader":
    return {"line": TextReader, "paragraph": ParagraphReader, "file": FileReader}[settings.options.text_unit](settings)


class TextReader(LineReader):
    def line_style(self, section: Section) -> LineStyle | None:
        style: LineStyle = section.detail
        return style

    def sections(self, file: File) -> list[Section]:
        head = self.head(file, 1 << 16)
        ending = head
        if len(head) == 1 << 16:
            ending = b"\n"
            if self.is_seekable(file):
                with self.opened(file) as stream:
                    ending = stream.read_at(1, file.size - 1)
        crlf = head[: head.find(b"\n") + 1].endswith(b"\r\n")
        cr = self.has_only_cr(file, head)
        is_ended = ending[-1:] in (b"", b"\n", b"\r" if cr else b"\n")
        return self.ranges(file, 0, LineStyle(head.startswith(BOM), crlf, is_ended, cr))

    def needs_survey(self, sections: list[Section], schema: Schema | None) -> bool:
        return False

    def survey(self, section: Section, advance: Advance) -> tuple[int, Any]:
        return base.counted(self._texts(section, lambda texts: texts), advance)

    def _texts(self, section: Section, make: Callable[[pa.Array], Any]) -> Iterator[Chunk]:
        return self.parsed(section, lambda lines: make(self.units(lines.data)))

    def units(self, data: pa.Buffer) -> pa.Array:
        return split_lines(data)

    def found(self, sections: list[Section], facts: Any, wanted: Wanted) -> Schema:
        return Schema.of({self.options.text_field: {"type": "string", "required": True}})

    def renamed(self, found: Schema, schema: Schema) -> Schema:
        return Schema.of({self._column(schema): "string"})

    def _column(self, schema: Schema) -> str:
        """A schema that reads just one column can only mean the line."""
        sources = list(schema.sources())
        return sources[0] if len(sources) == 1 else self.options.text_field

    def read(self, sections: list[Section], schema: Schema) -> Iterator[Chunk]:
        column, wanted = self._column(schema), list(schema.sources())

        for section in base.coalesced(sections):
            yield from self._texts(section, lambda texts: base.batch_of({column: texts}, wanted, len(texts)))


class TextWriter(LineWriter):
    def __init__(self, codec: Codec, path: str, style: LineStyle) -> None:
        super().__init__(codec, path, style)
        schema = codec.schema
        own = [column for column, (_, name) in schema.givers().items() if not schema.features[name].derive]
        if len(own) != 1:
            raise SchemaError(
                f"a text file holds one column, but there are {len(own)}: {listing(own)}",
                "Choose one with --schema, or write JSON Lines.",
            )
        (self._column,) = own
        self.header = BOM if style.bom else b""
        self.newline = style.newline
        self.unended = 0 if style.final_newline else len(self.newline)

    def lines(self, columns: dict[str, pa.Array], rows: int) -> pa.Array:
        with in_column(self._column):
            text = cast(columns[self._column], spelling.TEXT, self.formats[self._column])
            if (valid := arrays.valid_mask(text)) is not None:
                arrays.refuse(~valid, "it is null, and a line cannot be", "Give it a `fill`, or write JSON Lines.")
            if spelling.holds_byte(text, b"\n") or spelling.holds_byte(text, b"\r"):
                broken = pc.match_substring_regex(text, _BREAKS[self.newline]).to_numpy(False)
                arrays.refuse(broken, "it holds a line break, so it would not come back as it is", "Write JSON Lines.")
        return spelling.joined(text, self.newline)


class ParagraphReader(TextReader):
    """Blank lines part paragraphs. A paragraph's own lines are joined by LF, whatever ended them."""

    reads_as_written = False

    def bounds(self, stream: pa.NativeFile, section: Section) -> tuple[int, int]:
        return _after_blank_line(stream, section.start), _after_blank_line(stream, section.stop)

    def whole_lines(self, buffer: pa.Buffer, is_last: bool) -> int:
        match = None if is_last else _TO_LAST_BLANK_LINE.match(buffer)
        return int(buffer.size) if is_last else match.end() if match else 0

    def units(self, data: pa.Buffer) -> pa.Array:
        lines = split_lines(data)
        is_filled = np.diff(arrays.offsets_of(pc.ascii_ltrim(lines, _BLANK))) > 0
        starts = np.flatnonzero(np.diff(is_filled.astype(np.int8), prepend=0)[is_filled] > 0)
        filled = lines.filter(arrays.from_numbers(is_filled))
        return pc.binary_join(arrays.make_list(pa.list_(lines.type), np.append(starts, len(filled)), filled), "\n")

    def row_bounds(self, section: Section, lines: Lines) -> RowBounds:
        text, bounds = lines.data.to_pybytes(), [(0, 0, 0)]
        for match in _PARAGRAPH.finditer(text):
            line, start, _ = bounds[-1]
            bounds.append((line + text.count(b"\n", start, match.start()), *match.span()))
        return RowBounds.of(bounds[1:])


def _after_blank_line(stream: pa.NativeFile, offset: int) -> int:
    if offset == 0:
        return 0
    start, size = line_start(stream, offset), 1 << 14
    while True:
        window = stream.read_at(size, start)
        if match := _BLANK_LINE.search(window):
            return start + match.end()
        if len(window) < size or size > MOST_LINE_BYTES:  # a paragraph over the limit fails when it is read
            return start + len(window)
        size = min(4 * size, MOST_LINE_BYTES + 1)


class FileReader(TextReader):
    """A row is a file's whole text, with its own line ends."""

    reads_as_written = False

    def sections(self, file: File) -> list[Section]:
        self.head(file, 16)  # which refuses what is not text
        return [Section(file, 0, file.size if self.is_seekable(file) else -1, max(file.size, 1), rows=1)]

    def can_expand(self, section: Section) -> bool:
        return False

    def whole_lines(self, buffer: pa.Buffer, is_last: bool) -> int:
        return int(buffer.size) * is_last

    def units(self, data: pa.Buffer) -> pa.Array:
        return arrays.make_strings(pa.string(), np.array([0, data.size]), data)

    def row_bounds(self, section: Section, lines: Lines) -> RowBounds:
        return RowBounds.of([(0, 0, lines.data.size)])

    def _texts(self, section: Section, make: Callable[[pa.Array], Any]) -> Iterator[Chunk]:
        empty = Chunk(make(self.units(pa.py_buffer(b""))), 1, section.file.path, lambda _: "line 1")
        return iter(list(super()._texts(section, make)) or [empty])
