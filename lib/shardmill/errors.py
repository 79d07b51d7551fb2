"""The exceptions that Shardmill raises, and the phrases that their messages share."""

import difflib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

# Quoted text is matched first, so that an option's name inside a user's value is left alone.
_OPTION = re.compile(
    r"""(?<!\w)b?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|`--(?P<set>[a-z-]+)(?: (?P<value>[^`]+))?`|`[^`]*`"""
    r"|(?<![\w/.-])--(?P<named>[a-z][a-z-]*[a-z])"
)


def in_python(text: str) -> str:
    """Respell a message's options: --run-id becomes `run_id`, and `--mode append` becomes `mode="append"`."""

    def respelt(match: re.Match[str]) -> str:
        if not (flag := match["named"] or match["set"]):
            return match[0]
        name = "from_" if flag == "from" else flag.replace("-", "_")
        if match["value"]:
            return f"`{name}={json.dumps(match['value'].strip(chr(39)), ensure_ascii=False)}`"
        return f"`{name}`" if match["named"] else f"`{name.removeprefix('no_')}={not name.startswith('no_')}`"

    return _OPTION.sub(respelt, text)


class ShardmillError(Exception):
    """Something that the user can mend: where it is, its cause and its remedy.

    The cause and the remedy name options as the command line does, and `str` spells them for Python.
    """

    def __init__(
        self,
        cause: str,
        remedy: str = "",
        *,
        path: str | None = None,
        place: str | None = None,
        column: str | None = None,
        row: int | None = None,
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy
        self.path = path
        self.place = place
        self.column = column
        # An index into the batch at hand, until a reader turns it into a place in a file.
        self.row = row

    @property
    def args(self) -> tuple[str]:  # type: ignore[override]
        """Beam rebuilds an exception's message from this."""
        return (str(self),)

    # Not named `message`: PyTorch would then rebuild a worker's error with a keyword of that name.
    def describe(self, spell: Callable[[str], str] = str) -> str:
        """The whole message, by default as the command line shows it."""
        place = self.place or (None if self.row is None else f"row {self.row + 1}")
        column = None if self.column is None else f"column {self.column!r}"
        where = ", ".join(part for part in (self.path, place, column) if part)
        text = spell(f"{self.cause.removesuffix('.')}. {self.remedy}".rstrip())
        return f"{where}: {text}" if where else text

    def __str__(self) -> str:
        return self.describe(in_python)


class UsageError(ShardmillError):
    """The options are wrong, whatever the data."""


class SchemaError(ShardmillError):
    """A schema or pipeline is wrong, or does not fit its input."""


class DataError(ShardmillError):
    """The input holds something that cannot be converted without changing it."""

    # Gives the errors of the batch's other bad rows, as far as the check can tell. A quarantine takes them all at once.
    others: Callable[[], Iterable["DataError"]] = tuple

    def with_others(self, others: Callable[[], Iterable["DataError"]]) -> Self:
        self.others = others
        return self

    def amend(self, change: Callable[["DataError"], None]) -> None:
        """Make a change to this error, and to the others'."""

        def changed(error: DataError) -> DataError:
            change(error)
            return error

        others = changed(self).others
        self.others = lambda: map(changed, others())

    def move(self, to_row: Callable[[int], int]) -> None:
        """Turn an index into one batch into an index into another."""
        if self.row is not None:
            self.amend(lambda error: setattr(error, "row", to_row(error.row or 0)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause,), {name: value for name, value in vars(self).items() if name != "others"}


class BatchTooLongError(DataError):
    """The rows are fine, but a type's narrow indices cannot count so many in one batch."""


class NewerFormatError(DataError):
    """A later release wrote the dataset, so it is not damaged although it cannot be read."""


class StorageError(ShardmillError):
    """A file or folder is missing, is in the way, or cannot be reached."""


class StorageFailedError(StorageError):
    """A call to a disk or a store failed, so the same job may pass when it is run again.

    `is_passing` says that trying only the task again may help, as after a 503, so an engine is left to retry it.
    """

    def __init__(self, cause: str, remedy: str = "", *, is_passing: bool = False, **where: Any) -> None:
        super().__init__(cause, remedy, **where)
        self.is_passing = is_passing


def refuse_any(errors: Iterator[DataError]) -> None:
    """Raise the first of a batch's errors, with the rest as its others."""
    with suppress(StopIteration):  # a local variable would make a cycle, and keep the batch until a collection
        raise next(errors).with_others(lambda: errors)


@contextmanager
def in_column(name: str) -> Iterator[None]:
    try:
        yield
    except ShardmillError as error:
        error.column = name
        raise


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into the command that mends it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{error.name} is not installed",
            f"Install the extra: pip install '.[{extra}]' in Shardmill's source folder.",
        ) from error


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The nearest valid word or, failing that, the first few."""
    by_spelling = {name.casefold(): name for name in known}
    if nearest := difflib.get_close_matches(word.casefold(), by_spelling, n=1):
        return f"Did you mean {by_spelling[nearest[0]]!r}?"
    return f"Choose from: {listing(by_spelling.values(), 24)}." if by_spelling else ""


def listing(names: Iterable[str], most: int = 8) -> str:
    every = list(names)
    rest = f" and {len(every) - most} more" if len(every) > most else ""
    return ", ".join(map(repr, every[:most])) + rest


def excerpt(value: object) -> str:
    """A value as it may appear in a message: short, with control characters escaped."""
    text = repr(value[:61]) if isinstance(value, str | bytes) else str(value)
    return text if len(text) <= 60 else text[:57] + "..."
