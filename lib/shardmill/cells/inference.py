"""Infers the narrowest type that changes no cell of a column of text, and the format of its numbers or dates."""

import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import arrays
from shardmill.cells import spelling
from shardmill.kernels import cells as cell_kernel
from shardmill.schema.types import number_marks

POINTS_FOR_THOUSANDS = "1.234,5"
_NUMBER_FORMATS = ("1234,5", POINTS_FOR_THOUSANDS, "1 234,5", "1\u00a0234,5", "1\u202f234,5", "1,234.5")
_DAYS = [mark.join(order) for mark in "/.-" for order in (("%d", "%m", "%Y"), ("%m", "%d", "%Y"), ("%Y", "%m", "%d"))]
_DAYS += ["%d %b %Y", "%d-%b-%Y", "%b %d, %Y"]
_CLOCKS = ("", " %H:%M", " %H:%M:%S")
_DATE = re.compile(r"\w{1,4}[-/. ]\w{1,3},?[-/. ]\d{1,4}(?: \d\d?:\d\d(?::\d\d)?)?")
_PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})(?:\.[0-9]+)?(?:[eE][-+][0-9]{1,2})?")
_ANY_NUMBER = re.compile(_PLAIN_NUMBER.pattern + r"|-?[0-9.]+,[0-9]+")
_NUMERIC = cell_kernel.DOUBLE | cell_kernel.DECIMAL
_SAMPLE_CELLS = 8
_EXAMPLE_CHARACTERS = 100


class CellFacts(NamedTuple):
    """Which types the cells seen so far allow, in the fields that `kernels.cells.classify` fills in."""

    readings: int = cell_kernel.ANY
    has_value: int = 0
    has_null_word: int = 0
    has_fraction: int = 0
    whole_digits: int = 0
    fraction_digits: int = 0

    @classmethod
    def of(cls, strings: pa.Array, *, are_numbers: bool = False) -> "CellFacts":
        return cls(*cls.of_parts(strings, [0, len(strings)], are_numbers=are_numbers)[0].tolist())

    @classmethod
    def of_parts(cls, strings: pa.Array, bounds: list[int], *, are_numbers: bool = False) -> arrays.Ints:
        """A row of fields for the cells between each two bounds."""
        facts = np.array([cls()], np.int64).repeat(len(bounds) - 1, 0)
        if len(strings):
            buffers, at = arrays.addresses(strings), arrays.address(facts)
            for start, stop in pairwise(bounds):
                cell_kernel.classify(*buffers, strings.offset + start, stop - start, at, int(are_numbers))
                at += facts.strides[0]
        return facts

    def merged(self, other: "CellFacts") -> "CellFacts":
        return self if self == other else CellFacts(self.readings & other.readings, *map(max, self[1:], other[1:]))

    def type(self, *, are_numbers: bool = False) -> pa.DataType:
        """Return the narrowest type. Unless they `are_numbers`, integers too long for int64 are ids and stay text."""
        digits = self.whole_digits + self.fraction_digits
        if not self.has_value:
            return pa.string() if self.has_null_word else pa.null()
        if self.readings & cell_kernel.INTEGER:
            return pa.int64()
        if self.readings & cell_kernel.DOUBLE and self.has_fraction:
            return pa.float64()
        if self.readings & cell_kernel.DECIMAL and (self.has_fraction or are_numbers) and digits <= 76:
            decimal, precision = (pa.decimal128, 38) if digits <= 38 else (pa.decimal256, 76)
            return decimal(precision, self.fraction_digits)
        if self.readings & cell_kernel.BOOL:
            return pa.bool_()
        if self.readings & cell_kernel.DATE:
            return pa.date32()
        if self.readings & (cell_kernel.TIMESTAMP | cell_kernel.UTC_TIMESTAMP):
            unit = "us" if self.fraction_digits <= 6 else "ns"
            if unit == "us" or not self.whole_digits:
                return pa.timestamp(unit, "UTC" if self.readings & cell_kernel.UTC_TIMESTAMP else None)
        return pa.string()


class ColumnFacts(NamedTuple):
    """What a column's cells allow when they are read plainly, and when read in each number or date format."""

    plain: CellFacts = CellFacts()
    formatted: Mapping[str, CellFacts] = {}  # only where `plain` does not imply them
    example: str | None = None  # a cell that is no plain number
    is_numeric: bool = False  # whether any batch of its cells was mostly numbers

    @classmethod
    def of(cls, strings: pa.Array) -> "ColumnFacts":
        plain = CellFacts.of(strings)
        if plain.readings:
            return cls(plain, is_numeric=bool(plain.has_value and plain.readings & _NUMERIC))
        sample = _sample(strings)
        formatted = _number_facts(strings, sample) or _date_facts(strings, sample)
        others = [cell[:_EXAMPLE_CHARACTERS] for cell in sample if not _ANY_NUMBER.fullmatch(cell)]
        example = (
            others[0]
            if others
            else _first_non_number(strings, _ANY_NUMBER) or _first_non_number(strings, _PLAIN_NUMBER)
        )
        return cls(plain, formatted, example, 2 * len(others) <= len(sample) > 0)

    @property
    def is_settled(self) -> bool:
        """Whether the column is text, whatever cells follow."""
        return not (self.plain.readings or self.formatted)

    def under(self, format: str) -> CellFacts | None:
        """Return the facts of the cells as that format reads them, or None if it cannot read them."""
        plain = self.plain
        if not plain.has_value:
            return plain
        if format in _NUMBER_FORMATS and plain.readings & _NUMERIC:
            if not plain.fraction_digits or number_marks(format)[1] == ".":
                return plain
            if format == POINTS_FOR_THOUSANDS and plain.readings & cell_kernel.THOUSANDS:
                whole = cell_kernel.INTEGER | _NUMERIC
                return CellFacts(whole, has_value=1, whole_digits=max(plain.whole_digits, 6))
        return self.formatted.get(format)

    def merged(self, other: "ColumnFacts") -> "ColumnFacts":
        formatted = {}
        for format in {**self.formatted, **other.formatted}:
            if (own := self.under(format)) and (others := other.under(format)) and own.readings & others.readings:
                formatted[format] = own.merged(others)
        # Where a format has stopped fitting, the cell that stopped it says more.
        examples = [facts.example for facts in sorted((self, other), key=lambda facts: bool(facts.formatted))]
        example = next(filter(None, examples), None)
        return ColumnFacts(self.plain.merged(other.plain), formatted, example, self.is_numeric or other.is_numeric)

    def formats(self) -> list[str]:
        """Return a format for each meaning that the cells could have, if they have no plain one."""
        by_point = {number_marks(format)[1]: format for format in _NUMBER_FORMATS[::-1] if format in self.formatted}
        return [*by_point.values(), *(format for format in self.formatted if format not in _NUMBER_FORMATS)]

    @property
    def may_have_points_for_thousands(self) -> bool:
        """Whether each cell with a point is like 1.234."""
        return bool(self.plain.readings & cell_kernel.THOUSANDS and self.plain.fraction_digits)


def _sample(strings: pa.Array) -> list[str]:
    valid = arrays.valid_mask(strings)
    if valid is not None:
        strings = strings.take(arrays.from_numbers(np.flatnonzero(valid)[:_SAMPLE_CELLS]))
    tidy = (cell.strip(" ") for cell in strings.slice(0, _SAMPLE_CELLS).to_pylist())
    return [cell for cell in tidy if cell not in cell_kernel.NULL_WORDS]


def _first_non_number(strings: pa.Array, number: re.Pattern[str]) -> str | None:
    """Return the first cell that is not null and does not match `number`, if there is one."""
    tidy = spelling.without_null_words(strings)
    rows = pc.indices_nonzero(pc.invert(pc.match_substring_regex(tidy, f"^(?:{number.pattern})$")))
    return str(tidy[rows[0].as_py()].as_py()[:_EXAMPLE_CHARACTERS]) if len(rows) else None


def _number_facts(strings: pa.Array, sample: list[str]) -> dict[str, CellFacts]:
    found = {}
    for format in _NUMBER_FORMATS:
        marks = [mark.encode()[-1:] for mark in number_marks(format) if mark]
        fits = all(re.fullmatch(spelling.number_pattern(format), cell) for cell in sample)
        if fits and any(spelling.holds_byte(strings, mark) for mark in marks):
            with suppress(ValueError):
                found[format] = CellFacts.of(spelling.without_marks(strings, format))
    return {format: facts for format, facts in found.items() if facts.readings}


def _date_facts(strings: pa.Array, sample: list[str]) -> dict[str, CellFacts]:
    if not all(_DATE.fullmatch(cell) for cell in sample):
        return {}
    distinct = spelling.without_null_words(pc.unique(strings)).drop_null()
    first = distinct.slice(0, _SAMPLE_CELLS)
    return {
        day + clock: CellFacts(cell_kernel.TIMESTAMP if clock else cell_kernel.DATE, has_value=1)
        for clock in _CLOCKS
        if first[0].as_py().count(":") == clock.count(":")
        for day in _DAYS
        if all(spelling.quick_moments(cells, day + clock) is not None for cells in (first, distinct))
    }
