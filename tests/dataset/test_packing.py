"""The arithmetic that assigns blocks to shards."""

from functools import cache

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.dataset.packing import by_count, by_size
from shardmill.dataset.pieces import Piece

LEAST, MOST = 100, 200


def pieces_of(sizes_by_piece):
    return [
        Piece(str(index), sum(sizes), 0, sum(sizes), 0, np.array([[size, size, size, 0] for size in sizes]))
        for index, sizes in enumerate(sizes_by_piece)
    ]


def units(recipe):
    """Each byte of a shard as (piece, offset), where every row is one byte."""
    if isinstance(recipe, Piece):
        return [(recipe.path, offset) for offset in range(recipe.size)]
    return [
        (span.path, span.start + offset)
        for span in recipe
        for offset in range(*span.rows or (span.blocks[:, 1].sum(),))
    ]


def can_fit(sizes):
    @cache
    def fits(first):
        stops = range(first + 1, len(sizes) + 1)
        return first == len(sizes) or any(
            (LEAST <= sum(sizes[first:stop]) <= MOST or (stop == first + 1 and sizes[first] > MOST)) and fits(stop)
            for stop in stops
        )

    return fits(0)


PIECES = st.lists(st.lists(st.sampled_from([1, 3, 10, 25, 40, 70, 130, 260]), min_size=1, max_size=8), max_size=9)


@settings(max_examples=500)
@given(PIECES)
def test_shards_are_in_range_whenever_any_cut_fits(sizes_by_piece):
    pieces, sizes = pieces_of(sizes_by_piece), [size for sizes in sizes_by_piece for size in sizes]
    shards = list(map(units, by_size(pieces, LEAST, MOST, "none")))
    assert [unit for shard in shards for unit in shard] == [unit for piece in pieces for unit in units(piece)]
    assert all(len(shard) <= MOST or len(shard) == 260 for shard in shards)
    if sum(sizes) <= MOST:
        assert len(shards) == 1
    elif can_fit(sizes):
        assert all(len(shard) >= LEAST for shard in shards)


@given(st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=90), min_size=1, max_size=9))
def test_where_no_cut_fits_a_shard_misses_by_at_most_a_block(sizes_by_piece):
    shards = list(map(units, by_size(pieces_of(sizes_by_piece), LEAST, MOST, "none")))
    assert len(shards) == 1 or all(LEAST - 3 <= len(shard) <= MOST for shard in shards)


def test_pieces_in_range_are_only_renamed():
    pieces = pieces_of([[10] * 15] * 20 + [[10] * 3] + [[10] * 15] * 20)
    recipes = by_size(pieces, LEAST, MOST, "none")
    assert (len(recipes), sum(isinstance(recipe, Piece) for recipe in recipes)) == (40, 39)


@given(PIECES, st.integers(1, 30))
def test_a_count_of_shards_shares_the_rows_evenly(sizes_by_piece, count):
    pieces = pieces_of(sizes_by_piece)
    shards = list(map(units, by_count(pieces, count)))
    assert [unit for shard in shards for unit in shard] == [unit for piece in pieces for unit in units(piece)]
    assert len(shards) == count
    assert max(map(len, shards)) - min(map(len, shards)) <= 1
