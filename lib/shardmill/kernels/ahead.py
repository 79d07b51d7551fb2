"""Compiles the kernels that a job will need last in a second process, while it compiles the first ones itself."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from shardmill.kernels import compiler

_SCRIPT = "import sys; from shardmill.kernels.building import compile_module; compile_module(sys.argv[1])"


@contextmanager
def compiling(module: str) -> Iterator[None]:
    """Nothing is started while every kernel comes from the cache. If the process fails, the job compiles them."""

    def start() -> None:
        with suppress(OSError):
            command, nowhere = [sys.executable, "-P", "-c", _SCRIPT, f"{__package__}.{module}"], subprocess.DEVNULL
            process = stack.enter_context(subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere))
            stack.callback(process.kill)

    with ExitStack() as stack:
        compiler.on_first_compilation.append(start)
        stack.callback(compiler.on_first_compilation.remove, start)
        yield
