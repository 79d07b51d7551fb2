"""Intake: identifies each input file by its content, leaves out what the dataset already has, and opens the rest."""

import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import crc32c
import numpy as np

from shardmill.dataset import ledger
from shardmill.dataset.inputs import refuse_removed
from shardmill.dataset.manifest import Taken
from shardmill.dataset.ownership import file_checksum
from shardmill.dataset.recipe import INPUTS
from shardmill.formats.base import Advance
from shardmill.job import resume
from shardmill.job.inheriting import recorded
from shardmill.job.plan import Job, Outcome
from shardmill.job.source import in_groups, open_source
from shardmill.job.spec import JobSpec
from shardmill.job.stages import Stage, Work
from shardmill.options.reading import ParseOptions
from shardmill.options.writing import ADDING_MODES
from shardmill.storage import archives, files, many
from shardmill.storage.files import File

_STRETCH_BYTES = 16 << 20  # a large file is summed in stretches, so that all the workers share it
_SMALL_FILE_BYTES = 1 << 19
_CHECKS_AT_ONCE = 256
_FILE_WEIGHT = 1 << 14  # what opening one costs


class Check(NamedTuple):
    file: File
    start: int
    size: int
    known: Taken | None  # as the dataset took it, where an unchanged stamp may stand for reading it again
    listed: int = 0  # a manifest's checksum, which reading will hold the file to
    is_partial: bool = False  # the job may stop before the file's end, so its stamp must do


def keeps_ledger(spec: JobSpec) -> bool:
    return spec.output_format.has_records and not spec.is_single_file


def _checks(job: Job) -> Iterator[Check]:
    spec, inputs = job.run.spec, job.destination.inputs
    if not (inputs and keeps_ledger(spec)) or (spec.dry_run and spec.mode not in ADDING_MODES):
        return
    held = ledger.ledger_of(job.destination.base) if spec.new_files else {}
    is_partial = spec.limit is not None
    for entry in inputs.entries:
        file, stored = entry.file, entry.stored
        known = held[file.path][0].file if file.path in held else None
        listed = stored.end.crc32c if stored and stored.end.offset == file.size else 0
        stretch = file.size if known or listed or is_partial else min(file.size, _STRETCH_BYTES)
        for start in range(0, file.size or 1, stretch or 1):
            yield Check(file, start, stretch, known, listed, is_partial)


def _weight(check: Check) -> int:
    is_unread = check.known or check.listed or check.is_partial
    return _FILE_WEIGHT + (0 if is_unread else min(check.size, check.file.size - check.start))


def _work(job: Job) -> Work[list[Check], list[Taken]]:
    weights = np.fromiter(map(_weight, checks := list(_checks(job))), np.int64)
    sizes, are_tiny = weights - _FILE_WEIGHT, many.are_tiny([check.file for check in checks])
    tasks = in_groups(checks, sizes + _FILE_WEIGHT // 8, fewest=1) if are_tiny else in_groups(checks, weights)
    return Work(partial(_run, job.run.spec.mode in ADDING_MODES), tasks, int(weights.sum()))


def _run(is_adding: bool, checks: list[Check], advance: Advance) -> list[Taken]:
    """Each check's file, with the checksum of that stretch alone."""
    results: list[Taken] = []
    step = _CHECKS_AT_ONCE if "://" in checks[0].file.path or checks[0].size <= _SMALL_FILE_BYTES else 1
    for own in (checks[start : start + step] for start in range(0, len(checks), step)):
        stamps = many.stamps([check.file.path for check in own])
        sums = [_unread(check, stamp, is_adding) for check, stamp in zip(own, stamps, strict=True)]
        unsummed = [check for check, known in zip(own, sums, strict=True) if known is None]
        small = iter(many.contents([check.file for check in unsummed if check.file.size <= _SMALL_FILE_BYTES]))
        large = iter(files.in_parallel(_summed, [each for each in unsummed if each.file.size > _SMALL_FILE_BYTES]))
        for check, stamp, checksum in zip(own, stamps, sums, strict=True):
            if checksum is None:
                is_small = check.file.size <= _SMALL_FILE_BYTES
                checksum = f"{crc32c.crc32c(next(small)):08x}" if is_small else next(large)
            results.append(Taken(check.file.path, check.file.size, stamp, checksum))
        advance(sum(map(_weight, own)))
    return results


def _unread(check: Check, stamp: str, is_adding: bool) -> str | None:
    """The checksum to record, where the file need not be read for it."""
    file = check.file
    if check.known and (check.known.stamp, check.known.size) == (stamp, file.size) and stamp:
        return check.known.checksum
    if check.listed:
        return f"{check.listed:08x}"
    if check.is_partial:
        return ""
    # A member's stamp is a checksum, and a store's own tag spares a first write a second download.
    return "" if archives.is_member(file.path) or ("://" in file.path and stamp and not is_adding) else None


def _summed(check: Check) -> str:
    file = check.file
    starts = range(check.start, min(check.start + check.size, file.size), _STRETCH_BYTES)
    return "".join(f"{file_checksum(file.path, each, min(_STRETCH_BYTES, file.size - each)):08x}" for each in starts)


def _merge(job: Job, results: list[list[Taken]]) -> None:
    spec, inputs, base = job.run.spec, job.destination.inputs, job.destination.base
    if inputs is None:
        return
    # From here on, the sections stand for the files. A million of both would take too much memory.
    job.fingerprint = job.run.key and resume.fingerprint(entry.file for entry in inputs.entries)
    job.splits_found = len({entry.split for entry in inputs.entries})
    job.destination = replace(job.destination, inputs=replace(inputs, entries=[]))
    for each in (each for result in results for each in result):
        if job.taken and (last := job.taken[-1]).path == each.path:
            job.taken[-1] = last._replace(checksum=last.checksum + each.checksum)
        else:
            job.taken.append(each)
    held = ledger.ledger_of(base) if spec.mode == "append" or spec.source_field else {}
    refuse_removed(inputs.tables, held if spec.new_files else ())
    wanted, notes = _wanted(spec, held, job.taken), []
    wanted = wanted if base else job.taken
    if base and not wanted:
        note = "The dataset already has every input file."
        job.outcome = Outcome(base.manifest, [note + " A new --run-id would add them again." * (not spec.new_files)])
        return
    if skipped := len(job.taken) - len(wanted):
        notes.append(f"Left out {skipped:,} file(s) that are empty or that the dataset already has.")
        paths = {file.path for file in wanted}
        inputs, job.taken = (
            replace(inputs, entries=[each for each in inputs.entries if each.file.path in paths]),
            wanted,
        )
    elif (
        spec.mode == "append"
        and base
        and INPUTS not in base.recipe.unknown
        and (again := ledger.count_held(held, wanted))
    ):
        notes.append(f"The dataset had already taken {again:,} of these files. --new-files leaves such files out.")
    job.read_from(open_source(spec, inputs, job.run.section_bytes, earlier=held, defers=True))
    job.source.notes += notes
    job.source.entries = []


def _wanted(spec: JobSpec, held: ledger.Ledger, inputs: list[Taken]) -> list[Taken]:
    if spec.new_files:
        return ledger.new_files(held, inputs)
    is_repeat = spec.mode == "append" and spec.run_id is None and ledger.is_repeat(held, inputs, options_digest(spec))
    return [] if is_repeat else inputs


def options_digest(spec: JobSpec) -> str:
    """Stands for the options that decide which rows a file gives. The schema's part is last, as it may be absent."""
    roles = {option.name: option.role for option in spec.described()}
    filters = {name: value for name, value in recorded(spec).items() if roles[name] in ("filter", None)}
    parsing = {each.name: getattr(spec, each.field) for each in ParseOptions.described() if not each.role}
    parsing["limit"] = spec.limit
    if spec.transform:
        with suppress(pickle.PicklingError, TypeError):  # two functions may share a name
            filters["transform"] = pickle.dumps(spec.transform).hex()
    schema = resume.digest(spec.given_schema)[:8] if "given_schema" in spec.model_fields_set else ""
    return (
        resume.digest(filters, {name: value for name, value in parsing.items() if value not in (None, ())})[:16]
        + schema
    )


STAGE = Stage("intake", _work, _merge)
