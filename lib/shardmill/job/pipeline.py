"""Pipeline files: several jobs, run in order."""

import posixpath
import re
from collections.abc import Mapping
from typing import Any

from pydantic import Field, ValidationError

from shardmill.errors import SchemaError, UsageError, did_you_mean
from shardmill.job.source import stored_schema
from shardmill.job.spec import JobSpec
from shardmill.schema.model import Schema
from shardmill.schema.yaml_file import Document, Location, Model
from shardmill.storage import files, uris

_VARIABLE = re.compile(r"\$\$|\$\{([^}]*)\}")


class Pipeline(Model):
    """Jobs that run in order. Relative paths start from the pipeline file's folder."""

    variables: dict[str, str | None] = Field(
        default={}, description="Values for ${name}, which --set overrides. A null one must be set."
    )
    defaults: dict[str, Any] = Field(default={}, description="Options for every job that does not give its own.")
    jobs: dict[str, dict[str, Any]] = Field(min_length=1, description="Each job's options, by its name.")


def load_jobs(path: str, chosen: list[str], settings: Mapping[str, str]) -> dict[str, JobSpec]:
    """All the jobs or the chosen ones. Every job and schema is checked, so that no mistake stops one midway."""
    path = files.absolute(path)
    document = Document(files.read_bytes(path), path)
    pipeline = document.validate(Pipeline)
    for given, known, kind in ((chosen, pipeline.jobs, "job"), (settings, pipeline.variables, "variable")):
        for name in given:
            if name not in known:
                raise UsageError(f"there is no {kind} {name!r}", did_you_mean(name, known), path=path)
    values = {**pipeline.variables, **settings}
    defaults = _filled_in(pipeline.defaults, ("defaults",), values, document)
    specs: dict[str, JobSpec] = {}
    for name, options in pipeline.jobs.items():
        own = _filled_in(options, ("jobs", name), values, document)
        fitting = _fitting(defaults, own)
        document.inherit(("jobs", name), own, ("defaults",), fitting)
        specs[name] = _resolved(document, name, {spec.output for spec in specs.values()}).with_defaulted(
            list(map(_name, fitting))
        )
    _check_order(specs, document)
    return {name: spec for name, spec in specs.items() if name in chosen or not chosen}


def _name(key: str) -> str:
    return key.replace("-", "_").removesuffix("_")


def _fitting(defaults: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """The defaults that a job takes: not those that it gives itself, nor those that do not apply to it."""
    left_out = set(map(_name, own))
    while True:
        fitting = {key: value for key, value in defaults.items() if _name(key) not in left_out}
        names = set(map(_name, fitting))
        try:
            JobSpec.model_validate(fitting | own)
            return fitting
        except ValidationError as error:
            unfit = names.intersection(error.errors()[0].get("ctx", {}).get("unfit", ()))
        if len(unfit) != 1:  # a true mistake, which is reported with its line
            return fitting
        left_out |= unfit


def _filled_in(value: Any, location: Location, variables: Mapping[str, str | None], document: Document) -> Any:
    """Replace the variables in a parsed value, so that their values can never become YAML."""

    def replace(match: re.Match[str]) -> str:
        if match[1] is None:
            return "$"
        if (found := variables.get(match[1])) is not None:
            return found
        remedy = f"Pass --set {match[1]}=VALUE."
        if match[1] not in variables:
            remedy = f"Declare it under `variables`. {did_you_mean(match[1], variables)}"
        place = f"line {document.line(location)}"
        raise SchemaError(f"the variable {match[1]!r} has no value", remedy, path=document.path, place=place)

    if isinstance(value, dict):
        return {key: _filled_in(item, (*location, key), variables, document) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled_in(item, location, variables, document) for item in value]
    return _VARIABLE.sub(replace, value) if isinstance(value, str) else value


def _resolved(document: Document, name: str, outputs: set[str]) -> JobSpec:
    """`outputs` are those of the earlier jobs, which are not there to be checked yet."""

    def beside(relative: str) -> str:
        is_absolute = relative.startswith(("~", "file:/")) or posixpath.isabs(relative) or uris.parse(relative)
        return files.absolute(relative if is_absolute else files.join(files.parent(document.path), relative))

    spec = document.validate(JobSpec, ("jobs", name))
    schema = spec.given_schema
    if isinstance(schema, str):
        schema = path if (path := beside(schema)) in outputs else stored_schema(path)
    elif schema is not None:
        schema = document.validate(Schema, ("jobs", name, "schema"))
    return spec.with_paths(beside).with_values(given_schema=schema)


def _check_order(specs: dict[str, JobSpec], document: Document) -> None:
    """Refuse a job that runs before the one that feeds it, as it would read stale data."""
    names = list(specs)
    for index, name in enumerate(names):
        for later in names[index + 1 :]:
            if (
                specs[later].output in (*specs[name].input, specs[name].like)
                and specs[later].output != specs[name].output
            ):
                raise SchemaError(
                    f"job {name!r} reads what {later!r} writes, but runs before it",
                    f"Move {later!r} up.",
                    path=document.path,
                    place=f"line {document.line(('jobs', name))}",
                )
