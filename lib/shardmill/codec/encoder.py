"""Describes leaf arrays to the encoding kernel."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from shardmill.codec import arrays
from shardmill.codec.kernels import encode
from shardmill.codec.kernels.wire import ENTRY_KEY
from shardmill.codec.records import Pending
from shardmill.schema.layout import Form, Kind, Leaf

_WIDE = (pa.lib.Type_LARGE_STRING, pa.lib.Type_LARGE_BINARY)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


class Encoder:
    def __init__(self, leaves: list[Leaf], *, is_sequence: bool, marked: bool) -> None:
        fields = [bytes([ENTRY_KEY]) + _varint(len(key)) + key for key in (leaf.key.encode() for leaf in leaves)]
        self._keys = pa.py_buffer(b"".join(fields) + bytes(32))
        starts = arrays.offsets_from(np.array([len(field) for field in fields], np.int64)).tolist()
        self._heads = {
            leaf: (self._keys.address + start, len(field), int(leaf.kind))
            for leaf, start, field in zip(leaves, starts, fields, strict=False)
        }
        self._is_sequence = is_sequence
        self._marked = marked

    def pending(self, leaves: Iterable[tuple[Leaf, pa.Array]], rows: int) -> Pending:
        held = sorted(leaves, key=lambda pair: pair[0].form == Form.STEPS) if rows else []
        lists = sum(leaf.form == Form.STEPS for leaf, _ in held)
        table = np.array([self._describe(leaf, array) for leaf, array in held], np.int64)

        def write(row: int, stop: int, at: int, end: int) -> tuple[int, int]:
            # `held` keeps alive what the table points to.
            counts = len(held) - lists, lists if self._is_sequence else -1
            return encode.encode_rows(arrays.address(table), *counts, int(self._marked), row, stop, at, end)

        return Pending(rows, write)

    def _describe(self, leaf: Leaf, array: pa.Array) -> tuple[int, ...]:
        """A row of the kernel's table, in the order of `encode.FIELDS`."""
        buffers = array.buffers()
        present = buffers[0].address if array.null_count else 0, array.offset
        cells = steps = cell_present = 0
        if leaf.form == Form.STEPS:
            steps, array, buffers = buffers[1].address, array.values, buffers[2:]
            cell_present = buffers[0].address if array.null_count else 0
        if leaf.form != Form.SCALAR:
            cells, array, buffers = buffers[1].address, array.values, buffers[2:]
        is_wide = array.type.id in _WIDE
        last = buffers[-1]
        data, data_end = (0, 0) if last is None else (last.address, last.address + last.size)
        width = 8 if is_wide or leaf.kind == Kind.INT64 else 4
        values = 0 if buffers[1] is None else buffers[1].address + width * array.offset
        return *self._heads[leaf], *present, cells, values, is_wide, data, data_end, steps, cell_present
