"""All of a job that an adapter may import, and the choice of the engine that runs a program."""

from importlib import import_module
from typing import Any

from shardmill.errors import needs_extra
from shardmill.job import ENGINES, Progress, local, remote, streams
from shardmill.job.converting import Writing
from shardmill.job.driver import Answer, Program, after_write, begin, conversion, drive, end, settle
from shardmill.job.plan import Destination, Job, Outcome, Run, tidied
from shardmill.job.resume import Receipt
from shardmill.job.source import ReadTask, Source, Tables, joined, open_source, read_tasks, resolved, weight_of
from shardmill.job.spec import JobSpec, ReadSpec
from shardmill.job.stages import Runner, Stage, Work
from shardmill.job.stages.commit import commit

__all__ = ["Answer", "Program", "Progress", "Runner", "Stage", "Work", "begin", "drive", "end", "local", "remote"]
# For an engine that already holds the rows to write:
__all__ += ["Destination", "Job", "JobSpec", "after_write", "commit", "streams", "tidied"]
__all__ += ["Receipt", "Run", "Writing"]
# For one that takes the rows that are read:
__all__ += ["ReadSpec", "ReadTask", "Source", "Tables", "joined", "open_source", "read_tasks", "resolved", "settle"]
__all__ += ["weight_of"]


def run_program(program: Program[Any, Answer], progress: Progress) -> Answer | None:
    """The answer is None where the engine has only saved the program, as a Dataflow template."""
    with needs_extra(program.options.engine):
        engine = import_module(ENGINES[program.options.engine])
    answer: Answer | None = engine.run(program, progress)
    return answer


def run_job(spec: JobSpec, progress: Progress) -> Outcome | None:
    with tidied(Run.of(spec)) as run:
        return run_program(conversion(run), progress)
