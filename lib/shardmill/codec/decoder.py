"""Gives the decoding kernel its buffers, and wraps what it wrote as leaf arrays."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.codec import arrays, records
from shardmill.codec.arrays import Ints, Mask
from shardmill.codec.kernels import decode, keys, status
from shardmill.codec.kernels.wire import FEATURE_LISTS, FEATURES
from shardmill.codec.records import Block
from shardmill.errors import DataError
from shardmill.schema.layout import Form, Kind, Leaf

_WIRE_TYPES = {Kind.BYTES: pa.binary(), Kind.FLOAT: pa.float32(), Kind.INT64: pa.int64()}

# The buffers that can grow: their address, use and room in the kernel's table.
_ADDRESSES = [decode.VALUES, decode.DATA, decode.STEP_SIZES]
_USES = [decode.VALUES_USED, decode.DATA_USED, decode.STEPS_USED]
_ROOMS = [decode.VALUES_ROOM, decode.DATA_ROOM, decode.STEPS_ROOM]


class Decoded(NamedTuple):
    leaves: dict[Leaf, pa.Array]
    marked: Mask
    has_feature_lists: bool


def key_slots(table: Ints, count: int) -> Ints:
    """The hash table over the first rows of a kernel's table, with room for all of them."""
    slots = np.zeros(1 << (4 * len(table) + 512).bit_length(), np.int64)
    keys.fill_slots(arrays.address(slots), len(slots) - 1, arrays.address(table), count, 8 * table.shape[1])
    return slots


class Decoder:
    def __init__(self, leaves: list[Leaf]) -> None:
        self._leaves = leaves
        names = [leaf.key.encode() for leaf in leaves]
        self._keys = pa.py_buffer(bytes(8) + b"".join(names))
        table = self._blank = np.zeros((len(leaves), len(decode.FIELDS)), np.int64)
        table[:, keys.KEY_SIZE] = [len(name) for name in names]
        table[:, keys.KEY] = self._keys.address + 8 + arrays.offsets_from(table[:, keys.KEY_SIZE])[:-1]
        table[:, decode.KIND] = [leaf.kind for leaf in leaves]
        table[:, decode.FORM] = [leaf.form for leaf in leaves]
        table[:, decode.ROW] = -1
        kinds, forms = table[:, decode.KIND], table[:, decode.FORM]
        table[:, keys.MAP] = np.where(forms == Form.STEPS, FEATURE_LISTS, FEATURES)
        self._is_scalar = forms == Form.SCALAR
        self._widths = np.stack(
            [np.where(kinds == Kind.INT64, 8, 4), kinds == Kind.BYTES, 8 * (forms == Form.STEPS)], 1
        )
        # Items of each buffer for each byte of records: a guess at first, then what the last block took.
        self._density: NDArray[np.float64] = 1 / np.maximum(self._widths, 1) / max(len(leaves), 1)

    def decode(self, block: Block) -> Decoded:
        rows, size = block.rows, block.data.size
        if size >= 2**31 + 16:
            raise DataError("these records are over 2 GiB, the limit for one batch", "Decode fewer at a time.")
        table = self._blank.copy()
        present = np.zeros((len(table), rows), bool)
        row_sizes = np.zeros((np.count_nonzero(~self._is_scalar), rows + 1), np.int64)
        table[:, decode.PRESENT] = arrays.address(present) + rows * np.arange(len(table))
        table[~self._is_scalar, decode.ROW_SIZES] = arrays.address(row_sizes) + 8 * (rows + 1) * np.arange(
            len(row_sizes)
        )
        buffers = self._allocate(table, rows, size)
        traits = self._run(block, table, buffers)
        self._density = table[:, _USES] / max(size, 1)
        bitmaps = np.packbits(present, axis=1, bitorder="little")
        nulls = (rows - np.bitwise_count(bitmaps).sum(axis=1, dtype=np.int64)).tolist()
        offsets = iter(row_sizes)
        leaves = {}
        for index, (leaf, used) in enumerate(zip(self._leaves, table[:, _USES].tolist(), strict=True)):
            bitmap = pa.py_buffer(bitmaps[index]) if nulls[index] else None
            values, data, steps = buffers[index]
            own = [values, data.slice(0, used[1])] if leaf.kind == Kind.BYTES else [values]
            if leaf.form == Form.SCALAR:
                array = pa.Array.from_buffers(_WIRE_TYPES[leaf.kind], rows, [bitmap, *own], nulls[index])
            else:
                array = pa.Array.from_buffers(_WIRE_TYPES[leaf.kind], used[0], [None, *own], 0)
                if leaf.form == Form.STEPS:
                    counts = np.frombuffer(steps, np.int64, used[2])
                    step_offsets = arrays.offsets_from(np.maximum(counts, 0))
                    array = arrays.make_list(pa.large_list(array.type), step_offsets, array, counts >= 0)
                parts = [bitmap, pa.py_buffer(next(offsets))]
                array = pa.Array.from_buffers(pa.large_list(array.type), rows, parts, nulls[index], children=[array])
            leaves[leaf] = array
        return Decoded(leaves, traits & decode.MARKED != 0, bool((traits & decode.HAS_FEATURE_LISTS).any()))

    def _allocate(self, table: Ints, rows: int, size: int) -> list[list[Any]]:
        """Each leaf's three buffers, cut from one allocation."""
        rooms = (np.minimum(1.15 * self._density, 1) * size).astype(np.int64) + 64
        rooms[self._is_scalar, 0] = rows + 16
        # An odd number of cache lines each, so that columns written side by side do not evict one another.
        sizes = np.where(self._widths, ((self._widths * (rooms + 1) + decode.SLACK + 63) // 64 | 1) * 64, 0)
        offsets = arrays.offsets_from(sizes.ravel())
        arena = pa.allocate_buffer(int(offsets[-1]))
        starts = offsets[:-1].reshape(sizes.shape)
        table[:, _ADDRESSES], table[:, _ROOMS] = arena.address + starts, rooms
        spans: list[list[list[int]]] = np.stack([starts, sizes], axis=2).tolist()
        return [[arena.slice(start, size) if size else None for start, size in own] for own in spans]

    def _run(self, block: Block, table: Ints, buffers: list[list[Any]]) -> NDArray[np.uint8]:
        slots, traits = key_slots(table, len(table)), np.zeros(block.rows, np.uint8)
        start, limit = block.data.address, block.data.address + block.data.size
        fixed = (arrays.address(table), len(table), arrays.address(slots), len(slots) - 1, arrays.address(traits))
        row, at = 0, start
        while True:
            code, row, at, leaf = decode.decode_rows(*fixed, row, block.rows, at, limit)
            index = (leaf - fixed[0]) // decode.STRIDE
            if code == status.DONE:
                return traits
            if code != status.NEEDS_ROOM:
                raise self._error(code, row, table, index)
            which = _ROOMS.index(table[index, decode.WANTED])
            wanted = int(table[index, decode.WANTED_SIZE])
            expected = wanted * min(1.15 * block.data.size / max(at - start, 1), 16)
            room = max(wanted, min(int(max(expected, 1.5 * wanted)), block.data.size))
            old = buffers[index][which]
            new = buffers[index][which] = pa.allocate_buffer(int(self._widths[index, which]) * (room + 1) + 256)
            kept = min(old.size, new.size)
            memoryview(new)[:kept] = memoryview(old)[:kept]
            table[index, [_ADDRESSES[which], _ROOMS[which]]] = new.address, room

    def _error(self, code: int, row: int, table: Ints, index: int) -> DataError:
        if code == status.SEVERAL_VALUES:
            cause, remedy = ("it has several values where one belongs", "Give the feature a shape, such as [null].")
        elif code == status.WRONG_KIND:
            found, wanted = Kind(table[index, decode.FOUND_KIND]), self._leaves[index].kind
            cause, remedy = (f"the record holds {found!s} where its type takes {wanted!s}", "Mend the feature's type.")
        else:
            return records.fault(code, row)
        return DataError(cause, remedy, row=row, column=self._leaves[index].key)
