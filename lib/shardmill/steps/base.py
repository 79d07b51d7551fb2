"""What every step takes, gives and declares."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import arrays
from shardmill.arrays.plain import to_plain
from shardmill.cells import spelling
from shardmill.cells.casting import cast, spell_cells
from shardmill.codec import Codec
from shardmill.codec.features import Conversion
from shardmill.codec.records import Block
from shardmill.dataset.manifest import Encoding
from shardmill.errors import DataError, SchemaError, did_you_mean, in_column
from shardmill.options.commands import ConvertOptions
from shardmill.schema import types
from shardmill.schema.model import Feature, Schema

MOST_VALUES = 5_000_000
_FEWEST_HELD = 1 << 16


@dataclass(frozen=True)
class Rows:
    """A batch on its way through the steps."""

    batch: pa.RecordBatch  # or a block, where records are copied as they are
    numbers: arrays.Ints  # each row's number in the input, which also seeds any random choice about it
    path: str | None = None
    split_names: tuple[str, ...] = ()
    splits: arrays.Ints | None = None  # each row's, as an index into the names
    is_traceable: bool = True  # whether the numbers still say where in the input the rows are
    counts: dict[str, int] = field(default_factory=dict)  # of the last step
    encoded: Sequence[tuple[Block, arrays.Ints]] = ()  # their records, with row indices, if the last step made them

    def __len__(self) -> int:
        return len(self.numbers)

    def counted(self, **counts: Any) -> "Rows":
        return replace(self, counts={name: int(count) for name, count in counts.items()})

    def kept(self, mask: arrays.Mask) -> "Rows":
        if mask.all():
            return self
        chosen, splits = arrays.from_numbers(np.flatnonzero(mask)), self.splits
        columns = [to_plain(column).take(chosen) for column in self.batch.columns]
        batch = pa.record_batch(columns, self.batch.schema.names) if columns else self.batch.slice(0, len(chosen))
        return replace(self, batch=batch, numbers=self.numbers[mask], splits=splits if splits is None else splits[mask])

    def with_column(self, name: str, values: pa.Array) -> "Rows":
        if (index := self.batch.schema.get_field_index(name)) < 0:
            return replace(self, batch=self.batch.append_column(name, values))
        return replace(self, batch=self.batch.set_column(index, name, values))

    def in_split(self, names: Container[str | None]) -> arrays.Mask:
        """Which rows lie in one of these splits. Where there are no splits, all do."""
        if self.splits is None:
            return np.ones(len(self), bool)
        return np.array([each in names for each in self.split_names], bool)[self.splits]


@dataclass
class Context:
    """What a step may know when it is made. The chain brings it up to date after each step."""

    options: ConvertOptions
    schema: Schema  # of the rows that the step takes
    input_splits: Mapping[str, str]  # each input file's split, where the output keeps them
    saved: Callable[[str], str | None]  # gives the path of a side file that the dataset already has
    first_rows: Callable[[], Rows]  # reads the input's start, through the steps so far
    written: Callable[[], Schema]  # gives `schema` without the columns that only steer steps
    encodings: Mapping[str, Encoding]  # of the features that the input already holds as ids
    training: tuple[str, ...] = ()  # the names that the training split may have

    def has_ids(self, feature: str, asked: Encoding, *, takes_any: bool = False) -> bool:
        """Whether the input already has the ids that are asked for, or any of their kind. None are encoded twice."""
        own = self.encodings.get(feature)
        if own is not None and own != asked and not (takes_any and own.option == asked.option):
            remedy = "Leave that option out to keep them, or convert the original input."
            raise SchemaError(
                f"it already holds the ids of {own}, and {asked} would give others", remedy, column=feature
            )
        return own is not None


class Regrouper(Protocol):
    """Makes new rows out of one task's rows, holding some back from batch to batch."""

    counts: Counter[str]

    def add(self, rows: Rows) -> Iterator[Rows]: ...

    def finish(self) -> Iterator[Rows]: ...


class Step:
    """One change to the rows. It is pickled to workers, and declares all that a job must know about it."""

    is_filter = False  # it leaves rows out, which the manifest counts
    is_slow = False  # it costs far more time and memory than encoding does
    can_resume = True  # its result depends only on the options and the input, so an earlier run's receipt holds
    most_rows = 2**62  # in one batch
    only_routes = False  # it does no more than choose each row's split
    keeps_records = False  # it does not even look at the rows, so records can be copied undecoded
    sees_helpers = True  # it comes before the columns that only steer steps are dropped
    needs_training = False  # what it does depends on which split is for training
    follows_tally = False  # the values that steps learn from are counted before it
    split_names: tuple[str, ...] | None = None  # if it chooses splits, those that are known before any row is read
    regrouper: Callable[[], Regrouper] | None = None  # for a last step that works across batches, in place of `apply`

    def __init__(self, schema: Schema, **settings: Any) -> None:
        self.schema = schema  # of the rows that it gives
        self.settings = settings  # for the manifest
        self.notes: list[str] = []  # for the summary

    @classmethod
    def made(cls, context: Context) -> Iterator["Step"]:
        """The steps of this kind that the options ask for."""
        raise NotImplementedError

    @classmethod
    def consulted(cls, options: ConvertOptions) -> Iterable[str | None]:
        """The columns that steer it. They are read even where the schema leaves them out of the records."""
        return ()

    @classmethod
    def may_learn(cls, options: ConvertOptions) -> bool:
        """Whether it must see all the training rows first, unless the dataset has saved what it learnt."""
        return False

    @classmethod
    def needs_row_numbers(cls, options: ConvertOptions) -> bool:
        return False

    def apply(self, rows: Rows) -> Rows:
        """Return the changed rows. It must keep no state, as a batch with a bad row is halved and tried again."""
        return rows

    def precede(self, codec: Codec) -> None:
        """The last step is told the codec that will encode its rows."""

    def encodings(self) -> dict[str, Encoding]:
        """What the ids that it makes stand for, by feature."""
        return {}

    def remark(self, report: Mapping[str, Any]) -> str | None:
        """A line for the summary, given its counts over the whole job. It may raise where they show a mistake."""
        return (
            f"--{report['step']} kept {report['rows_out']:,} of {report['rows_in']:,} rows." if self.is_filter else None
        )

    def side_files(self) -> dict[str, bytes]:
        """The files that are saved beside the data, by name."""
        return {}


class Column:
    """A column that an option names, by its own name or by its feature's."""

    def __init__(self, schema: Schema, name: str, option: str, givers: Any = None) -> None:
        givers = givers or schema.givers()
        own = schema.features[name].columns(name) if name in schema.features and name not in givers else []
        self.name = own[0].name if len(own) == 1 else name
        if self.name not in givers:
            raise SchemaError(
                f"{option} names it, but there is no such column", did_you_mean(name, givers), column=name
            )
        given, feature = givers[self.name]
        self.type, self._format = types.plain(given.type), schema.features[feature].format

    @classmethod
    def each(cls, schema: Schema, names: list[str], option: str) -> list["Column"]:
        givers = schema.givers()
        return [cls(schema, name, option, givers) for name in names]

    def of(self, rows: Rows) -> pa.Array:
        """Return the column in the schema's type, with its nulls kept whatever `fill` and `required` say."""
        with in_column(self.name):
            return cast(rows.batch.column(self.name), self.type, self._format)


class Replacing(Step):
    """A step that gives one feature new values. Another feature of the same column keeps the old ones."""

    def __init__(self, schema: Schema, name: str, option: str, **settings: Any) -> None:
        self.name = name if name in schema.features else schema.givers()[Column(schema, name, option).name][1]
        self._old = old = schema.features[self.name]
        self.element, self.shape = types.axes(types.plain(old.value_type))
        if old.pack or old.sparse or old.encoding or self.element.num_fields:
            cause = f"{option} takes single values and lists of them, with no pack, sparse or encoding"
            raise SchemaError(cause, "Name another feature.", column=name)
        (source,) = old.columns(self.name)
        self._source = self._target = source.name
        super().__init__(schema, **settings, feature=self.name)

    def becomes(self, type_: str, *, name: str | None = None, axes: tuple[None, ...] = ()) -> None:
        old, name, features = self._old, name or self.name, self.schema.features
        others = Schema.of({key: each for key, each in features.items() if key != self.name}, record="sequence_example")
        if name in others.features:
            raise SchemaError("a step makes a feature of this name", "Rename the input's with a schema.", column=name)
        self._target, taken = name, {*others.givers(), *others.sources()}
        while self._target in taken:
            self._target += "_"
        new = Feature(
            type=type_,
            shape=(*self.shape, *axes) or old.shape,
            required=old.required,
            key=old.key,
            sequence=old.sequence,
        ).changed(**{"from": None if self._target == name else self._target})
        changed = dict((name, new) if key == self.name else (key, each) for key, each in features.items())
        self.schema = Schema.of(changed, record=self.schema.record)

    def values(self, rows: Rows) -> pa.Array:
        with in_column(self._source):
            return Conversion(self.name, self._old).store([rows.batch.column(self._source)])

    def replaced(self, rows: Rows, change: Callable[[pa.Array], pa.Array]) -> Rows:
        values = self.values(rows)
        with in_column(self._source):
            return rows.with_column(self._target, with_leaves(values, change))


def with_leaves(array: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Apply `change` to the scalars of a plain array, and keep its lists and structs around them."""
    type_, valid = array.type, arrays.valid_mask(array)
    if isinstance(type_, pa.StructType):
        fields = [with_leaves(each, change) for each in array.flatten()]
        changed = pa.struct([old.with_type(new.type) for old, new in zip(type_, fields, strict=True)])
        return arrays.make_struct(changed, fields, len(array), valid)
    if not types.is_list(type_):
        return change(array)
    offsets, values = arrays.list_parts(array)
    with arrays.inside_lists(offsets):
        values = with_leaves(values, change)
    return arrays.make_list(types.list_like(type_, type_.value_field.with_type(values.type)), offsets, values, valid)


def as_keys(values: pa.Array) -> pa.Array:
    """Plain values as bytes that do not depend on their type's width: 7, 7.0 and '7' are one key."""
    if pa.types.is_floating(values.type):
        wide = values.cast(pa.float64())
        is_whole = pc.and_(pc.equal(pc.floor(wide), wide), pc.less(pc.abs(wide), 2.0**63))
        values = pc.coalesce(spelling.to_text(pc.if_else(is_whole, wide, None).cast(pa.int64())), spell_cells(values))
    elif not (types.is_text(values.type) or types.is_bytes(values.type)):
        values = spell_cells(values)
    return values.cast(pa.large_binary())


class Learning(Step, ABC):
    """A step that may have to see all the training rows first."""

    is_ready = False
    follows_tally = True

    @abstractmethod
    def seen(self, rows: Rows) -> pa.Array:
        """The values to count in these rows, as `as_keys` spells them."""

    @abstractmethod
    def learn(self, values: pa.Array, counts: list[int]) -> None:
        """Take the distinct values and how often each occurs, with the commonest first."""

    @abstractmethod
    def too_many(self) -> DataError: ...


class Tally:
    """Counts how often each value occurs in the training rows, for a step that learns."""

    def __init__(self, step: Learning) -> None:
        self._step = step
        self._parts = [pa.table({"values": pa.nulls(0, pa.large_binary()), "counts": pa.nulls(0, pa.int64())})]
        self._unmerged = 0

    def count(self, values: pa.Array) -> None:
        self.add(pa.Table.from_struct_array(pc.value_counts(values)))

    def add(self, counts: pa.Table) -> None:
        self._parts.append(counts)
        self._unmerged += counts.num_rows + 16
        if self._unmerged > max(self._parts[0].num_rows, _FEWEST_HELD):
            self.table()

    def table(self) -> pa.Table:
        summed = pa.concat_tables(self._parts).group_by("values", use_threads=False).aggregate([("counts", "sum")])
        if summed.num_rows > MOST_VALUES:
            raise self._step.too_many()
        self._parts, self._unmerged = [pa.table({"values": summed["values"], "counts": summed["counts_sum"]})], 0
        return self._parts[0]

    def teach(self) -> None:
        ranked = self.table().sort_by([("counts", "descending"), ("values", "ascending")])
        self._step.learn(ranked["values"].combine_chunks(), ranked["counts"].to_pylist())
        self._step.is_ready = self._step.needs_training = True
