"""The offset files of DALI and the `tfrecord` package: a line for each record, with its offset and its size."""

from collections.abc import Callable

import numpy as np

from shardmill import arrays
from shardmill.cells import spelling
from shardmill.codec import records
from shardmill.dataset import packing
from shardmill.dataset.pieces import ROWS, Piece, StagedFile

SUFFIX = ".tfindex"


def name_for(shard: str) -> str:
    return shard.removesuffix(".tfrecord").removesuffix(".tfrecords") + SUFFIX


def write(shard: Piece, staging: str, advance: Callable[[int], None]) -> Piece:
    index, start = StagedFile(staging), 0
    for _, data, entries in packing.read_spans([packing.Span(shard.path, 0, shard.blocks)] if shard.rows else []):
        block = records.whole_records(data)
        if block.rows != sum(entry[ROWS] for entry in entries):
            raise packing.missing_piece(shard.path)
        offsets = records.offsets(block)
        places, sizes = (
            spelling.to_text(arrays.from_numbers(each)) for each in (start + offsets[:-1], np.diff(offsets))
        )
        index.write(arrays.content(spelling.joined(places, " ", sizes, "\n")))
        start += data.size
        advance(data.size)
    return index.close()
