"""Writing CSV."""

import pyarrow as pa
import pyarrow.compute as pc

from shardmill import arrays
from shardmill.arrays.delimited import Syntax
from shardmill.cells import spelling
from shardmill.cells.casting import spell_cells
from shardmill.cells.rows import CSV_STRINGS, Spelt, as_integers, spelt_rows
from shardmill.cells.spelling import joined
from shardmill.codec import Codec
from shardmill.errors import SchemaError, in_column
from shardmill.formats.base import LineStyle
from shardmill.formats.csv import dialects, headers
from shardmill.formats.csv.dialects import DELIMITERS, DUMP_NULL
from shardmill.formats.csv.rows import CONTROLS
from shardmill.formats.lines import LineWriter
from shardmill.schema.dialect import WHITESPACE, CsvDialect
from shardmill.schema.types import is_number, is_text

_REMEDY = "Give a schema whose `csv` has another dialect, or write JSON Lines."


def _dialect(style: LineStyle, usual: str) -> CsvDialect:
    """The style's dialect, unless the output's name asks for another kind of file."""
    stated = style.dialect or CsvDialect()
    fits = style.named_for == usual if style.named_for else usual == "," or stated.delimiter in (None, usual)
    return stated if fits else CsvDialect()


def _holds_any(text: pa.Array, characters: str) -> pa.Array:
    return pc.match_substring_regex(text, "[" + "".join(f"\\x{{{ord(each):x}}}" for each in characters) + "]")


class CsvWriter(LineWriter):
    def __init__(self, codec: Codec, path: str, style: LineStyle) -> None:
        super().__init__(codec, path, style)
        if not (names := list(self.formats)):
            raise SchemaError("there are no columns to write", "Check the input.")
        stated = _dialect(style, usual := dialects.usual_delimiter(path))
        self._syntax = syntax = dialects.syntax_of(stated, stated.delimiter or usual)
        self._nulls = dialects.nulls_of(stated, syntax)
        self._is_usual = syntax == Syntax(syntax.delimiter) and syntax.delimiter in DELIMITERS and not stated.null
        self._special = (" \t" if syntax.delimiter == WHITESPACE else syntax.delimiter) + "\r\n" + syntax.quote
        if stated.header is not False or names != headers.positional(len(names)):
            self.header = (syntax.separator.join(self._names(names)) + "\n").encode()
        else:  # a reader would take it for a byte-order mark
            self._special, self._is_usual = self._special + "\ufeff", False

    def _names(self, names: list[str]) -> list[str]:
        """If one name could be misread, all are quoted, which tells a reader to take them as they are."""
        text, special = spelling.texts(names), {*DELIMITERS, *self._special, *'"\0\ufeff'}
        odd = [name for name in names if not name or name != name.strip() or name.startswith("\ufeff")]
        if self._syntax.quote:
            is_plain = not odd and all(special.isdisjoint(name) and not headers.is_value(name) for name in names)
            return names if is_plain else self._in_quotes(text).to_pylist()
        text = self._escaped(text)
        odd += [] if self._syntax.escape else [name for name in names if not {*self._special}.isdisjoint(name)]
        if odd:
            raise SchemaError("a dialect without quotes cannot spell this name", _REMEDY, column=odd[0])
        return list(text.to_pylist())

    def lines(self, columns: dict[str, pa.Array], rows: int) -> pa.Array:
        cells = []
        for name, column in columns.items():
            with in_column(name):
                if self._is_usual and is_number(column.type) and self.formats[name] is None:
                    cells.append(as_integers(column) or Spelt(spell_cells(column)))
                else:
                    text = column if is_text(column.type) else spell_cells(column, self.formats[name])
                    cells.append(self._cells(text, is_alone=len(columns) == 1))
        return spelt_rows(cells, rows, self._syntax.separator, closing="\n", null=self._nulls[0])

    def _cells(self, text: pa.Array, *, is_alone: bool) -> Spelt:
        # With one column, the header shows no delimiter, and a reader could take another for it.
        rivals = "".join(each for each in DELIMITERS if is_alone and spelling.holds_byte(text, each.encode()))
        if self._is_usual and not rivals:
            return Spelt(text, CSV_STRINGS)
        return Spelt(self._in_dialect(text.cast(spelling.TEXT), rivals))

    def _in_dialect(self, text: pa.Array, rivals: str) -> pa.Array:
        syntax = self._syntax
        if syntax.delimiter == WHITESPACE and not self._nulls[0]:
            self._refuse(text.is_null(), "it is null, and the dialect has no word for that")
        if syntax.quote:
            words = pa.array([*self._nulls, "", DUMP_NULL], text.type)
            needs_quotes = pc.or_(_holds_any(text, self._special + rivals), pc.is_in(text, words))
            return pc.if_else(needs_quotes, self._in_quotes(text), text)
        if not syntax.escape:
            self._refuse(_holds_any(text, self._special), "it holds a delimiter or a line break, and there is no quote")
        text = self._escaped(text)
        words = pa.array([*self._nulls, *[""] * (syntax.delimiter == WHITESPACE)], text.type)
        self._refuse(pc.is_in(text, words), "without quotes it would not come back as it is")
        return text

    def _refuse(self, wrong: pa.Array, cause: str) -> None:
        arrays.refuse(wrong.fill_null(False).to_numpy(False), cause, _REMEDY)

    def _in_quotes(self, text: pa.Array) -> pa.Array:
        _, quote, escape = self._syntax
        text = pc.replace_substring(text, escape, escape * 2) if escape else text
        return joined(quote, pc.replace_substring(text, quote, (escape or quote) + quote), quote)

    def _escaped(self, text: pa.Array) -> pa.Array:
        escape = self._syntax.escape
        letters = {control: letter for letter, control in CONTROLS.items() if escape == "\\"}
        for each in dict.fromkeys([escape, *self._special, *letters] if escape else []):
            if spelling.holds_byte(text, each.encode()[:1]):
                text = pc.replace_substring(text, each, escape + letters.get(each, each))
        return text
