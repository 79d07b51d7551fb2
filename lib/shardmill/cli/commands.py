"""The commands. Each imports its work when it runs, so that `--help` is quick."""

import json
import sys
import time
from contextlib import ExitStack
from enum import StrEnum
from typing import Annotated, Any, NamedTuple, TypeVar

import typer

from shardmill.cli import pipes, rendering
from shardmill.cli.options import Grouped, with_options
from shardmill.errors import UsageError
from shardmill.job.spec import CompactSpec, JobSpec, ReadSpec, StatsSpec
from shardmill.options.base import Options
from shardmill.options.commands import cores
from shardmill.summaries.wording import printable

Spec = TypeVar("Spec", bound=Options)

_SETTINGS: dict[str, Any] = {
    "no_args_is_help": True,
    "add_completion": False,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,
    "context_settings": {"help_option_names": ["-h", "--help"], "max_content_width": 110},
}
app = typer.Typer(help="Tables and text to right-sized TFRecord shards, and back, without loss.", **_SETTINGS)
schema_app = typer.Typer(help="Infer and export schemas.", **_SETTINGS)
app.add_typer(schema_app, name="schema")

Inputs = Annotated[list[str], typer.Argument(metavar="INPUT...", help="Files, folders or globs. - is standard input.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

# A \b keeps the lines after it as they are.
_EXAMPLES = """\b
Examples:
  shardmill convert 'logs/*.csv' shards/
  shardmill convert table.parquet data/ --split train=0.9,test=0.1 --shuffle
  shardmill convert shards/ table.parquet
  shardmill convert shards/ - --to jsonl --where 'price > 100' | head"""


class Overrides(NamedTuple):
    """The engine that a launcher chose, and the engine's arguments after `--`."""

    engine: str | None
    engine_args: list[str]

    def applied(self, spec: type[Spec], options: dict[str, Any]) -> Spec:
        engine = options.pop("engine_", None) or options.pop("engine", None) or self.engine
        engine_args = [*options.pop("engine_args", ()), *self.engine_args]
        return spec.of(**options, engine=engine, engine_args=engine_args)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"shardmill {version('shardmill')}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show an error's traceback.")] = False,
) -> None:
    """Both are dealt with before any command runs."""


def run_and_report(spec: JobSpec | CompactSpec, *, as_json: bool, name: str | None = None) -> None:
    from shardmill.codec.compiling import writing_compiled_ahead
    from shardmill.dataset.places import Place
    from shardmill.job.engine import run_compaction, run_job
    from shardmill.storage import files

    start = time.perf_counter()
    has_spare_core = spec.engine == "local" and (spec.workers or cores()) > 1
    with rendering.shown_progress() as progress, ExitStack() as stack:
        if has_spare_core and isinstance(spec, JobSpec) and spec.output_format.has_blocks:
            stack.enter_context(writing_compiled_ahead(of_records=spec.output_format.has_records))
        outcome = run_job(spec, progress) if isinstance(spec, JobSpec) else run_compaction(spec, progress)
    if outcome is None:
        rendering.say("The job is staged as a template.")
        return
    place = Place(files.absolute(spec.output if isinstance(spec, JobSpec) else spec.dataset))
    if isinstance(spec, JobSpec) and (spec.is_single_file or files.is_special(place.path)):
        place = Place(place.path, is_file=True)
    summary = rendering.summarise(outcome, place, time.perf_counter() - start)
    print(json.dumps(summary | ({"job": name} if name else {})) if as_json else rendering.job_text(summary))


@app.command(cls=Grouped, epilog=_EXAMPLES)
@with_options(JobSpec)
def convert(
    context: typer.Context,
    paths: Annotated[
        list[str], typer.Argument(metavar="INPUT... OUTPUT", help="Files, folders or globs, then the output.")
    ],
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Convert tables and text to TFRecord shards, back, or to another format.

    OUTPUT is a folder, or one file if its name ends as a format's does. - is standard input, with --from, or
    standard output, with --to. Arguments after -- go to the engine.
    """
    if len(paths) < 2:
        raise UsageError("convert takes an input and an output", "Run: shardmill convert INPUT... OUTPUT")
    with pipes.readable(paths[:-1], options, context.obj.engine) as inputs:

        def spec_for(output: str) -> JobSpec:
            spec: JobSpec = context.obj.applied(JobSpec, {**options, "input": inputs, "output": output})
            return spec

        if paths[-1] == pipes.PIPE:
            pipes.convert(spec_for, options, as_json=as_json)
        else:
            run_and_report(spec_for(paths[-1]), as_json=as_json)


@app.command(cls=Grouped)
@with_options(CompactSpec)
def compact(
    context: typer.Context,
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="The dataset's folder.")],
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Bring a dataset's shards back into their size range, in place. Arguments after -- go to the engine."""
    run_and_report(context.obj.applied(CompactSpec, {**options, "dataset": dataset}), as_json=as_json)


@app.command()
def run(
    context: typer.Context,
    pipeline: Annotated[str, typer.Argument(metavar="PIPELINE.yaml")],
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set a variable. Repeatable.")
    ] = None,
    job: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Run only this job. Repeatable.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run a pipeline file's jobs, in order."""
    from shardmill.job.pipeline import load_jobs

    if wrong := [setting for setting in settings or () if "=" not in setting]:
        raise UsageError(f"--set: {wrong[0]!r} has no value", "Write KEY=VALUE.")
    jobs = load_jobs(pipeline, job or [], dict(setting.split("=", 1) for setting in settings or ()))
    specs = {name: context.obj.applied(JobSpec, spec.given()) for name, spec in jobs.items()}
    for name, spec in specs.items():
        if not as_json:
            print(f"[{printable(name)}]", flush=True)
        run_and_report(spec, as_json=as_json, name=name)


@schema_app.command(cls=Grouped)
@with_options(ReadSpec)
def infer(inputs: Inputs, **options: Any) -> None:
    """Print the schema that holds the whole input, as YAML."""
    from shardmill.job.local import settle
    from shardmill.job.source import open_source
    from shardmill.summaries.lengths import fixed_lengths

    with pipes.readable(inputs, options) as paths, rendering.shown_progress() as progress:
        spec = ReadSpec.of(input=paths, **options)
        if spec.limit is None:
            spec.refuse("where", "the types fit the rows that it leaves out too", "Add --limit, or leave it out.")
        source = open_source(spec)
        schema = settle(source, progress)
        source.notes += fixed_lengths(source, progress) if source.spec.given_schema is None else []
    for note in source.notes:
        rendering.say(printable(note))
    sys.stdout.write(schema.to_yaml())


class Language(StrEnum):
    TF = "tf"
    TFMD = "tfmd"
    SPARK = "spark"


@schema_app.command()
def export(
    schema: Annotated[str, typer.Argument(metavar="SCHEMA", help="A schema file, or a dataset.")],
    target: Annotated[
        Language,
        typer.Option("--as", help="Python for a trainer, a TFMD schema.pbtxt, or a Spark StructType as JSON."),
    ],
) -> None:
    """Print a schema in another tool's language."""
    from shardmill.schema import exports
    from shardmill.summaries.inspection import schema_at

    if target is Language.TFMD:
        from shardmill.schema.tfmd import to_pbtxt as spell  # here, because it needs an extra
    else:
        spell = exports.to_python if target is Language.TF else exports.to_spark_json
    sys.stdout.write(spell(schema_at(schema)))


@app.command(cls=Grouped)
@with_options(ReadSpec)
def inspect(
    inputs: Inputs,
    head: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="How many records to show. Default: --limit, or else 5.")
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Show a dataset's schema, its splits, its shards and its first records."""
    from shardmill.cli import inspection
    from shardmill.summaries.inspection import inspect

    with pipes.readable(inputs, options) as paths:
        found = inspect(ReadSpec.of(input=paths, **options), head)
    (inspection.print_json if as_json else inspection.print_tables)(found)


@app.command(cls=Grouped)
@with_options(StatsSpec)
def stats(context: typer.Context, inputs: Inputs, as_json: AsJson = False, **options: Any) -> None:
    """Summarise each feature in each split: presence, lengths, range, quantiles, commonest values and bytes.

    Arguments after -- go to the engine.
    """
    from shardmill.summaries.statistics import statistics

    with pipes.readable(inputs, options, context.obj.engine) as paths, rendering.shown_progress() as progress:
        spec = context.obj.applied(StatsSpec, {**options, "input": paths})
        report = statistics(spec, progress)
    print(json.dumps(report, allow_nan=False) if as_json else rendering.statistics_text(report))
    if spec.html:
        rendering.say(f"Wrote {printable(spec.html)}")


@app.command()
def verify(
    inputs: Inputs,
    input_manifest: Annotated[str | None, typer.Option(metavar="FILE", help="Where it is kept elsewhere.")] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many cores to use. Default: all.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check every checksum, and every shard against its manifest."""
    from shardmill.summaries.inspection import verify

    with rendering.shown_progress() as progress:
        verdict = verify(inputs, input_manifest, workers, progress)
    if as_json:
        print(json.dumps(verdict._asdict() | {"faults": [each.describe() for each in verdict.faults]}))
    else:
        for fault in verdict.faults:
            rendering.say(f"error: {printable(fault.describe())}")
        print(rendering.verdict_text(verdict))
    raise typer.Exit(1 if verdict.faults else 0)


@app.command("compile")
def compile_(
    workers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many cores to use. Default: all.")
    ] = None,
) -> None:
    """Compile every kernel now, so that no later command has to."""
    from shardmill.codec.compiling import compile_kernels
    from shardmill.options.commands import cores

    count, folder = compile_kernels(workers or cores())
    print(f"{count} kernels are compiled in {printable(folder)}.")
