"""A job as a `shardmill convert` process, which can be stopped together with all that it started."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from shardmill.errors import ShardmillError, UsageError
from shardmill.options.commands import ConvertOptions

# Airflow kills a task five seconds after asking it to stop, and nothing would then end the job.
_GRACE_SECONDS = 4
_LINES_KEPT = 40
_ERROR_PREFIX = "error: "
_BAD_USAGE = 2


def arguments_of(spec: ConvertOptions) -> list[str]:
    """Return the command-line arguments that parse back to these options."""
    options = spec.model_dump(by_alias=True, exclude_defaults=True, exclude={"input", "output", "engine_args"})
    paths = [f"./{path}" if path.startswith("-") else path for path in (*spec.input, spec.output)]
    return ["convert", *paths, *(_flag(*option) for option in options.items()), "--json", "--", *spec.engine_args]


def _flag(name: str, value: Any) -> str:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    if isinstance(value, dict) and name != "schema":
        if any(isinstance(item, tuple | list) or "=" in key for key, item in value.items()):
            raise UsageError(
                f"--{flag}: a list, or a name with =, cannot be passed to the job's process", "Give a file."
            )
        value = [key if item is None else f"{key}={item}" for key, item in value.items()]
    if isinstance(value, tuple | list):
        if any("," in str(item) for item in value):
            raise UsageError(f"--{flag}: a name holds a comma, which would cut it in two", "Rename it in a schema.")
        value = ",".join(map(str, value))
    if not isinstance(value, str | int | float):
        raise UsageError(f"--{flag}: a {type(value).__name__} cannot be passed to the job's process", "Give a path.")
    return f"--{flag}={value}"


class Command:
    def __init__(self, spec: ConvertOptions, python: str, environment: Mapping[str, str]) -> None:
        # -P: a file in the working folder must not stand in for a module.
        self._arguments = [python, "-P", "-m", "shardmill", *arguments_of(spec)]
        self._environment = {**os.environ, **environment}
        self._process: subprocess.Popen[str] | None = None
        self._is_stopped = False

    def run(self, log: Callable[[str], object]) -> dict[str, Any]:
        """Run the job and return its summary. Its messages go to `log` as they come."""
        last_lines: deque[str] = deque(maxlen=_LINES_KEPT)
        with tempfile.TemporaryFile() as printed, self._start(printed.fileno()) as process:
            self._process = process
            try:
                for line in process.stderr or ():
                    last_lines.append(line.rstrip())
                    log(last_lines[-1])
                process.wait()
            except BaseException:
                self.stop()
                raise
            finally:
                self._process = None
            printed.seek(0)
            lines = printed.read().decode(errors="replace").splitlines()
        if process.returncode:
            raise self._failure(process.returncode, list(last_lines))
        # An engine may print too, and a job that is only staged as a template has no summary.
        summary: dict[str, Any] = json.loads(next((line for line in reversed(lines) if line.startswith('{"')), "{}"))
        return summary

    def stop(self) -> None:
        """Ask the job's whole process group to clean up and end, and kill what does not."""
        if (process := self._process) is None:
            return
        self._is_stopped = True
        deadline = time.monotonic() + _GRACE_SECONDS
        with suppress(ProcessLookupError):  # the group is empty
            os.killpg(process.pid, signal.SIGTERM)
            while time.monotonic() < deadline:
                time.sleep(0.05)
                process.poll()  # until it is reaped, it counts as a member
                os.killpg(process.pid, 0)
            os.killpg(process.pid, signal.SIGKILL)

    def _start(self, stdout: int) -> subprocess.Popen[str]:
        try:
            return subprocess.Popen(
                self._arguments,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=subprocess.PIPE,
                errors="replace",
                start_new_session=True,
            )
        except (FileNotFoundError, PermissionError) as error:
            remedy = "Set `python` to an interpreter that has Shardmill."
            raise UsageError(f"cannot be run: {error.strerror}", remedy, path=self._arguments[0]) from None

    def _failure(self, status: int, lines: list[str]) -> ShardmillError:
        if self._is_stopped:
            return ShardmillError("the job was stopped")
        starts = [index for index, line in enumerate(lines) if line.startswith(_ERROR_PREFIX)]
        if not starts:
            ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            return ShardmillError(
                f"the job {ending}", "\n".join(["Its last lines were:", *lines[-5:]]) if lines else ""
            )
        message = "\n".join(lines[starts[-1] :]).removeprefix(_ERROR_PREFIX).removesuffix(".")
        return UsageError(message) if status == _BAD_USAGE else ShardmillError(message)
