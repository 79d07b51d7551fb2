"""Rows as the serialised Examples that `tf.io` parses."""

from functools import cache
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from shardmill.codec import Codec
from shardmill.formats.tfrecord.reader import PAYLOADS


@cache
def _unframer() -> Codec:
    return Codec(PAYLOADS)


def payloads(codec: Codec, batch: pa.RecordBatch) -> NDArray[Any]:
    found: NDArray[Any] = _unframer().decode(codec.encode(batch))[0].to_numpy(zero_copy_only=False)
    return found
