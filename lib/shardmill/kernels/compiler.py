"""Compile options, and a disk cache that is never stale and never fatal."""

import hashlib
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import resources
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache

F = TypeVar("F", bound=Callable[..., Any])

# Kernels allocate nothing, so they need no reference counting.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_LONGEST_WAIT = 60  # seconds

on_first_compilation: list[Callable[[], None]] = []


def inline(function: F) -> F:
    """Compile a function into each kernel that calls it."""
    return cast(F, numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS))


def helper(function: F) -> F:
    """Compile a function for long or rare work, which the compiler may leave as a call."""
    return cast(F, numba.njit(function, forceinline=False, no_cpython_wrapper=True, **_OPTIONS))


def kernel(function: F, *, keeps_gil: bool = False) -> F:
    """Make a function an entry point from Python, which is compiled on first use and cached on disk."""
    dispatcher = numba.njit(function, **_OPTIONS | {"nogil": not keeps_gil})
    with suppress(RuntimeError, OSError):  # nowhere is writable, so each process compiles for itself
        _Cache(dispatcher)
    return cast(F, dispatcher)


def kernel_with_gil(function: F) -> F:
    """Make a kernel that keeps the GIL, so that no other thread changes the Python objects that it reads."""
    return kernel(function, keeps_gil=True)


@cache
def _sources_digest() -> str:
    sources = [entry for entry in resources.files(__package__).iterdir() if entry.name.endswith(".py")]
    sources.sort(key=lambda entry: entry.name)
    return hashlib.sha256(b"".join(entry.read_bytes() for entry in sources)).hexdigest()


@cache
def _announce() -> None:
    logging.getLogger("shardmill").info("Compiling kernels. Later runs load them from the cache.")
    for call in on_first_compilation:
        call()


class _Cache(FunctionCache):  # type: ignore[misc]
    """Becomes a kernel's cache. Numba has no public way to do this, so the tests run it on each set of versions."""

    def __init__(self, dispatcher: Any) -> None:
        super().__init__(dispatcher.py_func)
        # Numba looks only at the kernel's own file, and would miss a change in a helper.
        self._cache_file._source_stamp = _sources_digest()
        dispatcher._cache = self
        self._turn: int | None = None
        self._lock_path = os.path.join(self.cache_path, f"{dispatcher.__module__}.{dispatcher.__name__}.lock")

    def load_overload(self, signature: Any, context: Any) -> Any:
        if (loaded := self._loaded(signature, context)) is None:
            self._await_turn()
            loaded = self._loaded(signature, context)
        if loaded is None:
            _announce()
        else:
            self._end_turn()
        return loaded

    def _loaded(self, signature: Any, context: Any) -> Any:
        try:
            # Numba's own method first imports its whole compiler, which a cached kernel does not need.
            return self._load_overload(signature, context)
        except Exception:  # a damaged file can make unpickling raise anything
            with suppress(OSError):
                self.flush()
            return None

    def _await_turn(self) -> None:
        """Wait for a process that is compiling this kernel, but not for ever, as it may have been interrupted."""
        self._end_turn()
        with suppress(OSError, ImportError):
            import fcntl

            self._turn = os.open(self._lock_path, os.O_CREAT | os.O_RDWR, 0o666)
            deadline = time.monotonic() + _LONGEST_WAIT
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(self._turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.02)

    def _end_turn(self) -> None:
        if self._turn is not None:
            os.close(self._turn)
            self._turn = None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)
        self._end_turn()
