"""What a survey has seen at each path of some JSON documents, and the type that follows from it."""

from dataclasses import dataclass, field
from functools import reduce

import pyarrow as pa

from shardmill.cells.inference import CellFacts
from shardmill.errors import DataError
from shardmill.kernels.json_tape import ARRAY, BOOL, NULL, NUMBER, OBJECT, STRING
from shardmill.schema import habits, types
from shardmill.schema.model import MOST_COLUMNS

KIND_NAMES = ("null", "a boolean", "a number", "a string", "an array", "an object")
_MOST_RARE_KEYS = 1000


def is_map(keys: int, objects: int, entries: int) -> bool:
    """Whether objects' keys are data: there are many, and the average one is in no more than a tenth of them."""
    return keys > MOST_COLUMNS or (keys > _MOST_RARE_KEYS and 10 * entries <= keys * objects)


@dataclass
class JsonFacts:
    """What has been seen at one path of the documents."""

    kinds: dict[int, object] = field(default_factory=dict)  # each kind of value, with where it was first seen
    numbers: CellFacts = field(default_factory=CellFacts)
    item: "JsonFacts | None" = None
    members: dict[str, "JsonFacts"] = field(default_factory=dict)
    pool: "JsonFacts | None" = None  # the values of objects that were read as a map, whose keys are not followed
    keys: CellFacts = field(default_factory=CellFacts)  # of those objects
    objects: int = 0
    entries: int = 0  # in all its objects
    habit: str = ""  # how its key spells null

    def merged(self, other: "JsonFacts") -> "JsonFacts":
        merged = JsonFacts(
            other.kinds | self.kinds,
            self.numbers.merged(other.numbers),
            _either(self.item, other.item),
            objects=self.objects + other.objects,
            entries=self.entries + other.entries,
            habit=habits.both(self.habit, other.habit),
        )
        if not (self.pool or other.pool):
            for key in self.members | other.members:
                merged.members[key] = self._member(key).merged(other._member(key))
        if self.pool or other.pool or len(merged.members) > MOST_COLUMNS:
            merged.members, merged.keys = {}, self.all_keys().merged(other.all_keys())
            merged.pool = self.all_values().merged(other.all_values())
        return merged

    def _member(self, key: str) -> "JsonFacts":
        return self.members.get(key) or JsonFacts(habit=habits.OMITTED if self.objects else "")

    @property
    def may_hold_map(self) -> bool:
        """Whether a batch's objects, here or further down, could have been taken for a map."""
        inner = [*self.members.values(), *filter(None, [self.item])]
        return bool(self.pool) or len(self.members) > _MOST_RARE_KEYS or any(each.may_hold_map for each in inner)

    def all_keys(self) -> CellFacts:
        return self.keys if self.pool else CellFacts.of(pa.array(list(self.members), pa.string()))

    def all_values(self) -> "JsonFacts":
        if self.pool:
            return self.pool
        level = list(self.members.values()) or [JsonFacts()]
        while len(level) > 1:  # in pairs, so that what has grown large is not copied for every key
            level = [reduce(JsonFacts.merged, level[at : at + 2]) for at in range(0, len(level), 2)]
        return level[0]

    def type(self, inside: str = "", *, is_item: bool = False) -> pa.DataType:
        """The type of the values. `inside` is their path below the column, for messages."""
        if len(self.kinds) > 1:
            if is_item or max(self.kinds) >= ARRAY:
                return types.JSON
            seen = " but ".join(f"{KIND_NAMES[kind]} at {place}" for kind, place in sorted(self.kinds.items()))
            raise DataError(
                f"{named(inside)} holds {seen}",
                "Mend it, or give a schema that declares it as json or as string, or that leaves it out.",
            )
        kind = next(iter(self.kinds), NULL)
        if kind == OBJECT:
            if self.pool or is_map(len(self.members), self.objects, self.entries):
                return pa.map_(pa.string(), self.all_values().type(f"{inside}.*"))
            return pa.struct({key: facts.type(f"{inside}.{key}") for key, facts in self.members.items()})
        if self.item:
            return pa.list_(self.item.type(f"{inside}[]", is_item=True))
        if kind == NUMBER:  # where no number type holds them all, they still must not become strings
            return type_ if types.is_number(type_ := self.numbers.type(are_numbers=True)) else types.JSON
        return {NULL: pa.null(), BOOL: pa.bool_(), STRING: pa.string()}[kind]

    def habits_of(self, key: str, type_: pa.DataType, old: pa.DataType | None = None) -> dict[str, str]:
        """The habits of a key of these objects, whose values have this type. `old` has the keys of earlier objects."""
        return self._habits(pa.struct({key: type_}), old, "", is_row=True)

    def _habits(
        self, type_: pa.DataType, old: pa.DataType | None, path: str, *, is_row: bool = False
    ) -> dict[str, str]:
        found: dict[str, str] = {}
        type_, old = types.outer(type_), None if old is None else types.outer(old)
        if isinstance(type_, pa.MapType) and not self.item:
            return self.all_values()._habits(type_.item_type, getattr(old, "item_type", None), path)
        if types.is_list(type_) and self.item:
            return self.item._habits(type_.value_type, getattr(old, "value_type", None), path)
        for each in type_ if isinstance(type_, pa.StructType) else ():
            member, own = self._member(each.name), habits.OWN if is_row else habits.below(path, each.name)
            was, earlier = None, ""
            if isinstance(old, pa.StructType):
                at = old.get_field_index(each.name)
                was, earlier = (None, habits.OMITTED) if at < 0 else (old[at].type, "")
            found[own] = habits.both(earlier, member.habit)
            found |= member._habits(each.type, was, own)
        return found


def _either(first: JsonFacts | None, second: JsonFacts | None) -> JsonFacts | None:
    return first.merged(second) if first and second else first or second


def named(inside: str) -> str:
    """What a message calls a path below a column."""
    return f"its field {inside.removeprefix('.')!r}" if inside else "it"
