"""The options that prepare rows for training. Like the job's spec, this imports neither pyarrow nor Numba."""

import math
import os
import pickle
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from shardmill.options import conditions
from shardmill.schema.yaml_file import Model, mistake

SPLIT_NAME = r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}"
MOST_SPLITS = 100
EVERY = "*"

Share = Annotated[float, Field(gt=0, le=1)]

# What gives the records their meaning, so that an append must repeat it.
_LASTING = ("split", "split_by", "split_column", "hash_buckets", "sequence_length", "end_of_text", "index", "tfds")
_NEEDS = {
    "split_by": "split",
    "class_shares": "rebalance",
    "files_root": "load_files",
    "sequence_length": "tokenizer",
    "end_of_text": "sequence_length",
    "drop_remainder": "sequence_length",
}


class Portable:
    """A function that can be pickled for another process, even if it is a lambda or a notebook's."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return _unpickled, (cloudpickle.dumps(self.function),)


def _unpickled(content: bytes) -> Portable:
    return Portable(pickle.loads(content))


def names(given: Any) -> Any:
    return [name.strip() for name in given.split(",")] if isinstance(given, str) else given


def _pairs(given: Any) -> Any:
    """`a=1,b`, or a list of such, as a mapping."""
    if not isinstance(listed := names(given), list):
        return {_spelt(key): value for key, value in given.items()} if isinstance(given, Mapping) else given
    pairs = [str(each).partition("=") for each in listed]
    mapping = {name.strip(): value.strip() if sign else None for name, sign, value in pairs}
    if len(mapping) < len(pairs):
        raise ValueError("it gives a name twice. Give each once")
    return mapping


def _spelt(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


class StepOptions(Model):
    where: str | None = Field(default=None, description="Keep the rows that meet a condition, as in SQL.")
    load_files: tuple[str, ...] = Field(default=(), description="Replace these columns' paths by the files' bytes.")
    files_root: str | None = Field(default=None, description="The folder those files lie in. Default: the input's.")
    transform: SkipJsonSchema[Any] = Field(default=None, description="From Python: a function from batch to batch.")
    non_finite: dict[str, str] = Field(
        default={}, description="For NaN and infinity in a feature: keep, fail, or a number to fill in."
    )
    split: dict[str, Share] = Field(default={}, description="Split the rows by a stable hash: train=0.8,test=0.2.")
    split_by: tuple[str, ...] = Field(default=(), description="Keep rows that share these columns in one split.")
    split_column: str | None = Field(default=None, description="The column that already names each row's split.")
    train_split: str | None = Field(default=None, description="The training split. Default: train, else the first.")
    sample: Share | None = Field(default=None, description="Keep this share of the training rows.")
    rebalance: str | None = Field(default=None, description="Thin out the training rows of this column's classes.")
    class_shares: dict[str, Share] = Field(
        default={}, description="Each class's share, as 0=0.7,1=0.3. Default: equal."
    )
    vocabulary: dict[str, PositiveInt | str | tuple[str, ...] | None] = Field(
        default={}, description="Replace values by ids: NAME learns all, NAME=N the commonest, NAME=FILE lists them."
    )
    hash_buckets: dict[str, Annotated[int, Field(gt=0, lt=2**63)]] = Field(
        default={}, description="Replace values by tf.strings.to_hash_bucket_fast's buckets."
    )
    tokenizer: str | None = Field(default=None, description="Tokenise the text: a Hugging Face name or a .json file.")
    sequence_length: Annotated[int, Field(gt=0, le=2**24)] | None = Field(
        default=None, description="Pack the documents' tokens into windows of this length."
    )
    end_of_text: str | None = Field(default=None, description="The token after each document. Default: detected.")
    drop_remainder: bool = Field(default=False, description="Drop the windows that would need padding.")
    shuffle: bool = Field(default=False, description="Shuffle all the records, within each split and partition.")
    seed: NonNegativeInt = Field(default=0, description="For shuffling, sampling and rebalancing. Default: 0.")
    index: bool = Field(default=False, description="Write a .tfindex file of offsets beside each shard.")
    tfds: bool = Field(default=False, description="Write the metadata that tfds.builder_from_directory needs.")

    _split_names = field_validator("load_files", "split_by", mode="before")(names)
    _split_pairs = field_validator("split", "class_shares", "hash_buckets", mode="before")(_pairs)

    @field_validator("where")
    @classmethod
    def _check_condition(cls, condition: str) -> str:
        conditions.parse(condition)
        return condition

    @field_validator("transform")
    @classmethod
    def _check_function(cls, function: Any) -> Portable:
        if not (callable(function) or isinstance(function, Portable)):
            raise ValueError("it is not a function. Give one from Python, which takes a RecordBatch and returns one")
        return function if isinstance(function, Portable) else Portable(function)

    @field_validator("non_finite", mode="before")
    @classmethod
    def _check_rules(cls, given: Any) -> Any:
        """A rule by itself is for every feature."""
        pairs = _pairs(str(given) if isinstance(given, int | float) else given)
        if not isinstance(pairs, Mapping):
            return pairs
        rules = dict((EVERY, name) if rule is None else (name, str(rule)) for name, rule in pairs.items())
        for rule in rules.values():
            is_number = re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", rule) and math.isfinite(float(rule))
            if rule not in ("keep", "fail", "fill") and not is_number:
                raise ValueError(f"{rule!r} is not a rule. Give keep, fail or a number, as in price=fail,score=0")
        return rules

    @field_validator("vocabulary", mode="before")
    @classmethod
    def _check_vocabularies(cls, given: Any) -> Any:
        def source(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return tuple(map(_spelt, value))
            if isinstance(value, str) and value.isdecimal():
                return int(value)
            return os.fspath(value) if isinstance(value, os.PathLike) else value

        pairs = _pairs(given)
        return {name: source(value) for name, value in pairs.items()} if isinstance(pairs, Mapping) else pairs

    @field_validator("split", "class_shares")
    @classmethod
    def _check_shares(cls, shares: dict[str, float]) -> dict[str, float]:
        if shares and not math.isclose(total := sum(shares.values()), 1, abs_tol=1e-6):
            raise ValueError(f"the shares add up to {total:g}. Make them add up to 1")
        return shares

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        for option, needed in _NEEDS.items():
            if getattr(self, option) and not getattr(self, needed):
                raise mistake(f"it needs --{needed.replace('_', '-')}. Add that, or leave this option out", option)
        for name in self.split:
            if not re.fullmatch(SPLIT_NAME, name):
                raise mistake(f"{name!r} cannot name a split. Use letters, digits, _ and -", "split")
        if len(self.split) > MOST_SPLITS:
            raise mistake(f"there are over {MOST_SPLITS} splits. Name fewer", "split")
        if self.split and self.split_column:
            raise mistake("the splits come from a hash or from a column. Leave out --split", "split_column")
        if self.split and self.train_split not in (None, *self.split):
            raise mistake("it is none of the splits. Name one of them", "train_split")
        if both := self.vocabulary.keys() & self.hash_buckets.keys():
            raise mistake(f"{both.pop()!r} also has a vocabulary. Keep one of the two", "hash_buckets")
        return self

    def step_paths(self, resolve: Callable[[str], str]) -> dict[str, Any]:
        """The options that hold paths, with those resolved."""
        paths: dict[str, Any] = {}
        if self.files_root:
            paths["files_root"] = resolve(self.files_root)
        if self.tokenizer and self.tokenizer.lower().endswith(".json"):
            paths["tokenizer"] = resolve(self.tokenizer)
        if self.vocabulary:
            given = self.vocabulary.items()
            paths["vocabulary"] = {name: resolve(each) if isinstance(each, str) else each for name, each in given}
        return paths

    @property
    def may_tally(self) -> bool:
        """Whether a step must see all the training rows first, unless the dataset has saved what it learnt."""
        return self.rebalance is not None or any(isinstance(each, int | None) for each in self.vocabulary.values())

    @property
    def needs_row_numbers(self) -> bool:
        return self.shuffle or self.sample is not None or self.rebalance is not None

    @property
    def columns_consulted(self) -> list[str]:
        """Those that steer the steps. The records need not hold them."""
        tested = conditions.parse(self.where).columns() if self.where else ()
        return list(dict.fromkeys([*tested, *self.split_by, *filter(None, [self.split_column, self.rebalance])]))

    @property
    def lasting(self) -> dict[str, str]:
        """The options that an append must repeat, as the command line spells them."""

        def spelt(value: Any) -> str:
            if isinstance(value, dict):
                return ",".join(f"{name}={each}" for name, each in value.items())
            return ",".join(value) if isinstance(value, tuple) else _spelt(value)

        options = {name: getattr(self, name) for name in _LASTING}
        options |= {"vocabulary": tuple(sorted(self.vocabulary)), "tokenizer": self.tokenizer is not None}
        options |= {"hash_buckets": dict(sorted(self.hash_buckets.items()))}
        return {name: spelt(value) for name, value in options.items() if value}
