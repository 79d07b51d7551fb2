"""A share's records as a `tf.data.Dataset` of batches, not yet parsed."""

from typing import Any

from shardmill.errors import UsageError, needs_extra
from shardmill.storage import uris
from shardmill.tensorflow.shards import TO_THE_END, Part, Share

with needs_extra("tensorflow"):
    import tensorflow as tf

_COMPRESSIONS = {"none": "", "gzip": "GZIP", "zlib": "ZLIB"}
_DTYPES = (tf.string, tf.string, tf.string, tf.int64, tf.int64, tf.int64)  # of a Part's fields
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
    parts = share.parts
    if len({part.compression for part in parts}) == 1 and all(_is_whole(part) for part in parts):
        _check_stores(parts)
        return tf.data.TFRecordDataset([part.path for part in parts], _COMPRESSIONS[parts[0].compression])
    return _listed(parts).flat_map(lambda *part: _records(Part(*part), parts))


def shuffled(share: Share, buffer: int, seed: int | None) -> Any:
    """Shards in random order, several read at once, and their records mixed in a buffer."""
    parts = share.parts
    count = max(len(parts), 1)
    # Every open file must reach the buffer many times over, or a small one would not mix them.
    run = max(min(run_length(share), buffer // (4 * _OPEN_FILES)), 1)
    runs = (
        _listed(parts)
        .shuffle(count, seed)
        .interleave(
            lambda *part: _records(Part(*part), parts).batch(run),
            cycle_length=min(count, _OPEN_FILES),
            num_parallel_calls=tf.data.AUTOTUNE,
            deterministic=seed is not None,
        )
    )
    return runs.unbatch().shuffle(buffer, seed)


def _is_whole(part: Part) -> bool:
    return part == Part(part.path, part.compression, b"")


def _check_stores(parts: list[Part]) -> None:
    known = tf.io.gfile.get_registered_schemes()
    for part in parts:
        if (uri := uris.parse(part.path)) and uri.scheme not in known:
            remedy = "Import a plug-in that adds it, such as tensorflow_io, or mount or copy the dataset."
            raise UsageError(f"this TensorFlow cannot read {uri.scheme}://", remedy, path=part.path)


def _listed(parts: list[Part]) -> Any:
    _check_stores(parts)
    rows = [(path, _COMPRESSIONS[compression], *rest) for path, compression, *rest in parts]
    fields = (tf.constant([row[index] for row in rows], dtype) for index, dtype in enumerate(_DTYPES))
    return tf.data.Dataset.from_tensor_slices(tuple(fields))


def _records(part: Part, every: list[Part]) -> Any:
    """`part` holds tensors. Each step costs time for every record, so it is added only if some part needs it."""
    records = tf.data.TFRecordDataset(part.path, part.compression)
    if any(each.skip for each in every):
        records = records.skip(part.skip)
    if any(each.take != TO_THE_END for each in every):
        records = records.take(part.take)
    if any(each.step > 1 for each in every):
        records = records.shard(part.step, 0)
    if any(each.prefix for each in every):
        records = records.map(lambda record: tf.strings.join([part.prefix, record]))
    return records
