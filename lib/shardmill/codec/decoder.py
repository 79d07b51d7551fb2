"""Gives the decoding kernel its buffers, and wraps what it wrote as leaf arrays."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill import arrays
from shardmill.arrays.hashing import key_slots, key_table
from shardmill.codec import records
from shardmill.errors import DataError
from shardmill.kernels import decode, keys, status
from shardmill.kernels.wire import FEATURE_LISTS, FEATURES, SCALAR, STEPS
from shardmill.schema.layout import Form, Kind, Leaf

DECODED_TYPES = {Kind.BYTES: pa.binary(), Kind.FLOAT: pa.float32(), Kind.INT64: pa.int64()}

# The buffers that can grow: their address, use and room in the kernel's table.
_VALUES, _DATA, _STEP_SIZES = range(3)
_ADDRESSES = [decode.VALUES, decode.DATA, decode.STEP_SIZES]
_USES = [decode.VALUES_USED, decode.DATA_USED, decode.STEPS_USED]
_ROOMS = [decode.VALUES_ROOM, decode.DATA_ROOM, decode.STEPS_ROOM]


class Decoded(NamedTuple):
    leaves: dict[Leaf, pa.Array]
    marked: arrays.Mask
    has_feature_lists: bool
    owners: list[arrays.Ints]  # where it is sparse, the rows that each such feature's leaves have


class _Memory:
    """Each leaf's three buffers, cut from one allocation until they outgrow it."""

    def __init__(self, sizes: arrays.Ints) -> None:
        offsets = arrays.offsets_from(sizes.ravel())
        self._offsets: list[int] = offsets.tolist()
        arena = pa.allocate_buffer(self._offsets[-1])
        self._arena = memoryview(arena)  # whose slices are writable, unlike a buffer's, so a loader need not copy them
        self._grown: dict[int, pa.Buffer] = {}
        self.addresses = arena.address + offsets[:-1].reshape(sizes.shape)

    def buffer(self, leaf: int, which: int, size: int | None = None) -> pa.Buffer:
        index = 3 * leaf + which
        grown, (start, stop) = self._grown.get(index), self._offsets[index : index + 2]
        return pa.py_buffer((self._arena[start:stop] if grown is None else memoryview(grown))[:size])

    def resized(self, leaf: int, which: int, size: int) -> pa.Buffer:
        old = self.buffer(leaf, which)
        new = self._grown[3 * leaf + which] = pa.allocate_buffer(size)
        kept = min(old.size, size)
        memoryview(new)[:kept] = memoryview(old)[:kept]
        return new


class Decoder:
    def __init__(self, leaves: list[Leaf], sparse_features: Sequence[list[Leaf]] = ()) -> None:
        """`sparse_features` has the leaves of each feature that may leave out the rows which lack it."""
        features = {leaf: number for number, own in enumerate(sparse_features) for leaf in own}
        self._features = np.array([features.get(leaf, -1) for leaf in leaves], np.int64)
        self._leaves = {leaf: (DECODED_TYPES[leaf.kind], int(leaf.form), leaf.kind == Kind.BYTES) for leaf in leaves}
        table, self._keys = key_table([leaf.key.encode() for leaf in leaves], len(decode.FIELDS))
        self._blank = table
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

    def decode(self, block: records.Block | records.Scattered, *, is_sparse: bool = False) -> Decoded:
        size = block.data.size if isinstance(block, records.Block) else block.size
        if size >= 2**31 + 16:
            raise DataError("these records are over 2 GiB, the limit for one batch", "Decode fewer at a time.")
        table, lengths = self._blank.copy(), np.full(len(self._blank), block.rows)
        owners: list[arrays.Ints] = []
        if is_sparse:
            counts, owners = self._count(block, size, table)
            lengths = np.append(counts[:, decode.OWNER_COUNT], block.rows)[self._features]
            counts[:, decode.LAST_OWNER], counts[:, decode.OWNER_COUNT] = -1, 0
        starts = arrays.offsets_from((lengths + 7) // 8)  # of each leaf's bitmap
        firsts = arrays.offsets_from((lengths + 1) * ~self._is_scalar)  # and of its offsets
        present, row_sizes = np.zeros(8 * starts[-1], bool), np.zeros(firsts[-1], np.int64)
        table[:, decode.PRESENT] = arrays.address(present) + 8 * starts[:-1]
        table[:, decode.ROW_SIZES] = arrays.address(row_sizes) + 8 * firsts[:-1]
        memory = self._allocate(table, lengths, size)
        traits = self._run(block, size, table, memory, decode.SPARSE if is_sparse else decode.DENSE)
        self._density = table[:, _USES] / max(size, 1)
        bitmaps, leaves = np.packbits(present, bitorder="little"), {}
        places = zip(lengths.tolist(), pairwise(starts.tolist()), pairwise(firsts.tolist()), strict=True)
        for index, ((leaf, (type_, form, has_data)), (rows, (start, stop), (first, last))) in enumerate(
            zip(self._leaves.items(), places, strict=True)
        ):
            nulls = rows - int(np.count_nonzero(present[8 * start : 8 * stop]))
            bitmap = pa.py_buffer(bitmaps[start:stop]) if nulls else None
            own = [memory.buffer(index, _VALUES)]
            if has_data:
                own.append(memory.buffer(index, _DATA, int(table[index, decode.DATA_USED])))
            if form == SCALAR:
                leaves[leaf] = pa.Array.from_buffers(type_, rows, [bitmap, *own], nulls)
                continue
            array = pa.Array.from_buffers(type_, table[index, decode.VALUES_USED], [None, *own], 0)
            if form == STEPS:
                counts = np.frombuffer(memory.buffer(index, _STEP_SIZES), np.int64, table[index, decode.STEPS_USED])
                step_offsets = arrays.offsets_from(np.maximum(counts, 0))
                array = arrays.make_list(pa.large_list(type_), step_offsets, array, counts >= 0)
            parts = [bitmap, pa.py_buffer(row_sizes[first:last])]
            leaves[leaf] = pa.Array.from_buffers(pa.large_list(array.type), rows, parts, nulls, children=[array])
        return Decoded(leaves, traits & decode.MARKED != 0, bool((traits & decode.HAS_FEATURE_LISTS).any()), owners)

    def _count(
        self, block: records.Block | records.Scattered, size: int, table: arrays.Ints
    ) -> tuple[arrays.Ints, list[arrays.Ints]]:
        """Give the leaves their OWNERS. Return those, and the arrays that will take each feature's rows."""
        counts = np.zeros((self._features.max() + 1, len(decode.OWNER_FIELDS)), np.int64)
        counts[:, decode.LAST_OWNER] = -1
        table[:, decode.OWNERS] = (arrays.address(counts) + counts.strides[0] * self._features) * (self._features >= 0)
        self._run(block, size, table, None, decode.COUNTING)
        bounds = arrays.offsets_from(counts[:, decode.OWNER_COUNT])
        rows = np.empty(bounds[-1] + 1, np.int64)
        counts[:, decode.OWNER_ROWS] = arrays.address(rows) + 8 * bounds[:-1]
        return counts, [rows[start:stop] for start, stop in pairwise(bounds.tolist())]

    def _allocate(self, table: arrays.Ints, lengths: arrays.Ints, size: int) -> _Memory:
        rooms = (np.minimum(1.15 * self._density, 1) * size).astype(np.int64) + 64
        rooms[self._is_scalar, 0] = lengths[self._is_scalar] + 16
        # An odd number of cache lines each, so that columns written side by side do not evict one another.
        sizes = np.where(self._widths, ((self._widths * (rooms + 1) + decode.SLACK + 63) // 64 | 1) * 64, 0)
        memory = _Memory(sizes)
        table[:, _ADDRESSES], table[:, _ROOMS] = memory.addresses, rooms
        return memory

    def _run(
        self, block: records.Block | records.Scattered, size: int, table: arrays.Ints, memory: _Memory | None, way: int
    ) -> NDArray[np.uint8]:
        slots, traits = key_slots(table, len(table)), np.zeros(block.rows, np.uint8)
        start, places = (
            (block.data.address, 0) if isinstance(block, records.Block) else (0, arrays.address(block.places))
        )
        fixed = (arrays.address(table), len(table), arrays.address(slots), len(slots) - 1, arrays.address(traits))
        row, at = 0, start
        while True:
            code, row, at, leaf = decode.decode_rows(*fixed, way, places, row, block.rows, at, start + size)
            index = (leaf - fixed[0]) // decode.STRIDE
            if code == status.DONE:
                return traits
            if code != status.NEEDS_ROOM or memory is None:
                raise self._error(code, row, table, index)
            which = _ROOMS.index(table[index, decode.WANTED])
            wanted = int(table[index, decode.WANTED_SIZE])
            expected = wanted * min(1.15 * (block.rows / (row + 1) if places else size / max(at - start, 1)), 16)
            room = max(wanted, min(int(max(expected, 1.5 * wanted)), size))
            new = memory.resized(index, which, int(self._widths[index, which]) * (room + 1) + decode.SLACK)
            table[index, [_ADDRESSES[which], _ROOMS[which]]] = new.address, room

    def _error(self, code: int, row: int, table: arrays.Ints, index: int) -> DataError:
        if code == status.SEVERAL_VALUES:
            cause, remedy = ("it has several values where one belongs", "Give the feature a shape, such as [null].")
        elif code == status.WRONG_KIND:
            found, wanted = Kind(table[index, decode.FOUND_KIND]), Kind(table[index, decode.KIND])
            cause, remedy = (f"the record holds {found!s} where its type takes {wanted!s}", "Mend the feature's type.")
        else:
            return records.fault(code, row)
        return DataError(cause, remedy, row=row, column=list(self._leaves)[index].key)
