"""The `shardmill` command."""

import atexit
import gc
import os
import signal
import sys
from importlib import import_module

__all__ = ["launch", "main"]

_ONLY_PRINTING = {"-h", "--help", "--version"}


def main(arguments: list[str] | None = None, engine: str | None = None) -> None:
    """Run the command. `engine` is the default for jobs that name none."""
    if arguments is None:
        arguments = sys.argv[1:]
        _start_process(does_work=bool(arguments) and _ONLY_PRINTING.isdisjoint(arguments))
    from shardmill.cli import entry

    entry.main(arguments, engine)


def launch(engine: str) -> None:
    """Run a launcher script's arguments.

    They are those of `shardmill convert` or `shardmill run`, or else only `--key=value` pairs, as
    Dataflow and Airflow pass them, of which the engine gets those that are not a job's options.
    """
    from shardmill.cli import entry

    entry.launch(engine)


def _start_process(*, does_work: bool) -> None:
    """Keep the garbage collector from walking the modules, at import and at exit: a third of a small job's time."""
    gc.disable()
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # or NumPy's threads spin on the other cores meanwhile
    try:
        import_module("shardmill.cli.entry")
        if does_work:
            import_module("shardmill.job.engine")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    gc.freeze()
    gc.enable()
    atexit.register(gc.freeze)
