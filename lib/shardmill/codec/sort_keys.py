"""Records that carry a sort key in their header, in place of bytes that can be worked out again."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.arrays import Ints
from shardmill.arrays.hashing import Hashes
from shardmill.codec.records import Block, Pending
from shardmill.kernels import framing


def with_keys(block: Block, keys: Hashes) -> Block:
    """Return a copy of the records, each with its sort key in its header."""
    copy = pa.allocate_buffer(block.data.size)
    framing.copy_with_keys(block.data.address, block.data.size, block.rows, arrays.address(keys), copy.address)
    return Block(copy, block.rows)


@dataclass
class KeyedRecords:
    """Records with sort keys, from any number of blocks, that can be copied out in another order."""

    _buffers: list[pa.Buffer]  # kept alive, as the addresses point into them
    _addresses: Ints
    sizes: Ints
    keys: Hashes

    @classmethod
    def of(cls, block: Block) -> "KeyedRecords | None":
        """Locate a block's records, or return None if it is damaged. It is quickest while the CPU has them cached."""
        (data, rows), start = block, block.data.address
        addresses, keys = np.full(rows + 1, start + data.size), np.empty(rows, np.uint64)
        is_whole = framing.find_keys(start, start + data.size, rows, arrays.address(addresses), arrays.address(keys))
        return cls([data], addresses[:-1], addresses[1:] - addresses[:-1], keys) if is_whole else None

    @classmethod
    def joined(cls, parts: list["KeyedRecords"]) -> "KeyedRecords":
        columns = zip(*((part._addresses, part.sizes, part.keys) for part in parts), strict=True)
        return cls([buffer for part in parts for buffer in part._buffers], *map(np.concatenate, columns))

    def blocks(self, order: Ints, size: int, *, keeps_keys: bool) -> Iterator[Block]:
        """Yield the records in the given order. Unless it `keeps_keys`, they get their true headers back."""
        addresses = self._addresses[order]
        write = partial(framing.gather, arrays.address(addresses), int(keeps_keys))
        yield from Pending(len(order), write).blocks(size)
