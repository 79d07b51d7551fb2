"""Tells a CSV file's header from the titles above it and from its data."""

import re
from collections import Counter
from itertools import pairwise, takewhile

from shardmill.errors import DataError, excerpt
from shardmill.formats.csv.rows import Row
from shardmill.formats.lines import BOM

_NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*")
_DATE = re.compile(r"\s*\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([T ]\d.*)?\s*")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or _DATE.fullmatch(cell))


def positional(width: int) -> list[str]:
    return [f"column_{index + 1}" for index in range(width)]


def title_rows(sample: list[Row], delimiter: str) -> tuple[int, bool]:
    """How many rows stand above the table, and whether they could as well be its first rows."""
    width = Counter(len(row.cells) for row in reversed(sample) if row.filled).most_common(1)[0][0]
    title = list(takewhile(lambda row: row.filled <= max(1, (width - 1) // 3), sample))
    table = [row for row in sample[len(title) :] if row.filled]
    # The last row may be a footer, which gets an error of its own.
    if not title or len(table) < 2 or any(len(row.cells) != width for row in table[: max(2, len(table) - 1)]):
        return 0, False
    header, body = table[0].cells, table[1:]
    is_index = len(title[0].cells) == 2 and not title[0].cells[0]  # the header of an index and one column
    if is_index or any(map(is_number, header)) or not all(header[1:-1]):
        return 0, False
    is_padded, is_set_apart = len(title[0].cells) == width, not title[-1].filled
    has_numbers = any(is_number(cell) for row in body for cell in row.cells)
    if has_numbers or ((is_set_apart or is_padded) and (width > 2 or delimiter == ",")):
        return len(title), is_padded and not is_set_apart
    return 0, False


def _are_labels(numbers: list[str]) -> bool:
    """Whether they count up as columns often do: years, or positions from 0."""
    if len(numbers) < 2 or not all(cell.strip().isdigit() and len(cell) < 10 for cell in numbers):
        return False
    values = list(map(int, numbers))
    is_usual = (values[0] == 0 and len(values) > 2) or 1900 <= values[0] <= 2100
    return is_usual and all(b == a + 1 for a, b in pairwise(values))


def _has_values(cells: list[str], next_cells: list[str]) -> bool:
    """Whether half of a row is numbers, or it has numbers and dates just where the next row has them."""
    numbers = list(filter(is_number, cells))
    if _are_labels(numbers) or not any(map(is_value, cells)):
        return False
    pairs = [(cell, below) for cell, below in zip(cells, next_cells, strict=False) if cell.strip() and below.strip()]
    is_alike = all(bool(kind.fullmatch(a)) == bool(kind.fullmatch(b)) for a, b in pairs for kind in (_NUMBER, _DATE))
    return (bool(pairs) and is_alike) or 2 * len(numbers) >= sum(bool(cell.strip()) for cell in cells)


def _recurring(cells: list[str], body: list[Row]) -> str | None:
    """A name that is also a value of its column, unless some column has text above numbers."""
    again = [cells, [BOM.decode("latin-1") + cells[0], *cells[1:]]] if len(cells) > 1 else []  # has its own error
    below = [row.cells for row in body if len(row.cells) == len(cells) and row.cells not in again]
    columns = list(zip(cells, zip(*below, strict=True), strict=False))
    name = next((name for name, column in columns if name.strip() and name in column), None)
    is_over_numbers = (
        not is_value(top) and any(column) and all(map(is_value, filter(None, column))) for top, column in columns
    )
    return None if name is None or any(is_over_numbers) else name


def refuse_data(first: Row, body: list[Row], *, is_known: bool) -> None:
    if _has_values(first.cells, body[0].cells if body else []):
        sign = f"it holds {excerpt(next(filter(is_value, first.cells)))}"
    elif not is_known and (name := _recurring(first.cells, body)):
        sign = f"{excerpt(name.encode('latin-1').decode(errors='replace'))} comes again below it"
    else:
        return
    remedy = "Pass `--no-header` if the file has no header, or `--header` if this is it."
    raise DataError(f"the first row looks like data, not names: {sign}", remedy, row=first.line)


def names(header: Row, *, is_marked: bool) -> tuple[list[str], list[str]]:
    """The names of all the columns, and of those under an empty cell."""
    try:
        cells = [cell.encode("latin-1").decode() for cell in header.cells]
    except UnicodeDecodeError:
        remedy = "Name its encoding with --encoding, such as cp1252."
        raise DataError("it is not UTF-8 text", remedy, row=header.line) from None
    if not is_marked and any("\0" in cell for cell in cells):
        remedy = "Name its encoding with --encoding, such as utf-16-le."
        raise DataError("it is not UTF-8 text", remedy, row=header.line)
    stripped = [cell.strip() for cell in cells]
    cells = stripped if not is_marked and len(set(stripped)) == len(set(cells)) else cells
    for name, count in Counter(filter(None, cells)).items():
        if count > 1:
            cause = f"the header names {excerpt(name)} {count} times"
            raise DataError(cause, "Give each column its own name, or pass `--no-header`.", row=header.line)
    every = list(cells)
    for index, name in enumerate(positional(len(cells)) if cells.count("") > 1 else []):
        while not cells[index] and (not every[index] or every[index] in cells):
            every[index], name = name, name + "_"
    return every, [name for name, cell in zip(every, cells, strict=True) if not cell]
