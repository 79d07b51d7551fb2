"""A dataset's schema, as its thousands of tasks carry it to other processes."""

import pickle
import zlib
from functools import cached_property, lru_cache
from typing import Any

from shardmill.schema.model import Schema


class SharedSchema:
    """It is pickled once and kept small. All its copies in a process are one, so tasks can share a decoder."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    @cached_property
    def _packed(self) -> bytes:
        return zlib.compress(pickle.dumps(self.schema), 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (self._packed,)


@lru_cache(maxsize=16)
def _unpacked(packed: bytes) -> SharedSchema:
    return SharedSchema(pickle.loads(zlib.decompress(packed)))
