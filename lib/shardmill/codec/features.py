"""Converts a table's columns to the values of a schema's features, and back: casts, fills, packs and encodings."""

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import arrays
from shardmill.arrays.hashing import Lookup
from shardmill.arrays.plain import from_plain, to_plain
from shardmill.cells import spelling
from shardmill.cells.casting import cast, fold
from shardmill.cells.json_text import to_json
from shardmill.cells.json_values import from_json
from shardmill.codec.tensors import from_tensors, to_tensors
from shardmill.errors import DataError
from shardmill.schema import types
from shardmill.schema.model import Feature, scalar

_NEEDS_FILL = "Give the feature a `fill`, which is written in place of null."


class Conversion:
    """Converts one feature's columns to a plain array of its stored type (`store`), and back (`restore`)."""

    def __init__(self, name: str, feature: Feature) -> None:
        self.name = name
        self.feature = feature
        self.columns = feature.column_names(name)
        self._plain = types.plain(feature.value_type)
        self._element, _ = types.axes(self._plain)
        self._fill = None if feature.fill is None else scalar(feature.fill, self._element)
        self._categories = None
        if feature.categories is not None:
            known = [scalar(value, self._element) for value in feature.categories]
            self._categories = Lookup(pa.array(known, self._element))
        # Most features are their column as it is, and wide tables cannot afford to find that out each batch.
        special = feature.pack or feature.sparse or feature.encoding or feature.fill is not None
        self.is_direct = not special and self._plain == feature.value_type
        self._is_ordered = self._categories is not None and types.axes(feature.value_type)[0].ordered
        self.is_only_cast = not special and not self._is_ordered  # whether storing it takes only a cast

    @cached_property
    def fields(self) -> list[pa.Field]:
        return self.feature.columns(self.name)

    def store(self, columns: list[pa.Array]) -> pa.Array:
        feature = self.feature
        if self.is_only_cast:
            return self._check_required(cast(columns[0], self._plain, feature.format))
        if feature.pack:
            return self._pack(columns)
        if isinstance(feature.sparse, tuple):
            return self._check_required(self._checked_sparse(self._pair(*columns)))
        value = cast(columns[0], self._plain, feature.format)
        value = self._check_required(value if self._fill is None else _filled(value, self._fill))
        if self._is_ordered:
            from_plain(value, feature.value_type, self._categories)
        if feature.encoding == "json":
            return to_json(value).view(pa.large_binary())
        if feature.encoding == "raw":
            return _to_raw(value)
        if feature.encoding == "tensor":
            return to_tensors(value)
        return _sparsified(value, feature.stored_type) if feature.sparse else value

    def restore(self, stored: pa.Array) -> list[pa.Array]:
        feature = self.feature
        if self.is_direct:
            return [self._check_required(stored)]
        if feature.pack:
            return self._unpack(self._check_required(stored))
        if isinstance(feature.sparse, tuple):
            return list(self._checked_sparse(self._check_required(stored)).flatten())
        if feature.sparse:
            stored = _densified(self._checked_sparse(stored), self._plain)
        elif feature.encoding == "json":
            stored = from_json(cast(stored, spelling.TEXT), self._plain)
        elif feature.encoding == "raw":
            stored = _from_raw(stored, self._plain)
        elif feature.encoding == "tensor":
            stored = from_tensors(stored, self._plain)
        stored = self._check_required(stored if self._fill is None else _filled(stored, self._fill))
        return [from_plain(stored, feature.value_type, self._categories)]

    def _check_required(self, array: pa.Array) -> pa.Array:
        if self.feature.required and array.null_count:
            arrays.refuse_nulls(
                array, "it is null, but the feature is required", f"Remove `required`. Or: {_NEEDS_FILL}"
            )
        return array

    def _pack(self, columns: list[pa.Array]) -> pa.Array:
        count, width = len(columns[0]), self._plain.list_size
        matrix = np.empty((count, width), self._element.to_pandas_dtype())
        start = 0
        for column, field, member in zip(columns, self.fields, self.feature.members, strict=True):
            try:
                values = self._member_values(to_plain(column), field.type, is_typed=member.type is not None)
            except DataError as error:
                error.column = field.name
                raise
            matrix[:, start : start + member.width] = arrays.numbers(values, matrix.dtype).reshape(count, member.width)
            start += member.width
        return arrays.make_list(self._plain, np.arange(count + 1) * width, arrays.from_numbers(matrix.ravel()))

    def _member_values(self, column: pa.Array, own_type: pa.DataType, *, is_typed: bool) -> pa.Array:
        own_element, shape = types.axes(types.plain(own_type))
        given, _ = types.axes(column.type)
        if pa.types.is_integer(given) and not is_typed:
            own_element = given
        column = cast(column, types.shaped(own_element, shape))
        if shape:
            column = arrays.make_list(column.type, *arrays.list_parts(column), arrays.valid_mask(column)).values
        with arrays.inside_lists(np.arange(0, len(column) + 1, shape[0]) if shape and shape[0] else None):
            values = cast(column, self._element)
            if pa.types.is_integer(own_element) and pa.types.is_floating(self._element):
                with np.errstate(invalid="ignore"):
                    whole = column.fill_null(0).to_numpy()
                    changed = values.cast(pa.float64()).fill_null(0).to_numpy().astype(whole.dtype) != whole
                arrays.refuse(
                    changed,
                    lambda row: f"{whole[row]} would be rounded in a {types.spell(self._element)} vector",
                    "Give the column a feature of its own, or pack as float64.",
                )
            if self._fill is None:
                arrays.refuse_nulls(values, "it is null, and a packed vector has no nulls", _NEEDS_FILL)
                return values
            if values.null_count and not math.isnan(self._fill.as_py()):
                cast(pa.repeat(self._fill, 1), own_element)  # it must survive unpacking
            return values.fill_null(self._fill)

    def _unpack(self, stored: pa.Array) -> list[pa.Array]:
        valid, width = arrays.valid_mask(stored), self._plain.list_size
        offsets, flat = arrays.list_parts(stored)
        matrix = arrays.numbers(flat, self._element.to_pandas_dtype()).reshape(-1, width)
        columns, start = [], 0
        for field, member in zip(self.fields, self.feature.members, strict=True):
            part = matrix[:, start : start + member.width].ravel()
            start += member.width
            plain = types.plain(field.type)
            has_nan = pa.types.is_floating(types.axes(plain)[0])
            values = arrays.from_numbers(part, None if has_nan else part == part)
            lists = arrays.make_list(pa.large_list(values.type), offsets // width * member.width, values, valid)
            columns.append(from_plain(cast(lists, plain), field.type))
        return columns

    def _pair(self, indices: pa.Array, values: pa.Array) -> pa.Array:
        stored = self.feature.stored_type
        indices, values = cast(indices, stored[0].type), cast(values, stored[1].type)
        values = values if self._fill is None else _filled(values, self._fill)
        valid = arrays.numbers(pc.or_(indices.is_valid(), values.is_valid()).cast(pa.int8()), bool)
        return arrays.make_struct(stored, [indices, values], len(indices), valid)

    def _checked_sparse(self, pairs: pa.Array) -> pa.Array:
        """Check that each index has a value and is within bounds, which TensorFlow does not do."""
        (offsets, indices), (value_offsets, _) = map(arrays.list_parts, pairs.flatten())
        remedy = "Mend the row, or the feature's shape."
        arrays.refuse(np.diff(offsets) != np.diff(value_offsets), "its indices and values differ in number", remedy)
        places, size = arrays.numbers(indices, np.int64), self._plain.list_size
        with arrays.inside_lists(offsets):
            arrays.refuse_nulls(indices, "an index is null", remedy)
            arrays.refuse(
                (places < 0) | (places >= size), lambda at: f"the index {places[at]} is outside [{size}]", remedy
            )
        return pairs


def _filled(array: pa.Array, fill: pa.Scalar) -> pa.Array:
    """Replace nulls with `fill`. A null ragged list stays null, since it has no places to fill."""
    if not types.is_list(array.type):
        return array.fill_null(fill)
    offsets, values = arrays.list_parts(array)
    valid, size = arrays.valid_mask(array), types.list_size(array.type)
    if size is not None and valid is not None:
        offsets, values, valid = (np.arange(len(array) + 1) * size, arrays.spread(values, np.repeat(valid, size)), None)
    return arrays.make_list(array.type, offsets, _filled(values, fill), valid)


def _to_raw(array: pa.Array) -> pa.Array:
    offsets, values = np.arange(len(array) + 1), array
    if not types.is_list(array.type):
        offsets, values = arrays.offsets_from(array.is_valid().to_numpy(False)), array.drop_null()
    while types.is_list(values.type):
        inner, values = arrays.list_parts(values)
        offsets = inner[offsets]
        with arrays.inside_lists(offsets):
            arrays.refuse_nulls(values, "it holds a null, and raw bytes have none", _NEEDS_FILL)
    width = values.type.byte_width
    data = arrays.numbers(values, np.uint8, width)
    return arrays.make_strings(pa.large_binary(), offsets * width, data, arrays.valid_mask(array))


def _from_raw(stored: pa.Array, type_: pa.DataType) -> pa.Array:
    element, shape = types.axes(type_)
    offsets = arrays.offsets_of(stored)
    sizes = np.diff(offsets)
    arrays.refuse(
        sizes % element.byte_width != 0,
        lambda row: f"its {sizes[row]} bytes are not a whole number of {types.spell(element)} values",
        "Mend the feature's type.",
    )
    values = arrays.from_numbers(np.frombuffer(arrays.content(stored), element.to_pandas_dtype()))
    offsets = (offsets - offsets[0]) // element.byte_width
    lists = fold(type_ if shape else pa.list_(element, 1), offsets, values, arrays.valid_mask(stored))
    return lists if shape else lists.values


def _sparsified(dense: pa.Array, stored: pa.DataType) -> pa.Array:
    offsets, values = arrays.list_parts(dense)
    kept = arrays.numbers(values, f"u{values.type.byte_width}") != 0  # by its bits, which keeps -0.0
    if (known := arrays.valid_mask(values)) is not None:
        kept |= ~known
    places = np.flatnonzero(kept)
    offsets, valid = np.searchsorted(places, offsets), arrays.valid_mask(dense)
    parts = (arrays.from_numbers(places % max(dense.type.list_size, 1)), values.take(arrays.from_numbers(places)))
    fields = [arrays.make_list(field.type, offsets, part, valid) for field, part in zip(stored, parts, strict=True)]
    return arrays.make_struct(stored, fields, len(dense), valid)


def _densified(pairs: pa.Array, type_: pa.DataType) -> pa.Array:
    (offsets, indices), (_, values) = map(arrays.list_parts, pairs.flatten())
    size = type_.list_size
    places = np.repeat(np.arange(len(pairs)) * size, np.diff(offsets)) + arrays.numbers(indices, np.int64)
    picks = np.zeros(len(pairs) * size, np.int64)
    picks[places] = np.arange(1, len(places) + 1)
    with arrays.inside_lists(offsets):
        arrays.refuse(
            picks[places] != np.arange(1, len(places) + 1),
            "it gives an index twice",
            "Read it as two columns, with `sparse: [indices, values]`.",
        )
    zero = arrays.from_numbers(np.zeros(1, values.type.to_pandas_dtype()))
    dense = pa.concat_arrays([zero, values]).take(arrays.from_numbers(picks))
    return pa.Array.from_buffers(type_, len(pairs), [arrays.bitmap(arrays.valid_mask(pairs))], children=[dense])


def derived(feature: Feature, columns: Mapping[str, pa.Array], row_numbers: arrays.Ints) -> pa.Array:
    if feature.derive == "row_number":
        return arrays.from_numbers(row_numbers)
    lines = columns.get(feature.source) if feature.source is not None else None
    if lines is None:
        if len(columns) != 1:
            raise DataError("it counts the fields of a column that is not there", "Name one with `from`.")
        (lines,) = columns.values()
    return pc.add(pc.count_substring(cast(lines, spelling.TEXT), feature.delimiter), 1)
