"""URIs, taken apart as plain text: `%`, `?` and `#` are characters of a key like any other."""

import glob
import os
import re
from typing import NamedTuple

from shardmill.errors import UsageError

_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "hdfs": "hdfs"}
_URI = re.compile(r"([a-z][a-z0-9+.-]*)://([^/]*)(.*)", re.IGNORECASE | re.DOTALL)
_ONE_SLASH = re.compile(r"([a-z][a-z0-9+.-]+):/(?!/)", re.IGNORECASE)  # a single letter is a Windows drive
_KNOWN = ", ".join(f"{name}://" for name in _SCHEMES)
_BUCKET = re.compile(r"[\w.-]+")
_NAME_NODE = re.compile(r"([\w.-]+@)?[\w.-]+(:[0-9]+)?")
_SECRET_PARAMETER = re.compile(r"\?(.*&)?[\w-]*(signature|credential|secret_key|token)=", re.IGNORECASE)


class Uri(NamedTuple):
    scheme: str
    authority: str  # a bucket, or a name node
    key: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}/{self.key}".rstrip("/")


def parse(path: str) -> Uri | None:
    """Take a URI apart, or return None for a local path. No error repeats the URI, which may hold a secret."""
    if mangled := _ONE_SLASH.match(path):
        if mangled[1].lower() in _SCHEMES:
            raise UsageError(
                f"a path starts with {mangled[0]} and no second slash",
                f"Write {mangled[0]}/, and pass it as a string: pathlib drops a slash.",
            )
        if not (os.path.lexists(path) or any(glob.iglob(path))):
            raise UsageError(
                f"{mangled[0]} is not a known file system",
                f"Give a local path, or one of {_KNOWN}. For a local folder of that name, write ./{mangled[0]}.",
            )
    if not (match := _URI.fullmatch(path)):
        return None
    given, authority, key = match.groups()
    if (scheme := _SCHEMES.get(given.lower())) is None:
        raise UsageError(f"{given}:// is not a known file system", f"Give a local path, or one of {_KNOWN}.")
    if scheme == "hdfs":
        authority = authority or "default"  # libhdfs's name for fs.defaultFS
    is_named = (_NAME_NODE if scheme == "hdfs" else _BUCKET).fullmatch(authority)
    if _SECRET_PARAMETER.search(path) or (not is_named and "@" in path):
        raise UsageError(
            f"a path under {given}:// holds credentials, which would end up in logs",
            "Take them out, and give them through the environment or a credentials file.",
        )
    if not is_named:
        form = "HOST:PORT/PATH" if scheme == "hdfs" else "BUCKET/KEY, with no wildcard, port or option in BUCKET"
        raise UsageError(f"a path under {given}:// does not say where the store is", f"Write {given}://{form}.")
    root = Uri(scheme, authority, "")
    return root._replace(key=_without_dots(key, root))


def is_inside(path: str, folder: str) -> bool:
    """Whether a path is a folder or lies in it, however the two are spelt and wherever their links lead."""
    return any(f"{own}/".startswith(f"{outer.rstrip('/')}/") for own in _names(path) for outer in _names(folder))


def _names(path: str) -> list[str]:
    path = re.sub("^file:/+", "/", path)
    if uri := parse(path):
        return [str(uri)]
    above, name = os.path.split(path := os.path.abspath(os.path.expanduser(path)))
    names = path, os.path.realpath(path), os.path.join(os.path.realpath(above), name)
    return [each.replace(os.sep, "/") for each in names]


def _without_dots(key: str, root: Uri) -> str:
    parts: list[str] = []
    for part in key.split("/"):
        if part == "..":
            if not parts:
                raise UsageError("a path's `..` leads above this root", "Write the path in full.", path=str(root))
            parts.pop()
        elif part not in ("", "."):
            parts.append(part)
    return "/".join(parts)
