"""Reads what TFDS keeps beside its shards: their splits, and their features' types. Needs no TFDS."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pyarrow as pa

from shardmill.dataset.inputs.entries import InputFile
from shardmill.dataset.tfds import FEATURES, INFO
from shardmill.errors import DataError
from shardmill.formats.base import SharedSchema
from shardmill.formats.tfrecord.framing import is_tfrecord
from shardmill.schema import types
from shardmill.schema.model import Feature, Schema
from shardmill.storage import files

_SHARD = re.compile(r"-[^/]+\.tfrecord-[0-9]+-of-[0-9]+$")
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_NUMBERS = re.compile(r"u?int(8|16|32|64)|float(16|32|64)")
# An Example has no doubles, so TFDS rounds them. Whether a string is text is left to its values.
_STORED = {"float64": "float32", "bfloat16": "float32", "bool": "bool", "string": "string"}

Shape = tuple[int | None, ...]


@contextmanager
def _parsed(path: str) -> Iterator[Any]:
    try:
        yield json.loads(files.read_bytes(path))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = f"it is not as TFDS writes it: {error}"
        raise DataError(cause, "Restore it, or move it away to read the shards without it.", path=path) from error


class TfdsFolder:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._patterns: dict[str, re.Pattern[str]] = {}
        self._declared: SharedSchema | None = None
        with _parsed(files.join(folder, INFO)) as info:
            splits = info.get("splits") if isinstance(info, dict) else None
            # Hugging Face gives a file of its own this name, and its splits are no list.
            if isinstance(splits, list):
                self._patterns = {split["name"]: _pattern(split) for split in splits}
        if self._patterns and files.size(path := files.join(folder, FEATURES)) is not None:
            with _parsed(path) as described:
                self._declared = SharedSchema(Schema.of(dict(_features(described, "", ()))))

    def shard(self, entry: InputFile) -> InputFile | None:
        name = files.relative(entry.file.path, self._folder)
        split = next((split for split, pattern in self._patterns.items() if pattern.fullmatch(name)), None)
        return replace(entry, split=split, declared=self._declared) if split else None


def _pattern(split: dict[str, Any]) -> re.Pattern[str]:
    if not re.fullmatch(r"[\w-]+", split["name"]):
        raise ValueError(f"{split['name']!r} cannot name a split")
    fields = {"SPLIT": re.escape(split["name"]), "DATASET": r"\w+", "FILEFORMAT": "tfrecord"}
    parts = re.split(r"\{(\w+)\}", split.get("filepathTemplate") or _TEMPLATE)
    numbers = "[0-9]+(-of-[0-9]+)?"
    return re.compile(
        "".join(fields.get(part, numbers) if at % 2 else re.escape(part) for at, part in enumerate(parts))
    )


def in_folders(entries: list[InputFile], skipped: list[str]) -> list[InputFile]:
    """Describe the shards of any TFDS folders among a folder's files, and pass over their labels and the like."""
    for home in [files.parent(each.file.path) for each in entries if each.file.path.endswith(f"/{INFO}")]:
        inside = [each for each in entries if each.file.path.startswith(f"{home}/") and not each.manifest]
        if not any(".tfrecord" in files.name(each.file.path) for each in inside):
            continue
        folder = TfdsFolder(home)
        shards = {each.file.path: shard for each in inside if (shard := folder.shard(each))}
        beside = [each.file for each in inside if shards and files.parent(each.file.path) == home]
        extras = {file.path for file in beside if file.path not in shards and not _may_be_shard(file)}
        skipped += sorted(path for path in extras if files.name(path) not in (INFO, FEATURES))
        entries = [shards.get(each.file.path, each) for each in entries if each.file.path not in extras]
    return entries


def _may_be_shard(file: files.File) -> bool:
    return ".tfrecord" in files.name(file.path) or (file.size > 0 and is_tfrecord(file))


def named(entries: list[InputFile]) -> list[InputFile]:
    """Describe the shards of TFDS among files that were named, or that a glob matched."""
    homes = {files.parent(each.file.path) for each in entries if not each.manifest and _SHARD.search(each.file.path)}
    known = {home: TfdsFolder(home) for home in homes if files.size(files.join(home, INFO)) is not None}
    if not known:
        return entries
    return [(own.shard(each) if (own := known.get(files.parent(each.file.path))) else None) or each for each in entries]


def _features(described: dict[str, Any], key: str, outer: Shape) -> Iterator[tuple[str, Feature]]:
    """The features of the kinds that we know, by their keys. `outer` has the lengths of the sequences around."""
    if "featuresDict" in described:
        for name, member in described["featuresDict"].get("features", {}).items():
            yield from _features(member, f"{key}/{name}" if key else name, outer)
    elif "sequence" in described:
        length = int(described["sequence"].get("length", -1))
        yield from _features(described["sequence"]["feature"], key, (*outer, length if length > 0 else None))
    elif feature := _leaf(described, outer):
        yield key, feature


def _leaf(described: dict[str, Any], outer: Shape) -> Feature | None:
    if "tensor" in described:
        return _tensor(described["tensor"], outer)
    if "boundingBox" in described:
        return _shaped(pa.float32(), (*outer, 4))
    kinds = {"classLabel": pa.int64(), "text": pa.string(), "image": pa.binary()}
    return next((_shaped(type_, outer) for kind, type_ in kinds.items() if kind in described), None)


def _tensor(tensor: dict[str, Any], outer: Shape) -> Feature | None:
    shape = tuple(None if int(size) < 0 else int(size) for size in tensor.get("shape", {}).get("dimensions", ()))
    dtype, encoding = tensor["dtype"], tensor.get("encoding", "none")
    is_number = _NUMBERS.fullmatch(dtype)
    if encoding == "bytes" and is_number and not outer and shape and None not in shape[1:]:
        return Feature(type=dtype, shape=shape, encoding="raw")
    if encoding != "none":
        return _shaped(pa.binary(), outer)
    if not (is_number or dtype in _STORED) or (shape and tensor.get("optional")):
        return None
    return _shaped(types.parse(_STORED.get(dtype, dtype)), (*outer, *shape))


def _shaped(element: pa.DataType, shape: Shape) -> Feature | None:
    """TFDS lays out a ragged inner axis in a way of its own, so such a feature's keys are inferred."""
    return None if None in shape[1:] or 0 in shape else Feature.from_arrow(pa.field("", types.shaped(element, shape)))
