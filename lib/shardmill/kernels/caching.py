"""A disk cache of machine code that is never stale and never fatal."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import resources
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import llvmlite

from shardmill.kernels import machine

_LONGEST_WAIT = 60  # seconds
_DIGEST_SIZE = hashlib.sha256().digest_size


@cache
def _folders() -> list[Path]:
    """In order of choice. Their name is a digest of the CPU, LLVM, Python's ABI and the source of all the kernels."""
    sources = [entry for entry in resources.files(__package__).iterdir() if entry.name.endswith(".py")]
    key = hashlib.sha256(repr((machine.cpu(), llvmlite.__version__, EXTENSION_SUFFIXES[0])).encode())
    for source in sorted(sources, key=lambda entry: entry.name):
        key.update(source.read_bytes())
    own = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "shardmill")
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    roots = [Path(chosen)] if chosen else [Path(__file__).with_name("__pycache__"), own]
    return [root / f"kernels-{key.hexdigest()[:16]}" for root in roots]


def writable_folder() -> Path | None:
    for folder in _folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    return None


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """Return the code of that name. Where it is missing, one process makes it while the others wait."""
    if code := _stored(name):
        return code
    if (folder := writable_folder()) is None:
        return make()
    with _turn(folder / f"{name}.lock"):
        if not (code := _stored(name)):
            code = make()
            with suppress(OSError):
                (folder / f"{name}.code").write_bytes(hashlib.sha256(code).digest() + code)
        return code


def _stored(name: str) -> bytes | None:
    """A damaged or half-written file would crash the process, so each starts with the digest of the rest."""
    for folder in _folders():
        with suppress(OSError):
            data = (folder / f"{name}.code").read_bytes()
            if hashlib.sha256(code := data[_DIGEST_SIZE:]).digest() == data[:_DIGEST_SIZE]:
                return code
    return None


@contextmanager
def _turn(lock: Path) -> Iterator[None]:
    """Wait for the holder of the lock, but not for ever, as it may have been suspended."""
    with ExitStack() as stack:
        with suppress(OSError, ImportError):
            import fcntl

            file = stack.enter_context(lock.open("ab"))
            deadline = time.monotonic() + _LONGEST_WAIT
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.02)
        yield
