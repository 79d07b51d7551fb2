"""Progress for long work: a bar on a terminal, and plain lines in a log."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from shardmill.cli.rendering import say
from shardmill.job import Progress

_QUIET_SECONDS = 0.7  # short work shows nothing
LOG_SECONDS = 10.0


class _Counter(Progress):
    def __init__(self) -> None:
        self.stage = "plan"
        self.total: int | None = None
        self.done = 0
        self._lock = threading.Lock()

    def begin(self, stage: str, total: int | None) -> None:
        self.stage, self.total, self.done = stage, total or None, 0

    def advance(self, amount: int) -> None:
        with self._lock:
            self.done += amount


def _log_lines(counter: _Counter, ended: threading.Event) -> None:
    start = time.monotonic()
    while not ended.wait(LOG_SECONDS):
        share = f"{min(counter.done / total, 0.99):.0%}" if (total := counter.total) else "running"
        say(f"{counter.stage}: {share} after {time.monotonic() - start:.0f} s")


def _draw_bar(counter: _Counter, ended: threading.Event) -> None:
    if ended.wait(_QUIET_SECONDS):
        return
    from rich import progress
    from rich.console import Console

    columns = ("{task.description}", progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        while not ended.is_set():
            stage, total = counter.stage, counter.total
            task = bar.add_task(stage, total=total)
            while counter.stage == stage and not ended.wait(0.1):
                bar.update(task, completed=min(counter.done, 0.99 * (total or 0)))
            bar.remove_task(task)


@contextmanager
def shown_progress() -> Iterator[Progress]:
    counter, ended = _Counter(), threading.Event()
    painter = threading.Thread(target=_draw_bar if sys.stderr.isatty() else _log_lines, args=(counter, ended))
    painter.start()
    try:
        yield counter
    finally:
        ended.set()
        painter.join()
