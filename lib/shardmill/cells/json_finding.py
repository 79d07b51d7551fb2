"""Finds the facts of parsed JSON documents."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from shardmill.arrays import Ints
from shardmill.arrays.sparse import FEWEST_COLUMNS
from shardmill.cells.inference import CellFacts
from shardmill.cells.json_entries import Entries
from shardmill.cells.json_facts import KIND_NAMES, JsonFacts, is_map
from shardmill.cells.json_values import Documents
from shardmill.errors import DataError, in_column
from shardmill.kernels.json_tape import ARRAY, NULL, NUMBER, OBJECT
from shardmill.schema import habits, types
from shardmill.schema.model import MOST_COLUMNS


class FactFinder:
    def __init__(self, documents: Documents, place: Callable[[int], object]) -> None:
        """`place` names a row."""
        self._documents, self._place = documents, place

    def of_rows(self, nodes: Ints, guides: Mapping[str, pa.DataType], *, infers: bool = True) -> JsonFacts:
        """Gather the facts of rows. Unless it `infers`, only the columns with a nested guide are looked into."""
        facts = JsonFacts(objects=len(nodes))
        self._add_members(facts, nodes, self._documents.entries(nodes), guides, infers)
        return facts

    def of_values(self, nodes: Ints, guide: pa.DataType | None = None) -> JsonFacts:
        """Gather the nodes' facts. `guide` is the type that they are known to have."""
        facts, guide = JsonFacts(), pa.null() if guide is None else types.outer(guide)
        if types.is_json(guide):
            return facts
        kinds, seen = self._documents.kinds_of(nodes)
        for kind in (kind for kind in range(len(KIND_NAMES)) if seen >> kind & 1):
            chosen = nodes if seen == 1 << kind else nodes[kinds == kind]
            if kind != NULL:
                facts.kinds[kind] = self._place(self._documents.row(chosen[0]))
            if kind == NUMBER:
                facts.numbers = CellFacts.of(self._documents.text(chosen), are_numbers=True)
            elif kind == ARRAY:
                facts.item = self.of_values(
                    self._documents.children(chosen)[1], guide.field(0).type if guide.num_fields else None
                )
            elif kind == OBJECT:
                self._add_objects(facts, chosen, guide)
        return facts

    def _add_objects(self, facts: JsonFacts, nodes: Ints, guide: pa.DataType) -> None:
        entries, is_struct = self._documents.entries(nodes), isinstance(guide, pa.StructType)
        facts.objects, facts.entries = len(nodes), len(entries.nodes)
        is_known_map = isinstance(guide, pa.MapType)
        if is_known_map or (not is_struct and is_map(len(entries.keys), facts.objects, facts.entries)):
            if not is_known_map:
                with self._in_rows(nodes):
                    entries.refuse_repeats()
            facts.keys = CellFacts.of(entries.keys)
            facts.pool = self.of_values(entries.nodes, guide.item_type if is_known_map else None)
        else:
            guides = {each.name: each.type for each in guide} if is_struct else {}
            self._add_members(facts, nodes, entries, guides, True)

    def _add_members(
        self,
        facts: JsonFacts,
        nodes: Ints,
        entries: Entries,
        guides: Mapping[str, pa.DataType],
        infers: bool,
    ) -> None:
        if len(entries.keys) > MOST_COLUMNS:
            facts.pool = JsonFacts()  # whoever needs their types refuses so many
            return
        with self._in_rows(nodes):
            entries.refuse_repeats()
        plain = self._of_plain_members(entries, len(nodes)) if len(entries.keys) >= FEWEST_COLUMNS else {}
        for key, index in entries.places.items():
            guide, (owners, children) = guides.get(key), entries.of(index)
            descends = infers or (guide is not None and guide.num_fields)
            if index in plain and (guide is None or not types.is_json(types.outer(guide))):
                facts.members[key] = plain[index] if descends else JsonFacts(habit=plain[index].habit)
                continue
            with in_column(key):
                member = facts.members[key] = self.of_values(children, guide) if descends else JsonFacts()
            firsts = {}
            if len(owners) < len(nodes):
                firsts[int(np.count_nonzero(owners == np.arange(len(owners))))] = habits.OMITTED
            kinds, seen = self._documents.kinds_of(children)
            if seen >> NULL & 1:
                firsts[int(owners[(kinds == NULL).argmax()])] = habits.EXPLICIT
            member.habit = "+".join(firsts[at] for at in sorted(firsts))

    def _of_plain_members(self, entries: Entries, objects: int) -> dict[int, JsonFacts]:
        """The facts of the keys whose values are all of one scalar kind, found together since there are many."""
        nodes, firsts = entries.sorted_nodes, entries.bounds[:-1]
        kinds = self._documents.kinds[nodes]
        least, most = np.minimum.reduceat(kinds, firsts), np.maximum.reduceat(kinds, firsts)
        chosen = np.flatnonzero((least == most) & (least > NULL) & (most < ARRAY))
        texts = self._documents.text(nodes, kinds == NUMBER)
        numbers = CellFacts.of_parts(texts, entries.bounds.tolist(), are_numbers=True)[chosen].tolist()
        rows, roots = self._documents.filled
        seen_in = rows[np.searchsorted(roots, nodes[firsts[chosen]], "right") - 1].tolist()
        are_full = (np.diff(entries.bounds)[chosen] == objects).tolist()
        found = zip(chosen.tolist(), least[chosen].tolist(), seen_in, numbers, are_full, strict=True)
        return {
            index: JsonFacts({kind: self._place(row)}, CellFacts(*own), habit="" if is_full else habits.OMITTED)
            for index, kind, row, own, is_full in found
        }

    @contextmanager
    def _in_rows(self, nodes: Ints) -> Iterator[None]:
        """Change the row of a DataError from an index among the nodes to that of the document."""
        try:
            yield
        except DataError as error:
            error.row = error.row or 0
            error.move(lambda index: self._documents.row(int(nodes[index])))
            raise
