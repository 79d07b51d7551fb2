"""Reads and writes the records of TFRecord files. A section is a whole file, or the bytes between two of its marks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import pyarrow as pa

from shardmill.codec import Codec, records
from shardmill.codec.inference import RecordFacts, Surveyor
from shardmill.errors import DataError
from shardmill.formats import base, sifting
from shardmill.formats.base import Advance, Reader, Section, Wanted, Writer
from shardmill.formats.chunks import BadRow, Chunk, located
from shardmill.formats.tfrecord.framing import blocks
from shardmill.schema import habits, types
from shardmill.schema.binding import Binding, missing_column, refuse_extra
from shardmill.schema.layout import Form, lay_out
from shardmill.schema.merging import merge_schemas
from shardmill.schema.model import Feature, Schema
from shardmill.storage.files import File

Key = tuple[str, bool]  # and whether it is a feature list
Keys = dict[Key, None]


def _keys_by_feature(schema: Schema) -> dict[str, list[Key]]:
    return {
        name: [(leaf.key, leaf.form == Form.STEPS) for leaf in node.leaves() if not leaf.is_companion]
        for name, node in lay_out(schema).items()
    }


def lacking(schema: Schema, present: Keys) -> list[str]:
    return [
        name
        for name, own in _keys_by_feature(schema).items()
        if schema.features[name].if_missing == "error" and not any(key in present for key in own)
        if schema.features[name].derive != "row_number"
    ]


def _by_key(schema: Schema) -> dict[Key, str]:
    return {(schema.key(name), feature.sequence): name for name, feature in schema.features.items()}


def _bind_by_keys(
    schema: Schema, present: Keys, stored: list[tuple[str, Schema]], found: Callable[[Wanted], Schema], path: str
) -> Binding:
    """Fit a schema to records, whose features it names by their keys."""
    for name in lacking(schema, present) if present else ():
        error = missing_column(schema.key(name), [key for key, _ in present], path)
        if (schema.key(name), not schema.features[name].sequence) in present:
            error.remedy = "The records have it on the other side: add or remove `sequence: true`."
        raise error
    features = dict(schema.features)
    for _, written in stored[:1]:
        for key, name in _by_key(schema).items():
            own = written.features.get(_by_key(written).get(key, "")) if features[name].pack else None
            # The manifest knows the columns of a range, and their types.
            if own and own.pack and not any(member.type for member in features[name].members):
                given = [end for member in features[name].members for end in member.column.split("..")]
                if {member.column for member in own.members} >= set(given):
                    features[name] = features[name].changed(pack=own.pack)
    taken = {leaf.key for node in lay_out(schema).values() for leaf in node.leaves()}
    extra = [key for key, _ in present if key not in taken]
    if schema.extra_columns == "include":
        others = found(lambda key: key not in taken)
        asked = _by_key(schema)
        features |= {name: others.features[name] for key, name in _by_key(others).items() if key not in asked}
        record = "sequence_example" if others.record == "sequence_example" else schema.record
        return Binding(Schema.of(features, record=record), [])
    refuse_extra(schema, extra, path)
    return Binding(Schema.of(features, record=schema.record), extra)


def _is_plain(feature: Feature) -> bool:
    return not (feature.pack or feature.encoding or feature.sparse)


def decoder(stored: Schema, wanted: Schema, columns: list[str] | None) -> Callable[[records.Block], pa.RecordBatch]:
    """Decode each feature as it was written, then cast it, so that another unit or scale changes no value."""
    asked, written_keys = _by_key(wanted), _by_key(stored)
    features = {}
    # Every stored feature keeps its place, since made-up keys depend on those before them.
    for index, ((key, sequence), name) in enumerate(written_keys.items()):
        written, own = stored.features[name], asked.pop((key, sequence), None)
        if own is None and (key, not sequence) not in written_keys:  # lists of lists may lie on either side
            own = asked.pop((key, not sequence), None)
        if own is not None and not (_is_plain(wanted.features[own]) and _is_plain(written)):
            features[own] = wanted.features[own]
            continue
        column = f"\0{index}" if own is None else wanted.features[own].columns(own)[0].name
        as_written: dict[str, Any] = {
            "type": types.spell(written.stored_type),
            "sequence": sequence,
            "key": key,
            "from": column,
        }
        as_written["habits"] = written.habits
        features[f"\0{index}" if own is None else own] = Feature.model_validate(as_written)
    features |= {name: wanted.features[name] for name in asked.values()}
    conforming = Codec(wanted, columns)
    record = "sequence_example" if "sequence_example" in (stored.record, wanted.record) else "example"
    decoding = Codec(Schema.of(features, record=record), list(wanted.givers()))

    def decode(block: records.Block) -> pa.RecordBatch:
        written = decoding.decode_block(block, with_exceptions=True)
        return habits.with_exceptions(conforming.conform(written), written, wanted)

    return decode


def _as_declared(inferred: Schema, sections: list[Section]) -> Schema:
    """Give the features that the records have the types and shapes that another tool declares for them."""
    distinct = {section.declared: section.file.path for section in sections if section.declared}
    if not distinct:
        return inferred
    declared = merge_schemas([(path, shared.schema) for shared, path in distinct.items()]).features
    features = dict(inferred.features)
    for name, found in inferred.features.items():
        if (own := declared.get(name)) and not found.sequence:
            is_bytes = found.type == "binary" and "string" in own.type  # TensorFlow's strings need not be text
            features[name] = own.changed(type=own.type.replace("string", "binary")) if is_bytes else own
    return Schema.of(features, record=inferred.record)


_MOST_CELLS = 1 << 24  # rows times features in a batch, however sparse the records are
PAYLOADS = Schema.of({"record": {"type": "binary", "required": True}}, record="bytes")


class TFRecordReader(Reader):
    derives = False
    _unnumbered: tuple[str, ...] = ()  # the features for row numbers that the records lack

    def sections(self, file: File) -> list[Section]:
        return [Section(file, 0, -1, file.size)]

    def divided(self, section: Section) -> list[Section]:
        stored = section.stored
        if stored is None or not stored.marks or self.sifts:  # damage can move the records away from their marks
            return [section]
        return [
            replace(
                section,
                start=start.offset,
                stop=end.offset,
                weight=end.offset - start.offset,
                stored=replace(stored, start=start, end=end, marks=()),
            )
            for start, end in pairwise([stored.start, *stored.marks, stored.end])
        ]

    def _reads_payloads(self, schema: Schema | None) -> bool:
        return (schema.record if schema else self.options.record_type) == "bytes"

    def _blocks(
        self, section: Section, size: int, most_rows: int = _MOST_CELLS, *, are_examples: bool
    ) -> Iterator[Chunk]:
        most_rows = min(most_rows, section.most_rows or most_rows)
        chunks = base.cut_short(blocks(section, size, most_rows, salvages=self.sifts), section)
        # Every pass must set aside the same records, though a decoder looks at only some of each.
        is_checked = self.sifts and are_examples and not section.stored
        chunks = sifting.converted(chunks, _well_formed, sifts=True) if is_checked else chunks
        return sifting.within_limit(chunks, self.most_bad_rows)

    def glimpse(self, sections: list[Section]) -> RecordFacts | None:
        """The facts of the first records that have no manifest."""
        for section in sections:
            if section.stored:
                continue
            for chunk in self._blocks(section, base.batch_bytes(1), are_examples=True):
                if isinstance(chunk.data, BadRow):
                    continue
                surveyor = Surveyor()
                with chunk.located():
                    surveyor.add(chunk.data)
                return surveyor.facts(section.file.path)
        return None

    def needs_survey(self, sections: list[Section], schema: Schema | None) -> bool:
        if self._reads_payloads(schema) or all(section.stored for section in sections):
            return False
        if schema is None or schema.extra_columns != "ignore":
            return True
        seen = self.keys_seen(sections)
        return bool(lacking(schema, seen) or base.unnumbered(schema, seen))

    def keys_seen(self, sections: list[Section]) -> Keys:
        return self._keys(sections, self.glimpse(sections))

    def survey(self, section: Section, advance: Advance) -> tuple[int, Any]:
        if section.stored:
            advance(section.weight)
            return section.stored.records, None
        rows, surveyor = 0, Surveyor()
        for chunk in self._blocks(section, 1 << 20, are_examples=True):
            if isinstance(chunk.data, BadRow):
                surveyor.skip(chunk.rows)
            else:
                with chunk.located():
                    surveyor.add(chunk.data)
            rows += chunk.rows
            advance(chunk.weight)
        with located(section.file.path):
            return rows, surveyor.facts(section.file.path)

    def count(self, section: Section, advance: Advance) -> tuple[int, None]:
        if section.stored:
            return self.survey(section, advance)[0], None
        return base.counted(self._blocks(section, base.batch_bytes(1), are_examples=False), advance)

    def _stored(self, sections: list[Section]) -> list[tuple[str, Schema]]:
        distinct: dict[int, tuple[str, Schema]] = {}
        for section in sections:
            if section.stored:
                distinct.setdefault(id(section.stored.schema), (section.file.path, section.stored.schema))
        return list(distinct.values())

    def _keys(self, sections: list[Section], facts: RecordFacts | None) -> Keys:
        keys = dict.fromkeys(facts.keys if facts else ())
        for _, stored in self._stored(sections):
            keys |= {key: None for own in _keys_by_feature(stored).values() for key in own}
        return keys

    def found(self, sections: list[Section], facts: Any, wanted: Wanted) -> Schema:
        schemas = self._stored(sections)
        if facts is not None and (facts.keys or not schemas):
            path = next(section.file.path for section in sections if not section.stored)
            schemas.append((path, _as_declared(facts.schema(wanted), sections)))
        return merge_schemas(schemas)

    def resolve(self, sections: list[Section], facts: Any, schema: Schema | None) -> Binding:
        if schema is None:
            record = self.options.record_type
            if record == "bytes":
                stored = [own for _, own in self._stored(sections) if own.record == "bytes"]
                return Binding(stored[0] if stored else PAYLOADS, [])
            found = self.inferred(sections, facts)
            if record == "example" and any(feature.sequence for feature in found.features.values()):
                cause = "its records are SequenceExamples, and reading them as Examples would drop their feature lists"
                raise DataError(cause, "Leave out --record-type.", path=sections[0].file.path)
            return Binding(found.as_record(record or found.record), [])
        if schema.record == "bytes":
            return Binding(schema, [])
        facts = facts or self.glimpse(sections)
        own = partial(self.found, sections, facts)
        present = self._keys(sections, facts)
        self._unnumbered = base.unnumbered(schema, present)
        self.derives = bool(self._unnumbered)
        return _bind_by_keys(schema, present, self._stored(sections), own, sections[0].file.path)

    def passes_through(self, sections: list[Section], schema: Schema) -> bool:
        return schema.record == "bytes" or all(stored == schema for _, stored in self._stored(sections))

    def read_blocks(self, sections: list[Section], schema: Schema) -> Iterator[Chunk]:
        for section in sections:
            chunks = self._blocks(section, base.batch_bytes(1), are_examples=schema.record != "bytes")
            yield from sifting.converted(chunks, _intact, sifts=self.sifts)

    def tables(
        self, sections: list[Section], schema: Schema, columns: list[str] | None, first_row: int = 0
    ) -> Iterator[pa.RecordBatch]:
        if self.derives:
            return super().tables(sections, schema, columns, first_row)
        return (habits.without_exceptions(chunk.data, schema) for chunk in self.read(sections, schema, columns))

    def read(self, sections: list[Section], schema: Schema, columns: list[str] | None = None) -> Iterator[Chunk]:
        if self._unnumbered:
            held = {name: each for name, each in schema.features.items() if name not in self._unnumbered}
            schema = Schema.of(held, record=schema.record)
        decoders: dict[int, tuple[Callable[[records.Block], pa.RecordBatch], int]] = {}
        width, sparse = max(len(schema.features), 1), self.compact.sparse
        for section in sections:
            stored = section.stored.schema if section.stored and schema.record != "bytes" else schema
            if id(stored) not in decoders:
                if stored is schema or stored == schema:
                    codec = Codec(schema, columns, sparse_columns=sparse)
                    dense_columns = width - len(sparse and sparse & codec.router.sparse_columns)
                    decoders[id(stored)] = partial(codec.decode_block, with_exceptions=True), dense_columns
                else:
                    decoders[id(stored)] = decoder(stored, schema, columns), width
            decode, dense_columns = decoders[id(stored)]
            most_rows = max(_MOST_CELLS // max(dense_columns, 1), 1)
            chunks = self._blocks(section, base.batch_bytes(width), most_rows, are_examples=schema.record != "bytes")
            yield from sifting.converted(chunks, partial(_decoded, decode), sifts=self.sifts)


def _intact(chunk: Chunk) -> Any:
    records.check(chunk.data)
    return chunk.data


def _well_formed(chunk: Chunk) -> Any:
    Surveyor().add(chunk.data)
    return chunk.data


class TFRecordWriter(Writer):
    def blocks(self, batch: pa.RecordBatch, size: int) -> Iterable[records.Block]:
        return self.codec.encode_blocks(batch, size)


def _decoded(decode: Callable[[records.Block], pa.RecordBatch], chunk: Chunk) -> pa.RecordBatch:
    return decode(chunk.data)
