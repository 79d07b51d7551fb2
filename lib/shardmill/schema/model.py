"""The schema model, which says which columns become which features."""

import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import pyarrow as pa
import yaml
from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator

from shardmill.errors import SchemaError, excerpt
from shardmill.schema import RecordType, types
from shardmill.schema.dialect import CsvDialect
from shardmill.schema.yaml_file import Document, Model, mistake, report
from shardmill.storage import files

Size = Annotated[int, Field(ge=0, lt=2**31)]
Shape = Annotated[tuple[Size | None, ...], Field(max_length=types.MOST_DEPTH)]
Value = bool | int | float | str

MOST_COLUMNS = 100_000
_NUMBERED_RANGE = re.compile(r"(.*?)([0-9]+)\.\.\1([0-9]+)")


def _checked_type(text: str | None) -> str | None:
    if text is not None:
        types.parse(text)
    return text


def _check_format(format: str, type_: pa.DataType) -> None:
    if types.is_number(type_):
        try:
            types.number_marks(format)
        except ValueError as error:
            raise mistake(str(error), "format") from None
        return
    try:
        datetime.strptime(datetime(2000, 1, 2, tzinfo=UTC).strftime(format), format)
        is_valid = "%" in format
    except (ValueError, re.error):
        is_valid = False
    if not is_valid:
        raise mistake(f"{format!r} is not a format. Write it in strptime's codes, such as '%d/%m/%Y %H:%M'", "format")
    if "%z" in format and not getattr(type_, "tz", None):
        raise mistake("this type would lose the offset that %z reads. Declare it as timestamp(us, UTC)", "format")


def scalar(value: Value, type_: pa.DataType) -> pa.Scalar:
    """Convert a value from a schema file to the given type. Raise ValueError if it does not fit."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    try:
        if pa.types.is_duration(type_):
            return pa.scalar(int(text), type_)
        if pa.types.is_time(type_):
            return pa.scalar(f"1970-01-01 {text}").cast(pa.timestamp(type_.unit)).cast(type_)
        if pa.types.is_floating(type_):
            text = text.lower().replace(".nan", "nan").replace(".inf", "inf")
        return pa.scalar(text).cast(type_)
    except (pa.ArrowException, ValueError):
        raise ValueError(f"{excerpt(value)} is not a valid {types.spell(type_)}. Give one that is") from None


class Member(Model):
    """A column in a packed vector, or a range of them, `first..last`."""

    column: str
    type: str | None = Field(default=None, description="The column's own type, for the way back.")
    shape: tuple[Size] | None = Field(default=None, description="[n], for a column of n values.")

    _check_type = field_validator("type")(_checked_type)

    @classmethod
    def from_short_form(cls, given: Any) -> Any:
        return {"column": given} if isinstance(given, str) else given

    @property
    def width(self) -> int:
        return self.shape[0] if self.shape else 1

    def numbered(self) -> list["Member"]:
        """Expand a range such as `stat_1..stat_3` to a member for each column. Any other member stays as it is."""
        match = _NUMBERED_RANGE.fullmatch(self.column)
        if not match or not 0 <= int(match[3]) - int(match[2]) < 1_000_000:
            return [self]
        numbers = range(int(match[2]), int(match[3]) + 1)
        return [self.model_copy(update={"column": f"{match[1]}{n:0{len(match[2])}}"}) for n in numbers]


class Feature(Model):
    """How one feature is made from a table's columns, and gives them back."""

    type: str = Field(description="The type of its values. The column is cast to it, checked.")
    shape: Shape | None = Field(default=None, description="Axes around the type; null is ragged. [1] takes a scalar.")
    required: bool = Field(default=False, description="Whether a null is an error.")
    source: str | None = Field(default=None, alias="from", description="The column's name, where it differs.")
    key: str | None = Field(default=None, description="The key in the record, where it differs from the name.")
    default: Value | None = Field(default=None, description="What the parse spec gives for a null.")
    fill: Value | None = Field(default=None, description="What is written in place of a null.")
    format: str | None = Field(
        default=None, description="How text spells a date or time, in strptime's codes, or a number, as in 1.234,5."
    )
    sequence: bool = Field(default=False, description="A feature list, whose first axis is the step.")
    pack: tuple[Member, ...] | None = Field(default=None, min_length=1, description="Columns laid end to end.")
    derive: Literal["row_number", "field_count"] | None = Field(default=None, description="A computed value.")
    delimiter: str = Field(default=",", min_length=1, description="What separates the fields of field_count.")
    encoding: Literal["raw", "json", "tensor"] | None = Field(
        default=None, description="Stores a tensor as one bytes value."
    )
    sparse: bool | tuple[str, str] = Field(
        default=False, description="Stores indices and values: of a dense column, or from [indices, values] columns."
    )
    if_missing: Literal["error", "absent"] = Field(default="error", description="For a column that no input has.")
    categories: tuple[Value, ...] | None = Field(default=None, description="A dictionary's values, in their order.")
    habits: dict[str, Literal["omitted", "explicit", "omitted+explicit", "explicit+omitted"]] | None = Field(
        default=None, description="How JSON spells the nulls of its key, `.`, and of its fields, as in `./a/b`."
    )

    _check_type = field_validator("type")(_checked_type)

    @classmethod
    def from_short_form(cls, given: Any) -> Any:
        if given is None:
            raise ValueError("this feature has no type. Give one, such as int64, float32 or string")
        return {"type": given} if isinstance(given, str) else given

    @field_validator("default", "fill")
    @classmethod
    def _typed_value(cls, value: Value | None, info: ValidationInfo) -> Value | None:
        if value is None or "type" not in info.data:
            return value
        element, _ = types.axes(types.plain(types.parse(info.data["type"])))
        if isinstance(element, pa.StructType):
            raise ValueError("a struct or map cannot have one. Remove it")
        typed = scalar(value, element)
        if pa.types.is_integer(element) or pa.types.is_boolean(element):
            return typed.as_py()  # type: ignore[no-any-return]
        if pa.types.is_floating(element):
            number = scalar(value, pa.float64()).as_py()
            return number if math.isfinite(number) else str(number)  # JSON has no NaN
        return str(value)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.model_fields_set <= {"type", "shape", "required", "habits"}:  # a short cut for a wide table
            return self
        layouts = [name for name in ("pack", "derive", "encoding", "sparse") if getattr(self, name)]
        if len(layouts) > 1:
            raise mistake(f"{layouts[0]} and {layouts[1]} exclude each other. Keep one", layouts[1])
        element, shape = types.axes(types.plain(self.declared_type))
        numeric = pa.types.is_integer(element) or pa.types.is_floating(element)
        dense = None not in shape
        rules = {
            "format": (self.format is not None and self.takes_format, "a date, time, timestamp or number, not a list"),
            "default": (dense and not self.sparse and not self.encoding, "a scalar or a fixed shape"),
            "sequence": (bool(shape) and not layouts, "a shape, and no pack, derive, encoding or sparse"),
            "pack": (numeric and len(shape) < 2 and dense and self.source is None,
                     "a number type, at most one fixed axis, and no `from`"),
            "derive": (pa.types.is_integer(element) and self.shape in (None, (1,)), "an integer type"),
            "encoding": (bool(types.tensor_dtype(element)), "numbers, bools or strings, to be a tensor")
                        if self.encoding == "tensor" else
                        (self.encoding == "json" or (numeric and None not in shape[1:]),
                         "a number type with only its first axis ragged, to be raw"),
            "sparse": (numeric and dense and len(shape) == 1, "a number type and a shape of [size]"),
            "categories": (pa.types.is_dictionary(types.axes(self.declared_type)[0]), "a dictionary type"),
        }  # fmt: skip
        for name, (holds, needs) in rules.items():
            if not holds and getattr(self, name) is not Feature.model_fields[name].default:
                raise mistake(f"{name} needs {needs}. Change the feature, or remove {name}", name)
        for category in self.categories or ():
            scalar(category, element)
        if self.format is not None:
            _check_format(self.format, element)
        return self

    @property
    def takes_format(self) -> bool:
        """Whether text can spell the feature's values in more than one way, so that `format` applies."""
        element, shape = types.axes(types.plain(self.value_type))
        has_spellings = types.is_moment(element) or types.is_number(element)
        return has_spellings and not self.derive and (not shape or self.pack is not None)

    @cached_property
    def declared_type(self) -> pa.DataType:
        return types.shaped(types.parse(self.type), self.shape or ())

    @cached_property
    def members(self) -> list[Member]:
        return [member for entry in self.pack or () for member in entry.numbered()]

    @cached_property
    def value_type(self) -> pa.DataType:
        """The type of the feature's value, before any encoding."""
        if self.pack:
            element, _ = types.axes(self.declared_type)
            return pa.list_(element, sum(member.width for member in self.members))
        takes_scalar = self.shape == (1,) and not (self.sequence or self.sparse or self.encoding)
        return types.parse(self.type) if takes_scalar else self.declared_type

    @cached_property
    def stored_type(self) -> pa.DataType:
        """The plain type that is flattened into the record."""
        if self.encoding:
            return pa.large_binary()
        if self.sparse:
            element, _ = types.axes(types.plain(self.declared_type))
            return pa.struct([("indices", pa.list_(pa.int64())), ("values", pa.list_(element))])
        return types.plain(self.value_type)

    def column_names(self, name: str) -> list[str]:
        if self.pack:
            return [member.column for member in self.members]
        if isinstance(self.sparse, tuple):
            return list(self.sparse)
        return [name if self.derive or self.source is None else self.source]

    def columns(self, name: str) -> list[pa.Field]:
        """Return the table columns that this feature gives back when records are read."""
        own = [self.value_type]
        if self.pack:
            element = self.value_type.value_type
            own = [
                types.shaped(types.parse(each.type) if each.type else element, each.shape or ())
                for each in self.members
            ]
        elif isinstance(self.sparse, tuple):
            own = [field.type for field in self.stored_type]
        named = zip(self.column_names(name), own, strict=True)
        return [pa.field(column, type_, not self.required or type_ == pa.null()) for column, type_ in named]

    def changed(self, **changes: Any) -> "Feature":
        return Feature.model_validate(self.model_dump(by_alias=True, exclude_defaults=True) | changes)

    @classmethod
    def from_arrow(cls, field: pa.Field) -> "Feature":
        if field.type.num_fields and types.depth(field.type) > types.MOST_DEPTH:
            raise SchemaError(
                f"it nests more than {types.MOST_DEPTH} deep, the limit", "Flatten it.", column=field.name
            )
        element, shape = field.type, []
        while isinstance(element, pa.ListType | pa.FixedSizeListType) and element.value_field.nullable:
            shape.append(types.list_size(element))
            element = element.value_type
        if shape == [1]:  # as a shape, that would mean a scalar
            element, shape = field.type, []
        return cls(type=types.spell(element), shape=tuple(shape) or None, required=not field.nullable)

    def __getstate__(self) -> dict[Any, Any]:
        # Cached Arrow types are cheaper to make again than to pickle.
        fields = {name: self.__dict__[name] for name in Feature.model_fields}
        return super().__getstate__() | {"__dict__": fields}


class Schema(Model):
    """The layout of a dataset's records. One schema serves both directions."""

    record: RecordType = Field(default="example", description="The kind of record.")
    features: dict[str, Feature] = Field(description="The features by name, in column order.")
    extra_columns: Literal["ignore", "include", "error"] = Field(
        default="ignore", description="What to do with input columns that no feature names."
    )
    csv: CsvDialect | None = Field(default=None, description="How CSV input is spelt, and a CSV file on the way back.")

    @model_validator(mode="after")
    def _check_record(self) -> Self:
        taken = set()
        for name, feature in self.features.items():
            if feature.sequence and self.record != "sequence_example":
                raise mistake(
                    "only a SequenceExample has feature lists. Add `record: sequence_example`",
                    *("features", name, "sequence"),
                )
            if (claim := (self.key(name), feature.sequence)) in taken:
                raise mistake(f"two features have the key {claim[0]!r}. Rename one", "features", name)
            taken.add(claim)
        if self.record == "bytes":
            stored = [feature.stored_type for feature in self.features.values()]
            if len(stored) != 1 or not (types.is_bytes(stored[0]) or types.is_text(stored[0])):
                raise mistake("records of bytes hold one binary or string feature. Name just that column", "record")
        return self

    def key(self, name: str) -> str:
        """Return the key under which the feature called `name` is stored in a record."""
        key = self.features[name].key
        return name if key is None else key

    def to_arrow(self) -> pa.Schema:
        """Return the Arrow schema of the table that the records give back."""
        return pa.schema([field for field, _ in self.givers().values()])

    def givers(self) -> dict[str, tuple[pa.Field, str]]:
        """Map each column to its field and to the feature that gives it back (of several, the most exact)."""

        def loss(name: str, field: pa.Field) -> tuple[bool, bool, bool]:
            feature = self.features[name]
            rounded = field.type in (pa.float16(), pa.float32())
            return feature.fill is not None, rounded, feature.pack is not None

        givers: dict[str, tuple[pa.Field, str]] = {}
        for name, feature in self.features.items():
            for field in feature.columns(name):
                rival = givers.get(field.name)
                if rival is None or loss(name, field) < loss(rival[1], rival[0]):
                    givers[field.name] = field, name
        return givers

    def sources(self) -> dict[str, str]:
        """Map each input column that is read to the name of the first feature that reads it."""
        sources: dict[str, str] = {}
        for name, feature in self.features.items():
            if not feature.derive:
                for column in feature.column_names(name):
                    sources.setdefault(column, name)
            elif feature.source is not None:
                sources.setdefault(feature.source, name)
        return sources

    @classmethod
    def of(cls, features: Mapping[str, Any], **settings: Any) -> "Schema":
        """Build a schema from Python values. A mistake in them raises `SchemaError`.

        Args:
            features: Each feature by name, as a type such as `"int64"`, a dict of its settings, or a `Feature`.
            **settings: The other keys of a schema file, `record`, `extra_columns` and `csv`.
        """
        return cls.from_dict({"features": features, **settings})

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "Schema":
        """Build a schema from the content of a schema file. A mistake in it raises `SchemaError`.

        Args:
            content: A mapping such as `to_dict` returns.
        """
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise report(error) from None

    @classmethod
    def from_arrow(cls, arrow_schema: pa.Schema, record: RecordType = "example") -> "Schema":
        """Build the schema that stores every column of a table as it is.

        Args:
            arrow_schema: The table's columns, whose names must differ.
            record: The kind of record: `"example"`, `"sequence_example"` or `"bytes"`.
        """
        cls.refuse_width(len(arrow_schema))
        cls.refuse_repeats(arrow_schema.names)
        # Columns of one type share a feature, which saves much of a wide schema's checking and pickling.
        shared: dict[tuple[pa.DataType, bool], Feature] = {}
        features = {}
        for field in arrow_schema:
            signature = field.type, field.nullable
            if not pa.types.is_primitive(field.type):
                features[field.name] = Feature.from_arrow(field)
            else:
                features[field.name] = shared[signature] = shared.get(signature) or Feature.from_arrow(field)
        return cls.of(features).as_record(record)

    @staticmethod
    def refuse_repeats(columns: list[str]) -> None:
        """Raise `SchemaError` if a name occurs twice in `columns`."""
        for column, count in Counter(columns).items():
            if count > 1:
                raise SchemaError(f"{count} columns have this name", "Give each its own.", column=column)

    @staticmethod
    def refuse_width(columns: int) -> None:
        """Raise `SchemaError` if `columns` is more columns than a schema may have."""
        if columns > MOST_COLUMNS:
            raise SchemaError(
                f"there are over {MOST_COLUMNS:,} columns, the limit",
                "Store values in lists, and not in the names of columns.",
            )

    def as_record(self, record: RecordType) -> "Schema":
        """Return a schema that stores the same columns in another kind of record.

        Args:
            record: The kind of record. In a `"sequence_example"`, lists of lists become feature lists.
        """
        if record == self.record:
            return self
        features = {}
        for name, feature in self.features.items():
            nested = len(types.axes(feature.stored_type)[1]) > 1
            features[name] = feature.changed(sequence=nested and record == "sequence_example")
        return Schema.of(features, record=record)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Schema":
        """Read a schema file. A mistake in it raises `SchemaError`.

        Args:
            path: A local path or a URI. A `.pbtxt` file is read as TensorFlow Metadata, any other as YAML or JSON.
        """
        path = files.absolute(os.fspath(path))
        if path.lower().endswith(".pbtxt"):
            from shardmill.schema.pbtxt_file import read_pbtxt  # here, because it needs an extra

            return cls.from_dict(read_pbtxt(files.read_bytes(path), path))
        return Document(files.read_bytes(path), path).validate(cls)

    def to_dict(self) -> dict[str, Any]:
        """Return the content of a schema file, without the settings that have their default values."""
        data = self.model_dump(mode="json", by_alias=True, exclude_defaults=True)
        features = {
            name: feature["type"] if len(feature) == 1 else feature for name, feature in data.pop("features").items()
        }
        return {"record": self.record, **data, "features": features}

    def to_yaml(self) -> str:
        """Return the text of a schema file, with one line for each feature."""
        return yaml.dump(self.to_dict(), Dumper=_LinePerFeature, sort_keys=False, allow_unicode=True, width=2**30)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Schema):
            return NotImplemented
        return list(self.features) == list(other.features) and self.to_dict() == other.to_dict()


class _LinePerFeature(yaml.SafeDumper):
    def expect_node(self, *args: Any, **kwargs: Any) -> None:
        if isinstance(self.event, yaml.CollectionStartEvent):
            self.event.flow_style = len(self.indents) >= 2
        super().expect_node(*args, **kwargs)
