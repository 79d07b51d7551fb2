"""Reading a task's next chunk while its last one is converted and written."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from shardmill.formats.base import Chunk, Section

_LEAST_WEIGHT = 1 << 20


def is_worth_a_thread(sections: list[Section]) -> bool:
    """Tiny files are mostly Python's work, and two threads would only pass the GIL to and fro."""
    return sum(section.weight for section in sections) > _LEAST_WEIGHT * len(sections)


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
