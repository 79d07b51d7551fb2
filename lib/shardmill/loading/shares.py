"""Which records a trainer reads: those of one split, and of these one worker's share."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import pyarrow as pa
from numpy.typing import NDArray

from shardmill.codec import Codec
from shardmill.dataset.inputs import InputFile, of_split, split_names
from shardmill.errors import SchemaError, UsageError, listing
from shardmill.formats.tfrecord.examples import PAYLOADS
from shardmill.formats.tfrecord.framing import compression_of
from shardmill.job import local
from shardmill.job.source import open_source
from shardmill.options.reading import ReadOptions
from shardmill.options.writing import Compression
from shardmill.schema import types
from shardmill.schema.layout import Node, lay_out
from shardmill.schema.model import Schema
from shardmill.storage import archives, files

TO_THE_END = -1


class Selection(NamedTuple):
    """The records of a file that `skip(skip).take(take).shard(step, 0)` gives."""

    path: str
    compression: Compression
    prefix: bytes  # an Example of the columns that only its folders hold: Examples laid end to end parse as one
    skip: int = 0
    take: int = TO_THE_END
    step: int = 1


class Share(NamedTuple):
    schema: Schema
    selections: list[Selection]
    records: int | None  # known only from manifests
    record_bytes: int | None  # on disk, on average


def find(spec: ReadOptions, split: str | None, worker: int, workers: int, columns: list[str] | None) -> Share:
    source = open_source(spec, columns=columns)
    if not source.format.has_records:
        cause = f"it is {source.format.name}, and tf.data is given TFRecord only"
        raise UsageError(cause, "Convert it first, with `shardmill convert`.", path=source.entries[0].file.path)
    if packed := next((entry.file.path for entry in source.entries if archives.is_member(entry.file.path)), None):
        raise UsageError("tf.data cannot read inside a zip archive", "Unpack it.", path=packed)
    entries = _of_one_split(source.entries, split, [files.absolute(path) for path in spec.input])
    schema = local.settle(source)
    _check_layouts(entries, schema)
    folders = {entry.folders: entry for entry in entries}
    prefixes = {values: _prefix(entry, schema) for values, entry in folders.items()}
    foreign = [entry.file for entry in entries if entry.manifest is None]
    detected = dict(zip(foreign, files.in_parallel(compression_of, foreign), strict=True))
    selections = [
        Selection(
            each.file.path, each.manifest.compression if each.manifest else detected[each.file], prefixes[each.folders]
        )
        for each in entries
    ]
    if foreign:
        return Share(schema, _uncounted_share(selections, worker, workers), None, None)
    counts = [entry.stored.records for entry in entries if entry.stored]
    total = sum(counts)
    start, stop = total * worker // workers, total * (worker + 1) // workers
    size = sum(entry.file.size for entry in entries) // max(total, 1)
    return Share(schema, list(_between(selections, counts, start, stop)), stop - start, size)


def _of_one_split(entries: list[InputFile], split: str | None, paths: list[str]) -> list[InputFile]:
    """A trainer must never get training and test rows together, so a dataset with splits needs one chosen."""
    if split is None:
        first, *others = {entry.split for entry in entries}
        is_recorded = any(entry.manifest and entry.manifest.splits for entry in entries)
        is_chosen = not others and (not is_recorded or all(first in path.split("/") for path in paths))
        if (known := split_names(entries)) and not is_chosen:
            raise UsageError(f"the dataset has the splits {listing(known)}", f"Choose one, as in split={known[0]!r}.")
        return entries
    chosen = of_split(entries, split)
    if loose := [entry.file.path for entry in entries if entry.split is None]:
        raise UsageError("it belongs to no split, unlike the other files", "Load it apart from them.", path=loose[0])
    return chosen


def _between(selections: list[Selection], counts: list[int], start: int, stop: int) -> Iterator[Selection]:
    """Shares of equal length, however the shards fall: a synchronous step waits for every worker's batch."""
    first = 0
    for selection, count in zip(selections, counts, strict=True):
        skip, end = max(start - first, 0), min(stop - first, count)
        if skip < end:
            yield selection._replace(skip=skip, take=TO_THE_END if end == count else end - skip)
        first += count


def _uncounted_share(selections: list[Selection], worker: int, workers: int) -> list[Selection]:
    """Whole files as far as they go round. Every worker reads the rest, and keeps every n-th record."""
    whole = len(selections) - len(selections) % workers
    rest = [
        selection._replace(skip=(worker + turn) % workers, step=workers)
        for turn, selection in enumerate(selections[whole:])
    ]
    return selections[worker:whole:workers] + rest


def _prefix(entry: InputFile, schema: Schema) -> bytes:
    texts, givers = dict(entry.folders), schema.sources()
    features = {givers[column]: schema.features[givers[column]] for column in texts if column in givers}
    features = {name: feature for name, feature in features.items() if not feature.pack}
    if not features or schema.record == "bytes":
        return b""
    row = pa.record_batch({column: pa.array([text], pa.string()) for column, text in texts.items()})
    return bytes(payloads(Codec(Schema.of(features)), row)[0])


def _spellings(node: Node, axes: str = "") -> Iterator[tuple[str, str]]:
    """Under each key, what a parser must know of its values: their kind or unit, and which row lengths they have."""
    if node.values and node.type != pa.null():
        yield (
            node.values.key,
            axes + (types.spell(node.type) if pa.types.is_temporal(node.type) else str(node.values.kind)),
        )
    for child in node.children:
        yield from _spellings(child, axes + "ragged " * (node.lengths is not None))


def _layout(schema: Schema) -> dict[tuple[str, bool], str]:
    return {
        (key, schema.features[name].sequence): spelling
        for name, node in lay_out(schema).items()
        for key, spelling in _spellings(node)
    }


def _check_layouts(entries: list[InputFile], schema: Schema) -> None:
    """Shardmill's own readers cast each dataset to the common schema. TensorFlow takes the values as they lie."""
    wanted = {} if schema.record == "bytes" else _layout(schema)
    for entry in {id(entry.manifest): entry for entry in entries}.values():
        stored = _layout(entry.manifest.schema) if entry.manifest and entry.manifest.schema != schema else {}
        for (key, in_steps), spelling in stored.items():
            is_moved = (key, not in_steps) in wanted.keys() - stored.keys() and (key, in_steps) not in wanted
            if is_moved or wanted.get((key, in_steps), spelling) != spelling:
                asked = f"a {'context feature' if in_steps else 'feature list'}" if is_moved else wanted[key, in_steps]
                raise SchemaError(
                    f"it is stored as {spelling}, but would be parsed as {asked}",
                    "Write the data again under one schema, with `shardmill convert`.",
                    path=entry.file.path,
                    column=key,
                )


@cache
def _unframer() -> Codec:
    return Codec(PAYLOADS)


def payloads(codec: Codec, batch: pa.RecordBatch) -> NDArray[Any]:
    """The batch's rows as the serialised Examples that a framework parses."""
    found: NDArray[Any] = _unframer().decode(codec.encode(batch))[0].to_numpy(zero_copy_only=False)
    return found
