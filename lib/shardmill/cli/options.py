"""Command-line options made from a spec's fields, so that each is defined once."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, get_args, get_origin

import typer

from shardmill.job.spec import ReadSpec

F = TypeVar("F", bound=Callable[..., None])

_NO_FLAGS = ("input", "output", "engine_args", "transform")
_METAVARS = {
    "schema": "FILE",
    "shard_size": "MIN-MAX",
    "temp_dir": "DIR",
    "delimiter": "CHAR",
    "manifest": "FILE",
    "input_manifest": "FILE",
    "partition_by": "COL,...",
    "run_id": "ID",
    "where": "CONDITION",
    "load_files": "COL,...",
    "files_root": "DIR",
    "non_finite": "[NAME=]RULE,...",
    "split": "NAME=SHARE,...",
    "split_by": "COL,...",
    "split_column": "COL",
    "sample": "SHARE",
    "rebalance": "COL",
    "class_shares": "CLASS=SHARE,...",
    "vocabulary": "NAME[=N|FILE],...",
    "hash_buckets": "NAME=N,...",
    "end_of_text": "TOKEN",
}


def option_names(spec: type[ReadSpec]) -> list[str]:
    return [field.alias or name for name, field in spec.model_fields.items()]


def _leaves(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _leaves(get_args(annotation)[0])
    return [leaf for part in get_args(annotation) for leaf in _leaves(part)] or [annotation]


def _option(name: str, field: Any) -> inspect.Parameter:
    """The spec checks every value, so the command line takes each as text."""
    flag, leaves = f"--{name.replace('_', '-')}", _leaves(field.annotation)
    text = field.description + (f" Default: {field.default}." if field.default else "")
    annotation: Any
    if bool in leaves:
        flag += f"/--no-{flag[2:]}" if field.default is None else ""
        annotation = Annotated[bool | None, typer.Option(flag, help=text, show_default=False)]
    else:
        words = "|".join(leaf for leaf in leaves if isinstance(leaf, str))
        metavar = words or _METAVARS.get(name, "N" if int in leaves else "NAME")
        annotation = Annotated[str | None, typer.Option(flag, help=text, metavar=metavar, show_default=False)]
    return inspect.Parameter(f"{name}_", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_options(spec: type[ReadSpec]) -> Callable[[F], F]:
    """Give a command that takes `**options` an option for each of a spec's fields."""

    def decorate(command: F) -> F:
        signature = inspect.signature(command)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        fields = zip(option_names(spec), spec.model_fields.values(), strict=True)
        added = [_option(name, field) for name, field in fields if name not in _NO_FLAGS]
        command.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in own + added}
        return command

    return decorate
