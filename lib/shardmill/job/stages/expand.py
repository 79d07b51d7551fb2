"""Expand: copies the text of a very large compressed file to the staging folder, so that many tasks can share it.

Such a file has no place to start but its beginning. Expanding it takes one core a fraction of what converting would.
"""

from functools import partial

from shardmill.dataset.pieces import StagedFile
from shardmill.formats.base import Advance, Reader, Section
from shardmill.job.plan import Job
from shardmill.job.source import unchanged, weight_of
from shardmill.job.stages import Stage, Work
from shardmill.storage.files import File

_FEWEST_SHARDS = 5  # as large as the file. Below that, one task with spare cores is quicker than a copy
_MOST_FILES = 16  # where there are more as large, each is a task's fair share


def _chosen(job: Job) -> list[Section]:
    spec, source = job.run.spec, job.source
    is_one_task = job.run.is_piped or (spec.is_single_file and not spec.output_format.has_blocks)
    if source.start or spec.dry_run or is_one_task:
        return []
    least = max(_FEWEST_SHARDS * spec.sizes.most, source.weight // _MOST_FILES)
    return [section for section in source.sections if section.weight > least and source.reader.can_expand(section)]


def _work(job: Job) -> Work[Section, File]:
    sections = _chosen(job)
    return Work(partial(_run, job.source.reader, job.run.staging), sections, weight_of(sections))


def _run(reader: Reader, staging: str, section: Section, advance: Advance) -> File:
    copy = StagedFile(staging)
    with unchanged([section]):
        for text in reader.expanded(section.file, advance):
            copy.write(text)
    return File(copy.path, copy.close().size)


def _merge(job: Job, copies: list[File]) -> None:
    source = job.source
    if copies:
        parts = {id(each): source.reader.of_copy(each, copy) for each, copy in zip(_chosen(job), copies, strict=True)}
        source.sections = [part for each in source.sections for part in parts.get(id(each), [each])]


STAGE = Stage("expand", _work, _merge)
