"""The quick way of reading integers agrees with Python's, and with the rules for every other spelling."""

import re

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.cells import spelling
from shardmill.cells.inference import CellFacts
from shardmill.errors import DataError
from shardmill.kernels.cells import NULL_WORDS

NUMBERS = st.integers(0, 19).flatmap(lambda digits: st.integers(-(10**digits), 10**digits)).map(str)
CELLS = st.lists(st.none() | NUMBERS, min_size=1, max_size=12)
ODD = st.lists(st.text("-0019/: +.\x00é", max_size=10) | st.sampled_from(["NA", " 7", "+5.0", "007"]), max_size=3)


def value_of(cell):
    if cell is None or cell.strip(" ") in NULL_WORDS:
        return None
    whole = re.fullmatch(r" *([-+]?[0-9]+)(\.0*)? *", cell)
    return int(whole[1]) if whole and -(2**63) <= int(whole[1]) < 2**63 else ValueError


@given(CELLS, ODD, st.sampled_from([pa.string(), pa.large_string()]), st.integers(0, 9), st.booleans())
def test_plain_and_other_integers_mix_and_each_keeps_its_value(cells, odd, type_, skipped, is_last):
    cells = cells + odd if is_last else odd + cells
    strings = pa.array(["x"] * skipped + cells, type_)[skipped:]
    expected = list(map(value_of, cells))
    if bad := [row for row, value in enumerate(expected) if value is ValueError]:
        with pytest.raises(DataError) as caught:
            spelling.from_text(strings, pa.int64())
        assert [each.row for each in (caught.value, *caught.value.others())] == bad
    else:
        assert spelling.from_text(strings, pa.int64()).to_pylist() == expected
    # Padding changes no fact, and keeps the cells from the quick way.
    assert CellFacts.of(strings) == CellFacts.of(
        pa.array([None if cell is None else f" {cell}" for cell in cells], type_)
    )
