"""Refuses the engine's arguments that Beam would only log and drop."""

import difflib

from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions, StandardOptions, _BeamArgumentParser

from shardmill.errors import UsageError, did_you_mean
from shardmill.options.commands import EngineOptions

# Their job servers declare more options, which are known only once the pipeline runs.
_WITH_JOB_SERVER = ("flink", "spark", "portable")


def refuse_unknown(spec: EngineOptions, *, is_local: bool) -> None:
    parser = _BeamArgumentParser(add_help=False, allow_abbrev=False, conflict_handler="resolve")
    for group in PipelineOptions.__subclasses__():
        group._add_argparse_args(parser)
    known, unknown = parser.parse_known_args(list(spec.engine_args))
    options, ours = PipelineOptions(list(spec.engine_args)), [option.name for option in spec.described()]
    runner = (options.view_as(StandardOptions).runner or "").lower()
    for argument in unknown:
        given = argument.partition("=")[0]  # its value may be a secret
        name = given.lstrip("-").replace("-", "_")
        is_like_ours = given.startswith("-") and difflib.get_close_matches(name, ours, cutoff=0.85)
        if name in ours and given.startswith("-"):
            raise UsageError(f"{given!r} is not an option of Beam's", "Give it among the job's own options.")
        if is_like_ours or not any(kind in runner for kind in _WITH_JOB_SERVER):
            remedy = did_you_mean(name, [*ours, *vars(known)])
            raise UsageError(f"{given!r} is an option of neither Shardmill nor Beam", remedy)
    if not is_local or options.view_as(DirectOptions).direct_num_workers != 1:
        spec.refuse("workers", "Beam's own arguments decide how many workers there are")
