"""The manifest, which says what a dataset holds."""

import json
import re
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from shardmill.errors import DataError
from shardmill.formats import COMPRESSED_SUFFIXES, FORMATS
from shardmill.formats.base import LineStyle, Mark
from shardmill.options.writing import Compression
from shardmill.schema.model import Feature, Schema
from shardmill.schema.yaml_file import report
from shardmill.storage import files

FORMAT_VERSION = 1


def checked_inside(path: str) -> str:
    """Return the relative path, or raise ValueError if it could lead out of its folder."""
    if any(part in ("", ".", "..") for part in re.split(r"[/\\]", path)):
        raise ValueError(f"the path {path!r} leads outside the dataset")
    return path


@dataclass(frozen=True)
class Shard:
    path: str  # from the manifest's folder
    records: int
    bytes: int
    crc32c: int  # of the whole file
    marks: tuple[Mark, ...] = ()


@dataclass(frozen=True)
class Manifest:
    """What a dataset holds: its `schema`, its `shards`, its `splits`, and its totals of `records` and `bytes`."""

    format: str
    compression: Compression
    runs: tuple[str, ...]
    schema: Schema
    shards: tuple[Shard, ...]
    line_style: LineStyle | None = None  # of a text input, for the way back
    run_ids: tuple[str, ...] = ()  # the names that users gave their runs
    partition_by: tuple[str, ...] = ()
    # The partition columns that the records leave out, with their types where those are known.
    folder_columns: dict[str, Feature | None] = field(default_factory=dict)
    spark_fields: dict[str, Any] = field(default_factory=dict)  # as JSON, where Arrow's type does not tell Spark's
    splits: tuple[str, ...] = ()  # each a folder at the top
    side_files: tuple[str, ...] = ()  # what else the dataset owns, such as vocabularies
    shard_size: tuple[int, int] | None = None  # the range that the last run was given
    quarantined: int = 0
    filtered: int = 0  # rows that a condition, a sample or rebalancing left out
    steps: tuple[dict[str, Any], ...] = ()  # each run's, with their settings and counts
    options: dict[str, str] = field(default_factory=dict)  # those that an append must repeat
    before_steps: dict[str, Feature | None] = field(default_factory=dict)  # what steps changed; None if they made it

    undecided: dict[str, Any] = field(default_factory=dict)

    @property
    def has_records(self) -> bool:
        """Whether its files hold Examples, and not a table in another format."""
        return FORMATS[self.format].has_records

    @property
    def records(self) -> int:
        return sum(shard.records for shard in self.shards)

    @property
    def bytes(self) -> int:
        return sum(shard.bytes for shard in self.shards)

    @property
    def suffix(self) -> str:
        return FORMATS[self.format].suffixes[0] + COMPRESSED_SUFFIXES[self.compression]

    def split_of(self, shard: Shard) -> str | None:
        return shard.path.partition("/")[0] if self.splits else None

    def to_dict(self) -> dict[str, Any]:
        optional = {
            "line_style": self.line_style and asdict(self.line_style),
            "run_ids": list(self.run_ids),
            "partition_by": list(self.partition_by),
            "folder_columns": {name: feature and feature.type for name, feature in self.folder_columns.items()},
            "spark_fields": self.spark_fields,
            "shard_size": list(self.shard_size or ()),
            "quarantined": self.quarantined,
            "filtered": self.filtered,
            "options": self.options,
            "undecided": self.undecided,
            "steps": list(self.steps),
            "before_steps": {
                name: feature and feature.model_dump(mode="json", by_alias=True, exclude_defaults=True)
                for name, feature in self.before_steps.items()
            },
            "splits": list(self.splits),
            "side_files": list(self.side_files),
        }
        return {
            "format_version": FORMAT_VERSION,
            "format": self.format,
            "compression": self.compression,
            "runs": list(self.runs),
            "records": self.records,
            "schema": self.schema.to_dict(),
            **{key: value for key, value in optional.items() if value},
            "shards": [{key: value for key, value in vars(shard).items() if value != ()} for shard in self.shards],
        }

    @classmethod
    def from_dict(cls, content: Any) -> "Manifest":
        return _adapter().validate_python(content)

    @classmethod
    def load(cls, path: str) -> "Manifest":
        try:
            content = json.loads(files.read_bytes(path))
            if (version := content["format_version"]) > FORMAT_VERSION:
                cause = f"its format version is {version}, and this release reads up to {FORMAT_VERSION}"
                raise DataError(cause, "Upgrade Shardmill.", path=path)
            manifest = cls.from_dict(content)
            if manifest.format not in FORMATS:
                raise ValueError(f"{manifest.format!r} is not a format")
            for name in manifest.side_files:
                checked_inside(name)
            for shard in manifest.shards:
                checked_inside(shard.path)
                offsets = [0, *(mark.offset for mark in shard.marks), shard.bytes]
                if offsets != sorted(offsets):
                    raise ValueError(f"the marks of {shard.path!r} are out of order")
            if content["records"] != manifest.records:
                raise ValueError("its shards do not add up to its count of records")
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            reason = report(error).cause if isinstance(error, ValidationError) else error
            raise DataError(
                f"the manifest is damaged: {reason}",
                "Restore it, or delete it to read the shards as any other TFRecord files.",
                path=path,
            ) from error
        return manifest


@cache
def _adapter() -> TypeAdapter[Manifest]:
    return TypeAdapter(Manifest)
