"""What some JSON objects hold, sorted by key."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.arrays import Ints
from shardmill.errors import DataError


@dataclass
class Entries:
    keys: pa.Array
    nodes: Ints  # in the order of the documents
    bounds: Ints  # of each key's values in the next two
    owners: Ints  # the index of each value's object
    sorted_nodes: Ints
    twice: tuple[str, int] | None  # a key that an object gives twice, and that object

    def refuse_repeats(self) -> None:
        if self.twice:
            raise DataError(f"the key {self.twice[0]!r} is given twice", "Keep one.", row=self.twice[1])

    @cached_property
    def places(self) -> dict[str, int]:
        """Each key's index."""
        return {key: index for index, key in enumerate(self.keys.to_pylist())}

    def of(self, index: int) -> tuple[Ints, Ints]:
        """The objects that have a key, and the nodes of its values."""
        own = slice(self.bounds.item(index), self.bounds.item(index + 1))
        return self.owners[own], self.sorted_nodes[own]

    def ranges(self, indices: list[int]) -> tuple[Ints, Ints]:
        """The places of some keys' values, with the bounds of each key's among them. The index -1 has none."""
        counts = np.append(np.diff(self.bounds), 0)[indices]
        bounds = arrays.offsets_from(counts)
        return bounds, np.arange(bounds[-1]) + np.repeat(self.bounds[indices] - bounds[:-1], counts)
