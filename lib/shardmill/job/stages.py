"""A job as plain functions over picklable values: plan, the stages, commit.

An engine calls `plan` once. For each stage it maps `stage.run` over `job.tasks_of(stage)` and hands the results,
in order, to `job.advance`, which sets the next tasks. Then it calls `commit`.
"""

from shardmill.dataset import packing
from shardmill.job import gathering, preparing, shuffling, source, writing
from shardmill.job.destination import Destination, Outcome, Run
from shardmill.job.gathering import commit as commit
from shardmill.job.preparing import weigh_splits
from shardmill.job.source import Source
from shardmill.job.spec import JobSpec
from shardmill.job.state import Job as Job
from shardmill.job.state import MapTasks as MapTasks
from shardmill.job.state import Stage as Stage
from shardmill.schema.model import Schema

STAGES = SCAN, SURVEY, TALLY, WRITE, SPREAD, SHUFFLE, PACK, INDEX = (
    Stage("scan", source.scan, preparing.after_scan, weigh_splits),
    Stage("survey", source.survey, preparing.after_survey, weigh_splits),
    Stage("tally", preparing.tally, preparing.after_tally, lambda task: weigh_splits(task.sections)),
    Stage("write", writing.write, gathering.after_write, lambda task: weigh_splits(task.sections)),
    Stage("spread", shuffling.spread, gathering.after_spread, shuffling.weigh),
    Stage("shuffle", shuffling.sort, gathering.after_shuffle, shuffling.weigh),
    Stage("pack", gathering.pack, gathering.after_pack, lambda shards: sum(map(packing.size_of, shards))),
    Stage("index", gathering.index, gathering.after_index, lambda shards: sum(shard.size for shard in shards)),
)


def stages_for(spec: JobSpec) -> list[Stage]:
    """Those that may have tasks, for an engine that must lay out its steps in advance."""
    is_used = {TALLY: spec.may_tally, SPREAD: spec.shuffle, SHUFFLE: spec.shuffle, INDEX: spec.index}
    return [stage for stage in STAGES if is_used.get(stage, True)]


def plan(run: Run, source: Source | None = None) -> Job:
    """`source` stands in for input files."""
    return preparing.start(Destination.open(run), source)


def run_stages(job: Job, map_tasks: MapTasks) -> Outcome:
    """The driver's loop, for an engine that has a driver."""
    for stage in STAGES:
        job.advance(stage, map_tasks(stage, job.shared, tasks) if (tasks := job.tasks_of(stage)) else [])
    return commit(job)


def settle(source: Source, map_tasks: MapTasks) -> Schema:
    """Scan and survey an input that no job will write, and give its schema."""
    source.align(map_tasks(SCAN, source.reader, tasks) if (tasks := source.scan_tasks()) else [])
    surveyor, tasks = source.survey_work()
    return source.settle(source.count(map_tasks(SURVEY, surveyor, tasks) if tasks else []))
