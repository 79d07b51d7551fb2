"""Checked casts between plain types. Only a cast to a float type may round."""

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.arrays.plain import to_plain
from shardmill.arrays.refusals import checked
from shardmill.cells import spelling
from shardmill.cells.json_text import to_json
from shardmill.cells.json_values import from_json
from shardmill.errors import DataError
from shardmill.kernels import printed
from shardmill.schema import types

_REMEDY = "Declare a type that holds it."


def parse_cells(strings: pa.Array, type_: pa.DataType, format: str | None = None) -> pa.Array:
    """Parse the cells of a text file to a plain array. Nested values are JSON, and binary ones base64."""
    if not types.is_nested(type_):
        return spelling.from_text(strings, type_, format)
    try:
        return from_json(strings, type_)
    except DataError:
        return _from_printed(strings, type_)


def _from_printed(strings: pa.Array, type_: pa.DataType) -> pa.Array:
    """Parse lists as Python and NumPy print them, which is how pandas writes them."""
    try:
        return from_json(spelling.respelt(printed.to_json, strings, 3, pa.string()), type_)
    except DataError as error:
        if error.row is not None and " ... " in " ".join((strings[error.row].as_py() or "").replace(",", " ").split()):
            cause = "NumPy has left out some of its values, and put ... in their place"
            raise DataError(cause, "Write the file again from lists, or as Parquet.", row=error.row) from None
        raise


def spell_cells(array: pa.Array, format: str | None = None) -> pa.Array:
    return to_json(array) if types.is_nested(array.type) else spelling.to_text(array, format)


def cast(array: pa.Array, target: pa.DataType, format: str | None = None) -> pa.Array:
    """Cast any array to a plain type. Raise DataError at the first value that does not fit."""
    if array.type == target:
        return array
    array = to_plain(array)
    source = array.type
    if source == target:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), target)
    if all(types.is_text(type_) or types.is_bytes(type_) for type_ in (source, target)):
        return checked(lambda part: part.cast(target), array, target, "Declare it as binary.")
    if types.is_text(source):
        return parse_cells(array, target, format)
    if types.is_text(target):
        return spell_cells(array, format).cast(target)
    if types.is_list(source):
        return _cast_list(array, target)
    if isinstance(source, pa.StructType) and isinstance(target, pa.StructType):
        given = dict(zip(source.names, array.flatten(), strict=True))
        fields = [cast(given.get(field.name, pa.nulls(len(array))), field.type) for field in target]
        return arrays.make_struct(target, fields, len(array), arrays.valid_mask(array))
    try:
        if types.is_nested(source) or types.is_nested(target) or _differ_in_zone(source, target):
            raise pa.ArrowNotImplementedError
        return checked(lambda part: _cast_scalars(part, target), array, target, _REMEDY)
    except pa.ArrowNotImplementedError:
        raise DataError(
            f"it holds {types.spell(source)}, which cannot become {types.spell(target)}",
            "Mend the feature's type and shape.",
        ) from None


def _differ_in_zone(source: pa.DataType, target: pa.DataType) -> bool:
    """Return whether one timestamp type is a wall-clock time and the other an instant."""
    both = pa.types.is_timestamp(source) and pa.types.is_timestamp(target)
    return bool(both and (source.tz is None) != (target.tz is None))


def _cast_list(array: pa.Array, target: pa.DataType) -> pa.Array:
    offsets, values = arrays.list_parts(array)
    valid, lengths = arrays.valid_mask(array), np.diff(offsets)
    if not types.is_list(target):
        arrays.refuse(
            lengths > 1,
            lambda row: f"it has {lengths[row]} values where one belongs",
            "Give the feature a shape, such as [null].",
        )
        return cast(arrays.spread(values, lengths == 1), target)
    element, (_, *inner) = types.axes(target)
    # A flat list, such as a tensor's storage, can take a shape whose inner axes are fixed.
    reshapes = inner and all(inner) and not types.is_nested(values.type) and values.type != pa.null()
    with arrays.inside_lists(offsets):
        values = cast(values, element if reshapes else target.value_type)
    return (fold if reshapes else arrays.make_list)(target, offsets, values, valid)


def fold(target: pa.DataType, offsets: arrays.Ints, values: pa.Array, valid: arrays.Mask | None) -> pa.Array:
    """Give each row's flat values the target's shape, of which only the first axis may be ragged."""
    item = target.value_type
    if types.is_list(item):
        size = int(np.prod(types.axes(item)[1]))  # type: ignore[arg-type]
        lengths = np.diff(offsets)
        arrays.refuse(
            lengths % size != 0,
            lambda row: f"its {lengths[row]} values do not fill the shape",
            "Mend the feature's shape.",
        )
        values, offsets = fold(item, np.arange(0, len(values) + 1, size), values, None), offsets // size
    return arrays.make_list(target, offsets, values, valid)


def _cast_scalars(array: pa.Array, target: pa.DataType) -> pa.Array:
    source = array.type
    is_float = pa.types.is_floating(source)
    if (is_float and pa.types.is_decimal(target)) or (pa.types.is_decimal(source) and pa.types.is_floating(target)):
        try:  # by way of text, which rounds correctly and gives 0.1 for 0.1
            return spelling.from_text(array.cast(pa.string()), target)
        except DataError:
            raise ValueError from None
    if pa.types.is_floating(target) and (is_float or target != pa.float64()):
        if source == pa.bool_():
            array = array.cast(pa.int8())
        result = array.cast(target, safe=False)
        if target != pa.float64() and _infinities(result) != (_infinities(array) if is_float else 0):
            raise ValueError
        return result
    if pa.types.is_integer(source) and pa.types.is_decimal(target):
        return array.cast(pa.decimal128(20, 0)).cast(target)
    result = array.cast(target)
    if not (pa.types.is_integer(source) and pa.types.is_integer(target)) and not result.cast(source).equals(array):
        raise ValueError
    return result


def _infinities(array: pa.Array) -> int:
    infinite = np.isinf(arrays.numbers(array, f"f{array.type.byte_width}"))
    valid = arrays.valid_mask(array)
    return int(np.count_nonzero(infinite if valid is None else infinite & valid))
