"""Places among known values, held against Arrow's."""

import pickle

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.arrays.hashing import Lookup

# Few letters, so that many values are known, repeat, or differ in one byte of a word.
WORDS = st.text("a\0é", max_size=3) | st.builds(
    "{}{}{}".format, *[st.sampled_from(["", "a", "b", "\0" * 7, "c" * 8])] * 3
)


@given(
    st.lists(WORDS), st.lists(st.none() | WORDS), st.integers(0, 3), st.sampled_from([pa.string(), pa.large_binary()])
)
def test_strings_are_placed_as_arrow_places_them(known, values, skipped, type_):
    known, values = pa.array(known, type_), pa.array(values, type_)[skipped:]
    assert Lookup(known).places(values) == pc.index_in(values, known)


@pytest.mark.parametrize("type_", [pa.binary(2), pa.int16()])
def test_other_types_are_placed_too(type_):
    known = pa.array([7, 9], pa.int16()).view(type_)
    assert Lookup(known).places(pa.array([9, 8, None, 7], pa.int16()).view(type_)).to_pylist() == [1, None, None, 0]


def test_a_copy_has_no_address_of_its_original():
    lookup = Lookup(pa.array(map(str, range(100_000))))
    unused = pickle.dumps(lookup)
    assert lookup.places(pa.array(["99999", "x"])).to_pylist() == [99_999, None]
    assert pickle.dumps(lookup) == unused
    assert pickle.loads(unused).places(pa.array(["7"])).to_pylist() == [7]
