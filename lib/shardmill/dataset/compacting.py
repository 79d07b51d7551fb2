"""Which shards a compaction rewrites, and the names that keep their successors in the same order."""

import re
from itertools import groupby
from typing import NamedTuple

from shardmill.dataset.manifest import Manifest, Shard
from shardmill.storage import files
from shardmill.storage.globs import natural_order

_NUMBER = re.compile(r"part-([0-9]+(?:\.[0-9]+)*)-")
_TOLERANCE = 0.98  # a job itself may miss the minimum by about a hundredth, and rewriting would not mend that


class Neighbours(NamedTuple):
    """Neighbouring shards of one folder, which are rewritten together."""

    folder: str
    shards: list[Shard]

    def numbers(self, count: int) -> list[str]:
        """Numbers for that many new shards, all of which sort between the group's neighbours."""
        own = list(dict.fromkeys(map(_number, self.shards)))
        if "" in own:  # the group is its whole folder
            return [f"{index:0{max(5, len(str(count - 1)))}}" for index in range(count)]
        extra = count - len(own) + 1
        return (
            own[:count]
            if extra < 2
            else own[:-1] + [f"{own[-1]}.{index:0{max(3, len(str(extra)))}}" for index in range(extra)]
        )


def _number(shard: Shard) -> str:
    return match[1] if (match := _NUMBER.match(files.name(shard.path))) else ""


def _size(shards: list[Shard]) -> int:
    return sum(shard.bytes for shard in shards)


def groups_to_rewrite(manifest: Manifest, least: int, most: int) -> list[Neighbours]:
    def is_misfit(shard: Shard) -> bool:
        return shard.bytes < least * _TOLERANCE or (shard.bytes > most and shard.records > 1)

    folders: dict[str, list[Shard]] = {}
    for shard in sorted(manifest.shards, key=lambda shard: natural_order(shard.path)):
        folders.setdefault(shard.path.removesuffix(files.name(shard.path)), []).append(shard)
    groups = []
    for folder, shards in folders.items():
        # Shards that share a number, or that have none, can keep their order only if they are rewritten together.
        units = [list(own) for _, own in groupby(shards, _number)] if all(map(_number, shards)) else [shards]
        chosen = [any(map(is_misfit, unit)) for unit in units]
        for first, stop in _stretches(chosen):
            if sum(map(_size, units[first:stop])) < least:  # too little for a shard, so its smaller neighbour joins
                neighbours = [index for index in (first - 1, stop) if 0 <= index < len(units)]
                neighbours = [index for index in neighbours if units[index][0].bytes <= most]
                if neighbours:
                    chosen[min(neighbours, key=lambda index: _size(units[index]))] = True
        for first, stop in _stretches(chosen):
            own = [shard for unit in units[first:stop] for shard in unit]
            if any(shard.records for shard in own) and (len(own) > 1 or own[0].bytes > most):
                groups.append(Neighbours(folder, own))
    return groups


def _stretches(chosen: list[bool]) -> list[tuple[int, int]]:
    """The start and the stop of each stretch of true values."""
    edges = [
        index for index, pair in enumerate(zip([False, *chosen], [*chosen, False], strict=True)) if pair[0] != pair[1]
    ]
    return list(zip(edges[::2], edges[1::2], strict=True))
