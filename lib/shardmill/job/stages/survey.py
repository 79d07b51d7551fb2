"""Survey: finds the input's types and counts its rows, as far as the job needs them, and settles its schema."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from itertools import chain, islice

from shardmill.formats.base import Advance, Facts, Section, Surveying, merged_facts, one_by_one, unnumbered
from shardmill.job.source import Source, grouped, unchanged, weight_of
from shardmill.job.stages import Stage, State, Work

Findings = tuple[list[int], Facts | None]  # each section's count of rows, and what they all hold


def _work(state: State) -> Work[list[Section], Findings]:
    source, reader = state.source, state.source.reader
    counting = partial(_run, partial(one_by_one, reader.count))
    if source.start:
        return Work(counting, [], 0)
    if source.surveyed or reader.needs_survey(source.sections, source.files_schema):
        tasks = [task for part in _parts(source) if isinstance(part, list) for task in part]
        return Work(partial(_run, reader.surveyor(source.files_schema)), tasks, sum(map(weight_of, tasks)))
    schema = source.schema
    derives_numbers = schema and unnumbered(schema, ()) and unnumbered(schema, reader.keys_seen(source.sections))
    lacks_counts = (source.numbers_rows or derives_numbers) and any(each.rows is None for each in source.sections)
    return Work(counting, grouped(source.sections) if lacks_counts else [], source.weight)


def _parts(source: Source) -> Iterator[Facts | list[list[Section]]]:
    """In the input's order, the facts that a draft has found and the tasks for what lies between them."""
    first = stop = 0
    for count, facts in source.surveyed:
        if facts is not None:
            yield grouped(source.sections[first:stop])
            yield facts
            first = stop + count
        stop += count
    yield grouped(source.sections[first:])


def _run(surveying: Surveying, sections: list[Section], advance: Advance) -> Findings:
    with unchanged(sections, checks_success=False):
        return surveying(sections, advance)


def _merge(state: State, results: list[Findings]) -> None:
    source = state.source
    found = [facts for _, facts in results]
    if source.surveyed:  # a job that needs counts of rows has no draft
        rest = iter(found)
        parts = (islice(rest, len(part)) if isinstance(part, list) else [part] for part in _parts(source))
        found, source.surveyed = list(chain.from_iterable(parts)), []
    elif counts := [rows for own, _ in results for rows in own]:
        source.sections = [replace(section, rows=rows) for section, rows in zip(source.sections, counts, strict=True)]
    source.schema = source.settle(reduce(merged_facts, found, None))


STAGE = Stage("survey", _work, _merge)
