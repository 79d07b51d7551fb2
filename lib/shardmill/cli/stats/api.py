"""`shardmill.stats`, which the command shares."""

from collections.abc import Sequence
from typing import Any

from shardmill.cli.stats import page
from shardmill.dataset.places import Place
from shardmill.errors import UsageError
from shardmill.job.api import Path
from shardmill.job.engines import run_stats
from shardmill.job.progress import Progress
from shardmill.job.stats.spec import StatsSpec
from shardmill.storage import files
from shardmill.storage.listing import is_hidden


def stats(path: Path | Sequence[Path], **options: Any) -> dict[str, Any]:
    """Summarise any input that `convert` takes. It returns what `--json` prints, and `html=` writes the page."""
    return run(StatsSpec.of(input=path, **options), Progress())


def run(spec: StatsSpec, progress: Progress) -> dict[str, Any]:
    target = spec.html and files.absolute(spec.html)
    if target:
        _refuse_among_data(target, spec.input)
    report = run_stats(spec, progress)
    if target:
        files.write_bytes(target, page.html(report).encode(), staging=files.parent(target))
    return report


def _refuse_among_data(target: str, inputs: Sequence[str]) -> None:
    folders = [folder for folder in map(files.absolute, inputs) if target.startswith(f"{folder}/")]
    if files.size(Place(files.parent(target)).manifest) is not None:
        folders.append(files.parent(target))
    if any(not is_hidden(files.relative(target, folder)) for folder in folders):
        cause = "the page would lie among the data, where readers would take it for more"
        raise UsageError(cause, "Write it elsewhere, or start its name with _.", path=target)
