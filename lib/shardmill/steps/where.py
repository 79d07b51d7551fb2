"""`--where`. As in SQL, a comparison with a null is neither true nor false, and such a row is dropped."""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import arrays
from shardmill.cells import spelling
from shardmill.cells.casting import cast
from shardmill.errors import DataError, SchemaError
from shardmill.options import conditions
from shardmill.options.commands import ConvertOptions
from shardmill.options.conditions import Constant, Test
from shardmill.schema import types
from shardmill.schema.model import Schema
from shardmill.steps.base import Column, Context, Rows, Step

_JOINS = {"and": pc.and_kleene, "or": pc.or_kleene}


class Where(Step):
    is_filter = True

    def __init__(self, schema: Schema, condition: str) -> None:
        super().__init__(schema, step="where", condition=condition)
        self._test = conditions.parse(condition)
        self._columns = {name: Column(schema, name, "--where") for name in self._test.columns()}
        _evaluate(self._test, {name: pa.nulls(0, column.type) for name, column in self._columns.items()})

    @classmethod
    def made(cls, context: Context) -> Iterator[Step]:
        if context.options.where:
            yield cls(context.schema, context.options.where)

    @classmethod
    def consulted(cls, options: ConvertOptions) -> Iterable[str]:
        return conditions.parse(options.where).columns() if options.where else ()

    def apply(self, rows: Rows) -> Rows:
        passed = _evaluate(self._test, {name: column.of(rows) for name, column in self._columns.items()})
        return rows.kept(passed.fill_null(False).to_numpy(zero_copy_only=False))


def _evaluate(test: Any, columns: dict[str, pa.Array]) -> pa.Array:
    operation, operands = test
    if operation in _JOINS:
        return reduce(_JOINS[operation], (_evaluate(each, columns) for each in operands))
    if operation == "not":
        return pc.invert(_evaluate(operands[0], columns))
    name = next(Test.columns(test))
    if operation == "is_null":
        return columns[name].is_null()
    if columns[name].type == pa.null():
        return pa.nulls(len(columns[name]), pa.bool_())
    try:
        return _compare(operation, operands, columns, columns[name].type)
    except DataError as error:
        raise SchemaError(f"in --where, {error.cause}", "Compare it with a value of its type.", column=name) from None
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid, pa.ArrowTypeError) as error:
        cause = f"--where cannot compare this {types.spell(columns[name].type)} column so: {error}"
        raise SchemaError(cause, "Compare single values of one kind.", column=name) from None


def _compare(operation: str, operands: Any, columns: dict[str, pa.Array], type_: pa.DataType) -> pa.Array:
    sides = [_literal(each, type_) if isinstance(each, Constant) else columns[each.name] for each in operands]
    if operation == "in":
        column, *values = map(_comparable, sides)
        listed = pa.array([value for value in values if value.type == column.type], column.type)
        found = pc.is_in(column, listed)
        if pa.types.is_floating(type_):  # a set would tell 0 from -0
            found = reduce(pc.or_, (pc.equal(column, value) for value in values))
        return arrays.with_valid(found, arrays.valid_mask(column))
    if sides[0].type != sides[1].type and all(_is_exact(side.type) for side in sides):
        sides = [side.cast(pa.decimal256(76, 30)) for side in sides]
    return pc.call_function(operation, list(map(_comparable, sides)))


def _is_exact(type_: pa.DataType) -> bool:
    return bool(pa.types.is_integer(type_) or pa.types.is_decimal(type_))


def _comparable(side: Any) -> Any:
    return side.cast(pa.float32()) if side.type == pa.float16() else side


def _literal(value: Constant, type_: pa.DataType) -> pa.Scalar:
    """In the column's type, so that 0.1 equals a float32's 0.1. A number that the type cannot hold stays exact."""
    is_text = types.is_text(type_) or types.is_bytes(type_)
    if type_.num_fields:
        raise DataError(f"a {types.spell(type_)} can only be tested for null")
    if is_text and value.kind != "text":
        raise DataError(f"{value.text} needs quotes, as the column holds text")
    try:
        (literal,) = cast(pa.array([value.text], spelling.TEXT), type_)
    except DataError:
        if value.kind == "number" and _is_exact(type_):
            number = Decimal(value.text)
            is_whole = number == number.to_integral_value() and pa.types.is_integer(type_)
            limits = np.iinfo(type_.to_pandas_dtype()) if is_whole else None
            return pa.scalar(int(number), type_) if limits and limits.min <= number <= limits.max else pa.scalar(number)
        raise
    if not literal.is_valid:
        raise DataError(f"{value.text!r} is not a valid {types.spell(type_)}")
    return literal
