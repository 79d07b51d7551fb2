"""Whole commands beside DuckDB, each as a process of its own. DuckDB writes Parquet, or starts from it."""

import gzip
import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import shardmill
from measuring import Settings, at_most, heading, in_turns, peak, row

_DUCKDB = (
    "import duckdb, sys; duckdb.connect(config={'autoinstall_known_extensions': False})"
    ".execute(sys.argv[1], {'source': sys.argv[2], 'output': sys.argv[3]})"
)
_TOP_THOUSAND = """
with words as (select u, row_number() over (order by count(*) desc, u) as id from read_parquet($source)
               group by u order by id limit 1000)
select coalesce(id, 0) as u from read_parquet($source) left join words using (u)
"""

Maker = Callable[[Settings, Path, np.random.Generator], object]


def _clicks_csv(settings: Settings, path: Path, _: np.random.Generator) -> None:
    path.symlink_to(settings.file("clicks.csv", 1.5))


def _clicks_parquet(settings: Settings, path: Path, _: np.random.Generator) -> None:
    path.symlink_to(settings.file("clicks.parquet", 1.5))


def _clicks_gzip(settings: Settings, path: Path, _: np.random.Generator) -> None:
    with settings.file("clicks.csv", 1.5).open("rb") as source, gzip.open(path, "wb", 1) as sink:
        shutil.copyfileobj(source, sink)


def _nested(settings: Settings, path: Path, random: np.random.Generator) -> None:
    words = [f"w{each:x}" for each in random.integers(0, 2**20, 20_000)]
    with path.open("w") as lines:
        for index, picks in enumerate(random.integers(0, len(words), (int(1_500_000 * settings.scale), 15)).tolist()):
            user = {"id": picks[0], "name": words[picks[1]], "score": picks[2] / 8}
            items = [{"sku": words[each], "count": each % 9} for each in picks[: picks[3] % 4]]
            text = " ".join(words[each] for each in picks[3:])
            print(json.dumps({"id": index, "user": user, "items": items, "text": text}), file=lines)


def _tiny(settings: Settings, path: Path, random: np.random.Generator) -> None:
    path.mkdir()
    for index, numbers in enumerate(random.integers(0, 10**6, (int(10_000 * settings.scale), 5)).tolist()):
        (path / f"{index}.csv").write_text("id,name,score\n" + "".join(f"{n},w{n:x},{n / 8}\n" for n in numbers))


def _sparse(settings: Settings, path: Path, random: np.random.Generator) -> None:
    with path.open("w") as lines:
        for keys in random.integers(0, 3000, (int(200_000 * settings.scale), 10)).tolist():
            print(json.dumps({f"k{key}": key % 97 for key in keys}), file=lines)


def _users(settings: Settings, path: Path, random: np.random.Generator) -> None:
    numbers = pa.array(random.integers(0, int(6e6 * settings.scale), int(9e6 * settings.scale)))
    pq.write_table(pa.table({"u": pc.binary_join_element_wise("user", numbers.cast(pa.string()), "-")}), path)


class Case(NamedTuple):
    name: str  # of the input
    make: Maker
    query: str
    target: float
    back: str | None = None  # the format that the input's shards are converted to
    flags: tuple[str, ...] = ()


_CSV, _JSON, _PARQUET = (f"from read_{each}($source)" for each in ("csv", "json", "parquet"))
CASES = {
    "CSV in": Case("csv-in.csv", _clicks_csv, _CSV, 0.5),
    "One .csv.gz in": Case("gzip-in.csv.gz", _clicks_gzip, _CSV, 0.7),
    "Nested JSON Lines in": Case("nested.jsonl", _nested, _JSON, 1),
    "CSV out": Case("csv-out.parquet", _clicks_parquet, _PARQUET, 1, "csv"),
    "JSON Lines out": Case("json-out.parquet", _clicks_parquet, _PARQUET, 1, "json"),
    "10,000 tiny CSV files": Case("tiny", _tiny, "from read_csv($source || '/*.csv')", 1),
    "JSON with 3,000 keys": Case("sparse.jsonl", _sparse, _JSON, 3),
    "`--vocabulary u=1000`": Case("users.parquet", _users, _TOP_THOUSAND, 2, flags=("--vocabulary=u=1000",)),
}


def made(settings: Settings, case: Case) -> Path:
    path = settings.folder / f"{settings.scale:g}-{settings.seed}-{case.name}"
    if not path.exists():
        case.make(settings, unfinished := path.with_suffix(".unfinished"), np.random.default_rng(settings.seed))
        unfinished.rename(path)
    return path


def _command(*words: object) -> None:
    subprocess.run(list(map(str, words)), check=True, capture_output=True)


def run(settings: Settings) -> None:
    heading(f"Whole commands, scale {settings.scale:g}, seconds", "job", "Shardmill", "DuckDB", "ratio", "peak MB")
    _command("shardmill", "compile")
    for label, case in CASES.items():
        if not settings.chosen([case.name]):
            continue
        source = ours = made(settings, case)
        if case.back:
            shardmill.convert(source, ours := settings.folder / "shards", mode="overwrite")
        out = settings.output({None: "out", "csv": "out.csv", "json": "out.jsonl"}[case.back])
        command = "shardmill", "convert", ours, out, *case.flags
        statement = f"copy ({case.query}) to $output (format {case.back or 'parquet'})"
        theirs = partial(_command, sys.executable, "-c", _DUCKDB, statement, source, out)
        job, peer = in_turns(partial(_command, *command), theirs, before=settings.clear)
        settings.clear()
        row(label, job, peer, at_most(job / peer, case.target), peak(*command)[1])
    shutil.rmtree(settings.folder / "shards", ignore_errors=True)


def _spoilt(source: Path, path: Path, spoil: Callable[[list[str], int], object]) -> None:
    """A copy in which one row in ten is bad."""
    with source.open() as lines, path.open("w") as copy:
        for index, line in enumerate(lines):
            if index % 10 == 9:
                spoil(cells := line.rstrip("\n").split(","), index)
                line = ",".join(cells) + "\n"
            copy.write(line)


_FAULTS: dict[str, Callable[[list[str], int], object]] = {
    "a word in one column of numbers": lambda cells, index: cells.__setitem__(0, f"bad{index}"),
    "a word in any of 13 columns": lambda cells, index: cells.__setitem__(1 + index // 10 % 13, f"bad{index}"),
    "a cell too many": lambda cells, _: cells.append("1"),
}


def bad_rows(settings: Settings) -> None:
    heading(
        f"One row in ten is bad, `clicks` as CSV, scale {settings.scale:g}, seconds", "fault", "job", "clean", "ratio"
    )
    clean, spoilt, schema = settings.file("clicks.csv"), settings.folder / "bad.csv", settings.folder / "clicks.yaml"
    schema.write_bytes(subprocess.check_output(["shardmill", "schema", "infer", clean]))
    flags = f"--schema={schema}", "--on-bad-rows=quarantine", f"--max-bad-rows={10**9}"
    for fault, spoil in _FAULTS.items():
        _spoilt(clean, spoilt, spoil)
        jobs = (partial(_command, "shardmill", "convert", each, settings.output(), *flags) for each in (spoilt, clean))
        job, plain = in_turns(*jobs, before=settings.clear)
        row(fault, job, plain, at_most(job / plain, 3))
    spoilt.unlink()
