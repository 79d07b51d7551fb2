"""The order of a job's stages, and the loop that takes a state through stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from shardmill.dataset.manifest import Manifest
from shardmill.formats import FORMATS, by_name
from shardmill.job import compaction
from shardmill.job.plan import Job, Outcome, Run, plan
from shardmill.job.source import Source
from shardmill.job.spec import JobSpec
from shardmill.job.stages import (
    S,
    Stage,
    Work,
    collate,
    commit,
    dedup,
    draft,
    expand,
    index,
    intake,
    outline,
    pack,
    prepare,
    publish,
    scan,
    shuffle,
    survey,
    tally,
    write,
)
from shardmill.options.commands import EngineOptions
from shardmill.options.writing import ADDING_MODES
from shardmill.schema.model import Schema
from shardmill.steps import chain

Stages = Sequence[Stage[Any, Any, Any]]
Runner = Callable[[str, Work[Any, Any]], list[Any]]  # an engine: runs a named stage's tasks, and keeps their order
Answer = TypeVar("Answer")

SETTLING: Stages = (outline.STAGE, scan.STAGE, survey.STAGE)
PREPARING: Stages = (intake.STAGE, *SETTLING, prepare.STAGE)
_SHUFFLING: Stages = (collate.SPILLS, shuffle.SPREAD, collate.FINER_SPILLS, shuffle.SORT)
_PACKING: Stages = (collate.PIECES, pack.ARRANGE, pack.STAGE, index.STAGE)


def after_write(spec: JobSpec) -> Stages:
    return [*(_SHUFFLING if spec.shuffle else ()), *_PACKING, commit.PUBLISH, publish.RETIRE]


def may_inherit(spec: JobSpec) -> bool:
    """The stages are listed before any dataset is looked at, so they must allow for what its recipe may ask."""
    return spec.like is not None or spec.mode in ADDING_MODES


def _may_read_text(spec: JobSpec) -> bool:
    """Judged by names alone. On Beam even a stage without tasks takes time."""
    named = [FORMATS[spec.input_format]] if spec.input_format else map(by_name, spec.input)
    return any(format is None or format.is_text for format in named)


@dataclass(frozen=True)
class Program(Generic[S, Answer]):
    """All that an engine is given. It calls `start` once, takes the state through the stages, and calls `finish`."""

    options: EngineOptions
    start: Callable[[], S]
    stages: Stages
    finish: Callable[[S], Answer]
    from_json: Callable[[Any], Answer]  # for an engine that can hand the answer back only in a file
    staging: str | None = None  # a folder that the workers share, if the program has one


def conversion(run: Run, open_rows: Callable[[Run], Source] | None = None) -> Program[Job, Outcome]:
    """A whole job, from its plan to its commit."""
    deduplicating: Stages = (dedup.KEYS, dedup.DUPLICATES) if run.spec.dedup or may_inherit(run.spec) else ()
    tallying: Stages = tally.STAGES if chain.may_learn(run.spec) or may_inherit(run.spec) else ()
    is_text = _may_read_text(run.spec)
    may_draft = is_text and not (chain.needs_row_numbers(run.spec) or chain.may_learn(run.spec))
    settling: Stages = (outline.STAGE, *[expand.STAGE] * is_text, scan.STAGE, *[draft.STAGE] * may_draft, survey.STAGE)
    stages = [intake.STAGE, *settling, prepare.STAGE, *deduplicating, *tallying, write.STAGE]
    stages += after_write(run.spec)
    return Program(run.spec, partial(plan, run, open_rows), stages, commit.commit, _outcome, run.staging)


def compacting(run: Run) -> Program[compaction.Compaction, Outcome]:
    stages: Stages = [compaction.COPY, *_PACKING, compaction.PUBLISH, publish.RETIRE]
    return Program(run.spec, partial(compaction.plan, run), stages, compaction.finish, _outcome, run.staging)


def _outcome(content: Any) -> Outcome:
    return Outcome(Manifest.from_dict(content[0]), *content[1:])


def begin(stage: Stage[S, Any, Any], state: S) -> Work[Any, Any] | None:
    work = stage.work(state) if stage.work and not state.has_ended else None
    return work if work and work.tasks and not state.has_ended else None


def end(stage: Stage[S, Any, Any], state: S, results: list[Any]) -> S:
    if not state.has_ended:
        stage.merge(state, results)
    return state


def drive(state: S, stages: Stages, runner: Runner) -> S:
    """The loop for an engine that has a driver. One that lays out a graph calls `begin` and `end` itself."""
    for stage in stages:
        work = begin(stage, state)
        results, work = runner(stage.name, work) if work else [], None  # the tasks of many files take much memory
        end(stage, state, results)
    return state


@dataclass
class Reading:
    """The state of a program that only reads."""

    source: Source
    has_ended: bool = False


def settle(source: Source, runner: Runner) -> Schema:
    """Scan and survey an input that no job will write, and give its schema."""
    return drive(Reading(source), SETTLING, runner).source.settled
