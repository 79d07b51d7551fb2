"""Mutual exclusion between jobs, where the file system offers it."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress


@contextmanager
def locked(folder: str) -> Iterator[None]:
    """Lock a local folder until the block or the process ends. On object stores and Windows, do nothing."""
    with ExitStack() as stack:
        if "://" not in folder and sys.platform != "win32":
            import fcntl

            with suppress(OSError):  # no such folder yet, or a network file system without locks
                stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
                fcntl.flock(handle, fcntl.LOCK_EX)
        yield
