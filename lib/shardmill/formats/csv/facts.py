"""What a survey finds in CSV files, and the types, formats and notes that follow from it."""

import re
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.cells.inference import POINTS_FOR_THOUSANDS, ColumnFacts
from shardmill.errors import DataError, excerpt, listing
from shardmill.schema import types
from shardmill.schema.model import Feature

_TOTAL = re.compile(r"\s*(?:(?:grand |sub)?totals?|sum|summe|gesamt)\s*:?\s*", re.IGNORECASE)
_PLAIN = "1234.5"
_MOST_NOTES = 5


class Guess(NamedTuple):
    type: pa.DataType
    format: str | None = None
    note: str | None = None


@dataclass
class CsvFacts:
    columns: dict[str, ColumnFacts] = field(default_factory=dict)
    empty_rows: int = 0  # of delimiters only
    totals: dict[str, bool] = field(default_factory=dict)  # whether each file's last row looks like a total
    inferred: list[str] = field(default_factory=list)  # the columns that no schema declares

    def add(self, batch: pa.RecordBatch, path: str) -> None:
        columns = batch.columns
        for name, cells in zip(batch.schema.names, columns, strict=True):
            known = self.columns[name]
            if not known.is_settled:
                self.columns[name] = known.merged(ColumnFacts.of(cells))
        if len(columns) > 1 and all(cells.null_count for cells in columns):
            self.empty_rows += reduce(pc.and_, (cells.is_null() for cells in columns)).true_count
        if len(columns) > 1 and batch.num_rows:
            self.totals[path] = bool(_TOTAL.fullmatch(columns[0][-1].as_py() or ""))

    def merged(self, other: "CsvFacts") -> "CsvFacts":
        both = {
            name: self.columns[name].merged(facts) if name in self.columns else facts
            for name, facts in other.columns.items()
        }
        return CsvFacts(self.columns | both, self.empty_rows + other.empty_rows, self.totals | other.totals)

    @cached_property
    def _has_decimal_commas(self) -> bool:
        return any(facts.has_decimal_commas for facts in self.columns.values())

    def guess(self, name: str) -> Guess:
        facts = self.columns[name]
        formats = facts.formats()
        if facts.may_have_points_for_thousands and self._has_decimal_commas:
            return Guess(pa.string(), note=_undecided(name, "1.234", [_PLAIN, POINTS_FOR_THOUSANDS]))
        if len(formats) == 1 and (type_ := facts.type(formats[0])) != pa.string():
            return Guess(type_, formats[0], f"Column {name!r} is read with the format {formats[0]!r}.")
        if formats:
            return Guess(pa.string(), note=_undecided(name, facts.example, formats))
        if facts.is_numeric and facts.example is not None:
            return Guess(pa.string(), note=f"Column {name!r} stays text, since it holds {excerpt(facts.example)}.")
        return Guess(facts.plain.type())

    def with_format(self, feature: Feature, names: list[str], *, has_semicolons: bool) -> Feature:
        """A declared feature with the one format that reads all of these columns, if they need one."""
        facts = reduce(ColumnFacts.merged, (self.columns[name] for name in names), ColumnFacts())
        element, _ = types.axes(types.plain(feature.value_type))
        # As an integer, 1.000 would pass for 1.
        if (self._has_decimal_commas or (has_semicolons and pa.types.is_integer(element))) and types.is_number(element):
            for name in names:
                if self.columns[name].may_have_points_for_thousands and not facts.formatted:
                    raise DataError(
                        "its points could be decimal, or stand between thousands",
                        f"Give its feature the `format` {_PLAIN!r} or {POINTS_FOR_THOUSANDS!r}.",
                        column=name,
                    )
        formats = [format for format in facts.formats() if ("%" not in format) == types.is_number(element)]
        return feature.changed(format=formats[0]) if len(formats) == 1 else feature

    def notes(self) -> list[str]:
        guesses = sorted(map(self.guess, self.inferred), key=lambda guess: guess.format is not None)
        notes = [guess.note for guess in guesses if guess.note]
        if len(notes) > _MOST_NOTES:
            notes[_MOST_NOTES:] = [f"There are such notes on {len(notes) - _MOST_NOTES} more column(s)."]
        if self.empty_rows:
            notes.append(f"{self.empty_rows} row(s) hold only delimiters. They are kept, as rows of nulls.")
        if totalled := [path for path, is_total in self.totals.items() if is_total]:
            notes.append(f"The last row of {listing(totalled, 3)} looks like a total. It is kept, as data.")
        return notes


def _undecided(name: str, example: str | None, formats: list[str]) -> str:
    kind = "float64" if "%" not in formats[0] else "timestamp" if "%H" in formats[0] else "date"
    choices = " or ".join(f'{{type: {kind}, format: "{format}"}}' for format in formats)
    return f"Column {name!r} stays text, since {excerpt(example)} is ambiguous. A schema can declare it as {choices}."
