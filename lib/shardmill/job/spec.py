"""A job's options, defined once for the command line, pipeline files and Python.

The command line builds its help from this module, so it imports neither pyarrow nor Numba.
"""

import codecs
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError, field_validator, model_validator

from shardmill.dataset import Mode
from shardmill.errors import UsageError
from shardmill.formats.names import COMPRESSED_SUFFIXES, Compression, Format, format_of, without_codec
from shardmill.options.steps import StepOptions, names
from shardmill.schema import RecordType
from shardmill.schema.yaml_file import Model, mistake, mistakes

Engine = Literal["local", "spark", "beam"]

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_SIZE = r"\s*([0-9]+(?:\.[0-9]+)?)\s*(?:([kmg]i?)b?|(b))?\s*"
_SMALLEST_SHARD = 1000
_DEFAULT_SIZES = "100MB-200MB"


def cores() -> int:
    """The default number of workers."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class SizeRange(NamedTuple):
    least: int
    most: int

    @property
    def middle(self) -> int:
        return (self.least + self.most) // 2

    @classmethod
    def parse(cls, text: str) -> "SizeRange":
        match = re.fullmatch(f"{_SIZE}(?:-{_SIZE})?", text.lower())
        if not match:
            raise ValueError(f"{text!r} is not a size. Write one such as 150MB, or a range such as 100MB-200MB")
        low, low_unit, in_bytes, high, high_unit, _ = match.groups("")
        first = float(low) * _UNITS[low_unit or ("" if in_bytes else high_unit)]  # 100-200MB shares its unit
        third = round(first / 3)
        sizes = cls(round(first), round(float(high) * _UNITS[high_unit])) if high else cls(2 * third, 4 * third)
        if sizes.most < 2 * sizes.least:
            raise ValueError(
                "the maximum must be at least twice the minimum, or some totals could not be cut. Widen it"
            )
        if sizes.most < _SMALLEST_SHARD:
            raise ValueError(f"{text!r} is under {_SMALLEST_SHARD} bytes. Add a unit, such as MB")
        return sizes


class ReadSpec(Model):
    """How to read an input."""

    input: tuple[str, ...] = Field(description="Files, folders or globs.")
    given_schema: Any = Field(
        default=None,
        alias="schema",
        description="A schema file, YAML or TFMD. Default: the input's manifest, else inferred.",
    )
    input_format: Format | None = Field(
        default=None, alias="from", description="The input's format. Default: from its names."
    )
    input_manifest: str | None = Field(default=None, description="The input's manifest, where it is kept elsewhere.")
    record_type: RecordType | None = Field(default=None, description="The kind of record, for an inferred schema.")
    floats: Literal["exact", "float32"] = Field(default="exact", description="float32 rounds doubles and decimals.")
    text_field: str = Field(default="text", description="The column that holds the text.")
    text_unit: Literal["line", "paragraph", "file"] = Field(default="line", description="What one row of text holds.")
    source_field: str | None = Field(default=None, min_length=1, description="Add a column of each row's file name.")
    encoding: str = Field(default="utf-8", description="The encoding of CSV, JSON Lines and text input.")
    delimiter: str | None = Field(default=None, description="What separates a CSV input's cells. Default: detected.")
    header: bool | None = Field(default=None, description="Whether a CSV input has a header. Default: it must.")
    skip_rows: NonNegativeInt | None = Field(default=None, description="Rows above a CSV's header. Default: detected.")
    input_split: str | None = Field(default=None, description="Read only this split of a dataset. Default: all.")
    workers: PositiveInt | None = Field(default=None, description="How many cores to use here. Default: all.")

    @classmethod
    def from_short_form(cls, given: Any) -> Any:
        """Takes `shard-size` and `from_` for `shard_size` and `from`, and path objects for paths."""
        if not isinstance(given, Mapping):
            return given
        options = {str(key).replace("-", "_").removesuffix("_"): _unwrapped(value) for key, value in given.items()}
        if isinstance(options.get("input"), str):
            options["input"] = [options["input"]]
        return {key: value for key, value in options.items() if value is not None}

    @field_validator("input")
    @classmethod
    def _check_input(cls, paths: tuple[str, ...]) -> tuple[str, ...]:
        if not paths or not all(paths):
            raise ValueError("a path is empty. Name a file, a folder or a glob")
        return paths

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
            return codecs.lookup(name).name.removesuffix("-sig")
        except LookupError:
            raise ValueError(f"{name!r} is not an encoding. Name one such as utf-8, cp1252 or utf-16") from None

    @field_validator("delimiter")
    @classmethod
    def _check_delimiter(cls, text: str | None) -> str | None:
        text = "\t" if text in ("tab", "\\t") else text
        if text is not None and (len(text) != 1 or not text.isascii() or text in '"\r\n\0'):
            raise ValueError(f"{text!r} cannot separate cells. Give one ASCII character, or the word tab")
        return text

    @property
    def most_bad_rows(self) -> int | None:
        """None where a bad row is an error."""
        return None

    def with_paths(self, resolve: Callable[[str], str]) -> Self:
        paths = {
            name: resolve(path)
            for name in ("output", "manifest", "input_manifest")
            if (path := getattr(self, name, None))
        }
        return self.model_copy(update={"input": tuple(map(resolve, self.input)), **paths})

    def given(self) -> dict[str, Any]:
        """The options that were set, by their public names."""
        return {type(self).model_fields[name].alias or name: getattr(self, name) for name in self.model_fields_set}

    @classmethod
    def of(cls, **options: Any) -> Self:
        """Mistakes raise UsageError."""
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            location, message = next(mistakes(error))
            cause, _, remedy = message.partition(". ")
            option = f"--{str(location[0]).replace('_', '-')}: " if location else ""
            raise UsageError(option + cause.removesuffix("."), remedy) from None


def _unwrapped(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_unwrapped(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class _WriteSpec(ReadSpec):
    """What to write, and how."""

    output: str = Field(min_length=1, description="A folder, or one file if its name ends as a format's does.")
    to: Format | None = Field(default=None, description="The output's format. Default: from its name, else tfrecord.")
    shard_size: str = Field(default=_DEFAULT_SIZES, description="Each shard's size on disk. MB is 10^6 bytes.")
    num_shards: PositiveInt | None = Field(
        default=None, description="Write this many shards, with equal record counts."
    )
    single_file: bool = Field(default=False, description="Write one file, whatever its name.")
    compression: Compression | None = Field(default=None, description="Default: none, or what a file's name says.")
    mode: Mode = Field(default="error", description="What to do where the output exists.")
    partition_by: tuple[str, ...] = Field(default=(), description="Write a column=value folder for each value.")
    drop_other_partitions: bool = Field(
        default=False, description="Let overwrite drop partitions that it does not write."
    )
    run_id: str | None = Field(default=None, min_length=1, description="An append repeated under one id adds nothing.")
    min_rows: NonNegativeInt = Field(default=0, description="Fail, keeping the old dataset, with fewer rows than this.")
    on_bad_rows: Literal["fail", "quarantine"] = Field(
        default="fail", description="quarantine sets bad rows aside, beside the dataset."
    )
    max_bad_rows: NonNegativeInt = Field(default=1000, description="Fail with more quarantined rows than this.")
    manifest: str | None = Field(default=None, description="Keep the manifest here, outside the output.")
    dry_run: bool = Field(default=False, description="Plan and check the job, but write nothing.")
    engine: Engine = Field(default="local", description="What runs the job.")
    engine_args: tuple[str, ...] = Field(default=(), description="Arguments for Spark or Beam.")
    temp_dir: str | None = Field(default=None, description="Where to spool data that can be read only once.")

    @field_validator("shard_size", mode="before")
    @classmethod
    def _check_shard_size(cls, size: Any) -> str:
        text = "-".join(map(str, size)) if isinstance(size, list) else str(size)
        SizeRange.parse(text)
        return text

    _split_columns = field_validator("partition_by", mode="before")(names)

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.partition_by and (self.is_single_file or self.output_format != "tfrecord"):
            raise mistake("only a folder of TFRecord shards has partitions. Leave this option out", "partition_by")
        if len(set(self.partition_by)) < len(self.partition_by):
            raise mistake("it names a column twice. Name each once", "partition_by")
        if self.mode in ("append", "overwrite-partitions") and (
            self.is_single_file or self.output_format != "tfrecord"
        ):
            raise mistake("only a folder of TFRecord shards can be added to. Choose another mode", "mode")
        if self.mode == "overwrite-partitions" and not self.partition_by:
            raise mistake("it replaces the partitions that a job writes. Add --partition-by", "mode")
        if self.manifest and f"{self.manifest}/".startswith(f"{self.output.rstrip('/')}/"):
            raise mistake("it lies inside the output. Leave it out, or name a file elsewhere", "manifest")
        return self

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        chosen = {"shard_size": self.shard_size != _DEFAULT_SIZES, "num_shards": self.num_shards is not None}
        for option in (name for name, is_set in chosen.items() if is_set):
            if self.is_single_file:
                raise mistake("the output is one file. Name a folder, or leave this option out", option)
        if all(chosen.values()):
            raise mistake("a count and a size exclude each other. Leave out --shard-size", "num_shards")
        if self.num_shards and self.output_format != "tfrecord":
            raise mistake(
                "only TFRecord output has a count of shards. Leave it out, or use --single-file", "num_shards"
            )
        named = without_codec(self.output)[1] if self.is_single_file else None
        if named not in (None, *COMPRESSED_SUFFIXES):
            raise mistake(f"{named} output is not offered. End the name with .gz", "output")
        if named and self.compression not in (None, named):
            raise mistake(f"the output's name says {named}. Rename it, or leave this option out", "compression")
        if self.output_format == "parquet" and self.output_compression != "none":
            raise mistake("Parquet compresses its own pages. Leave this option out", "compression")
        if self.is_single_file and not named and self.output_format != "tfrecord" and self.output_compression != "none":
            suffix = COMPRESSED_SUFFIXES[self.output_compression]
            raise mistake(f"readers tell compressed text by its name. End the output's with {suffix}", "compression")
        if self.engine_args and self.engine == "local":
            raise mistake("the local engine takes no arguments. Choose spark or beam", "engine")
        return self

    @property
    def most_bad_rows(self) -> int | None:
        return self.max_bad_rows if self.on_bad_rows == "quarantine" else None

    @property
    def is_single_file(self) -> bool:
        return self.single_file or format_of(self.output) is not None

    @property
    def output_format(self) -> Format:
        return self.to or format_of(self.output) or "tfrecord"

    @property
    def output_compression(self) -> Compression:
        named = without_codec(self.output)[1] if self.is_single_file else None
        return self.compression or next((name for name in COMPRESSED_SUFFIXES if name == named), "none")

    @property
    def sizes(self) -> SizeRange:
        return SizeRange.parse(self.shard_size)


class JobSpec(StepOptions, _WriteSpec):
    """A conversion."""

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        for option in ("shuffle", "index", "tfds"):
            if getattr(self, option) and self.output_format != "tfrecord":
                raise mistake("it is for TFRecord output. Leave it out, or write TFRecord first", option)
        for option in ("split", "split_column", "tfds"):
            if getattr(self, option) and self.is_single_file:
                raise mistake("the output is one file. Name a folder, or leave this option out", option)
        if self.index and self.output_compression != "none":
            raise mistake("a compressed shard has no offsets to seek to. Leave out --compression", "index")
        if self.tfds and (self.partition_by or self.manifest or self.mode in ("append", "overwrite-partitions")):
            raise mistake(
                "it describes one run's plain folder. Leave out --partition-by, --manifest and append", "tfds"
            )
        if self.sequence_length and self.partition_by:
            raise mistake(
                "a window spans rows, so it has no column to partition by. Leave this option out", "partition_by"
            )
        return self

    def with_paths(self, resolve: Callable[[str], str]) -> Self:
        return super().with_paths(resolve).model_copy(update=self.step_paths(resolve))
