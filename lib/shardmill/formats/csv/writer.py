"""Writing CSV."""

from posixpath import splitext

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.cells import spelling
from shardmill.cells.casting import spell_cells
from shardmill.codec import Codec
from shardmill.errors import SchemaError, in_column
from shardmill.formats import without_codec
from shardmill.formats.base import LineStyle
from shardmill.formats.csv.dialects import DELIMITERS, header_line
from shardmill.formats.lines import LineWriter
from shardmill.schema.types import is_number

_BY_SUFFIX = {".tsv": "\t", ".tab": "\t", ".psv": "|"}


class CsvWriter(LineWriter):
    def __init__(self, codec: Codec, path: str, style: LineStyle) -> None:
        super().__init__(codec, path, style)
        if not self.formats:
            raise SchemaError("there are no columns to write", "Check the input.")
        self._delimiter = _BY_SUFFIX.get(splitext(without_codec(path)[0])[1], ",")
        self.header = header_line(list(self.formats), self._delimiter).encode()

    def lines(self, columns: dict[str, pa.Array], rows: int) -> pa.Array:
        cells = []
        for name, column in columns.items():
            with in_column(name):
                text = spell_cells(column, self.formats[name])
            is_bare = is_number(column.type) and self.formats[name] is None
            cells.append(text if is_bare else self._quoted(text, is_alone=len(columns) == 1))
        return pc.binary_join_element_wise(*cells, spelling.literal(self._delimiter), null_handling="replace")

    def _quoted(self, text: pa.Array, *, is_alone: bool) -> pa.Array:
        cells = spelling.csv_cells(text, self._delimiter)
        if is_alone and any(spelling.holds_byte(text, other.encode()) for other in DELIMITERS):
            # With one column, the header shows no delimiter, and a reader could take another for it.
            others = "".join(DELIMITERS)
            return pc.replace_substring_regex(cells, f'^[^"]*[{others}][^"]*$', r'"\0"', max_replacements=1)
        return cells
