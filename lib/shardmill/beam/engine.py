"""The Beam engine. Planning and commit run inside the pipeline, as a Dataflow launcher does not stay.

The pipeline has one element: the pickled state or, once anything has failed, the error.
"""

import json
import pickle
import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions, StandardOptions

from shardmill import errors
from shardmill.beam.arguments import refuse_unknown
from shardmill.dataset.manifest import Manifest
from shardmill.errors import ShardmillError, StorageError, UsageError
from shardmill.job import engine as jobs
from shardmill.options.commands import EngineOptions, cores
from shardmill.storage import files


class Element(NamedTuple):
    staging: str | None
    state: bytes

    @classmethod
    def of(cls, staging: str | None, make: Callable[[], Any]) -> "Element":
        try:
            return cls(staging, pickle.dumps(make()))
        except ShardmillError as error:
            return cls(staging, pickle.dumps(error))

    def opened(self) -> Any:
        if isinstance(state := pickle.loads(self.state), ShardmillError):
            raise state
        return state


def after(element: Any, stage: jobs.Stage[Any, Any, Any]) -> Any:
    """Add a stage to the pipeline, and return the element after it. Only tasks and results are shuffled."""
    name = stage.name.capitalize()
    if stage.work is None:
        return element | name >> beam.Map(partial(_end, stage), [])
    begun = element | f"{name}/Plan" >> beam.Map(partial(_begin, stage))
    shared = beam.pvalue.AsSingleton(begun | f"{name}/Share" >> beam.MapTuple(lambda own, run, _: (own.staging, run)))
    results = (
        begun
        | f"{name}/List" >> beam.FlatMap(lambda each: enumerate(each[2]))
        | f"{name}/Spread" >> beam.GroupByKey()
        | f"{name}/Run" >> beam.Map(_run_task, shared)
    )
    waiting = begun | f"{name}/Wait" >> beam.Map(lambda each: each[0])
    return waiting | f"{name}/Gather" >> beam.Map(partial(_end, stage), beam.pvalue.AsList(results))


def _begin(stage: jobs.Stage[Any, Any, Any], element: Element) -> tuple[Element, bytes, list[bytes]]:
    try:
        work = jobs.begin(stage, state := element.opened())
    except ShardmillError as error:
        work, state = None, error
    tasks = list(map(pickle.dumps, work.tasks)) if work else []
    return Element(element.staging, pickle.dumps(state)), pickle.dumps(work and work.run), tasks


def _run_task(indexed: tuple[int, Iterable[bytes]], shared: tuple[Any, bytes]) -> tuple[int, bytes]:
    index, tasks = indexed
    return index, jobs.run_task(*shared, next(iter(tasks)))


def _end(stage: jobs.Stage[Any, Any, Any], element: Element, results: list[tuple[int, bytes]]) -> Element:
    return Element.of(element.staging, lambda: jobs.end(stage, element.opened(), jobs.unpack_results(list(results))))


_LOCAL_RUNNERS = ("fnapirunner", "directrunner", "direct")


def run(program: jobs.Program[Any, jobs.Answer], progress: jobs.Progress) -> jobs.Answer | None:
    options = _options(program.options)
    refuse_unknown(program.options, is_local=_is_local(options))
    cloud = options.view_as(GoogleCloudOptions)
    with _shared_folder(program, options) as folder:
        report = None if cloud.template_location else files.join(folder, "outcome.json")
        pipeline = beam.Pipeline(options=options)
        start = pickle.dumps(program.start)  # Beam's own pickler is slow on a wide schema
        element = reduce(
            after, program.stages, pipeline | "Start" >> beam.Impulse() | "Plan" >> beam.Map(_start, folder, start)
        )
        _ = element | "Finish" >> beam.Map(_finish, program.finish, report, raises=not _is_local(options))
        progress.begin("beam", None)
        try:
            result = pipeline.run()
            if report is None:
                return None
            result.wait_until_finish()
        except Exception:
            if report is None or files.size(report) is None:
                raise
        return program.from_json(_collect(report))


@contextmanager
def _shared_folder(program: jobs.Program[Any, Any], options: PipelineOptions) -> Iterator[str]:
    """Provide a folder in which workers leave the answer, since a pipeline returns nothing."""
    if program.staging:
        yield program.staging
        return
    shared = program.options.temp_dir or options.view_as(GoogleCloudOptions).temp_location
    if not (shared or _is_local(options)):
        raise UsageError("the runner's workers have nowhere to leave results", "Give a --temp-dir that they share.")
    folder = files.join(files.absolute(shared or tempfile.gettempdir()), f"shardmill-{secrets.token_hex(8)}")
    try:
        yield folder
    finally:
        files.remove_folder(folder)


def _options(spec: EngineOptions) -> PipelineOptions:
    # DirectRunner would first try to download Prism.
    defaults = ["--runner=FnApiRunner"]
    if _is_local(PipelineOptions([*defaults, *spec.engine_args])):
        defaults += [f"--direct_num_workers={spec.workers or cores()}", "--direct_running_mode=multi_threading"]
    return PipelineOptions([*defaults, *spec.engine_args])


def _is_local(options: PipelineOptions) -> bool:
    return options.view_as(StandardOptions).runner.rpartition(".")[2].lower() in _LOCAL_RUNNERS


def _start(_: bytes, folder: str, start: bytes) -> Element:
    return Element.of(folder, pickle.loads(start))


def _finish(element: Element, finish: Callable[[Any], Any], report: str | None, raises: bool) -> None:
    """A launcher that waits learns the answer from a file. A service learns of a failure by an exception."""
    content: dict[str, Any] = {}
    try:
        content = {"answer": finish(element.opened())}
    except ShardmillError as error:
        content = {"error": type(error).__name__, "fields": vars(error)}
        if raises:
            raise
    finally:
        if report and content:
            files.write_bytes(
                report, json.dumps(content, default=Manifest.to_dict).encode(), staging=files.parent(report)
            )


def _collect(report: str) -> Any:
    if files.size(report) is None:
        remedy = "Give an output, or for statistics a --temp-dir, that the workers and the launcher share."
        raise StorageError("the pipeline ended, but its report is not here", remedy, path=report)
    content = json.loads(files.read_bytes(report))
    if "error" in content:
        kinds = {kind.__name__: kind for kind in vars(errors).values() if isinstance(kind, type(ShardmillError))}
        raise kinds.get(content["error"], ShardmillError)(**content["fields"])
    return content["answer"]
