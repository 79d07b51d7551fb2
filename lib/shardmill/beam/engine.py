"""The Beam engine. Planning and commit run inside the pipeline, as a Dataflow launcher does not stay."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial, reduce
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions, StandardOptions

from shardmill import errors
from shardmill.beam.mapping import map_stage
from shardmill.beam.stages import after, pickled, unpickled
from shardmill.dataset.manifest import Manifest
from shardmill.errors import ShardmillError, StorageError, UsageError
from shardmill.job import stages
from shardmill.job.destination import Outcome, Run
from shardmill.job.progress import Progress
from shardmill.job.spec import JobSpec, cores
from shardmill.job.stages import MapTasks
from shardmill.job.stats.spec import StatsSpec
from shardmill.storage import files

_LOCAL_RUNNERS = ("fnapirunner", "directrunner", "direct")


def run_job(run: Run, progress: Progress) -> Outcome | None:
    options = _options(run.spec)
    is_template = bool(options.view_as(GoogleCloudOptions).template_location)
    pipeline = beam.Pipeline(options=options)
    job = pipeline | "Start" >> beam.Impulse() | "Plan" >> beam.Map(_plan, run)
    job = reduce(after, stages.stages_for(run.spec), job)
    _ = job | "Commit" >> beam.Map(_commit, run, reports=not is_template, raises=not _is_local(options))
    progress.begin("beam", None)
    try:
        result = pipeline.run()
        if is_template:
            return None
        result.wait_until_finish()
    except Exception:
        if files.size(_report_path(run)) is None:
            raise
    return _collect(run)


@contextmanager
def mapping(spec: StatsSpec, progress: Progress) -> Iterator[MapTasks]:
    options = _options(spec)
    shared = spec.temp_dir or options.view_as(GoogleCloudOptions).temp_location
    if not (shared or _is_local(options)):
        raise UsageError("the runner's workers have nowhere to leave results", "Give a --temp-dir that they share.")
    progress.begin("beam", None)
    with nullcontext(shared) if shared else tempfile.TemporaryDirectory() as folder:
        yield partial(map_stage, options, folder)


def _options(spec: JobSpec | StatsSpec) -> PipelineOptions:
    # DirectRunner would first try to download Prism.
    defaults = ["--runner=FnApiRunner"]
    if _is_local(PipelineOptions([*defaults, *spec.engine_args])):
        defaults += [f"--direct_num_workers={spec.workers or cores()}", "--direct_running_mode=multi_threading"]
    return PipelineOptions([*defaults, *spec.engine_args])


def _is_local(options: PipelineOptions) -> bool:
    return options.view_as(StandardOptions).runner.rpartition(".")[2].lower() in _LOCAL_RUNNERS


def _plan(_: bytes, run: Run) -> bytes:
    return pickled(partial(stages.plan, run))


def _commit(state: bytes, run: Run, reports: bool, raises: bool) -> None:
    """A launcher that waits learns the outcome from a file. A service learns of a failure by an exception."""
    try:
        manifest, notes, written = stages.commit(unpickled(state))
    except ShardmillError as error:
        if reports:
            _report(run, {"error": type(error).__name__, "fields": vars(error)})
        if raises:
            raise
    else:
        if reports:
            _report(run, {"manifest": manifest.to_dict(), "notes": notes, "run": written})


def _report_path(run: Run) -> str:
    return files.join(run.staging, "outcome.json")


def _report(run: Run, content: dict[str, Any]) -> None:
    files.write_bytes(_report_path(run), json.dumps(content).encode(), staging=run.staging)


def _collect(run: Run) -> Outcome:
    if files.size(_report_path(run)) is None:
        cause = "the pipeline ended, but its report is not here"
        raise StorageError(cause, "Give an output that the workers and the launcher share.", path=run.spec.output)
    report = json.loads(files.read_bytes(_report_path(run)))
    if "error" in report:
        kinds = {kind.__name__: kind for kind in vars(errors).values() if isinstance(kind, type(ShardmillError))}
        raise kinds.get(report["error"], ShardmillError)(**report["fields"])
    return Outcome(Manifest.from_dict(report["manifest"]), report["notes"], report["run"])
