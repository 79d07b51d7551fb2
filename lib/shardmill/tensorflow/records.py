"""A share's records as a `tf.data.Dataset` of batches, not yet parsed."""

from typing import Any

from shardmill.errors import UsageError, needs_extra
from shardmill.loading.shares import TO_THE_END, Selection, Share
from shardmill.storage import uris

with needs_extra("tensorflow"):
    import tensorflow as tf

_COMPRESSIONS = {"none": "", "gzip": "GZIP", "zlib": "ZLIB"}
_DTYPES = (tf.string, tf.string, tf.string, tf.int64, tf.int64, tf.int64)  # of a Selection's fields
_OPEN_FILES = 16  # not the number of cores, so that a seed gives one order on every machine
_RUN_BYTES = 1 << 18
_LONGEST_RUN = 64
_UNMEASURED_RUN = 16


def run_length(share: Share) -> int:
    """How many records to handle at once where the user sets no batch: enough to hide the cost of a hand-over."""
    if share.record_bytes is None:
        return _UNMEASURED_RUN
    return min(max(_RUN_BYTES // max(share.record_bytes, 1), 1), _LONGEST_RUN)


def in_order(share: Share) -> Any:
    selections = share.selections
    if len({selection.compression for selection in selections}) == 1 and all(
        _is_whole(selection) for selection in selections
    ):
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
    run = max(min(run_length(share), buffer // (4 * _OPEN_FILES)), 1)
    runs = (
        _listed(selections)
        .shuffle(count, seed)
        .interleave(
            lambda *selection: _records(Selection(*selection), selections).batch(run),
            cycle_length=min(count, _OPEN_FILES),
            num_parallel_calls=tf.data.AUTOTUNE,
            deterministic=seed is not None,
        )
    )
    return runs.unbatch().shuffle(buffer, seed)


def _is_whole(selection: Selection) -> bool:
    return selection == Selection(selection.path, selection.compression, b"")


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
