"""A buffer of whole CSV rows, cut into cells."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.arrays.delimited import Syntax
from shardmill.kernels import delimited, splitting


class Cells:
    def __init__(self, data: pa.Buffer, syntax: Syntax, width: int) -> None:
        self._data = data = data if syntax.is_plain else syntax.restated(data)[1]
        quote, delimiter = syntax.quote or '"' * (not syntax.is_plain), ord(syntax.separator)
        self._quote = ord(quote) if quote else delimited.NONE
        starts, ends, misfits = (arrays.allocate(data.size // each + 2, np.uint32) for each in (width, 1, 1))
        found = map(arrays.address, (starts, ends, misfits))
        self.rows, others = splitting.find_cells(
            data.address, data.size, delimiter, ord(quote or chr(delimiter)), width, *found
        )
        self.starts, self._ends = starts[: self.rows], ends[: self.rows * width].reshape(self.rows, width)
        # A line of blanks is no row.
        text, ranges = memoryview(data), misfits[: 2 * others].reshape(-1, 2)
        self.misfits = ranges[[bool(str(text[a:b], "utf-8", "replace").strip()) for a, b in ranges.tolist()]]

    def every_row(self) -> arrays.Ints:
        """Where each row starts, and where it stops before its line end. The misfits are among them."""
        both = np.concatenate([np.column_stack([self.starts, self._ends[:, -1]]), self.misfits]).astype(np.int64)
        return both[np.argsort(both[:, 0], kind="stable")]

    def columns(self, places: Sequence[int], nulls: Sequence[str], last_null: Sequence[bool]) -> list[pa.Array]:
        """The columns at these places, as strings. The last word for null counts only where `last_null` says."""
        rows, count, words = self.rows, len(places), [word.encode() for word in nulls]
        sums = np.zeros(self._ends.shape[1], np.uint32)
        splitting.sum_ends(arrays.address(self._ends), rows, len(sums), arrays.address(sums))
        totals = np.concatenate([[self.starts.sum(dtype=np.int64) - rows], sums]).astype(np.int64)
        # The sums may wrap around, which is quicker, and their differences are still right.
        bounds = arrays.offsets_from((np.diff(totals) - rows)[list(places)] % 2**32 + splitting.SLACK)
        data, valid = pa.allocate_buffer(int(bounds[-1])), arrays.allocate(count * rows, bool).reshape(count, rows)
        offsets = arrays.allocate(count * (rows + 1), np.int32).reshape(count, rows + 1)
        offsets[:, 0] = 0
        table = np.empty((count, len(splitting.FIELDS)), np.int64)
        table[:, splitting.PLACE], table[:, splitting.NULL_WORDS] = places, np.add(last_null, len(words) - 1)
        table[:, splitting.OFFSETS] = arrays.address(offsets) + offsets.strides[0] * np.arange(count)
        table[:, splitting.DATA] = data.address + bounds[:-1]
        table[:, splitting.VALID] = arrays.address(valid) + rows * np.arange(count)
        word_offsets, joined = arrays.offsets_from(np.array(list(map(len, words)))), pa.py_buffer(b"".join(words))
        splitting.gather_cells(
            *(self._data.address, self._data.size, self._quote, self._ends.shape[1], rows),
            *(arrays.address(self.starts), arrays.address(self._ends), arrays.address(table), count),
            *(arrays.address(word_offsets), joined.address, max(map(len, words if any(last_null) else words[:-1]))),
        )
        bitmaps = np.packbits(valid, axis=1, bitorder="little")
        found = zip(bitmaps, offsets, bounds.tolist(), offsets[:, -1].tolist(), np.all(valid, axis=1), strict=False)
        return [
            pa.Array.from_buffers(
                pa.string(), rows, [None if is_full else pa.py_buffer(bits), pa.py_buffer(own), data.slice(start, size)]
            )
            for bits, own, start, size, is_full in found
        ]
