"""Which records a trainer reads: those of one split, and of these one worker's share."""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from shardmill.codec import Codec
from shardmill.dataset.inputs import InputFile, common_format, discover
from shardmill.errors import SchemaError, UsageError, did_you_mean, listing
from shardmill.formats.names import Compression
from shardmill.formats.tfrecord.framing import compression_of
from shardmill.job import local
from shardmill.job.progress import Progress
from shardmill.job.source import open_input
from shardmill.job.spec import ReadSpec
from shardmill.schema import types
from shardmill.schema.layout import Node, lay_out
from shardmill.schema.model import Schema
from shardmill.storage import files
from shardmill.tensorflow.payloads import payloads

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


def find(spec: ReadSpec, split: str | None, worker: int, workers: int) -> Share:
    paths = [files.absolute(path) for path in spec.input]
    sources = discover(paths, None, spec.input_manifest).entries
    if (format := common_format(sources)) != "tfrecord":
        remedy = "Convert it first, with `shardmill convert`."
        raise UsageError(f"it is {format}, and tf.data is given TFRecord only", remedy, path=sources[0].file.path)
    sources = _of_split(sources, split, paths)
    schema = local.settle(open_input(spec), Progress())
    _check_layouts(sources, schema)
    folders = {source.folders: source for source in sources}
    prefixes = {values: _prefix(source, schema) for values, source in folders.items()}
    foreign = [source.file for source in sources if source.manifest is None]
    detected = dict(zip(foreign, files.in_parallel(compression_of, foreign), strict=True))
    selections = [
        Selection(
            each.file.path, each.manifest.compression if each.manifest else detected[each.file], prefixes[each.folders]
        )
        for each in sources
    ]
    if foreign:
        return Share(schema, _uncounted_share(selections, worker, workers), None, None)
    counts = [source.stored.records for source in sources if source.stored]
    total = sum(counts)
    start, stop = total * worker // workers, total * (worker + 1) // workers
    size = sum(source.file.size for source in sources) // max(total, 1)
    return Share(schema, list(_between(selections, counts, start, stop)), stop - start, size)


def _split_of(source: InputFile) -> str | None:
    return source.stored.split if source.stored else None


def _of_split(sources: list[InputFile], split: str | None, paths: list[str]) -> list[InputFile]:
    known = list({name: None for source in sources if source.manifest for name in source.manifest.splits})
    if split is None:
        first, *others = {_split_of(source) for source in sources}
        is_named_by_path = not others and all(first in path.split("/") for path in paths)
        if known and not is_named_by_path:
            raise UsageError(f"the dataset has the splits {listing(known)}", f"Choose one, as in split={known[0]!r}.")
        return sources
    if split not in known:
        remedy = did_you_mean(split, known) or "It has none, so leave out `split`."
        raise UsageError(f"the dataset has no split {split!r}", remedy)
    for source in sources:
        if _split_of(source) is None:
            cause = "it belongs to no split, unlike the other files"
            raise UsageError(cause, "Load it apart from them.", path=source.file.path)
    return [source for source in sources if _split_of(source) == split]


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


def _prefix(source: InputFile, schema: Schema) -> bytes:
    texts, givers = dict(source.folders), schema.sources()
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


def _check_layouts(sources: list[InputFile], schema: Schema) -> None:
    """Shardmill's own readers cast each dataset to the common schema. TensorFlow takes the values as they lie."""
    wanted = {} if schema.record == "bytes" else _layout(schema)
    for source in {id(source.manifest): source for source in sources}.values():
        stored = _layout(source.manifest.schema) if source.manifest and source.manifest.schema != schema else {}
        for (key, in_steps), spelling in stored.items():
            is_moved = (key, not in_steps) in wanted.keys() - stored.keys() and (key, in_steps) not in wanted
            if is_moved or wanted.get((key, in_steps), spelling) != spelling:
                asked = f"a {'context feature' if in_steps else 'feature list'}" if is_moved else wanted[key, in_steps]
                raise SchemaError(
                    f"it is stored as {spelling}, but would be parsed as {asked}",
                    "Write the data again under one schema, with `shardmill convert`.",
                    path=source.file.path,
                    column=key,
                )
