"""Pipeline files: several jobs, run in order."""

import posixpath

from pydantic import Field

from shardmill.errors import UsageError, did_you_mean
from shardmill.job.spec import JobSpec
from shardmill.schema.model import Schema
from shardmill.schema.yaml_file import Document, Model
from shardmill.storage import files


class Pipeline(Model):
    """Jobs that run in order. Relative paths start from the pipeline file's folder."""

    jobs: dict[str, JobSpec] = Field(min_length=1, description="The jobs by name.")


def load_jobs(path: str, chosen: list[str]) -> dict[str, JobSpec]:
    """All the jobs or the chosen ones, with their schemas loaded, so that a mistake stops none midway."""
    path = files.absolute(path)
    document = Document(files.read_bytes(path), path)
    jobs = document.validate(Pipeline).jobs
    for name in chosen:
        if name not in jobs:
            raise UsageError(f"there is no job {name!r}", did_you_mean(name, jobs), path=path)

    def beside(relative: str) -> str:
        is_absolute = "://" in relative or relative.startswith("~") or posixpath.isabs(relative)
        return files.absolute(relative if is_absolute else files.join(files.parent(path), relative))

    def resolved(name: str, spec: JobSpec) -> JobSpec:
        schema = spec.given_schema
        if schema is not None:
            schema = (
                Schema.load(beside(schema))
                if isinstance(schema, str)
                else document.validate(Schema, ("jobs", name, "schema"))
            )
        paths = {"input": tuple(map(beside, spec.input)), "output": beside(spec.output)}
        return spec.model_copy(update={**paths, "given_schema": schema})

    return {name: resolved(name, spec) for name, spec in jobs.items() if name in chosen or not chosen}
