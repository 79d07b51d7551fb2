"""Turns the keys that few JSON objects have into columns that cost only their values."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from shardmill.arrays import Ints, sparse
from shardmill.cells.json_values import Documents
from shardmill.errors import DataError
from shardmill.schema import types

_Reading = tuple[pa.DataType, str | None]

_RARITY = 4  # at most one object in so many has a rare key


def rare_members(documents: Documents, nodes: Ints, readings: Mapping[str, _Reading]) -> dict[str, pa.Array]:
    """The rare ones of these keys, run-end encoded. Any with a bad value are left out, for the usual way to report."""
    if not readings:
        return {}
    entries = documents.entries(nodes)
    if entries.twice:
        return {}
    places, counts = entries.places, np.diff(entries.bounds).tolist()
    groups: dict[tuple[_Reading, str], list[str]] = {}
    for key, reading in readings.items():
        if key not in places or _RARITY * counts[places[key]] <= len(nodes):
            # Scalars of one type are parsed together. Values that keep their JSON must stay in the documents' order.
            is_scalar = not (types.is_nested(types.plain(reading[0])) or types.is_json(types.outer(reading[0])))
            groups.setdefault((reading, "" if is_scalar else key), []).append(key)
    columns: dict[str, pa.Array] = {}
    for (reading, _), keys in groups.items():
        bounds, chosen = entries.ranges([places.get(key, -1) for key in keys])
        try:
            values = documents.array(entries.sorted_nodes[chosen], *reading)
        except DataError:
            continue
        columns.update(zip(keys, sparse.columns(values, entries.owners[chosen], bounds, len(nodes)), strict=True))
    return columns
