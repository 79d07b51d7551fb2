"""Text files with a row for each paragraph, or for each file."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.codec import arrays
from shardmill.formats.base import Chunk, Split
from shardmill.formats.lines import Lines, Span, line_start, split_lines
from shardmill.formats.streams import MOST_LINE_BYTES
from shardmill.formats.text import TextReader
from shardmill.storage.files import File

_BLANK = " \t\r\f"
_BLANK_LINE = re.compile(f"(?m)^[{_BLANK}]*\n".encode())
_TO_LAST_BLANK_LINE = re.compile(f"(?s).*\n[{_BLANK}]*\n".encode())
_PARAGRAPH = re.compile(f"(?m)(?:^[{_BLANK}]*[^\n{_BLANK}].*\n?)+".encode())


class ParagraphReader(TextReader):
    """Blank lines part paragraphs. A paragraph's own lines are joined by LF, whatever ended them."""

    def bounds(self, stream: pa.NativeFile, split: Split) -> tuple[int, int]:
        return _after_blank_line(stream, split.start), _after_blank_line(stream, split.stop)

    def whole_lines(self, buffer: pa.Buffer, is_last: bool) -> int:
        match = None if is_last else _TO_LAST_BLANK_LINE.match(buffer)
        return int(buffer.size) if is_last else match.end() if match else 0

    def units(self, data: pa.Buffer) -> pa.Array:
        lines = split_lines(data)
        is_filled = np.diff(arrays.offsets_of(pc.ascii_ltrim(lines, _BLANK))) > 0
        starts = np.flatnonzero(np.diff(is_filled.astype(np.int8), prepend=0)[is_filled] > 0)
        filled = lines.filter(arrays.from_numbers(is_filled))
        return pc.binary_join(arrays.make_list(pa.list_(lines.type), np.append(starts, len(filled)), filled), "\n")

    def row_spans(self, split: Split, lines: Lines) -> list[Span]:
        text, spans = lines.data.to_pybytes(), [Span(0, 0, 0)]
        for match in _PARAGRAPH.finditer(text):
            spans.append(Span(spans[-1].line + text.count(b"\n", spans[-1].start, match.start()), *match.span()))
        return spans[1:]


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

    def split(self, file: File) -> list[Split]:
        self.head(file, 16)  # which refuses what is not text
        return [Split(file, 0, file.size if self.is_seekable(file) else -1, max(file.size, 1), rows=1)]

    def whole_lines(self, buffer: pa.Buffer, is_last: bool) -> int:
        return int(buffer.size) * is_last

    def units(self, data: pa.Buffer) -> pa.Array:
        return arrays.make_strings(pa.string(), np.array([0, data.size]), data)

    def row_spans(self, split: Split, lines: Lines) -> list[Span]:
        return [Span(0, 0, lines.data.size)]

    def _texts(self, split: Split, make: Callable[[pa.Array], Any]) -> Iterator[Chunk]:
        empty = Chunk(make(self.units(pa.py_buffer(b""))), 1, split.file.path, lambda _: "line 1")
        return iter(list(super()._texts(split, make)) or [empty])
