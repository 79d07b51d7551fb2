"""Text files, a row for each line."""

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.codec import arrays, spelling
from shardmill.codec.casting import cast
from shardmill.errors import SchemaError, in_column, listing
from shardmill.formats.base import Advance, Chunk, Split, batch_of, coalesced, counted
from shardmill.formats.lines import BOM, LineReader, LineStyle, LineWriter, split_lines
from shardmill.schema.model import Schema
from shardmill.storage.files import File

# What would be read as a line end, or as part of one, in a file with each kind.
_BREAKS = {"\n": r"\n|\r$", "\r\n": r"\n", "\r": r"\n|\r"}


class TextReader(LineReader):
    def split(self, file: File) -> list[Split]:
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

    def needs_survey(self, splits: list[Split], schema: Schema | None) -> bool:
        return False

    def survey(self, split: Split, advance: Advance) -> tuple[int, Any]:
        return counted(self._texts(split, lambda texts: texts), advance)

    def _texts(self, split: Split, make: Callable[[pa.Array], Any]) -> Iterator[Chunk]:
        return self.parsed(split, lambda lines: make(self.units(lines.data)))

    def units(self, data: pa.Buffer) -> pa.Array:
        return split_lines(data)

    def found(self, splits: list[Split], facts: Any, wanted: Callable[[str], bool]) -> Schema:
        return Schema.of({self.options.text_field: {"type": "string", "required": True}})

    def renamed(self, found: Schema, schema: Schema) -> Schema:
        return Schema.of({self._column(schema): "string"})

    def _column(self, schema: Schema) -> str:
        """A schema that reads just one column can only mean the line."""
        sources = list(schema.sources())
        return sources[0] if len(sources) == 1 else self.options.text_field

    def read(self, splits: list[Split], schema: Schema) -> Iterator[Chunk]:
        column, wanted = self._column(schema), list(schema.sources())

        for split in coalesced(splits):
            yield from self._texts(split, lambda texts: batch_of({column: texts}, wanted, len(texts)))


class TextWriter(LineWriter):
    def __init__(self, schema: Schema, style: LineStyle, delimiter: str) -> None:
        super().__init__(schema, style, delimiter)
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
        return text
