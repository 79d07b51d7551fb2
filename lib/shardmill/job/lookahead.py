"""Reading a task's next chunk while its last one is converted and written."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from shardmill.formats.base import Chunk


@contextmanager
def one_ahead(chunks: Iterator[Chunk]) -> Iterator[Iterator[Chunk]]:
    """The same chunks and errors, in the same order, from a thread that ends with the block."""

    def taken() -> Iterator[Chunk]:
        coming = reader.submit(next, chunks, None)
        while (chunk := coming.result()) is not None:
            coming = reader.submit(next, chunks, None)
            yield chunk

    with ThreadPoolExecutor(1) as reader:
        yield taken()
