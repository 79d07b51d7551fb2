"""A task as another process runs it: bytes in, bytes out.

Bad data comes back as a value. An engine would retry an exception, and bury its message in a trace.
"""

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
    """A process runs many of a stage's tasks, and a wide schema takes long to prepare."""
    return pickle.loads(shared)


def attempt(staging: str | None, work: Callable[[], Any]) -> bytes:
    """Once one of a run's tasks has failed, a file in its staging folder tells those still waiting not to run."""
    failed = files.join(staging or "", "failed")
    try:
        result = _Skipped() if staging and files.size(failed) is not None else work()
    except ShardmillError as error:
        result = error
        with suppress(ShardmillError):
            if staging:
                files.write_bytes(failed, b"", staging=staging)
    return pickle.dumps(result)


class _Skipped:
    pass


def unpack_results(indexed: list[tuple[int, bytes]]) -> list[Any]:
    """The results in task order. Raises the first failure."""
    results = [pickle.loads(result) for _, result in sorted(dict(indexed).items())]
    for result in results:
        if isinstance(result, ShardmillError):
            raise result
    if any(isinstance(result, _Skipped) for result in results):  # the failed task passed when it was retried
        raise ShardmillError("a task failed on its first attempt, which stopped the others", "Run the job again.")
    return results
