"""Beam's schema rows as Arrow's columns, and back."""

import keyword
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC
from decimal import Decimal
from typing import Any, Optional

import pyarrow as pa
from apache_beam.portability.api import schema_pb2
from apache_beam.typehints import schemas
from apache_beam.utils.timestamp import Timestamp

from shardmill.arrays.plain import from_plain
from shardmill.cells import spelling
from shardmill.cells.casting import cast
from shardmill.errors import SchemaError
from shardmill.schema import types

_ATOMS = {
    "BYTE": pa.int8(),
    "INT16": pa.int16(),
    "INT32": pa.int32(),
    "INT64": pa.int64(),
    "FLOAT": pa.float32(),
    "DOUBLE": pa.float64(),
    "STRING": pa.string(),
    "BOOLEAN": pa.bool_(),
    "BYTES": pa.binary(),
}
_PLAIN = frozenset([int, float, str, bytes, bool, type(None)])
_INSTANT = pa.timestamp("us", "UTC")
_LOGICAL = {"micros_instant": _INSTANT, "millis_instant": _INSTANT, "date": pa.date32()}


def declared_columns(element_type: Any) -> pa.Schema | None:
    """Return the columns of Beam's schema rows, or None for any other element type."""
    try:
        described = schemas.schema_from_element_type(element_type)
    except (TypeError, ValueError):
        return None
    return pa.schema([_field(field.name, field.type) for field in described.fields])


def _field(name: str, described: Any) -> pa.Field:
    kind = described.WhichOneof("type_info")
    inner = getattr(described, kind)
    if kind == "atomic_type":
        type_ = _ATOMS[schema_pb2.AtomicType.Name(inner)]
    elif kind in ("array_type", "iterable_type"):
        type_ = pa.list_(_field(name, inner.element_type).type)
    elif kind == "map_type":
        type_ = pa.map_(_field(name, inner.key_type).type, _field(name, inner.value_type).type)
    elif kind == "row_type":
        type_ = pa.struct([_field(field.name, field.type).with_nullable(True) for field in inner.schema.fields])
    elif (type_ := _LOGICAL.get(inner.urn.split(":")[-2])) is None:
        raise SchemaError(f"its Beam type, {inner.urn}, does not tell an Arrow type", "Give a schema.", column=name)
    return pa.field(name, type_, described.nullable)


def as_dicts(elements: list[Any]) -> list[Any]:
    """Turn Beam's rows into dicts of values that Arrow takes, and leave dicts as they are."""
    return [
        {key: value if type(value) in _PLAIN else _as_python(value) for key, value in element._asdict().items()}
        if hasattr(element, "_asdict")
        else element
        for element in elements
    ]


def _as_python(value: Any) -> Any:
    if isinstance(value, Timestamp):
        return value.to_utc_datetime(has_tz=True)
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: _as_python(item) for key, item in value.items()}
    return [_as_python(item) for item in value] if isinstance(value, list | tuple) else value


Convert = Callable[[Any], Any]


class RowMaker:
    """Makes schema rows of batches. Types that Beam lacks become their text."""

    def __init__(self, columns: pa.Schema) -> None:
        self._struct = pa.struct([field.with_type(_for_beam(field.type)) for field in columns])
        self.row_type, _ = _hint(self._struct)
        self._converts = [_hint(field.type)[1] for field in self._struct]

    def rows(self, batch: pa.RecordBatch) -> list[Any]:
        values = []
        for field, convert, column in zip(self._struct, self._converts, batch.columns, strict=True):
            own = from_plain(cast(column, types.plain(field.type)), field.type).to_pylist()
            values.append(own if convert is None else [None if value is None else convert(value) for value in own])
        return list(map(self.row_type._make, zip(*values, strict=True)))


def _for_beam(type_: pa.DataType) -> pa.DataType:
    def scalar(own: pa.DataType) -> pa.DataType:
        if pa.types.is_timestamp(own) and own.tz:
            return _INSTANT
        if pa.types.is_duration(own):
            return pa.int64()
        if own == pa.uint64():
            return pa.decimal128(20, 0)
        return spelling.TEXT if pa.types.is_temporal(own) or own == pa.null() else own

    changed = types.map_scalars(type_, scalar)
    return changed if changed.num_fields and not isinstance(changed, pa.RunEndEncodedType) else types.plain(changed)


def _skipping_null(convert: Convert | None) -> Convert:
    return lambda value: value if value is None or convert is None else convert(value)


def _nullable(field: pa.Field) -> tuple[Any, Convert | None]:
    hint, convert = _hint(field.type)
    return Optional[hint] if field.nullable else hint, convert  # noqa: UP045


def _hint(type_: pa.DataType) -> tuple[Any, Convert | None]:
    """Return a type's Beam hint, and the function that converts its Python values, if they need one."""
    if isinstance(type_, pa.MapType):
        (key, of_key), (item, of_item) = _hint(type_.key_type), _nullable(type_.item_field)
        of_key, of_item = _skipping_null(of_key), _skipping_null(of_item)
        return Mapping[key, item], lambda pairs: {of_key(k): of_item(v) for k, v in pairs}  # type: ignore[valid-type]
    if not (types.is_list(type_) or isinstance(type_, pa.StructType)):
        type_ = types.plain(type_)
    if types.is_list(type_):
        item, convert = _nullable(type_.value_field)
        each = _skipping_null(convert)
        return Sequence[item], convert and (lambda values: list(map(each, values)))  # type: ignore[valid-type]
    if isinstance(type_, pa.StructType):
        for name in type_.names:
            if not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
                raise SchemaError("a Beam row cannot have this name", 'Read with output="dicts".', column=name)
        hints, converts = zip(*map(_nullable, type_), strict=True) if type_.num_fields else ((), ())
        row = schemas.named_tuple_from_schema(
            schemas.named_fields_to_schema(list(zip(type_.names, hints, strict=True)))
        )
        each_field = list(map(_skipping_null, converts))
        return row, lambda fields: row._make(
            convert(value) for convert, value in zip(each_field, fields.values(), strict=True)
        )
    if pa.types.is_timestamp(type_):
        return Timestamp, lambda moment: Timestamp.from_utc_datetime(moment.astimezone(UTC))
    if pa.types.is_integer(type_):
        return int, None
    kinds = ((types.is_text, str), (types.is_bytes, bytes), (pa.types.is_boolean, bool), (pa.types.is_decimal, Decimal))
    return next((hint for is_kind, hint in kinds if is_kind(type_)), float), None
