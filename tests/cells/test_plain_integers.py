"""The quick way of reading integers agrees with Python's, and with the rules for every other spelling."""

import re

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from shardmill.cells import spelling
from shardmill.cells.inference import CellFacts

NUMBERS = st.integers(0, 19).flatmap(lambda digits: st.integers(-(10**digits), 10**digits)).map(str)
CELLS = st.lists(st.none() | NUMBERS, min_size=1, max_size=12)
ODD = st.lists(st.text("-0019/: +.\x00é", max_size=10), max_size=1)


@given(CELLS, ODD, st.sampled_from([pa.string(), pa.large_string()]), st.integers(0, 9), st.booleans())
def test_only_plain_integers_are_taken_and_each_keeps_its_value(cells, odd, type_, skipped, is_last):
    cells = cells + odd if is_last else odd + cells
    strings = pa.array(["x"] * skipped + cells, type_)[skipped:]
    is_plain = all(cell is None or re.fullmatch(r"0|-?[1-9][0-9]{0,17}", cell) for cell in cells)
    parsed = spelling._plain_integers(strings)
    assert (parsed is not None) == is_plain
    if is_plain:
        assert parsed.to_pylist() == [cell and int(cell) for cell in cells]
    # Padding changes no fact, and keeps the cells from the quick way.
    assert CellFacts.of(strings) == CellFacts.of(
        pa.array([None if cell is None else f" {cell}" for cell in cells], type_)
    )
