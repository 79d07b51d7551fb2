"""Files, folders and globs, expanded to files in a stable order."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase

from shardmill.storage.failures import reporting as reporting
from shardmill.storage.files import File, children, described, is_folder, join, name, parent

_WILDCARD = re.compile(r"[*?\[]")

_Entries = tuple[list[File], list[str]]


def is_hidden(relative_path: str) -> bool:
    """Return whether Hadoop would skip this path as a marker, a checksum or a staging folder."""
    return any(part.startswith(".") or (part.startswith("_") and "=" not in part) for part in relative_path.split("/"))


def natural_order(path: str) -> list[list[tuple[str, int, str]]]:
    """Return a sort key under which part-2 comes before part-10."""
    return [
        [(text, int(digits or -1), digits) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", part)]
        for part in path.split("/")
    ]


def expand(path: str) -> _Entries:
    """Return the files and the folders that a path or a glob names."""
    # A real name wins over its reading as a glob, so `report[1].csv` is that file.
    if any(named := _named(path)):
        return named
    parts = path.split("/")
    first = next((index for index, part in enumerate(parts) if _WILDCARD.search(part)), None)
    if first is None:
        return [], []
    matches = set(_matches("/".join(parts[:first]) or "/", parts[first:]))
    return (
        [match for match in matches if isinstance(match, File)],
        [match for match in matches if isinstance(match, str)],
    )


def _named(path: str) -> _Entries:
    if (file := described(path)) is not None:
        return [file], []
    return [], [path] if is_folder(path) else []


def _matches(folder: str, patterns: list[str], tree: Callable[[str], _Entries] | None = None) -> Iterator[File | str]:
    """Yield what matches a glob's remaining parts, listing only the folders in which a wildcard must be matched."""
    pattern, rest = patterns[0], patterns[1:]
    if tree is None and pattern == "**" and rest and "://" in folder:
        tree = _tree(folder)
    if tree is None and not _WILDCARD.search(pattern):
        found, folders = _named(join(folder, pattern))
    else:
        found, folders = (tree or children)(folder)

    def fits(path: str) -> bool:
        own = name(path)
        return own == pattern or (not is_hidden(own) and fnmatchcase(own, pattern))

    if not rest:
        yield from (file for file in found if fits(file.path))
        yield from filter(fits, folders)
        return
    if pattern == "**":
        yield from _matches(folder, rest, tree)
        rest = patterns
    for child in filter(fits, folders):
        yield from _matches(child, rest, tree)


def _tree(root: str) -> Callable[[str], _Entries]:
    """List a whole tree at once, and return a stand-in for `children` that makes no further requests."""
    found: dict[str, list[File]] = defaultdict(list)
    folders: dict[str, set[str]] = defaultdict(set)
    for file in children(root, recursive=True)[0]:
        found[path := parent(file.path)].append(file)
        while len(path) > len(root):
            folders[parent(path)].add(path)
            path = parent(path)
    return lambda folder: (found[folder], list(folders[folder]))
