"""The loaders beside their peers, how soon they start, and how well they mix compressed shards."""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import shardmill
import workloads
from loader_peers import BATCH, CORES, LOADERS
from measuring import Settings, at_least, at_most, heading, row, seconds

_TARGETS = {"clicks": 4, "embeddings": 4, "tokens": 3, "windows": 2, "blobs": 2}
_SCALE, _WINDOW, _WINDOWS = 0.25, 2048, 80_000
_LARGE_BYTES = 10e9
_TURNS = 2


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a process of its own, so that no framework meets another's threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _table(name: str, scale: float, seed: int) -> pa.Table:
    """A workload as a trainer takes it: ids for words, fixed shapes, and no nulls, on which most peers fail."""
    if name == "windows":
        tokens = np.random.default_rng(seed).zipf(1.1, int(_WINDOWS * scale) * _WINDOW) % 50_000
        return pa.table({"tokens": pa.FixedSizeListArray.from_arrays(tokens.astype(np.int32), _WINDOW)})
    table = workloads.table(name, scale * (4 if name == "blobs" else 1), seed)  # or an epoch would be four batches
    if name == "embeddings":
        return table.set_column(1, "vector", table["vector"].cast(pa.list_(pa.float32(), 256)))
    if name != "clicks":
        return table
    ids = [pc.index_in(each, each.unique()) if each.type == pa.string() else each for each in table.columns]
    return pa.table([each.cast(pa.int64()).fill_null(0) for each in ids], table.schema.names)


def _drain(epoch: Callable[[], Any], rows: int) -> None:
    if (count := sum(1 for _ in epoch())) < rows // BATCH:
        raise RuntimeError(f"{count} batches cannot hold {rows} rows")


def _fastest(name: str, folder: Path, schema: pa.Schema, rows: int) -> tuple[float, str]:
    """The best of two epochs in each way."""
    multiprocessing.set_start_method("fork", force=True)  # so that no peer's workers import anything anew
    return min((seconds(partial(_drain, epoch, rows), 2), way) for way, epoch in LOADERS[name].ways(folder, schema))


def run(settings: Settings) -> None:
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1", LITDATA_DISABLE_VERSION_CHECK="1")
    scale = settings.scale * _SCALE
    title = f"Shuffled batches of {BATCH} on {CORES} cores, scale {scale:g}, thousands of rows a second"
    heading(title, "input", *LOADERS, "over the best peer")
    for name in settings.chosen(_TARGETS):
        table, source = _table(name, scale, settings.seed), settings.output("source.parquet")
        settings.clear()
        pq.write_table(table, source, len(table) // 8)
        folders = {each.write: settings.output(each.write.__name__) for each in LOADERS.values()}
        for write, folder in folders.items():
            _apart(write, source, folder)
        os.sync()
        trials = [(own, folders[each.write], table.schema, len(table)) for own, each in LOADERS.items()]
        turns = [[_apart(_fastest, *each) for each in trials] for _ in range(_TURNS)]
        found = list(map(min, zip(*turns, strict=True)))
        cells = [f"{len(table) / taken / 1000:,.1f} ({way})" for taken, way in found]
        row(name, *cells, at_least(min(found[1:])[0] / found[0][0], _TARGETS[name]))


def _private_mb() -> float:
    """What this process holds beyond the page cache."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return sum(int(fields[name].split()[0]) for name in ("RssAnon", "RssShmem", "VmPTE")) / 1000


def _first_batch_and_memory(folder: Path) -> tuple[float, float, float]:
    start = time.perf_counter()
    batches = iter(shardmill.numpy.load(folder, batch_size=BATCH, shuffle=True))
    next(batches)
    first, most, count = time.perf_counter() - start, _private_mb(), 1
    for count, _ in enumerate(batches, 2):
        most = max(most, _private_mb()) if count % 50 == 0 else most
    return first, most, count * BATCH / (time.perf_counter() - start) / 1000


def start(settings: Settings) -> None:
    size = _LARGE_BYTES * settings.scale
    columns = "seconds to the first batch", "peak MB beyond the page cache", "thousands of rows a second"
    heading(f"One shuffled epoch of {size / 1e9:g} GB of records, from the page cache", "input", "stored", *columns)
    for name in settings.chosen(("clicks", "windows")):
        table = _table(name, _SCALE, settings.seed)
        settings.clear()
        times = round(size / sum(each.bytes for each in shardmill.write(table, settings.output()).shards))
        for compression in ("none", "gzip"):
            settings.clear()
            batches = pa.RecordBatchReader.from_batches(table.schema, table.to_batches() * times)
            shardmill.write(batches, settings.output(), compression=compression)
            os.sync()
            for shard in settings.output().glob("part-*"):  # the system may have dropped pages while it wrote
                shard.read_bytes()
            first, memory, speed = _apart(_first_batch_and_memory, settings.output())
            row(name, compression, at_most(first, 2), at_most(memory, 1000), speed)


def mixing(settings: Settings) -> None:
    """The rows are written in order, which is the worst case."""
    rows, size = int(2_000_000 * settings.scale), 500
    columns = "shards", "shards in a batch", "hundredths of the data in a batch", "spread of the batches' means"
    heading(f"Mixing {rows:,} sorted rows of {size} bytes in batches of {BATCH}", "stored", *columns)
    table = pa.table({"id": np.arange(rows), "pad": pa.repeat(bytes(size), rows)})
    for compression, shards in (("none", 64), ("gzip", 4), ("gzip", 64), ("gzip", 512)):
        settings.clear()
        shardmill.write(table, settings.output(), compression=compression, num_shards=shards)
        loader = shardmill.numpy.load(settings.output(), None, BATCH, columns="id", shuffle=True, drop_remainder=True)
        places = np.stack([batch["id"] for batch in loader]) / rows
        counts = (np.mean([len(set(each)) for each in (places * parts).astype(int)]) for parts in (shards, 100))
        row(compression, shards, *map(float, counts), float(np.sqrt(np.mean((places.mean(1) - 0.5) ** 2) * 12 * BATCH)))
