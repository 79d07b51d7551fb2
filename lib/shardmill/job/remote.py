"""A task as another process runs it: bytes in, bytes out."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.storage import files


def run_task(staging: str | None, run: bytes, task: bytes) -> bytes:
    """Call a Work's pickled `run` on one of its pickled tasks."""
    return attempt(staging, lambda: unpickled_once(run)(pickle.loads(task), lambda _: None))


@lru_cache(maxsize=1)
def unpickled_once(shared: bytes) -> Any:
    """Unpickle what a stage's tasks share once in each process, as a wide schema takes long to prepare."""
    return pickle.loads(shared)


def attempt(staging: str | None, work: Callable[[], Any]) -> bytes:
    """Do the work and pickle its result or error, which an engine would else retry. A failure stops waiting tasks."""
    failed = files.join(staging or "", "failed")
    try:
        result = _Skipped() if staging and files.size(failed) is not None else work()
    except ShardmillError as error:
        result = error
        with suppress(ShardmillError):
            if staging:
                files.write_bytes(failed, b"", staging=staging)
    return pickle.dumps(result)


def unpack_results(indexed: list[tuple[int, bytes]]) -> list[Any]:
    """The results in task order. Raises the first failure."""
    results = [pickle.loads(result) for _, result in sorted(dict(indexed).items())]
    for result in results:
        if isinstance(result, ShardmillError):
            raise result
    if any(isinstance(result, _Skipped) for result in results):  # the failed task passed when it was retried
        raise ShardmillError("a task failed on its first attempt, which stopped the others", "Run the job again.")
    return results


class _Skipped:
    """The result of a task that did not run, because another had failed."""
