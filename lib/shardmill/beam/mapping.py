"""A stage as a Beam pipeline of its own, for work whose results the launcher itself needs.

Tasks and results pass through files, as a job's graph has a size limit and a pipeline returns nothing.
"""

import pickle
import secrets
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from shardmill.errors import StorageError
from shardmill.job import remote
from shardmill.job.stages import Stage
from shardmill.storage import files


def map_stage(options: PipelineOptions, temp_dir: str, stage: Stage, shared: Any, tasks: list[Any]) -> list[Any]:
    folder = files.join(files.absolute(temp_dir), f"shardmill-{secrets.token_hex(8)}")
    indices = range(len(tasks))
    try:
        given = {"shared": shared, **{f"task-{index}": tasks[index] for index in indices}}
        files.in_parallel(lambda name: _put(folder, name, pickle.dumps(given[name])), given)
        pipeline = beam.Pipeline(options=options)
        spread = pipeline | "List" >> beam.Create([(index, 0) for index in indices]) | "Spread" >> beam.GroupByKey()
        _ = spread | stage.name.capitalize() >> beam.Map(_run_task, stage.name, folder)
        pipeline.run().wait_until_finish()
        if files.size(files.join(folder, "result-0")) is None:
            cause = "the pipeline left no results here"
            raise StorageError(cause, "Run it, not a template, with a --temp-dir that the workers share.", path=folder)
        return remote.unpack_results(files.in_parallel(lambda index: (index, _get(folder, f"result-{index}")), indices))
    finally:
        files.remove_folder(folder)


def _run_task(indexed: tuple[int, Any], stage: str, folder: str) -> None:
    index, _ = indexed
    result = remote.run_task(stage, folder, _get(folder, "shared"), _get(folder, f"task-{index}"))
    _put(folder, f"result-{index}", result)


def _put(folder: str, name: str, content: bytes) -> None:
    files.write_bytes(files.join(folder, name), content, staging=folder)


def _get(folder: str, name: str) -> bytes:
    return files.read_bytes(files.join(folder, name))
