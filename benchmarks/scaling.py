"""How time and memory grow: from a cold start, with the input, with workers, and on awkward shapes."""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

import workloads
from job_speed import convert, write_plainly
from measuring import Settings, at_least, at_most, heading, in_turns, peak, row


def startup(settings: Settings) -> None:
    heading("Start-up, seconds", "command", "time", "over `import pyarrow.csv, numba`")
    source = settings.file("clicks.csv", 100 / 800_000 / settings.scale)
    job = "shardmill", "convert", source, settings.output(), "--mode=overwrite"
    commands = (sys.executable, "-c", "import pyarrow.csv, numba"), ("shardmill", "--help"), job
    floor, usage, small = map(min, zip(*([peak(*each)[0] for each in commands] for _ in range(7)), strict=True))
    row("`--help`", usage, at_most(usage / floor, 1))
    row("a CSV of 100 rows", small, at_most(small / floor, 2.5))
    with tempfile.TemporaryDirectory() as cache:
        row("the same, the very first time", at_most(peak(*job, NUMBA_CACHE_DIR=cache)[0], 15), "")


def _noting_cpu(work: Callable[[], object], noted: list[float]) -> None:
    start = os.times().user
    work()
    noted.append(os.times().user - start)


def growth(settings: Settings) -> None:
    columns = (
        "seconds",
        "ratio",
        "ratio of user CPU",
        "ratio of plain writes",
        "peak MB",
        "ratio",
        "peak MB, back",
        "two workers over one",
    )
    heading(f"One worker, from scale {settings.scale:g} to {10 * settings.scale:g}", "input", *columns)
    out, back = settings.output(), settings.output("back")
    for name in settings.chosen(["clicks.parquet", "clicks.csv", "embeddings.parquet", "text.txt"]):
        results = []
        for times in (0.01, 1, 10):  # the first fills the kernel cache
            settings.clear()
            _, memory = peak("shardmill", "convert", source := settings.file(name, times), out, "--workers=1")
            _, returning = peak("shardmill", "convert", out, back, "--to=parquet", "--workers=1")
            size, cpu = sum(path.stat().st_size for path in out.glob("part-*")), []
            alone = partial(_noting_cpu, partial(convert, source, out, workers=1), cpu)
            works = alone, partial(convert, source, out, workers=2), partial(write_plainly, out, size)
            results.append((*in_turns(*works, rounds=2, before=settings.clear), min(cpu), memory, returning))
        short, _, short_write, little_cpu, little, little_back = results[1]
        long, shared, long_write, much_cpu, much, much_back = results[2]
        row(
            name,
            f"{short:.1f} to {long:.1f}",
            at_most(long / short, 11),
            much_cpu / little_cpu,
            long_write / short_write,
            f"{little} to {much}",
            at_most(much / little, 1.25),
            f"{little_back} to {much_back}",
            at_least(long / shared, 1.7),
        )


def _tiny_files(path: Path, share: float) -> dict[str, Any]:
    path.mkdir()
    for index in range(int(20_000 * share)):
        (path / f"{index}.csv").write_text("id,name,score\n" + f"{index},a,0.5\n" * 10)
    return {}


def _one_row_group(path: Path, share: float) -> dict[str, Any]:
    table = workloads.table("embeddings", 5 * share, 0)
    pq.write_table(table, path, len(table), compression="none", use_dictionary=False)
    return {}


def _many_columns(path: Path, share: float) -> dict[str, Any]:
    values = np.random.default_rng(0).standard_normal((int(10_000 * share), 2000), np.float32)
    pq.write_table(pa.table({f"c{index}": column for index, column in enumerate(values)}), path)
    return {}


def _many_partitions(path: Path, share: float) -> dict[str, Any]:
    table = workloads.table("clicks", share, 0)
    pq.write_table(table.append_column("key", [np.arange(len(table)) % int(2000 * share)]), path)
    return {"partition_by": "key"}


def _one_gzip(path: Path, share: float) -> dict[str, Any]:
    path.mkdir()
    with pa.CompressedOutputStream(path / "all.csv.gz", "gzip") as stream:
        csv.write_csv(workloads.table("clicks", share / 2, 0), stream)
    return {}


_SHAPES: dict[str, Callable[[Path, float], dict[str, Any]]] = {
    "20,000 tiny CSV files": _tiny_files,
    "one Parquet row group of 2 GB": _one_row_group,
    "10,000 columns": _many_columns,
    "2,000 partitions": _many_partitions,
    "one gzip CSV": _one_gzip,
}


def shapes(settings: Settings) -> None:
    heading("Awkward shapes, seconds", "input", "a quarter of it", "all of it", "ratio; linear is 4", "peak MB")
    for name, make in _SHAPES.items():
        times = []
        for share in (0.25, 1):
            with tempfile.TemporaryDirectory(dir=settings.folder) as folder:
                options = make(source := Path(folder, "in"), share * settings.scale)
                times += in_turns(
                    partial(convert, source, settings.output(), **options), rounds=2, before=settings.clear
                )
                flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
                _, memory = peak("shardmill", "convert", source, settings.output("measured"), "--workers=1", *flags)
        row(name, *times, at_most(times[1] / times[0], 5), at_most(memory, 1000))
