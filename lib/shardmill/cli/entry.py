"""Entry points: arguments in, an exit status out."""

import argparse
import io
import logging
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import typer

from shardmill.cli import diff, rendering
from shardmill.cli.commands import Overrides, app, run_and_report
from shardmill.errors import ShardmillError, UsageError
from shardmill.job.spec import JobSpec
from shardmill.summaries.wording import printable

_WITHOUT_ENGINE = ("compile", "diff", "inspect", "schema", "verify")


def main(arguments: list[str], engine: str | None) -> None:
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    overrides = Overrides(engine, arguments[cut + 1 :])
    own = [each for each in arguments[:cut] if each != "--verbose"]
    with _reporting("--verbose" in arguments[:cut], diff.FAILED if own[:1] == ["diff"] else 1):
        if overrides.engine_args and own and own[0] in _WITHOUT_ENGINE:
            raise UsageError(f"arguments after -- go to an engine, and {own[0]} has none", "Leave them out.")
        _prepare_output(is_data="--json" in own or own[:1] == ["schema"])
        _command(own[:1])(own, "shardmill", obj=overrides)


def _command(named: list[str]) -> Any:
    """The application, with --verbose in each command's help. Each command takes time to build."""
    chosen = copy(app)
    if own := [
        each for each in app.registered_commands if [each.name or getattr(each.callback, "__name__", "")] == named
    ]:
        chosen.registered_commands, chosen.registered_groups = own, []
    root: Any = typer.main.get_command(chosen)
    verbose = copy(next(each for each in root.params if each.name == "verbose"))
    verbose.expose_value = False
    for command in root.commands.values():
        for leaf in getattr(command, "commands", {"": command}).values():
            leaf.params.append(verbose)
    return root


def _prepare_output(*, is_data: bool) -> None:
    """JSON and schemas are UTF-8 in any locale. Text for people escapes what the locale lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8" if is_data else None, errors="backslashreplace")


def launch(engine: str) -> None:
    arguments = sys.argv[1:]
    if not any(argument.partition("=")[0] == "--output" for argument in arguments):
        return main(arguments if arguments[:1] in (["convert"], ["run"]) else ["convert", *arguments], engine)
    parser = argparse.ArgumentParser(allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name in (option.name for option in JobSpec.described() if option.name != "engine_args"):
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        parser.add_argument(
            *spellings, dest=name, nargs="?", const="true", action="append" if name == "input" else "store"
        )
    options, engine_args = parser.parse_known_args([each for each in arguments if each != "--verbose"])
    with _reporting("--verbose" in arguments):
        _prepare_output(is_data=False)
        engine_args = [each for each in engine_args if each != "--"]
        spec = JobSpec.of(**{"engine": engine, **vars(options), "engine_args": engine_args})
        run_and_report(spec, as_json=False)
    return None


@contextmanager
def _reporting(is_verbose: bool, failed: int = 1) -> Iterator[None]:
    """`failed` is the exit status after an error that is not one of usage."""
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
    except Exception as error:
        if is_verbose or not isinstance(error, ShardmillError):
            if failed == 1:  # which Python's own traceback ends with
                raise
            traceback.print_exc()
            sys.exit(failed)
        rendering.say("error: " + "\n".join(map(printable, error.describe().split("\n"))))
        sys.exit(2 if isinstance(error, UsageError) else failed)
    finally:
        signal.signal(signal.SIGTERM, usual)
        log.removeHandler(handler)
        log.propagate = True


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        rendering.say(printable(record.getMessage()))
