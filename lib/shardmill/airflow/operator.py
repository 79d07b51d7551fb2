"""The operator. The job runs in a process of its own, so Airflow loads neither pyarrow nor an engine."""

import inspect
import keyword
import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

from shardmill.airflow.command import Command
from shardmill.errors import ShardmillError, UsageError, needs_extra
from shardmill.job.spec import JobSpec

with needs_extra("airflow"):
    from airflow.sdk import Asset, AssetAlias, BaseOperator, Context
    from airflow.sdk.exceptions import AirflowException, AirflowFailException

F = TypeVar("F", bound=Callable[..., None])

_FIELDS = {field.alias or name: field for name, field in JobSpec.model_fields.items()}
_OPTIONS = [
    inspect.Parameter(
        f"{name}_" if keyword.iskeyword(name) else name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if field.is_required() else None,
    )
    for name, field in _FIELDS.items()
]


def _with_job_options(init: F) -> F:
    """Airflow reads the signature to apply `default_args`, and to check `partial` and `expand`."""
    signature = inspect.signature(init)
    *own, rest = signature.parameters.values()
    init.__signature__ = signature.replace(parameters=[*own, *_OPTIONS, rest])  # type: ignore[attr-defined]
    return init


class ConvertOperator(BaseOperator):  # type: ignore[misc]
    """Runs `shardmill convert`, and returns its summary.

    Takes `input`, `output` and every option of `shardmill.convert`, all templated.

    :param python: The interpreter that runs the job. Default: Airflow's own.
    :param env: Environment variables for the job, on top of the task's.
    """

    # One field holds all the options, as `output` is already an operator's name for its XCom.
    template_fields = ("options", "python", "env")
    template_fields_renderers: ClassVar[dict[str, str]] = {"options": "json", "env": "json"}

    @_with_job_options
    def __init__(self, *, python: str | None = None, env: Mapping[str, str] | None = None, **kwargs: Any) -> None:
        options = {option.name: kwargs.pop(option.name) for option in _OPTIONS if option.name in kwargs}
        super().__init__(**kwargs)
        self.options = options
        self.python = python
        self.env = dict(env or {})
        self._command: Command | None = None
        # An alias, as a templated output is known only in a run, and a dry run must announce nothing.
        self.outlets: list[Any] = self.outlets or [AssetAlias(f"{self.dag_id}.{self.task_id}")]

    def execute(self, context: Context) -> dict[str, Any]:
        options = dict(self.options)
        if options.get("mode") == "append" and options.get("run_id") is None:
            options["run_id"] = _stable_run_id(context)
        try:
            spec = JobSpec.of(**options)
            self._command = Command(spec, self.python or sys.executable, self.env)
            summary = self._command.run(lambda line: self.log.info("%s", line))
        except UsageError as error:  # no retry would mend it
            raise AirflowFailException(str(error)) from None
        except ShardmillError as error:
            raise AirflowException(str(error)) from None
        self.log.info("Summary: %s", summary)
        if summary and not spec.given().get("dry_run"):
            self._announce(context, summary)
        return summary

    def on_kill(self) -> None:
        if self._command is not None:
            self._command.stop()

    def _announce(self, context: Context, summary: dict[str, Any]) -> None:
        for outlet in self.outlets:
            if isinstance(outlet, AssetAlias):
                context["outlet_events"][outlet].add(Asset(summary["output"]), extra=summary)
            elif isinstance(outlet, Asset):
                context["outlet_events"][outlet].extra = summary


def _stable_run_id(context: Context) -> str:
    """The same in every retry of a task, and in every run for one date: a backfill's run has an id of its own."""
    task, date = context["ti"], context.get("logical_date")
    return f"{task.dag_id}/{task.task_id}/{task.map_index}/{date.isoformat() if date else task.run_id}"
