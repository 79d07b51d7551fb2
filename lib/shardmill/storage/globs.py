"""Files, folders and globs, expanded to files in a stable order."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import lru_cache

from shardmill.storage import links
from shardmill.storage.failures import reporting as reporting
from shardmill.storage.files import File, children, described, is_folder, join, name, parent

_PHOTO = r"\w{3}[0-9]{4}[^/]*\.(?i:jpe?g|tiff?|png)\Z"  # cameras start some names with an underscore: _DSC0001.JPG
_HIDDEN = re.compile(rf"/(\.|_(?!{_PHOTO})[^/=]*(/|\Z))")
_DIGITS = re.compile("[0-9]+")
_WILDCARD = re.compile(r"[*?\[]")

_Entries = tuple[list[File], list[str]]


def is_hidden(relative_path: str) -> bool:
    """Return whether Hadoop would skip this path as a marker, a checksum or a staging folder."""
    return _HIDDEN.search(f"/{relative_path}") is not None


def natural_order(path: str) -> str:
    """Return a sort key under which part-2 comes before part-10. It is one string, as there may be millions."""
    folder, slash, own = path.rpartition("/")
    return _folder_order(folder + slash) + _DIGITS.sub(_by_value, own)


@lru_cache(maxsize=256)
def _folder_order(folder: str) -> str:
    return _DIGITS.sub(_by_value, folder).replace("/", "\0")


def _by_value(digits: re.Match[str]) -> str:
    value = digits[0].lstrip("0")
    return f"\1{chr(ord('0') + len(value))}{value}{digits[0]}\1"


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
    if links.is_local(path) and os.path.islink(path) and not os.path.exists(path):
        return [File(path, links.UNREADABLE)], []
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
        found = found if rest else found + links.dangling(folder)

    def fits(path: str) -> bool:
        own = name(path)
        return own == pattern or (not is_hidden(own) and fnmatchcase(own, pattern))

    if not rest:
        yield from (file for file in found if fits(file.path))
        yield from filter(fits, folders)
        return
    if pattern == "**":
        yield from _matches(folder, rest, tree)
        rest, folders = patterns, [child for child in folders if not links.is_circle(child)]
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
