"""Undoes `encoding: tensor`. An exported spec holds a copy of this function, so it may use only `tf`."""

import tensorflow as tf


def parse_tensors(cells: tf.Tensor, dtype: str, shape: list[int | None]) -> tf.Tensor:
    """Parses a batch of serialized tensors. A null is empty where an axis is ragged, and else NaN or zeros."""
    blank = tf.zeros([size or 0 for size in shape], dtype)
    null = tf.io.serialize_tensor(blank * float("nan") if blank.dtype.is_floating else blank)
    cells = tf.where(tf.strings.length(cells) == 0, null, cells)
    size = blank.shape.num_elements() * blank.dtype.size if dtype != "string" else 0
    if size:  # every tensor has the same header, so the batch is read at once
        start = tf.strings.length(null) - size
        tf.debugging.assert_equal(tf.strings.substr(cells, 0, start), tf.strings.substr(null, 0, start), "wrong shape")
        return tf.reshape(tf.io.decode_raw(tf.strings.substr(cells, start, size), dtype), [tf.shape(cells)[0], *shape])
    ragged_rank = max((axis for axis, size in enumerate(shape) if size is None), default=0)

    def parsed(cell: tf.Tensor) -> tf.Tensor:
        tensor = tf.ensure_shape(tf.io.parse_tensor(cell, dtype), shape)
        return tf.RaggedTensor.from_tensor(tensor, ragged_rank=ragged_rank) if ragged_rank else tensor

    ragged = [None] * (ragged_rank + 1) + shape[ragged_rank + 1 :]
    spec = tf.RaggedTensorSpec(ragged, dtype, ragged_rank) if None in shape else tf.TensorSpec(shape, dtype)
    return tf.map_fn(parsed, cells, fn_output_signature=spec)
