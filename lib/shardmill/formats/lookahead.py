"""Lets one task use the cores that no other task needs. Results and errors keep their order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 8  # the task's own thread cannot write what more would give it


class _Spare(NamedTuple):
    pool: Executor
    threads: int


_spare: ContextVar[_Spare | None] = ContextVar("spare", default=None)


@contextmanager
def sharing(cores: int) -> Iterator[None]:
    """Have `mapped` use this many cores, in this thread and in those that `one_ahead` starts from it."""
    threads = min(cores, _MOST_THREADS)
    pool = ThreadPoolExecutor(threads)
    token = _spare.set(_Spare(pool, threads) if threads > 1 else None)
    try:
        yield
    finally:
        _spare.reset(token)
        pool.shutdown(cancel_futures=True)


def mapped(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """As `map`, but on spare cores where there are any. The function must then be safe in threads."""
    if (spare := _spare.get()) is None:
        yield from map(function, items)
        return
    coming: deque[Future[Result]] = deque()
    for future in _submitted(spare.pool, function, items):
        coming.append(future)
        if len(coming) > spare.threads:
            yield coming.popleft().result()
    while coming:
        yield coming.popleft().result()


def _submitted(pool: Executor, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Future[Result]]:
    try:
        for item in items:
            yield pool.submit(function, item)
    except Exception as error:  # it waits behind those of the items before
        failed: Future[Result] = Future()
        failed.set_exception(error)
        yield failed


@contextmanager
def one_ahead(items: Iterator[Item]) -> Iterator[Iterator[Item]]:
    """Take the next item in a second thread while the last is used."""
    context = copy_context()

    def following() -> Future[Item | None]:
        return reader.submit(context.run, lambda: next(items, None))

    def taken() -> Iterator[Item]:
        coming = following()
        while (item := coming.result()) is not None:
            coming = following()
            yield item

    with ThreadPoolExecutor(1) as reader:
        yield taken()
