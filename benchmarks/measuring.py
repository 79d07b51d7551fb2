"""Timing, and tables of results."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import workloads


class Settings(NamedTuple):
    scale: float
    seed: int
    folder: Path
    only: list[str]

    def chosen(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not self.only or Path(name).stem in self.only]

    def file(self, name: str, times: float = 1) -> Path:
        return workloads.file(name, self.scale * times, self.seed, self.folder)


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The best of several runs."""
    best = float("inf")
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        best = min(best, time.perf_counter() - start)
    return best


def heading(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)
