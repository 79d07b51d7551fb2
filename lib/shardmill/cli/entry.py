"""Entry points: arguments in, an exit status out."""

import argparse
import logging
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from shardmill.cli import rendering
from shardmill.cli.commands import Overrides, app, run_and_report
from shardmill.errors import ShardmillError, UsageError
from shardmill.job.spec import JobSpec
from shardmill.summaries.wording import printable


def main(arguments: list[str] | None = None, engine: str | None = None) -> None:
    """Run the command. `engine` is the default for jobs that name none."""
    arguments = sys.argv[1:] if arguments is None else arguments
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    overrides = Overrides(engine, arguments[cut + 1 :])
    with _reporting("--verbose" in arguments[:cut]):
        app([each for each in arguments[:cut] if each != "--verbose"], "shardmill", obj=overrides)


def launch(engine: str) -> None:
    """Run a launcher script's arguments.

    They are those of `shardmill convert` or `shardmill run`, or else only `--key=value` pairs, as
    Dataflow and Airflow pass them, of which the engine gets those that are not a job's options.
    """
    arguments = sys.argv[1:]
    if not any(argument.partition("=")[0] == "--output" for argument in arguments):
        return main(arguments if arguments[:1] in (["convert"], ["run"]) else ["convert", *arguments], engine)
    parser = argparse.ArgumentParser(allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name in (option.name for option in JobSpec.described()):
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        parser.add_argument(
            *spellings, dest=name, nargs="?", const="true", action="append" if name == "input" else "store"
        )
    options, engine_args = parser.parse_known_args(arguments)
    with _reporting(is_verbose=False):
        spec = JobSpec.of(**{"engine": engine, **vars(options), "engine_args": engine_args})
        run_and_report(spec, as_json=False)
    return None


@contextmanager
def _reporting(is_verbose: bool) -> Iterator[None]:
    log, handler = logging.getLogger("shardmill"), _Handler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    log.propagate = False
    # A scheduler's SIGTERM then cleans up as Ctrl-C does.
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: rendering.say(f"warning: {message}")
            yield
    except ShardmillError as error:
        if is_verbose:
            raise
        rendering.say("error: " + "\n".join(map(printable, error.message().split("\n"))))
        sys.exit(2 if isinstance(error, UsageError) else 1)
    finally:
        signal.signal(signal.SIGTERM, usual)
        log.removeHandler(handler)
        log.propagate = True


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        rendering.say(printable(record.getMessage()))
