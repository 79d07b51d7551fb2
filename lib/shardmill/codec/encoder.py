"""Describes leaf arrays to the encoding kernel."""

import ctypes
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.arrays import sparse
from shardmill.codec.records import Pending
from shardmill.kernels import encode
from shardmill.kernels.wire import ENTRY_KEY
from shardmill.schema.layout import Form, Leaf

_inside_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class LeafBatch(NamedTuple):
    """Leaf arrays held as one batch, so that Arrow can describe them all to the kernel in one call."""

    numbers: arrays.Ints  # for each column, the number of its leaf in the encoder's table
    batch: pa.RecordBatch
    rows: arrays.Ints | None = None  # that its own stand for, if they are not all


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


class Encoder:
    def __init__(self, features: list[list[Leaf]], *, is_sequence: bool, marked: bool) -> None:
        every = [leaf for own in features for leaf in own]
        fields = [bytes([ENTRY_KEY]) + _varint(len(key)) + key for key in (leaf.key.encode() for leaf in every)]
        self._keys = pa.py_buffer(b"".join(fields) + bytes(32))
        self._numbers = {leaf: number for number, leaf in enumerate(every)}
        table = self._blank = np.zeros((len(every), len(encode.FIELDS)), np.int64)
        table[:, encode.KEY_SIZE] = [len(field) for field in fields]
        table[:, encode.KEY] = self._keys.address + arrays.offsets_from(table[:, encode.KEY_SIZE])[:-1]
        table[:, encode.KIND] = [leaf.kind for leaf in every]
        table[:, encode.FORM] = [leaf.form for leaf in every]
        # A record has its features in order, and then its feature lists.
        self._ranks = np.repeat(np.arange(len(features)), list(map(len, features)) or 0)
        self._ranks += len(features) * (table[:, encode.FORM] == Form.STEPS)
        self._is_sequence = is_sequence
        self._marked = marked

    def numbers(self, chosen: Iterable[Leaf]) -> arrays.Ints:
        return np.array([self._numbers[leaf] for leaf in chosen], np.int64)

    def columns(self, given: Iterable[tuple[Leaf, pa.Array]], rows: arrays.Ints | None = None) -> list[LeafBatch]:
        if not (held := dict(given)):
            return []
        return [LeafBatch(self.numbers(held), pa.RecordBatch.from_arrays(list(held.values()), [""] * len(held)), rows)]

    def pending(self, parts: list[LeafBatch], rows: int) -> Pending:
        table = self._blank[:0]
        listed: tuple[arrays.Ints, ...] = ()
        if parts and rows:
            order = np.argsort(self._ranks[np.concatenate([part.numbers for part in parts])], kind="stable")
            table = np.concatenate(list(map(self._described, parts)))[order]
            if any(part.rows is not None for part in parts):
                own = [part.rows for part in parts for _ in range(len(part.numbers))]
                listed = sparse.cells_by_row([own[index] for index in order.tolist()], rows)
        lists = int(np.count_nonzero(table[:, encode.FORM] == Form.STEPS))
        fixed = arrays.address(table), len(table) - lists, lists if self._is_sequence else -1, int(self._marked)
        write = partial(encode.encode_rows, *fixed, *(map(arrays.address, listed) if listed else (0, 0)))
        return Pending(rows, write, held=(self, table, parts, listed))

    def _described(self, part: LeafBatch) -> arrays.Ints:
        table = self._blank[part.numbers]
        type_, batch = part.batch.__arrow_c_array__()
        structs = _inside_capsule(type_, b"arrow_schema"), _inside_capsule(batch, b"arrow_array")
        encode.describe(arrays.address(table), *structs)
        return table
