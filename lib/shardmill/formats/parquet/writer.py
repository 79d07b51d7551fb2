"""Writing Parquet."""

from contextlib import suppress
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from shardmill.errors import DataError
from shardmill.formats.base import TableFile, Writer

_ROW_GROUP_BYTES = 64 << 20


class ParquetWriter(Writer):
    def open(self, sink: Any) -> TableFile:
        return _RowGroups(sink, self.codec.arrow_schema)


class _RowGroups:
    """One Parquet file, which gathers batches into row groups."""

    def __init__(self, sink: Any, schema: pa.Schema) -> None:
        try:
            self._writer = parquet.ParquetWriter(sink, schema, write_page_checksum=True)
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
            raise _unwritable(error) from error
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = 0

    def write(self, batch: pa.RecordBatch) -> None:
        self._held.append(batch)
        self._held_bytes += batch.get_total_buffer_size()
        if self._held_bytes >= _ROW_GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._held:
            try:
                self._writer.write_table(pa.Table.from_batches(self._held))
            except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
                raise _unwritable(error) from error
        self._held, self._held_bytes = [], 0

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def __del__(self) -> None:
        with suppress(Exception):  # after a failure, pyarrow's own try at a footer would print its error
            self._writer.is_open = False
            self._writer.writer.close()


def _unwritable(error: Exception) -> DataError:
    return DataError(f"Parquet cannot hold this table: {error}", "Leave that column out, or write JSON Lines.")
