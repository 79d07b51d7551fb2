"""The Beam engine. Planning and commit run inside the pipeline, as a Dataflow launcher does not stay."""

import json
import pickle
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions, StandardOptions

from shardmill import errors
from shardmill.beam.stages import Element, after
from shardmill.dataset.manifest import Manifest
from shardmill.errors import ShardmillError, StorageError, UsageError
from shardmill.job.engine import Answer, Program, Progress
from shardmill.options.commands import EngineOptions, cores
from shardmill.storage import files

_LOCAL_RUNNERS = ("fnapirunner", "directrunner", "direct")


def run(program: Program[Any, Answer], progress: Progress) -> Answer | None:
    options = _options(program.options)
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
def _shared_folder(program: Program[Any, Any], options: PipelineOptions) -> Iterator[str]:
    """Where the workers leave the answer, since a pipeline returns nothing."""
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
