"""Writing TFRecord."""

from collections.abc import Iterable

import pyarrow as pa

from shardmill.codec.records import Block
from shardmill.formats.base import Writer


class TFRecordWriter(Writer):
    def blocks(self, batch: pa.RecordBatch, size: int) -> Iterable[Block]:
        return self.codec.encode_blocks(batch, size)
