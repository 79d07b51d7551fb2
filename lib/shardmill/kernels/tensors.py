"""Reads and writes the TensorProto that `tf.io.serialize_tensor` makes.

Its values lie in pieces: all of a tensor's numbers are one piece, and each string is one.
"""

from shardmill.kernels.compiler import inline, kernel
from shardmill.kernels.memory import copy, load64, store8, store64
from shardmill.kernels.wire import delimited_size, read_field, read_varint, varint_size, write_header, write_varint

STRING = 7  # among TensorFlow's DataTypes
_DTYPE, _SHAPE, _CONTENT, _STRING_VALUE = 0x08, 0x12, 0x22, 0x42  # the tags of TensorProto's fields
_AXIS, _SIZE = 0x12, 0x08  # and of TensorShapeProto's, and its Dim's

# The most that a tensor takes beyond its values: by itself, for each axis, and for each piece.
OVERHEAD = 13
# What `read` finds of each tensor, before the sizes of its axes.
DTYPE, RANK, PIECES, AXES = range(4)


@kernel
def write(
    target: int, ends: int, count: int, dtype: int, rank: int, sizes: int, data: int, bounds: int, firsts: int
) -> None:
    """Write `count` tensors, and where each ends. `bounds` cuts `data` into pieces, and `firsts` those into tensors."""
    at = target
    for row in range(count):
        shape_size = 0
        for axis in range(row * rank, (row + 1) * rank):
            shape_size += delimited_size(_axis_size(load64(sizes, axis)))
        store8(at, 0, _DTYPE)
        store8(at, 1, dtype)
        at = write_header(at + 2, _SHAPE, shape_size)
        for axis in range(row * rank, (row + 1) * rank):
            size = load64(sizes, axis)
            at = write_header(at, _AXIS, _axis_size(size))
            if size:
                store8(at, 0, _SIZE)
                at = write_varint(at + 1, size)
        for piece in range(load64(firsts, row), load64(firsts, row + 1)):
            start, stop = load64(bounds, piece), load64(bounds, piece + 1)
            if dtype == STRING or stop > start:
                at = write_header(at, _STRING_VALUE if dtype == STRING else _CONTENT, stop - start)
                copy(at, data + start, stop - start)
                at += stop - start
        store64(ends, row, at - target)


@inline
def _axis_size(size: int) -> int:
    return 1 + varint_size(size) if size else 0


@kernel
def read(data: int, bounds: int, count: int, rank: int, found: int, target: int, ends: int) -> int:
    """Describe each tensor in `found`, which starts as zeros, and copy out its pieces with their `ends`.

    Returns how many tensors are well formed, up to the first that is not. It may read two bytes past the data.
    """
    size = pieces = 0
    for row in range(count):
        at, end = data + load64(bounds, row), data + load64(bounds, row + 1)
        own, first = found + 8 * row * (AXES + rank), pieces
        while at < end:
            tag, start, at = read_field(at, end)
            if tag == _DTYPE:
                store64(own, DTYPE, read_varint(start, at)[0])
            elif tag == (_STRING_VALUE if load64(own, DTYPE) == STRING else _CONTENT):
                copy(target + size, start, at - start)
                size += at - start
                store64(ends, pieces, size)
                pieces += 1
            elif not tag or (tag == _SHAPE and not _read_shape(start, at, rank, own)):
                return row
        store64(own, PIECES, pieces - first)
    return count


@inline
def _read_shape(at: int, end: int, rank: int, own: int) -> bool:
    while at < end:
        tag, start, at = read_field(at, end)
        if tag != _AXIS:
            return False
        axis = load64(own, RANK)
        store64(own, RANK, axis + 1)
        while start < at:
            tag, value, start = read_field(start, at)
            if not tag:
                return False
            if tag == _SIZE and axis < rank:
                store64(own, AXES + axis, read_varint(value, start)[0])
    return True
