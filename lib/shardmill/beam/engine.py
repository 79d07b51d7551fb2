"""The Beam engine. Planning and commit run inside the pipeline, as a Dataflow launcher does not stay."""

import json
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions, StandardOptions

from shardmill.dataset.manifest import Manifest
from shardmill.errors import ShardmillError, StorageError
from shardmill.job import remote, stages
from shardmill.job.local import cores
from shardmill.job.progress import Progress
from shardmill.job.stages import STAGES, Job, Outcome, Run
from shardmill.storage import files

_LOCAL_RUNNERS = ("fnapirunner", "directrunner", "direct")

# The pipeline's one job element is a pickled Job or, once anything has failed, a pickled ShardmillError.


def run_job(run: Run, progress: Progress) -> Outcome | None:
    # DirectRunner would first try to download Prism.
    defaults = ["--runner=FnApiRunner"]
    if _is_local(PipelineOptions([*defaults, *run.spec.engine_args])):
        defaults += [f"--direct_num_workers={run.spec.workers or cores()}", "--direct_running_mode=multi_threading"]
    options = PipelineOptions([*defaults, *run.spec.engine_args])
    is_template = bool(options.view_as(GoogleCloudOptions).template_location)
    pipeline = beam.Pipeline(options=options)
    job = pipeline | "Start" >> beam.Impulse() | "Plan" >> beam.Map(_plan, run)
    for index, stage in enumerate(STAGES):
        name = stage.name.capitalize()
        shared = beam.pvalue.AsSingleton(job | f"{name}/Share" >> beam.Map(_shared))
        results = (
            job
            | f"{name}/List" >> beam.FlatMap(_tasks)
            | f"{name}/Spread" >> beam.GroupByKey()
            | f"{name}/Run" >> beam.Map(_run_task, stage.name, run.staging, shared)
        )
        job = job | f"{name}/Gather" >> beam.Map(_gather, index, beam.pvalue.AsList(results))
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


def _is_local(options: PipelineOptions) -> bool:
    return options.view_as(StandardOptions).runner.rpartition(".")[2].lower() in _LOCAL_RUNNERS


def _plan(_: bytes, run: Run) -> bytes:
    try:
        return pickle.dumps(stages.plan(run))
    except ShardmillError as error:
        return pickle.dumps(error)


def _shared(state: bytes) -> bytes:
    job = pickle.loads(state)
    return pickle.dumps(job.shared if isinstance(job, Job) else None)


def _tasks(state: bytes) -> Iterator[tuple[int, bytes]]:
    job = pickle.loads(state)
    yield from enumerate(map(pickle.dumps, job.tasks if isinstance(job, Job) else ()))


def _run_task(indexed: tuple[int, Iterable[bytes]], stage: str, staging: str, shared: bytes) -> tuple[int, bytes]:
    index, tasks = indexed
    return index, remote.run_task(stage, staging, shared, next(iter(tasks)))


def _gather(state: bytes, stage: int, results: list[tuple[int, bytes]]) -> bytes:
    job = pickle.loads(state)
    try:
        if isinstance(job, Job):
            STAGES[stage].then(job, remote.unpack_results(list(results)))
    except ShardmillError as error:
        job = error
    return pickle.dumps(job)


def _commit(state: bytes, run: Run, reports: bool, raises: bool) -> None:
    """A launcher that waits learns the outcome from a file. A service learns of a failure by an exception."""
    job = pickle.loads(state)
    try:
        if not isinstance(job, Job):
            raise job
        manifest, notes = stages.commit(job)
    except ShardmillError as error:
        if reports:
            _report(run, {"error": type(error).__name__, "fields": vars(error)})
        if raises:
            raise
    else:
        if reports:
            _report(run, {"manifest": manifest.to_dict(), "notes": notes})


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
        kinds = {kind.__name__: kind for kind in ShardmillError.__subclasses__()}
        raise kinds.get(report["error"], ShardmillError)(**report["fields"])
    files.remove_folder(run.staging)
    files.remove_if_empty(run.place.work)
    return Outcome(Manifest.from_dict(report["manifest"]), report["notes"])
