"""Parses batches of records into the tensors that a model takes, and undoes `pack` and `encoding`."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.codec import Codec
from shardmill.codec.features import Conversion
from shardmill.errors import UsageError, did_you_mean, in_column, needs_extra
from shardmill.loading.shares import payloads
from shardmill.schema import types
from shardmill.schema.exports import Repeated, Symbol, Tensor, call, tensor_layout, tensors
from shardmill.schema.layout import lay_out
from shardmill.schema.model import Feature, Schema
from shardmill.summaries.inspection import schema_at

with needs_extra("tensorflow"):
    import tensorflow as tf

    from shardmill.tensorflow.serialized import parse_tensors


def parse_spec(schema: Schema | str | os.PathLike[str]) -> Any:
    """The features for `tf.io.parse_example`, from a Schema, a schema file or a dataset.

    For SequenceExamples it is a pair: the context's features and the feature lists'.

    Args:
        schema: A Schema, or the path of a schema file or of a dataset.
    """
    schema = schema if isinstance(schema, Schema) else schema_at(os.fspath(schema))
    context, lists = specs(tensors(schema))
    return context if schema.record == "example" else (context, lists)


def specs(every: Sequence[Tensor]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the parse specs of the context and of the feature lists."""
    context, lists = (
        {tensor.name: _made(call(tensor)) for tensor in every if tensor.in_steps == in_steps}
        for in_steps in (False, True)
    )
    return context, lists


def _made(value: Any) -> Any:
    if isinstance(value, Symbol):
        found = attrgetter(value.path)(tf)
        if value.arguments is None:
            return found
        return found(**{name: _made(each) for name, each in value.arguments.items()})
    if isinstance(value, Repeated):
        return [value.value] * value.times
    return [_made(each) for each in value] if isinstance(value, list) else value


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
    if feature.encoding == "tensor":
        return [name], lambda cells: {name: parse_tensors(cells, *tensor_layout(feature))}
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


Names = str | Sequence[str]
Padding = Mapping[str, int | float | str | bytes]


class _Origin(NamedTuple):
    feature: str
    tensor: Tensor | None  # None where the record itself is the value
    decoder: Decoder | None = None


def _origins(schema: Schema, decode: bool) -> dict[str, _Origin]:
    """Where each tensor that the schema offers comes from."""
    if schema.record == "bytes":
        return {name: _Origin(name, None) for name in schema.features}
    by_key = {(tensor.values_key, tensor.in_steps): tensor for tensor in tensors(schema)}
    found = []
    for name, node in lay_out(schema).items():
        own = [by_key.get((leaf.key, schema.features[name].sequence)) for leaf in node.leaves()]
        if (decode or schema.features[name].encoding == "tensor") and (decoding := decoder(schema, name)):
            found += [(inner, _Origin(name, own[0], decoding[1])) for inner in decoding[0]]
        else:
            found += [(name + each.name.removeprefix(schema.key(name)), _Origin(name, each)) for each in own if each]
    Schema.refuse_repeats([name for name, _ in found])
    return dict(found)


def _chosen(names: Names, origins: dict[str, _Origin]) -> list[str]:
    """A feature's or a struct's name stands for all the tensors inside it."""
    chosen = []
    for name in [names] if isinstance(names, str) else names:
        inside = [name] if name in origins else []
        inside = inside or [each for each in origins if origins[each].feature == name or each.startswith(f"{name}/")]
        if not inside:
            raise UsageError(f"the dataset has no feature {name!r}", did_you_mean(name, origins))
        chosen += inside
    return chosen


class Parser:
    def __init__(
        self, schema: Schema, columns: Names | None, label: Names | None, *, decode: bool, padding: Padding | None
    ) -> None:
        origins = _origins(schema, decode)
        self._labels = [] if label is None else _chosen(label, origins)
        self._has_one_label = self._labels == [label]
        chosen = list(origins) if columns is None else _chosen(columns, origins)
        self._features = [name for name in chosen if name not in self._labels]
        if not self._features:
            raise UsageError("no feature is left to load", "Choose at least one column besides the label.")
        self._origins = {name: origins[name] for name in self._features + self._labels}
        self._padding = None
        if padding is not None:
            self._padding = {each: value for name, value in padding.items() for each in _chosen(name, origins)}

    def parse(self, records: Any) -> Any:
        stored = self._stored(records)
        decoded: dict[str, dict[str, Any]] = {}
        values = {}
        for name, origin in self._origins.items():
            value = records if origin.tensor is None else stored[origin.tensor]
            if origin.decoder:
                if origin.feature not in decoded:
                    decoded[origin.feature] = origin.decoder(value)
                value = decoded[origin.feature][name]
            if self._padding is not None and isinstance(value, tf.RaggedTensor):
                value = value.to_tensor(self._padding.get(name))
            values[name] = value
        features, labels = ({name: values[name] for name in names} for names in (self._features, self._labels))
        if not labels:
            return features
        return features, labels[self._labels[0]] if self._has_one_label else labels

    def _stored(self, records: Any) -> dict[Tensor, Any]:
        every = [origin.tensor for origin in self._origins.values() if origin.tensor]
        if not every:
            return {}
        context_spec, lists_spec = specs(every)
        # A SequenceExample's context parses as an Example, which is faster.
        context = tf.io.parse_example(records, context_spec) if context_spec else {}
        lists = {}
        if lists_spec:
            _, lists, lengths = tf.io.parse_sequence_example(records, None, lists_spec)
            for key, counts in lengths.items():  # steps of a fixed shape come padded
                lists[key] = tf.RaggedTensor.from_tensor(lists[key], counts)
        return {tensor: (lists if tensor.in_steps else context)[tensor.name] for tensor in every}
