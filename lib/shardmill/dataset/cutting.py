"""Where to cut a row of sizes so that every part lies in a range."""

import numpy as np

from shardmill.arrays import Ints, offsets_from


def even_cuts(sizes: Ints, count: int) -> Ints:
    """Return the indices, from 0 to the end, that cut the sizes into about `count` equal, non-empty parts."""
    ends = offsets_from(sizes)
    ideal = ends[-1] * (np.arange(1, count) / count)
    after = np.clip(np.searchsorted(ends, ideal), 1, len(sizes))
    nearest = after - (ideal - ends[after - 1] < ends[after] - ideal)
    cuts = np.sort(np.concatenate([[0], nearest, [len(sizes)]]))
    return cuts[np.diff(cuts, prepend=-1) > 0]  # `np.unique` is slow to import


def cuts_in_range(sizes: Ints, least: int, most: int) -> Ints | None:
    """Even cuts with every part in range, or None where there are none."""
    ends = offsets_from(sizes)
    total, middle = int(ends[-1]), (least + most) / 2
    fewest = max(1, -(-total // most))
    nearest = max(fewest, round(total / middle))
    counts = [count for count in range(nearest - 2, nearest + 3) if fewest <= count <= total // max(least, 1)]
    # An even count keeps two cores busy to the end.
    for count in sorted(counts, key=lambda count: (count % 2 and count > 1, abs(total / count - middle))):
        parts = np.diff(ends[cuts := even_cuts(sizes, count)])
        if least <= parts.min() and parts.max() <= most:
            return cuts
    return None


def best_cuts(sizes: Ints, least: int, most: int) -> Ints:
    """Return the cuts whose parts fall least short of the range. Only a single size can make a part exceed `most`."""
    ends = offsets_from(sizes)
    firsts = np.minimum(np.searchsorted(ends, ends - most), np.arange(len(ends)) - 1).tolist()
    costs, previous = np.zeros(len(ends)), np.zeros(len(ends), np.int64)
    for stop in range(1, len(ends)):
        first = firsts[stop]
        parts = ends[stop] - ends[first:stop]
        shortfall = np.maximum(1 - parts / max(least, 1), 0)
        unevenness = (np.minimum(parts / most, 1) - (least + most) / 2 / most) ** 2
        totals = costs[first:stop] + unevenness + (shortfall > 0) * (1e4 + 1e9 * shortfall**2)
        previous[stop] = first + totals.argmin()
        costs[stop] = totals.min()
    cuts = [len(sizes)]
    while cuts[-1]:
        cuts.append(int(previous[cuts[-1]]))
    return np.array(cuts[::-1])


def cut(sizes: Ints, least: int, most: int) -> Ints:
    if sizes.sum() <= most:
        return np.array([0, len(sizes)])
    cuts = cuts_in_range(sizes, least, most)
    return best_cuts(sizes, least, most) if cuts is None else cuts
