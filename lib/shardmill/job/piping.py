"""`-`: standard input, which is copied to a temporary file, and standard output, which gets rows as they are made."""

import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, takewhile
from typing import IO, Any

from shardmill.errors import DataError, ShardmillError, StorageFailedError, UsageError
from shardmill.formats import COMPRESSED_SUFFIXES, FORMATS
from shardmill.job import Progress, driver, local
from shardmill.job.converting import Converter, Writing
from shardmill.job.plan import Job, Outcome, Run, tidied
from shardmill.job.source import resolved, unchanged
from shardmill.job.spec import JobSpec
from shardmill.job.stages import Stage, commit, write
from shardmill.options import commands
from shardmill.storage import files

_INPUT, _OUTPUT = "standard input", "standard output"
_GZIP = b"\x1f\x8b"
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "zlib": zlib.MAX_WBITS}


@contextmanager
def spooled(format_name: str | None, stream: IO[bytes]) -> Iterator[str]:
    """The path of a copy of the stream, which is read more than once: for its types, and then for its rows."""
    format = FORMATS.get(format_name or "")
    if format is None or format.takes_any_file or not format.suffixes:
        cause = f"{_INPUT} has no name to tell its format" if format is None else f"{_INPUT} cannot hold {format.name}"
        raise UsageError(cause, "Give the format of one file, as in `--from csv`.")
    with tempfile.TemporaryDirectory(prefix="shardmill-") as folder:
        head = stream.read(len(_GZIP))
        path = files.absolute(os.path.join(folder, "stdin" + ".gz" * (format.is_text and head == _GZIP)))
        try:
            with files.reporting(path, "write"), open(path, "wb") as copy:
                copy.write(head)
                shutil.copyfileobj(stream, copy)
            yield path
        except ShardmillError as error:
            error.path = _INPUT if error.path == path and not isinstance(error, StorageFailedError) else error.path
            raise


def output_name(format_name: str | None, compression: Any) -> str:
    """The name of a file that would hold what goes to standard output."""
    if (format := FORMATS.get(format_name or "")) is None or not format.suffixes:
        raise UsageError(f"{_OUTPUT} needs the format of one file", "Give it, as in `--to jsonl`.")
    # Arrow's stream form can be read as it arrives.
    suffix = ".arrows" if ".arrows" in format.suffixes else format.suffixes[0]
    return _OUTPUT + suffix + (COMPRESSED_SUFFIXES.get(compression, "") if format.has_blocks else "")


class _ReaderLeftError(Exception):
    """Whoever reads the output has had enough, as `head` soon has."""


class _Sink:
    """A file descriptor. Nothing is held back, so nothing is left to fail when the process ends."""

    closed = False

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def write(self, data: Any) -> None:
        rest = memoryview(data).cast("B")
        try:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        except BrokenPipeError:
            raise _ReaderLeftError from None
        except OSError as error:
            raise StorageFailedError(f"cannot write: {error.strerror}", "Check where it leads.", path=_OUTPUT) from None


class _Blocks:
    """Lays blocks end to end, compressed if that is asked for."""

    def __init__(self, writing: Writing, sink: _Sink) -> None:
        self._sink, self._unended, self._held = sink, writing.writer.unended, b""
        bits = _WINDOW_BITS.get(writing.compression)
        self._deflater = zlib.compressobj(wbits=bits) if bits else None
        self._send(writing.writer.header)

    def _send(self, data: Any) -> None:
        self._sink.write(self._deflater.compress(data) if self._deflater else data)

    def write(self, block: Any) -> None:
        if block.rows:  # the last line's end waits, where the output is to have none
            end = block.data.size - self._unended
            self._send(self._held)
            self._send(block.data[:end])
            self._held = block.data[end:].to_pybytes()

    def close(self) -> None:
        self._sink.write(self._deflater.flush() if self._deflater else b"")


def _stream(sink: _Sink, progress: Progress, job: Job, _: list[None]) -> None:
    writing, sections, rows = job.writing, job.source.sections, 0
    converter = Converter(writing, 0)
    file = _Blocks(writing, sink) if writing.format.has_blocks else writing.writer.open(sink)
    progress.begin("write", job.source.weight)

    cores = job.run.spec.workers or commands.cores()
    with unchanged(sections), write.read_ahead(converter.chunks(sections), cores) as chunks:
        for _folder, output in chain(converter.outputs(chunks, progress.advance), converter.finish()):
            file.write(output)
            rows += output.rows if writing.format.has_blocks else len(output)
    file.close()
    if rows < (least := job.run.spec.min_rows):
        raise DataError(f"the job has {rows:,} rows, and --min-rows is {least:,}", "Check the input.", path=_OUTPUT)
    steps = writing.chain
    remarks = [step.remark(report) for step, report in zip(steps.steps, steps.report(converter.counts), strict=True)]
    job.outcome = Outcome(job.manifest, [*job.source.notes, *filter(None, remarks)])


def _copy(sink: _Sink, job: Job, _: list[None]) -> None:
    for part in files.read_parts(job.packed[0].path):
        sink.write(part)
    job.outcome = Outcome(job.manifest, job.source.notes)


def convert(spec: JobSpec, descriptor: int, progress: Progress) -> list[str]:
    """Run a job whose output is an open file, and return its notes. There are none if the file's reader left early."""
    for name in ("dry_run", "mode", "run_id", "engine"):
        spec.refuse(name, f"it does not apply to {_OUTPUT}")
    sink = _Sink(descriptor)
    # A shuffle has its first row only once it has staged them all.
    end, last = (
        (commit.PUBLISH, partial(_copy, sink)) if spec.shuffle else (write.STAGE, partial(_stream, sink, progress))
    )
    try:
        with tidied(Run(resolved(spec).with_values(output=spec.output), reads_files=True, is_piped=True)) as run:
            whole = driver.conversion(run)
            stages = [*takewhile(lambda stage: stage is not end, whole.stages), Stage("pipe", None, last)]
            return local.run(replace(whole, stages=stages), progress).notes
    except _ReaderLeftError:
        return []
