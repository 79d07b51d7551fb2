"""Files, folders and globs, expanded to files in a stable order."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from shardmill.storage import files
from shardmill.storage.files import File

_WILDCARD = re.compile(r"[*?\[]")


def is_hidden(relative_path: str) -> bool:
    """Markers, checksums and staging folders, by Hadoop's rule."""
    return any(part.startswith(".") or (part.startswith("_") and "=" not in part) for part in relative_path.split("/"))


def natural_order(path: str) -> list[list[tuple[str, int, str]]]:
    """A sort key under which part-2 comes before part-10."""
    return [
        [(text, int(digits or -1), digits) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", part)]
        for part in path.split("/")
    ]


def expand(path: str) -> tuple[list[File], list[str]]:
    """The files and the folders that a path or a glob names."""
    # A real name wins over its reading as a glob, so `report[1].csv` is that file.
    if (size := files.size(path)) is not None:
        return [File(path, size)], []
    if files.is_folder(path):
        return [], [path]
    parts = path.split("/")
    first = next((index for index, part in enumerate(parts) if _WILDCARD.search(part)), None)
    if first is None:
        return [], []
    matches = set(_matches("/".join(parts[:first]) or "/", parts[first:]))
    return (
        [match for match in matches if isinstance(match, File)],
        [match for match in matches if isinstance(match, str)],
    )


def _matches(folder: str, patterns: list[str]) -> Iterator[File | str]:
    pattern, rest = patterns[0], patterns[1:]
    found, folders = files.children(folder)

    def fits(path: str) -> bool:
        name = files.name(path)
        return name == pattern or (not is_hidden(name) and fnmatchcase(name, pattern))

    if not rest:
        yield from (file for file in found if fits(file.path))
        yield from filter(fits, folders)
        return
    if pattern == "**":
        yield from _matches(folder, rest)
        rest = patterns
    for child in filter(fits, folders):
        yield from _matches(child, rest)
