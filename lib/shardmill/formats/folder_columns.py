"""Columns that an input has only in the names of its `column=value` folders."""

import re
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.arrays.plain import from_plain, to_plain
from shardmill.cells import agreement, joining
from shardmill.cells.agreement import Group, Groups
from shardmill.cells.casting import parse_cells
from shardmill.cells.inference import CellFacts, ColumnFacts
from shardmill.errors import in_column
from shardmill.formats.base import Batches, Compact, Reader, Section
from shardmill.formats.chunks import BadRow, Chunk, located
from shardmill.schema import types
from shardmill.schema.binding import Binding, narrowed, refuse_extra
from shardmill.schema.model import Feature, Schema


def names(sections: list[Section]) -> list[str]:
    return list({column: None for section in sections for column, _ in section.folders})


def relaxed(schema: Schema, columns: list[str]) -> Schema:
    """The schema for the files themselves, which need not have what their folders give."""
    givers = {name for column, name in schema.sources().items() if column in columns}
    features = {
        name: feature.changed(if_missing="absent", required=False, fill=None) if name in givers else feature
        for name, feature in schema.features.items()
    }
    return schema.model_copy(update={"features": features})


def extend(
    reader: Reader, sections: list[Section], given: Schema | None, own: Binding, known: Mapping[str, Feature | None]
) -> tuple[Batches, Binding]:
    """Add the folders' columns to what the files have. `known` has the types that a manifest gives."""
    columns, sources = names(sections), own.schema.sources()
    asked = [column for column in columns if given is not None and column in given.sources()]
    extra = [column for column in columns if column not in sources and column not in own.left_out]
    features = dict(own.schema.features)
    if given is not None:
        features |= {name: given.features[name] for name in map(sources.__getitem__, asked) if not features[name].pack}
        if given.extra_columns != "include":
            refuse_extra(given, extra, sections[0].file.path)
            own, extra = own._replace(left_out=own.left_out + extra), []
    declared = {name for each in {section.declared for section in sections} if each for name in each.schema.features}
    asked += [column for column in columns if column in declared and column in sources and column not in asked]
    if own.schema.record == "bytes" or not (asked or extra):
        return reader, own
    for column in extra:
        features[column] = known.get(column) or _inferred(reader, sections, column)
    schema = Schema.of(features, record=own.schema.record)
    if reader.known:
        schema = _in_order(schema, [*(given.features if given else ()), *reader.known.schema.features])
    return _WithFolders(reader, own.schema, asked + extra, set(extra) - set(known)), Binding(schema, own.left_out)


def _in_order(schema: Schema, first: list[str]) -> Schema:
    features = {name: schema.features[name] for name in first if name in schema.features}
    return Schema.of(features | schema.features, record=schema.record)


def _groups(reader: Reader, sections: list[Section], column: str) -> tuple[Groups, Groups]:
    """What the dataset's rows and the input's folders hold. A folder's name has only the plain spelling."""
    old: Groups = {}
    if reader.known and column in reader.known.undecided:
        old = agreement.from_json(reader.known.undecided[column])
    elif reader.known and column in reader.known.schema.features:
        old = joining.old_groups(reader.known.schema.features[column])
    paths = {dict(section.folders).get(column): section.file.path for section in sections}
    facts = CellFacts.of(pa.array(list(paths), pa.string()))
    text = None
    if old and not facts.readings:  # name a folder that is not a number
        text = next((each for each in paths if each and not re.fullmatch("-?[1-9][0-9]*|0", each)), None)
    path = paths[text] if text else sections[0].file.path
    return old, {agreement.PLAIN: Group(ColumnFacts(facts, example=text), path)}


def _inferred(reader: Reader, sections: list[Section], column: str) -> Feature:
    old, new = _groups(reader, sections, column)
    feature = reader.known.schema.features.get(column) if reader.known else None
    if feature is None or feature.value_type == pa.null():
        return Feature.from_arrow(pa.field(column, new[agreement.PLAIN].facts.plain.type()))
    with in_column(column):
        joining.check_column(feature.value_type, old, new, set())
    return feature


def undecided(reader: Reader, sections: list[Section], own: Schema) -> dict[str, Any]:
    """What `Reader.undecided` gives, for the columns that are not among the files' `own`."""
    columns = [column for column in names(sections) if column not in own.sources()]
    groups = {column: agreement.pooled(_groups(reader, sections, column)) for column in columns}
    saved = reader.known.undecided if reader.known else {}
    return {name: agreement.to_json(each) for name, each in groups.items() if name in saved or agreement.is_open(each)}


def parsed(schema: Schema, column: str, texts: list[str | None], *, is_inferred: bool = False) -> pa.Array:
    """The values that folders' names spell."""
    field, name = schema.givers()[column]
    format = None if is_inferred else schema.features[name].format
    with in_column(column):
        return from_plain(parse_cells(pa.array(texts, pa.string()), types.plain(field.type), format), field.type)


class _WithFolders(Batches):
    def __init__(self, inner: Batches, inner_schema: Schema, columns: list[str], inferred: set[str]) -> None:
        self._inner, self._inner_schema, self._columns = inner, inner_schema, columns
        self._inferred = sorted(inferred)

    def compactly(self, forms: Compact) -> Batches:
        return _WithFolders(self._inner.compactly(forms), self._inner_schema, self._columns, set(self._inferred))

    def read(self, sections: list[Section], schema: Schema) -> Iterator[Chunk]:
        wanted = schema.sources()
        inner = self._inner_schema
        inner = inner if inner.sources().keys() <= wanted.keys() else narrowed(inner, wanted)
        for folders, group in groupby(sections, lambda section: section.folders):
            own = list(group)
            values = {}
            for column in filter(wanted.__contains__, self._columns):
                with located(own[0].file.path, lambda _: "its folder"):
                    texts = [dict(folders).get(column)]
                    values[column] = parsed(schema, column, texts, is_inferred=column in self._inferred)
            for chunk in self._inner.read(own, inner):
                if isinstance(chunk.data, BadRow):
                    yield chunk
                    continue
                rows = chunk.data.num_rows
                columns = dict(zip(chunk.data.schema.names, chunk.data.columns, strict=True))
                for column, value in values.items():
                    if column not in columns or to_plain(columns[column]).null_count == rows:  # a file's own win
                        columns[column] = value.take(arrays.from_numbers(np.zeros(rows, np.int64)))
                yield chunk._replace(data=pa.RecordBatch.from_pydict(columns))
