"""A job between its stages. It is small and picklable, so that an engine can pass it from worker to worker."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardmill.dataset.manifest import Manifest
from shardmill.dataset.packing import ShardPlan
from shardmill.dataset.pieces import Piece
from shardmill.formats.base import Advance
from shardmill.job.destination import Destination, Outcome, Run
from shardmill.job.source import Source


@dataclass
class Job:
    destination: Destination
    reading: Source = field(init=False)
    stage: str | None = None  # the name of the next
    shared: Any = None  # what all its tasks need
    tasks: list[Any] = field(default_factory=list)
    outcome: Outcome | None = None  # set where the job ends without writing
    keeps_partitions: bool = True  # in the records, as well as in the folders' names
    manifest: Manifest = field(init=False)  # of what this job writes, without its shards
    runs: list[Piece] = field(default_factory=list)  # of a shuffle, while others are spread
    recipes: list[tuple[str, ShardPlan]] = field(default_factory=list)  # each shard's, after its folder
    indexes: list[Piece] = field(default_factory=list)  # each shard's
    side_files: dict[str, Piece] = field(default_factory=dict)

    @property
    def run(self) -> Run:
        return self.destination.run

    def schedule(self, stage: str | None, tasks: list[Any]) -> None:
        self.stage, self.tasks = stage, tasks

    def tasks_of(self, stage: "Stage") -> list[Any]:
        return self.tasks if stage.name == self.stage else []

    def advance(self, stage: "Stage", results: list[Any]) -> None:
        """A stage that the job has no use for changes nothing."""
        if stage.name == self.stage:
            stage.then(self, results)


class Stage(NamedTuple):
    name: str
    run: Callable[[Any, Any, Advance], Any]  # (job.shared, task, advance)
    then: Callable[[Job, list[Any]], None]  # takes the results, and schedules the next stage
    weigh: Callable[[Any], int]


MapTasks = Callable[[Stage, Any, list[Any]], list[Any]]
