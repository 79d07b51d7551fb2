"""Undoes `pack` and `encoding` on a batch of tensors."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.codec import Codec
from shardmill.codec.features import Conversion
from shardmill.errors import in_column, needs_extra
from shardmill.loading.shares import payloads
from shardmill.schema import types
from shardmill.schema.model import Feature, Schema
from shardmill.schema.parsing import tensors
from shardmill.tensorflow.parsing import parse_spec

with needs_extra("tensorflow"):
    import tensorflow as tf

Decoder = Callable[[Any], dict[str, Any]]


def decoder(schema: Schema, name: str) -> tuple[list[str], Decoder] | None:
    """The names of the tensors inside a feature's one, and what takes them out. None for a plain feature."""
    feature = schema.features[name]
    if feature.pack:
        # A column that is also a feature of its own, or in an earlier vector, comes from there.
        givers = schema.givers()
        own = [member.column for member in feature.members if givers[member.column][1] == name]
        own = [column for column in own if column == name or column not in schema.features]
        return list(dict.fromkeys(own)), lambda vectors: _unpacked(feature, vectors)
    if feature.encoding == "raw":
        return [name], lambda cells: {name: _from_raw(feature, cells)}
    return _json_decoder(name, feature) if feature.encoding == "json" else None


def _unpacked(feature: Feature, vectors: Any) -> dict[str, Any]:
    # No integer can stand for the NaN that fills a null.
    casts = feature.fill is None or math.isfinite(float(feature.fill))
    columns, start = {}, 0
    for member in feature.members:
        values = vectors[:, start : start + member.width] if member.shape else vectors[:, start]
        own = types.plain(types.parse(member.type)) if member.type else pa.null()
        is_whole = pa.types.is_integer(own) or pa.types.is_boolean(own)
        columns[member.column] = tf.cast(values, tf.int64) if is_whole and casts else values
        start += member.width
    return columns


def _from_raw(feature: Feature, cells: Any) -> Any:
    element, shape = types.axes(types.plain(feature.value_type))
    dtype = np.dtype(element.to_pandas_dtype())
    sizes = tf.strings.length(cells)
    if shape[:1] == (None,):
        inner = [size or 0 for size in shape[1:]]
        lengths = tf.cast(sizes, tf.int64) // max(math.prod(inner) * dtype.itemsize, 1)
        values = tf.io.decode_raw(tf.strings.reduce_join(cells), dtype)
        return tf.RaggedTensor.from_row_lengths(tf.reshape(values, [tf.reduce_sum(lengths), *inner]), lengths)
    if not feature.required:
        null = np.full([size or 0 for size in shape], np.nan if dtype.kind == "f" else 0, dtype)
        cells = tf.where(sizes == 0, null.tobytes(), cells)
    return tf.reshape(tf.io.decode_raw(cells, dtype), [tf.shape(cells)[0], *shape])


def _json_decoder(name: str, feature: Feature) -> tuple[list[str], Decoder]:
    """TensorFlow cannot parse JSON, so the codec rewrites the cells as plain Examples, which it can."""
    conversion = Conversion(name, feature)
    plain = Schema.from_arrow(pa.schema([pa.field(name, types.plain(feature.value_type), not feature.required)]))
    codec, spec = Codec(plain), parse_spec(plain)

    def rewritten(cells: NDArray[Any]) -> NDArray[Any]:
        with in_column(name):
            (values,) = conversion.restore(pa.array(cells, pa.large_binary(), mask=cells == b""))
        return payloads(codec, pa.record_batch({name: values}))

    def decode(cells: Any) -> dict[str, Any]:
        records = tf.numpy_function(rewritten, [cells], tf.string, stateful=False)
        return dict(tf.io.parse_example(tf.ensure_shape(records, cells.shape), spec))

    return [tensor.name for tensor in tensors(plain)], decode
