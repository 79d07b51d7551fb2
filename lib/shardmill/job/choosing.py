"""--where and --columns for a program that only reads. It applies the same steps as a conversion."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from shardmill.codec import Codec
from shardmill.dataset.recipe import Dataset
from shardmill.formats.base import Batches, Section
from shardmill.formats.chunks import BadRow, Chunk
from shardmill.formats.sifting import sifted
from shardmill.job.inheriting import Origin
from shardmill.options.commands import ConvertOptions
from shardmill.options.reading import ReadOptions
from shardmill.schema.model import Schema
from shardmill.steps.base import Rows
from shardmill.steps.chain import Chain, needed, traced


def step_options(spec: ReadOptions) -> ConvertOptions:
    """The options of the conversion that reads the same rows and columns."""
    if isinstance(spec, ConvertOptions):
        return spec
    return ConvertOptions.model_construct(**{name: getattr(spec, name) for name in ReadOptions.model_fields})


class Chosen(Batches):
    """Reads the tables that some steps leave of an input. `schema` is theirs."""

    def __init__(self, inner: Batches, read: Schema, options: ConvertOptions, datasets: Sequence[Dataset] = ()) -> None:
        origin, none = Origin(tuple(datasets)), dict[str, Any]()
        self._inner, self._read = inner, needed(options, read)
        self._chain = Chain(
            options,
            self._read,
            derives=inner.derives,
            chunks=lambda: iter(()),
            input_splits=none,
            saved=none.get,
            encodings=origin.encodings(self._read),
            origin_file=origin.saved,
        )
        self.schema = self._chain.schema

    def read(self, sections: list[Section], schema: Schema) -> Iterator[Chunk]:
        raise NotImplementedError  # a chunk could not say where in its file the remaining rows are

    def _passed(self, sections: list[Section], row: int, *, sifts: bool = False) -> Iterator[tuple[Chunk, Rows]]:
        for whole in self._inner.read(sections, self._read):
            numbered, row = whole._replace(first_row=row), row + whole.rows
            for part in sifted(numbered, lambda chunk: (chunk, self._chain.apply(chunk)[0]), sifts=sifts):
                if not isinstance(part.data, BadRow):
                    yield part.data

    def tables(
        self, sections: list[Section], schema: Schema, columns: list[str] | None, first_row: int = 0
    ) -> Iterator[pa.RecordBatch]:
        codec = Codec(schema, columns)
        for chunk, rows in self._passed(sections, first_row):
            if len(rows):
                with chunk.located(), traced(rows, chunk):
                    batch = codec.conform(rows.batch)
                yield batch

    def rows_for(self, count: int, sections: list[Section], first_row: int, *, sifts: bool) -> int | None:
        """How many of the sections' rows it takes for `count` to pass, or None if fewer do."""
        for _, rows in self._passed(sections, first_row, sifts=sifts):
            if count <= len(rows):
                return int(rows.numbers[count - 1]) + 1 - first_row
            count -= len(rows)
        return None


def filtering(batches: Batches, schema: Schema, options: ConvertOptions, datasets: Sequence[Dataset]) -> Chosen:
    """A job's rows as far as --where, with no more columns than that needs."""
    own = ConvertOptions.model_construct(where=options.where, decode_ids=options.decode_ids)
    return Chosen(batches, schema if own.decode_ids else needed(own.with_values(columns=()), schema), own, datasets)
