"""The narrowest type that changes no cell of a column of text."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.codec import arrays
from shardmill.codec.kernels import cells


class CellFacts(NamedTuple):
    """What the cells so far allow. The fields are those of the kernel."""

    readings: int = cells.ANY
    has_value: int = 0
    has_null_word: int = 0
    has_fraction: int = 0
    whole_digits: int = 0
    fraction_digits: int = 0

    @classmethod
    def of(cls, strings: pa.Array, *, are_numbers: bool = False) -> "CellFacts":
        facts = np.array(cls())
        if len(strings):
            strings = strings.cast(pa.string())
            valid, offsets, _ = strings.buffers()
            cells.classify(
                offsets.address,
                arrays.data_address(strings),
                valid.address if strings.null_count else 0,
                strings.offset,
                len(strings),
                arrays.address(facts),
                int(are_numbers),
            )
        return cls(*facts.tolist())

    def merged(self, other: "CellFacts") -> "CellFacts":
        return CellFacts(self.readings & other.readings, *map(max, self[1:], other[1:]))

    def type(self, *, are_numbers: bool = False) -> pa.DataType:
        """In a CSV file, a whole number too long for int64 is taken for an id, and stays text."""
        digits = self.whole_digits + self.fraction_digits
        if not self.has_value:
            return pa.string() if self.has_null_word else pa.null()
        if self.readings & cells.INTEGER:
            return pa.int64()
        if self.readings & cells.DOUBLE and self.has_fraction:
            return pa.float64()
        if self.readings & cells.DECIMAL and (self.has_fraction or are_numbers) and digits <= 76:
            decimal, precision = (pa.decimal128, 38) if digits <= 38 else (pa.decimal256, 76)
            return decimal(precision, self.fraction_digits)
        if self.readings & cells.BOOL:
            return pa.bool_()
        if self.readings & cells.DATE:
            return pa.date32()
        if self.readings & (cells.TIMESTAMP | cells.UTC_TIMESTAMP):
            unit = "us" if self.fraction_digits <= 6 else "ns"
            if unit == "us" or not self.whole_digits:
                return pa.timestamp(unit, "UTC" if self.readings & cells.UTC_TIMESTAMP else None)
        return pa.string()
