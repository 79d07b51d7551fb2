"""What a stage is. Each file here is one: it lists its tasks, runs one of them, and merges their results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from shardmill.formats.base import Advance
from shardmill.job.source import Source


class State(Protocol):
    """What passes from stage to stage. It is small and picklable, so that an engine can move it between workers."""

    source: Source

    @property
    def has_ended(self) -> bool:
        """Whether the remaining stages have nothing to do."""


S = TypeVar("S", bound=State)
Task = TypeVar("Task")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Work(Generic[Task, Result]):
    """A stage's tasks, and the function that runs each. Both are pickled to workers."""

    run: Callable[[Task, Advance], Result]
    tasks: list[Task]
    weight: int  # the sum of what the tasks will report to `advance`


@dataclass(frozen=True)
class Stage(Generic[S, Task, Result]):
    name: str
    work: Callable[[S], Work[Task, Result] | None] | None  # None for a stage that has no tasks
    merge: Callable[[S, list[Result]], None]  # takes the results in the order of their tasks
