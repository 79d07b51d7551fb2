"""Finds the bad rows of a chunk, and stops a task that has too many."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise
from typing import Any, TypeVar

import pyarrow as pa

from shardmill.errors import BatchTooLongError, DataError, in_column
from shardmill.formats import lookahead
from shardmill.formats.chunks import BadRow, Chunk

Column = TypeVar("Column")

_MOST_TRIES = 64


def converted(chunks: Iterable[Chunk], convert: Callable[[Chunk], Any], *, sifts: bool) -> Iterator[Chunk]:
    """As `sifted` gives each chunk, on the task's spare cores."""
    return chain.from_iterable(lookahead.mapped(lambda chunk: sifted(chunk, convert, sifts=sifts), chunks))


def sifted(chunk: Chunk, convert: Callable[[Chunk], Any], *, sifts: bool) -> Iterator[Chunk]:
    """The chunk with its data converted. If it `sifts`, the rows that cannot be are set aside.

    The first try is made at once, and any others only as the parts are taken.
    """
    if isinstance(chunk.data, BadRow):
        return iter([chunk])
    try:
        return iter([chunk._replace(data=convert(chunk))])
    except DataError as error:
        return _after(error, chunk, convert, sifts)


def _after(error: DataError, chunk: Chunk, convert: Callable[[Chunk], Any], sifts: bool) -> Iterator[Chunk]:
    """Go on without the rows that each error tells of. Where errors tell of few, halving finds them sooner."""
    lone_rows = 0
    for _ in range(_MOST_TRIES):
        is_bad_row = sifts and error.row is not None and chunk.length
        if not (is_bad_row or (isinstance(error, BatchTooLongError) and chunk.length > 1)):
            with chunk.located():
                raise error
        bad = _bad_rows(error, chunk, convert) if is_bad_row else {}
        if len(bad) == chunk.length:
            yield from chunk.all_bad(bad)
            return
        if not bad or (lone_rows := lone_rows + (len(bad) == 1)) > 1 or (rest := chunk.without(bad)) is None:
            break
        try:
            data = convert(chunk := rest)
        except DataError as later:
            error = later
        else:
            yield chunk._replace(data=data)
            return
    for start, stop in pairwise(dict.fromkeys([0, chunk.length // 2, chunk.length])):
        yield from sifted(chunk.part(start, stop), convert, sifts=sifts)


def _bad_rows(error: DataError, chunk: Chunk, convert: Callable[[Chunk], Any]) -> dict[int, BadRow]:
    """All the rows that an error tells of, or none unless the first and the last of them fail by themselves."""
    if chunk.length == 1:
        return {0: _set_aside(chunk, 0, error)}
    if not hasattr(chunk.data, "take"):
        return {}
    errors: dict[int, DataError] = {}
    for each in (error, *error.others()):
        each.column = error.column if each.column is None else each.column
        errors.setdefault(each.row or 0, each)
    for row in {min(errors), max(errors)}:
        with suppress(DataError):
            if 0 <= row < chunk.length:
                convert(chunk.part(row, row + 1))
            return {}
    return {row: _set_aside(chunk, row, each) for row, each in errors.items()}


def _set_aside(chunk: Chunk, row: int, error: DataError) -> BadRow:
    error.path = chunk.paths[row] if chunk.paths else chunk.path
    error.place, error.row, error.others = error.place or chunk.place(row) or None, None, tuple
    is_batch = isinstance(chunk.data, pa.RecordBatch)
    content = chunk.original(row) if chunk.original else chunk.data.slice(row, 1) if is_batch else None
    return BadRow(error.with_traceback(None), content)


def by_column(names: Iterable[str], convert: Callable[[str], Column]) -> dict[str, Column]:
    """Convert each column. An error also tells of the bad rows of the columns after its own."""

    def with_later(own: Callable[[], Iterable[DataError]]) -> Iterator[DataError]:
        yield from own()
        for name in rest:
            try:
                convert(name)
            except DataError as error:
                for each in (error, *error.others()) if error.row is not None else ():
                    each.column = name
                    yield each

    columns, rest = {}, iter(names)
    try:
        for name in rest:
            with in_column(name):
                columns[name] = convert(name)
    except DataError as error:
        error.others = partial(with_later, error.others)
        raise
    return columns


def within_limit(chunks: Iterable[Chunk], most: int | None) -> Iterator[Chunk]:
    """Stops a task as soon as its own bad rows are too many. Where `most` is None, the first is an error."""
    count, first = 0, ""
    for chunk in chunks:
        if bad := chunk.bad_rows:
            if most is None:
                raise bad[0].error
            count, first = count + sum(each.rows for each in bad), first or bad[0].error.describe()
            if count > most:
                raise too_many(most, first)
        yield chunk


def too_many(most: int, first: str) -> DataError:
    return DataError(f"more rows are bad than the {most:,} that --max-bad-rows allows. One is at {first}")
