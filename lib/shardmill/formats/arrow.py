"""Arrow IPC: the file form, which is Feather version 2, and the stream form, as in Hugging Face's caches."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DataError
from shardmill.formats.base import Section, TableFile, Writer
from shardmill.formats.typed import Parts, TypedReader


class ArrowReader(TypedReader):
    title = "Arrow IPC"

    def outline(self, handle: pa.NativeFile) -> tuple[pa.Schema, int | None]:
        if handle.read_at(6, 0) != b"ARROW1":
            handle.seek(0)
            return pa.ipc.open_stream(handle).schema, None
        file = pa.ipc.open_file(handle)
        return file.schema, file.num_record_batches

    def parts(self, handle: pa.NativeFile, section: Section, columns: list[str]) -> Parts:
        if section.stop < 0:
            batches = pa.ipc.open_stream(handle)
        else:
            batches = map(pa.ipc.open_file(handle).get_batch, range(section.start, section.stop))
        return ((f"batch {number}", batch) for number, batch in enumerate(batches, section.start + 1))


class ArrowWriter(Writer):
    def open(self, sink: Any) -> TableFile:
        if self.path.lower().endswith(".arrows"):
            stream: TableFile = pa.ipc.new_stream(sink, self.codec.arrow_schema)
            return stream
        return _File(sink, self.codec.arrow_schema)


class _File:
    """The file form lets a dictionary grow but never change, whereas each of our batches has its own."""

    def __init__(self, sink: Any, schema: pa.Schema) -> None:
        self._writer = pa.ipc.new_file(sink, schema, options=pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True))
        self._dictionaries: dict[tuple[int, ...], pa.Array] = {}
        self._waiting: list[pa.RecordBatch] = []

    def write(self, batch: pa.RecordBatch) -> None:
        self._waiting.append(self._continued_batch(batch))
        if all(map(len, self._dictionaries.values())):  # Arrow does not let an empty dictionary grow
            self._flush()

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        batches, self._waiting = self._waiting, []
        for batch in batches:
            self._writer.write_batch(self._continued_batch(batch) if len(batches) > 1 else batch)

    def _continued_batch(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        for index, field in enumerate(batch.schema):
            if "dictionary<" in str(field.type):
                try:
                    batch = batch.set_column(index, field, self._continued(pa.concat_arrays([batch[index]]), (index,)))
                except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                    cause = f"an Arrow file has one dictionary for all its rows, and these do not fit one: {error}"
                    raise DataError(
                        cause, "End the output's name with .arrows, for a stream.", column=field.name
                    ) from error
        return batch

    def _continued(self, array: pa.Array, place: tuple[int, ...]) -> pa.Array:
        """The same values, with each dictionary inside them continuing the one that came before."""
        type_ = array.type
        if isinstance(array, pa.DictionaryArray):
            known = self._dictionaries.setdefault(place, array.dictionary)
            if known.equals(array.dictionary):
                return array
            fresh = array.dictionary.filter(pc.invert(pc.is_in(array.dictionary, known)))
            known = self._dictionaries[place] = pa.concat_arrays([known, fresh])
            indices = pc.index_in(array.dictionary, known).take(array.indices).cast(type_.index_type)
            return pa.DictionaryArray.from_arrays(indices, known, ordered=type_.ordered)
        if isinstance(array, pa.ExtensionArray):
            return pa.ExtensionArray.from_storage(type_, self._continued(array.storage, place))
        if not type_.num_fields:
            return array
        inner = [array.values] if hasattr(array, "values") else map(array.field, range(type_.num_fields))
        children = [self._continued(child, (*place, index)) for index, child in enumerate(inner)]
        return pa.Array.from_buffers(type_, len(array), array.buffers()[: type_.num_buffers], children=children)
