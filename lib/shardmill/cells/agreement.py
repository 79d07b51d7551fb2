"""Settles how each file spells a column's numbers or dates. One that is ambiguous by itself follows the others."""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any, NamedTuple

from shardmill.cells.inference import POINTS_FOR_THOUSANDS, CellFacts, ColumnFacts
from shardmill.kernels import cells as cell_kernel
from shardmill.schema.types import number_marks

TEXT = CellFacts(0, has_value=1)
_READINGS = {
    "integer": cell_kernel.INTEGER,
    "double": cell_kernel.DOUBLE,
    "decimal": cell_kernel.DECIMAL,
    "bool": cell_kernel.BOOL,
    "date": cell_kernel.DATE,
    "timestamp": cell_kernel.TIMESTAMP,
    "utc_timestamp": cell_kernel.UTC_TIMESTAMP,
    "thousands": cell_kernel.THOUSANDS,
}


class Spelling(NamedTuple):
    """How a file could spell a column, judged by itself."""

    formats: tuple[str | None, ...] = (None,)  # one for each meaning; None is the plain one
    delimiter: str = ""  # the file's, where it is known and says something about numbers

    @classmethod
    def of(cls, facts: ColumnFacts, delimiter: str) -> "Spelling":
        if facts.may_have_points_for_thousands:
            return cls((None, POINTS_FOR_THOUSANDS), delimiter)
        if facts.formatted:
            formats = facts.formats()
            return cls(tuple(formats), delimiter if is_for_numbers(formats[0]) else "")
        return cls((None,), ";") if delimiter == ";" and facts.plain.has_fraction and facts.plain.readings else PLAIN

    @property
    def has_decimal_commas(self) -> bool:
        return len(self.formats) == 1 and _meaning(self.formats[0]) == ","


PLAIN = Spelling()


class Group(NamedTuple):
    """A column's cells in all the files that have one spelling."""

    facts: ColumnFacts
    path: str | None = None  # the last file that ruled out a type

    def merged(self, other: "Group") -> "Group":
        facts = self.facts.merged(other.facts)
        was, now = self.facts.plain, facts.plain
        is_narrower = now.readings != was.readings or (now.readings and now.fraction_digits > was.fraction_digits)
        return Group(facts, other.path if is_narrower or self.path is None else self.path)

    def under(self, format: str | None) -> CellFacts:
        return self.facts.plain if format is None else self.facts.under(format) or TEXT


Groups = dict[Spelling, Group]
Formats = dict[Spelling, str | None]  # without the spellings that stay ambiguous


def is_for_numbers(format: str) -> bool:
    return "%" not in format


def _meaning(format: str | None) -> str:
    """What sets a format apart from its rivals: the decimal mark, or the spelling of the day."""
    if format is None:
        return "."
    return number_marks(format)[1] if is_for_numbers(format) else format.partition(" %H")[0]


def pooled(columns: Iterable[Groups]) -> Groups:
    groups: Groups = {}
    for column in columns:
        for spelling, group in column.items():
            groups[spelling] = groups[spelling].merged(group) if spelling in groups else group
    return groups


def with_decimal_commas(columns: Iterable[Groups]) -> set[str]:
    """The delimiters of the files that have a decimal comma in any column."""
    return {spelling.delimiter for groups in columns for spelling in groups if spelling.has_decimal_commas}


def settled_formats(groups: Groups, commas: set[str]) -> Formats:
    """Each spelling's format. `commas` is what `with_decimal_commas` gives for the whole table."""
    formats: Formats = {}
    for spelling in groups:
        fitting = list(spelling.formats)
        if len(fitting) > 1:
            shown = _shown(groups, spelling.delimiter)
            fitting = [format for format in fitting if _meaning(format) in shown]
            if not fitting and None in spelling.formats and spelling.delimiter not in commas:
                fitting = [None]
        if len(fitting) == 1:
            formats[spelling] = fitting[0]
    return formats


def _shown(groups: Groups, delimiter: str) -> set[str]:
    """The meanings that files leave no doubt about. A decimal mark speaks only for files with the same delimiter."""
    shown = set()
    for spelling, group in groups.items():
        format, *rivals = spelling.formats
        if rivals or (format is None and not group.facts.plain.has_fraction):
            continue
        if spelling.delimiter == delimiter or (not spelling.delimiter and delimiter != ";"):
            shown.add(_meaning(format))
        if spelling.has_decimal_commas and not spelling.delimiter:  # a schema's word, which is sure only for semicolons
            shown |= {","} if delimiter == ";" else {",", "."}
    return shown


def settled_facts(groups: Groups, formats: Formats) -> CellFacts:
    """The facts of all the cells, each read in its own file's format."""
    if len(formats) < len(groups):
        return TEXT
    own = [(format, groups[spelling].under(format)) for spelling, format in formats.items()]
    # 192.168.100.200 and 555 123 456 are seldom numbers, unless a schema has said so.
    marks = [number_marks(format)[0] for spelling, format in formats.items() if format and spelling.delimiter]
    is_doubtful = {".", " "} & {*marks} and not any(each.has_decimal_commas and not each.delimiter for each in groups)
    if is_doubtful and not any(facts.has_fraction for format, facts in own if _meaning(format) == ","):
        return TEXT
    return reduce(CellFacts.merged, (facts for _, facts in own), CellFacts())


def reads_all(format: str | None, groups: Groups, formats: Formats) -> bool:
    """Whether one format gives every file the values that its own would."""

    def reads(group: Group, own: str | None) -> bool:
        if own == format or not group.facts.plain.has_value:
            return True
        facts = group.under(format)
        return bool(facts.readings) and (_meaning(own) == _meaning(format) if own else facts == group.facts.plain)

    return all(reads(group, formats.get(spelling)) for spelling, group in groups.items())


def common_format(groups: Groups, formats: Formats) -> str | None:
    return next((format for format in formats.values() if format and reads_all(format, groups, formats)), None)


def is_open(groups: Groups) -> bool:
    """Whether the column's type alone says too little to judge later files by."""
    if any(spelling.has_decimal_commas for spelling in groups):
        return True
    possible = cell_kernel.ANY
    for spelling, group in groups.items():
        possible &= reduce(int.__or__, (group.under(format).readings for format in spelling.formats))
    if not possible or not groups:
        return False
    return list(groups) != [PLAIN] or groups[PLAIN].facts.plain.type() == TEXT.type()


def to_json(groups: Groups) -> list[dict[str, Any]]:
    def spelt(facts: CellFacts) -> dict[str, Any]:
        names = [name for name, reading in _READINGS.items() if facts.readings & reading]
        return {name: value for name, value in facts._asdict().items() if value} | {"readings": names}

    return [
        {
            "formats": list(spelling.formats),
            "delimiter": spelling.delimiter,
            "plain": spelt(group.facts.plain),
            "formatted": {format: spelt(facts) for format, facts in group.facts.formatted.items()},
        }
        for spelling, group in groups.items()
    ]


def from_json(saved: list[Mapping[str, Any]]) -> Groups:
    def parsed(facts: dict[str, Any]) -> CellFacts:
        return CellFacts(**facts | {"readings": sum(_READINGS[name] for name in facts["readings"])})

    return {
        Spelling(tuple(each["formats"]), each["delimiter"]): Group(
            ColumnFacts(parsed(each["plain"]), {format: parsed(facts) for format, facts in each["formatted"].items()})
        )
        for each in saved
    }
