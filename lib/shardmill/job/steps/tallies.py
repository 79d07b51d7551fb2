"""How often each value occurs in the training split."""

from abc import abstractmethod

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DataError
from shardmill.job.steps.rows import Rows, Step

MOST_VALUES = 5_000_000
_FEWEST_HELD = 1 << 16


class Learning(Step):
    """A step that may have to see all the training rows first."""

    is_ready = False

    @abstractmethod
    def seen(self, rows: Rows) -> pa.Array:
        """The values to count, as keys."""

    @abstractmethod
    def learn(self, values: pa.Array, counts: list[int]) -> None:
        """The commonest come first."""

    @abstractmethod
    def too_many(self) -> DataError: ...


class Tally:
    def __init__(self, step: Learning) -> None:
        self._step = step
        self._parts = [pa.table({"values": pa.nulls(0, pa.large_binary()), "counts": pa.nulls(0, pa.int64())})]
        self._unmerged = 0

    def count(self, values: pa.Array) -> None:
        self.add(pa.Table.from_struct_array(pc.value_counts(values)))

    def add(self, counts: pa.Table) -> None:
        self._parts.append(counts)
        self._unmerged += counts.num_rows + 16
        if self._unmerged > max(self._parts[0].num_rows, _FEWEST_HELD):
            self.table()

    def table(self) -> pa.Table:
        summed = pa.concat_tables(self._parts).group_by("values", use_threads=False).aggregate([("counts", "sum")])
        if summed.num_rows > MOST_VALUES:
            raise self._step.too_many()
        self._parts, self._unmerged = [pa.table({"values": summed["values"], "counts": summed["counts_sum"]})], 0
        return self._parts[0]

    def teach(self) -> None:
        ranked = self.table().sort_by([("counts", "descending"), ("values", "ascending")])
        self._step.learn(ranked["values"].combine_chunks(), ranked["counts"].to_pylist())
        self._step.is_ready = self._step.needs_training = True
