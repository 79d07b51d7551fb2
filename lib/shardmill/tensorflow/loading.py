"""`shardmill.tensorflow.load`, and the `tf.data` pipeline that reads a worker's share of the records."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from shardmill.errors import UsageError, needs_extra
from shardmill.job.engine import ReadSpec
from shardmill.loading import shares
from shardmill.loading.shares import TO_THE_END, Selection, Share
from shardmill.options.keywords import Path, SchemaLike
from shardmill.storage import uris
from shardmill.tensorflow.parsing import Names, Padding, Parser

with needs_extra("tensorflow"):
    import tensorflow as tf

_SHUFFLE_RECORDS = 10_000
_SHUFFLE_BYTES = 256_000_000


def load(
    path: Path | Sequence[Path],
    split: str | None = None,
    batch_size: int | None = None,
    label: Names | None = None,
    *,
    columns: Names | None = None,
    shuffle: bool | int = False,
    seed: int | None = None,
    repeat: bool | int = False,
    drop_remainder: bool = False,
    padded: bool | Padding = False,
    decode: bool = False,
    worker_index: int | None = None,
    num_workers: int | None = None,
    schema: SchemaLike | None = None,
    manifest: Path | None = None,
) -> Any:
    """TFRecord files, folders or globs as a `tf.data.Dataset` of dicts of tensors.

    Args:
        path: A file, a folder or a glob, or several.
        split: The split to read. A dataset that has splits needs one.
        batch_size: Without it, each element is one record.
        label: Makes each element `(features, label)`. Several names give a dict of labels.
        columns: The features to parse. Default: all.
        shuffle: True, or the number of records to mix at once. Each pass has a new order.
        seed: Makes the shuffle repeatable.
        repeat: The number of passes, or True for no end.
        drop_remainder: Drops each pass's last batch if it is short.
        padded: Pads ragged features to the batch's longest: with 0 or "", or with a dict's value for their name.
        decode: Undoes `pack` and `encoding`. A serialized tensor is parsed even without it.
        worker_index: Which share to read, from 0. The `num_workers` shares hold every record once.
        num_workers: How many workers share the records.
        schema: A Schema or a schema file. Default: the manifest's, else inferred from all the records.
        manifest: The dataset's manifest, where it is kept elsewhere.
    """
    if not isinstance(split, str | None):
        raise UsageError(f"split is {split!r}", f"Give a split's name, or write batch_size={split!r}.")
    counts = {"batch_size": batch_size, "shuffle": shuffle, "repeat": repeat, "num_workers": num_workers}
    for name, count in counts.items():
        _check_count(name, count)
    _check_worker(worker_index, num_workers)
    if seed is not None and not shuffle:
        raise UsageError("a seed has no effect without a shuffle", "Add shuffle=True.")
    if batch_size is None and (padded or drop_remainder):
        raise UsageError(f"`{'padded' if padded else 'drop_remainder'}` applies to batches", "Give a batch_size.")

    spec = ReadSpec.of(input=path, schema=schema, input_manifest=manifest)
    named = [name for own in (columns, label) for name in ([own] if isinstance(own, str) else own or ())]
    share = shares.find(spec, split, worker_index or 0, num_workers or 1, None if columns is None else named)
    padding = padded if isinstance(padded, Mapping) else {} if padded else None
    parser = Parser(share.schema, columns, label, decode=decode, padding=padding)

    if shuffle is True:
        shuffle = min(_SHUFFLE_RECORDS, _SHUFFLE_BYTES // (share.record_bytes or 1) + 1)
    dataset = shuffled(share, shuffle, seed) if shuffle else in_order(share)
    # Single records are parsed in batches too, which is several times faster.
    dataset = dataset.batch(batch_size or group_size(share), drop_remainder)
    dataset = dataset.map(parser.parse, num_parallel_calls=tf.data.AUTOTUNE)
    if batch_size is None:
        dataset = _unbatched(dataset.prefetch(tf.data.AUTOTUNE))
    if share.records is not None:
        full, rest = divmod(share.records, batch_size or 1)
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(full + (rest > 0 and not drop_remainder)))
    if repeat:
        dataset = dataset.repeat(None if repeat is True else repeat)
    options = tf.data.Options()
    if num_workers is not None:  # or a distribution strategy would take a share of the share
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return (dataset.prefetch(tf.data.AUTOTUNE) if batch_size else dataset).with_options(options)


def _check_count(name: str, count: object) -> None:
    is_switch = name in ("shuffle", "repeat")
    if count is None or (is_switch and isinstance(count, bool)):
        return
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 1:
        raise UsageError(f"{name} is {count!r}", f"Give {'True, False or ' * is_switch}a whole number from 1.")


def _check_worker(index: int | None, count: int | None) -> None:
    if (index is None) != (count is None):
        raise UsageError("a share needs both worker_index and num_workers", "Give both, or neither.")
    if count is not None and index not in range(count):
        raise UsageError(f"worker_index is {index!r}", f"Number the {count} workers from 0 to {count - 1}.")


def _unbatched(batches: Any) -> Any:
    rows = batches.unbatch()
    if not any(isinstance(spec, tf.RaggedTensorSpec) for spec in tf.nest.flatten(rows.element_spec)):
        return rows
    # A ragged batch's row is a plain tensor that is still declared ragged, which `padded_batch` refuses.
    return rows.map(lambda *element: element if len(element) > 1 else element[0])


with needs_extra("tensorflow"):
    import tensorflow as tf

_COMPRESSIONS = {"none": "", "gzip": "GZIP", "zlib": "ZLIB"}
_DTYPES = (tf.string, tf.string, tf.string, tf.int64, tf.int64, tf.int64)  # of a Selection's fields
_OPEN_FILES = 16  # not the number of cores, so that a seed gives one order on every machine
_GROUP_BYTES = 1 << 18
_LARGEST_GROUP = 64
_UNMEASURED_GROUP = 16


def group_size(share: Share) -> int:
    """How many records to handle at once where the user sets no batch: enough to hide the cost of a hand-over."""
    if share.record_bytes is None:
        return _UNMEASURED_GROUP
    return min(max(_GROUP_BYTES // max(share.record_bytes, 1), 1), _LARGEST_GROUP)


def in_order(share: Share) -> Any:
    selections = share.selections
    are_whole = all(each == Selection(each.path, each.compression, b"") for each in selections)
    if are_whole and len({each.compression for each in selections}) == 1:
        _check_stores(selections)
        return tf.data.TFRecordDataset(
            [selection.path for selection in selections], _COMPRESSIONS[selections[0].compression]
        )
    return _listed(selections).flat_map(lambda *selection: _records(Selection(*selection), selections))


def shuffled(share: Share, buffer: int, seed: int | None) -> Any:
    """Shards in random order, several read at once, and their records mixed in a buffer."""
    selections = share.selections
    count = max(len(selections), 1)
    # Every open file must reach the buffer many times over, or a small one would not mix them.
    size = max(min(group_size(share), buffer // (4 * _OPEN_FILES)), 1)
    groups = (
        _listed(selections)
        .shuffle(count, seed)
        .interleave(
            lambda *selection: _records(Selection(*selection), selections).batch(size),
            cycle_length=min(count, _OPEN_FILES),
            num_parallel_calls=tf.data.AUTOTUNE,
            deterministic=seed is not None,
        )
    )
    return groups.unbatch().shuffle(buffer, seed)


def _check_stores(selections: list[Selection]) -> None:
    known = tf.io.gfile.get_registered_schemes()
    for selection in selections:
        if (uri := uris.parse(selection.path)) and uri.scheme not in known:
            remedy = "Import a plug-in that adds it, such as tensorflow_io, or mount or copy the dataset."
            raise UsageError(f"this TensorFlow cannot read {uri.scheme}://", remedy, path=selection.path)


def _listed(selections: list[Selection]) -> Any:
    _check_stores(selections)
    rows = [(path, _COMPRESSIONS[compression], *rest) for path, compression, *rest in selections]
    fields = (tf.constant([row[index] for row in rows], dtype) for index, dtype in enumerate(_DTYPES))
    return tf.data.Dataset.from_tensor_slices(tuple(fields))


def _records(selection: Selection, every: list[Selection]) -> Any:
    """`selection` holds tensors. Each step costs time for every record, so it is added only where needed."""
    records = tf.data.TFRecordDataset(selection.path, selection.compression)
    if any(each.skip for each in every):
        records = records.skip(selection.skip)
    if any(each.take != TO_THE_END for each in every):
        records = records.take(selection.take)
    if any(each.step > 1 for each in every):
        records = records.shard(selection.step, 0)
    if any(each.prefix for each in every):
        records = records.map(lambda record: tf.strings.join([selection.prefix, record]))
    return records
