"""`encoding: tensor`: each row's value as `tf.io.serialize_tensor` writes it."""

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.cells.casting import cast
from shardmill.kernels import tensors
from shardmill.schema import types

_DTYPES = {
    "float32": 1,
    "float64": 2,
    "int32": 3,
    "uint8": 4,
    "int16": 5,
    "int8": 6,
    "string": tensors.STRING,
    "int64": 9,
    "bool": 10,
    "uint16": 17,
    "float16": 19,
    "uint32": 22,
    "uint64": 23,
}
_MEND = "Mend the feature's type and shape."
_MOST_EMPTY_LISTS = 1 << 20  # in one tensor: a few bytes can claim any number of them


def to_tensors(array: pa.Array) -> pa.Array:
    valid, values = arrays.valid_mask(array), array.drop_null()
    element, shape = types.axes(array.type)
    count, dtype = len(values), _DTYPES[types.tensor_dtype(element)]
    firsts, sizes = np.arange(count + 1), np.zeros((count, len(shape)), np.int64)
    with arrays.inside_lists(None if valid is None else arrays.offsets_from(valid)):
        for axis, fixed in enumerate(shape):
            offsets, values = arrays.list_parts(values)
            lengths, lists = np.diff(offsets), np.diff(firsts)
            sizes[:, axis] = fixed or np.where(lists, np.append(lengths, 0)[firsts[:-1]], 0)
            with arrays.inside_lists(firsts):
                uneven = lengths != np.repeat(sizes[:, axis], lists)
                arrays.refuse(uneven, "its lists differ in length, which a tensor's cannot", "Remove `encoding`.")
            with arrays.inside_lists(firsts := offsets[firsts]):
                arrays.refuse_nulls(values, "it holds a null, and a tensor has none", "Give the feature a `fill`.")
    if dtype == tensors.STRING:
        data, bounds = arrays.data_address(values), arrays.offsets_of(values)
    else:
        values = values.cast(pa.uint8()) if element == pa.bool_() else values
        width = values.type.byte_width
        data, bounds, firsts = (
            arrays.address(arrays.numbers(values, np.uint8, width)),
            firsts * width,
            np.arange(count + 1),
        )
    room = int(bounds[-1] - bounds[0]) + tensors.OVERHEAD * (count + sizes.size + len(bounds))
    target, ends = arrays.allocate(room, np.uint8), np.zeros(count + 1, np.int64)
    places = map(arrays.address, (target, ends[1:], sizes.ravel(), bounds, firsts))
    target_at, ends_at, sizes_at, bounds_at, firsts_at = places
    tensors.write(target_at, ends_at, count, dtype, len(shape), sizes_at, data, bounds_at, firsts_at)
    return arrays.make_strings(
        pa.large_binary(), ends if valid is None else ends[arrays.offsets_from(valid)], target, valid
    )


def from_tensors(stored: pa.Array, type_: pa.DataType) -> pa.Array:
    valid = arrays.valid_mask(stored)
    with arrays.inside_lists(None if valid is None else arrays.offsets_from(valid)):
        values = _read(stored.drop_null(), type_)
    return values if valid is None else arrays.spread(values, valid)


def _read(stored: pa.Array, type_: pa.DataType) -> pa.Array:
    (element, shape), count = types.axes(type_), len(stored)
    data, bounds = (
        np.concatenate([np.frombuffer(arrays.content(stored), np.uint8), np.zeros(2, np.uint8)]),
        arrays.offsets_of(stored),
    )
    bounds, found = bounds - bounds[0], np.zeros((count, tensors.AXES + len(shape)), np.int64)
    target, ends = arrays.allocate(len(data), np.uint8), arrays.allocate(len(data) // 2 + 1, np.int64)
    ends[0] = 0
    data_at, bounds_at, found_at, target_at, ends_at = map(
        arrays.address, (data, bounds, found.ravel(), target, ends[1:])
    )
    sound = tensors.read(data_at, bounds_at, count, len(shape), found_at, target_at, ends_at)
    arrays.refuse(
        np.arange(count) >= sound, "it is not a serialized tensor", "Remove `encoding`, and read it as binary."
    )
    sizes = _checked_sizes(found, types.tensor_dtype(element), shape)
    firsts = arrays.offsets_from(found[:, tensors.PIECES])
    is_text = types.tensor_dtype(element) == "string"
    plain = pa.uint8() if element == pa.bool_() else element
    held = np.diff(firsts) if is_text else np.diff(ends[firsts]) / plain.byte_width
    arrays.refuse(
        (held != sizes.prod(axis=1, dtype=np.float64)) | (np.diff(firsts) > 1) & (not is_text),
        lambda row: f"its values do not fill its shape {sizes[row].tolist()} as tf.io.serialize_tensor's do",
        "Remove `encoding`, and read it as binary.",
    )
    if is_text:
        values = arrays.make_strings(pa.large_binary(), ends[: firsts[-1] + 1], target)
    else:
        values = arrays.from_numbers(target[: ends[firsts[-1]]].view(plain.to_pandas_dtype()))
    with arrays.inside_lists(arrays.offsets_from(sizes.prod(axis=1))):
        values = cast(values, element) if is_text else values.cast(element)
    return _nested(values, type_, sizes, np.ones(count, np.int64))


def _checked_sizes(found: arrays.Ints, dtype: str, shape: tuple[int | None, ...]) -> arrays.Ints:
    names, sizes = {number: name for name, number in _DTYPES.items()}, found[:, tensors.AXES :]
    dtypes, ranks = found[:, tensors.DTYPE], found[:, tensors.RANK]
    arrays.refuse(
        dtypes != _DTYPES[dtype],
        lambda row: f"its tensor holds {names.get(dtypes[row], f'DataType {dtypes[row]}')}, not {dtype}",
        _MEND,
    )
    arrays.refuse(ranks != len(shape), lambda row: f"its tensor has {ranks[row]} axes, not {len(shape)}", _MEND)
    fixed = np.array([-1 if size is None else size for size in shape], np.int64)
    is_vast = (sizes == 0).any(axis=1) & (np.maximum(sizes, 1).prod(axis=1, dtype=np.float64) > _MOST_EMPTY_LISTS)
    wrong = ((sizes != fixed) & (fixed >= 0) | (sizes < 0)).any(axis=1) | is_vast
    arrays.refuse(wrong, lambda row: f"its tensor has the shape {sizes[row].tolist()}", _MEND)
    return sizes


def _nested(values: pa.Array, type_: pa.DataType, sizes: arrays.Ints, lists: arrays.Ints) -> pa.Array:
    """Fold flat values into `type_`, of which each tensor has as many as `lists` says."""
    if not sizes.shape[1]:
        return values
    inner = _nested(values, type_.value_type, sizes[:, 1:], lists * sizes[:, 0])
    return arrays.make_list(type_, arrays.offsets_from(np.repeat(sizes[:, 0], lists)), inner)
