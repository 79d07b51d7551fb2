"""`shardmill.convert`, `shardmill.read` and `shardmill.write`."""

import logging
import os
import tempfile
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from shardmill.codec import Codec
from shardmill.dataset.manifest import Manifest
from shardmill.dataset.places import Place
from shardmill.errors import UsageError
from shardmill.formats.memory import open_data
from shardmill.job import engines, local
from shardmill.job.destination import Outcome, Run
from shardmill.job.engines import run_stats
from shardmill.job.progress import Progress
from shardmill.job.source import Source, open_input, read_options
from shardmill.job.spec import JobSpec, ReadSpec
from shardmill.job.stats.spec import StatsSpec
from shardmill.steps.chain import reading_schema
from shardmill.storage import files
from shardmill.storage.listing import is_hidden
from shardmill.summaries import page

Path = str | os.PathLike[str]


def convert(input: Path | Sequence[Path], output: Path, **options: Any) -> Manifest:
    """Convert files, folders or globs. The options are the command line's, with `from_` for `--from`."""
    outcome = engines.run_job(JobSpec.of(input=input, output=output, **options), Progress())
    if outcome is None:
        raise UsageError("the job was only staged as a template, so it has no manifest yet", "Use the Beam launcher.")
    return reported(outcome)


def write(data: Any, path: Path, **options: Any) -> Manifest:
    """Write Arrow data, a pandas or polars DataFrame, a dict of arrays, or an iterable of dicts or batches."""
    spec = JobSpec.of(input=path, output=path, **options)
    if spec.engine != "local":
        raise UsageError("data in memory is written by the local engine", "Leave out `engine`.")
    with engines.tidied(Run.of(spec, reads_files=False)) as run, tempfile.TemporaryFile(dir=spec.temp_dir) as spool:
        schema = reading_schema(run.spec, run.spec.given_schema)
        rereads = spec.may_tally or spec.transform is not None
        reader, splits = open_data(data, schema, read_options(spec, run.section_bytes), spool, rereads=rereads)
        return reported(local.run_job(run, Progress(), Source(spec, reader, splits, schema)))


def reported(outcome: Outcome) -> Manifest:
    for note in outcome.notes:
        logging.getLogger("shardmill").info(note)
    return outcome.manifest


def read(
    path: Path | Sequence[Path], columns: Sequence[str] | None = None, schema: Any = None, **options: Any
) -> pa.RecordBatchReader:
    """Stream the table in TFRecord files, or in any other input that `convert` takes."""
    source = open_input(ReadSpec.of(input=path, schema=schema, **options))
    settled = local.settle(source, Progress())
    chosen = None if columns is None else [columns] if isinstance(columns, str) else list(columns)
    tables = source.batches.tables(source.sections, settled, chosen)
    return pa.RecordBatchReader.from_batches(Codec(settled, chosen).arrow_schema, tables)


def stats(path: Path | Sequence[Path], **options: Any) -> dict[str, Any]:
    """Summarise any input that `convert` takes. It returns what `--json` prints, and `html=` writes the page."""
    return run(StatsSpec.of(input=path, **options), Progress())


def run(spec: StatsSpec, progress: Progress) -> dict[str, Any]:
    target = spec.html and files.absolute(spec.html)
    if target:
        _refuse_among_data(target, spec.input)
    report = run_stats(spec, progress)
    if target:
        files.write_bytes(target, page.html(report).encode(), staging=files.parent(target))
    return report


def _refuse_among_data(target: str, inputs: Sequence[str]) -> None:
    folders = [folder for folder in map(files.absolute, inputs) if target.startswith(f"{folder}/")]
    if files.size(Place(files.parent(target)).manifest) is not None:
        folders.append(files.parent(target))
    if any(not is_hidden(files.relative(target, folder)) for folder in folders):
        cause = "the page would lie among the data, where readers would take it for more"
        raise UsageError(cause, "Write it elsewhere, or start its name with _.", path=target)
