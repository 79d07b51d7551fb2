"""Turns a batch of records into what a model takes: the chosen tensors, and their label."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardmill.errors import UsageError, did_you_mean, needs_extra
from shardmill.schema.layout import lay_out
from shardmill.schema.model import Schema
from shardmill.schema.parsing import Tensor, tensors
from shardmill.tensorflow.decoding import Decoder, decoder
from shardmill.tensorflow.parsing import specs

with needs_extra("tensorflow"):
    import tensorflow as tf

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
        if decode and (decoding := decoder(schema, name)):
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
    """Parses only the features that are asked for."""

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
