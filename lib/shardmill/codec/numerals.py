"""Numbers with a decimal comma or marks between thousands, to plain spelling and back."""

import re
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.codec.kernels.cells import NOT_FINITE, NULL_WORDS
from shardmill.schema.types import number_marks


@cache
def pattern(format: str) -> str:
    """For a whole cell, in Python's syntax and Arrow's. Marks between thousands may be left out, but not misplaced."""
    group, point = (re.escape(mark).replace("\\ ", " ") for mark in number_marks(format))
    whole = f"[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+" if group else "[0-9]+"
    number = f"(?:(?:{whole})(?:{point}[0-9]+)?|{point}[0-9]+)(?:[eE][-+]?[0-9]+)?"
    return f"^ *(?:[-+]?{number}|{'|'.join(map(re.escape, NOT_FINITE + NULL_WORDS))}) *$"


def to_plain(strings: pa.Array, format: str) -> pa.Array:
    """Raises ValueError where the format does not spell each value."""
    if pc.match_substring_regex(strings, pattern(format)).false_count:
        raise ValueError
    group, point = number_marks(format)
    strings = pc.replace_substring(strings, group, "") if group else strings
    return strings if point == "." else pc.replace_substring(strings, point, ".")


def from_plain(strings: pa.Array, format: str) -> pa.Array:
    group, point = number_marks(format)
    strings = strings if point == "." else pc.replace_substring(strings, ".", point)
    while group:
        grouped = pc.replace_substring_regex(strings, "^(-?[0-9]+)([0-9]{3})", rf"\1{group}\2", max_replacements=1)
        if grouped.equals(strings):
            break
        strings = grouped
    return strings
