"""Draft: writes under the types of a sample while it surveys the input, so that the input is read only once.

A draft decides nothing. The schema is settled afterwards from all the facts, and the write stage then finds the
receipt of each task whose records that schema leaves as they are.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from shardmill.errors import DataError, SchemaError, UsageError
from shardmill.formats.base import Advance, Facts, Reader, Section, merged_facts
from shardmill.job import sizing
from shardmill.job.converting import Writing
from shardmill.job.plan import Draft, Job
from shardmill.job.sizing import WriteTask
from shardmill.job.source import Source, Surveyed, weight_of
from shardmill.job.stages import Stage, Work, prepare, write
from shardmill.schema.layout import stores_alike
from shardmill.schema.model import Schema
from shardmill.storage import files

_FEWEST_SECTIONS = 16  # in a smaller input, the sample would cost much of what a draft saves
_USUAL_EXPANSION = 4
_STREAM_SAMPLE_ROWS = 20_000
_SPOILT = "spoilt"  # a file that tells the later tasks not to start
_MISFITS = DataError, SchemaError, UsageError  # the later stages report these, if they are not just the guess's fault


class _Guess(NamedTuple):
    """What a task needs in order to tell whether its rows fit the sample's types."""

    reader: Reader
    given: Schema | None
    sections: list[Section]
    facts: Any

    def schema(self, sections: Sequence[Section] = (), facts: Any = None) -> Schema:
        both = merged_facts(deepcopy(self.facts), deepcopy(facts))
        return copy(self.reader).resolve([*self.sections, *sections], both, self.given).schema


class _Result(NamedTuple):
    facts: Facts | None = None  # None where the survey stage must find them
    fits: bool = False


def _samples(source: Source) -> Iterator[list[Section]]:
    """A little of the input's start, of its middle and of its end."""
    sections, taken = source.sections, 0
    for first in (0, len(sections) // 2, len(sections) - 1):
        own: list[Section] = []
        taken = max(first, taken)
        while taken < len(sections) and weight_of(own) < source.reader.section_bytes // _USUAL_EXPANSION:
            section, taken = sections[taken], taken + 1
            own.append(replace(section, most_rows=_STREAM_SAMPLE_ROWS) if section.stop < 0 else section)
        yield own


def _guess(source: Source) -> tuple[_Guess, Schema] | None:
    """None if the samples differ in their columns' order or types, as the rest then will."""
    reader, given = source.reader, source.files_schema
    samples = [(own, reader.surveyor(given)(own, lambda _: None)[1]) for own in _samples(source) if own]
    guess = _Guess(reader, given, *samples[0])
    first = guess.schema()
    for own, facts in samples[1:]:
        guess = guess._replace(sections=guess.sections + own, facts=merged_facts(guess.facts, facts))
    is_steady = list(first.features.items()) == list(guess.schema().features.items())
    return (guess, first) if is_steady else None


def _is_worth_trying(job: Job) -> bool:
    source = job.source
    size = sum(each.weight * (_USUAL_EXPANSION if each.stop < 0 else 1) for each in source.sections)
    is_large = size >= _FEWEST_SECTIONS * source.reader.section_bytes
    # Beside folders' columns, cells are parsed under types that the rounded schema does not show.
    hides_types = job.run.spec.floats == "float32" and any(each.folders for each in source.sections)
    return bool(
        is_large
        and job.run.key
        and not (source.start or source.counts_rows or hides_types)
        and source.reader.open_survey(source.files_schema)
        and source.reader.needs_survey(source.sections, source.files_schema)
    )


def _trial(job: Job, facts: Facts) -> Job | None:
    """A copy of the job, prepared as if the sample were the whole input. None if it needs more than that."""
    trial, source = copy(job), job.source
    trial.source = replace(source, reader=copy(source.reader), sections=list(source.sections), notes=[])
    trial.source.settle(deepcopy(facts))
    prepare.STAGE.merge(trial, [])
    writing = trial.writing
    writing.receipts = write.receipts_of(trial)
    needs_more = writing.chain.learners or writing.chain.dedup or trial.source.counts_rows
    # A resumed job has better receipts than a guess could give, and a slow step would make a wrong guess costly.
    return None if needs_more or writing.chain.is_slow or not writing.receipts or writing.receipts.are_there else trial


def _work(job: Job) -> Work[WriteTask, _Result] | None:
    with suppress(*_MISFITS):
        if _is_worth_trying(job) and (guessed := _guess(job.source)) and (trial := _trial(job, guessed[0].facts)):
            estimate = sizing.estimate(trial.writing, trial.source.sections, job.run.spec.sizes)
            tasks = write.tasks_of(trial, estimate)
            job.draft = Draft(trial.writing, write.formats_of(trial), estimate, [len(each.sections) for each in tasks])
            return Work(partial(_run, trial.writing, *guessed), tasks, job.source.weight)
    return None


def _run(writing: Writing, guess: _Guess, expected: Schema, task: WriteTask, advance: Advance) -> _Result:
    spoilt, survey = files.join(writing.staging, _SPOILT), guess.reader.open_survey(guess.given)
    if survey is None or files.size(spoilt) is not None:
        return _Result()
    found = None
    with suppress(*_MISFITS), files.aborting_uploads():
        sections = [replace(section, survey=survey) for section in task.sections]
        # Another attempt's receipt has come without the rows.
        if write.written(writing, task._replace(sections=sections), advance).was_resumed:
            return _Result()
        found = guess.schema(task.sections, survey.facts)
    if found is None or not stores_alike(expected, found):
        files.put(spoilt, b"")
    fits = found is not None and list(found.features.items()) == list(expected.features.items())
    return _Result(survey.facts if found is not None and survey.is_exact else None, fits)


def _merge(job: Job, results: list[_Result]) -> None:
    if draft := job.draft:
        job.source.surveyed = [Surveyed(count, each.facts) for count, each in zip(draft.counts, results, strict=True)]
        job.draft = draft._replace(fits=[each.fits for each in results])


STAGE = Stage("draft", _work, _merge)
