"""Outline: reads the footers or first lines of an input's files, where they are too many for the driver."""

from functools import partial

from shardmill.formats.base import Advance, Reader, Section
from shardmill.job.source import in_groups
from shardmill.job.stages import Stage, State, Work
from shardmill.storage import files, many

_FILE_WEIGHT = 1 << 19  # so that a task opens some hundreds
_TINY_FILE_WEIGHT = 1 << 11


def _work(state: State) -> Work[list[files.File], list[list[Section]]]:
    found = [entry.file for entry in state.source.unopened]
    if many.are_tiny(found):
        tasks = in_groups(found, [_TINY_FILE_WEIGHT] * len(found), fewest=1)
    else:
        tasks = in_groups(found, [_FILE_WEIGHT] * len(found))
    return Work(partial(_run, state.source.reader), tasks, len(found))


def _run(reader: Reader, found: list[files.File], advance: Advance) -> list[list[Section]]:
    sections = many.opened(reader.sections, found)
    advance(len(found))
    return sections


def _merge(state: State, results: list[list[list[Section]]]) -> None:
    if state.source.unopened:
        state.source.outlined(own for result in results for own in result)


STAGE = Stage("outline", _work, _merge)
