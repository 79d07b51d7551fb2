"""Infers the schema of records that come without one."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from shardmill import arrays
from shardmill.arrays.hashing import key_slots
from shardmill.codec import records
from shardmill.errors import DataError
from shardmill.kernels import keys, status, survey
from shardmill.kernels.wire import FEATURE_LISTS
from shardmill.schema.layout import Kind
from shardmill.schema.model import Feature, Schema

_TYPES = {Kind.BYTES: "string", Kind.FLOAT: "float32", Kind.INT64: "int64"}


@dataclass
class KeyFacts:
    bits: int
    places: dict[Kind, str]  # where it first held values of each kind

    def feature(self, key: str, in_lists: bool) -> Feature:
        if len(self.places) > 1:
            raise DataError(
                "it holds " + " but ".join(f"{kind!s} at {place}" for kind, place in self.places.items()),
                "Convert those files apart, or give a schema that leaves this feature out.",
                column=key,
            )
        empty = [kind for kind in Kind if self.bits >> (survey.EMPTY_OF_KIND + kind) & 1]
        kind = next(iter([*self.places, *empty]), None)
        type_ = "binary" if self.bits & survey.NOT_TEXT else _TYPES[kind] if kind else "null"
        # Beside single values, an empty list is how other writers spell null. A step has no such habit.
        is_list = self.bits & survey.SEVERAL or (empty and (in_lists or not self.places))
        shape = (None,) * (in_lists + bool(is_list))
        return Feature(type=type_, shape=shape or None, sequence=in_lists)


@dataclass
class RecordFacts:
    """What has been seen in some records. Facts merge in the order of their records."""

    keys: dict[tuple[str, bool], KeyFacts] = field(default_factory=dict)  # by key, and whether a feature list
    is_sequence: bool = False

    def merged(self, other: "RecordFacts") -> "RecordFacts":
        merged = dict(self.keys)
        for key, facts in other.keys.items():
            known = merged.get(key, facts)
            merged[key] = KeyFacts(known.bits | facts.bits, known.places | (facts.places | known.places))
        return RecordFacts(merged, self.is_sequence or other.is_sequence)

    def schema(self, wanted: Callable[[str], bool] = lambda _: True) -> Schema:
        features = {}
        for (key, in_lists), facts in self.keys.items():
            if wanted(key):
                feature, name = facts.feature(key, in_lists), key
                while in_lists and (name, False) in self.keys:
                    name += "_steps"
                features[name] = feature if name == key else feature.changed(key=key)
        return Schema.of(features, record="sequence_example" if self.is_sequence else "example")


class Surveyor:
    """Gathers the facts of one file's records, block by block."""

    def __init__(self) -> None:
        self._header = np.zeros(len(survey.HEADER_FIELDS), np.int64)
        self._table = np.zeros((0, len(survey.FIELDS)), np.int64)
        self._arenas: list[np.ndarray] = []
        self._rows = 0
        self._grow(0)

    def _count(self) -> int:
        return int(self._header[survey.ROWS] - arrays.address(self._table)) // survey.STRIDE if len(self._table) else 0

    def _grow(self, key_room: int) -> None:
        count = self._count()
        Schema.refuse_width(count)
        table = np.zeros((4 * count + 256, len(survey.FIELDS)), np.int64)
        table[:count] = self._table[:count]
        self._table, self._slots = table, key_slots(table, count)
        self._arenas.append(arena := np.zeros(8 + 64 * len(table) + key_room, np.uint8))
        rows, stored = arrays.address(table), arrays.address(arena)
        self._header[[survey.ROWS, survey.ROWS_END]] = rows + count * survey.STRIDE, rows + table.nbytes
        self._header[[survey.SLOTS, survey.SLOT_MASK]] = arrays.address(self._slots), len(self._slots) - 1
        self._header[[survey.KEYS, survey.KEYS_END]] = stored + 8, stored + arena.nbytes

    def add(self, block: records.Block) -> None:
        row, at = self._rows, block.data.address
        limit = at + block.data.size
        while True:
            code, row, at = survey.survey_rows(arrays.address(self._header), row, self._rows + block.rows, at, limit)
            if code == status.DONE:
                break
            if code != status.NEEDS_ROOM:
                raise records.fault(code, row - self._rows)
            self._grow(records.whole_records(block.data.slice(at - block.data.address), 1).data.size)
        self._rows = row

    def skip(self, rows: int) -> None:
        self._rows += rows

    def facts(self, path: str) -> RecordFacts:
        Schema.refuse_width(self._count())
        facts = RecordFacts(is_sequence=bool(self._header[survey.SAW_FEATURE_LISTS]))
        for row in self._table[: self._count()].tolist():
            arena = next(a for a in self._arenas if 0 < row[keys.KEY] - arrays.address(a) <= a.nbytes)
            start = row[keys.KEY] - arrays.address(arena)
            key = arena[start : start + row[keys.KEY_SIZE]].tobytes().decode()
            places = {
                kind: f"{path}, record {row[survey.FIRST_BYTES_ROW + kind - Kind.BYTES] + 1}"
                for kind in Kind
                if row[survey.FACTS] >> kind & 1
            }
            facts.keys[key, row[keys.MAP] == FEATURE_LISTS] = KeyFacts(row[survey.FACTS], places)
        return facts
