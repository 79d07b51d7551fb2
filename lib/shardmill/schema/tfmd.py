"""TensorFlow Metadata's `schema.pbtxt`, in both directions."""

from typing import Any

from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2

from shardmill.errors import SchemaError
from shardmill.schema.layout import Kind
from shardmill.schema.model import Schema
from shardmill.schema.parsing import Tensor, tensors

_SEQUENCE = "##SEQUENCE##"
_TYPES = {Kind.BYTES: schema_pb2.BYTES, Kind.FLOAT: schema_pb2.FLOAT, Kind.INT64: schema_pb2.INT}
_TYPE_NAMES = {schema_pb2.BYTES: "binary", schema_pb2.FLOAT: "float32", schema_pb2.INT: "int64"}
_DEFAULT_FIELDS = {Kind.BYTES: "bytes_value", Kind.FLOAT: "float_value", Kind.INT64: "int_value"}
_RETIRED = (schema_pb2.DEPRECATED, schema_pb2.DISABLED, schema_pb2.PLANNED)


def to_pbtxt(schema: Schema) -> str:
    proto, every = schema_pb2.Schema(), tensors(schema)
    steps = schema_pb2.Feature(name=_SEQUENCE, type=schema_pb2.STRUCT)
    declared: set[tuple[str, bool]] = set()
    for tensor in every:
        home = steps.struct_domain if tensor.in_steps else proto
        counts = [key for key in (tensor.indices_key, *tensor.inner_axes) if isinstance(key, str)]
        for key in counts:
            if (key, tensor.in_steps) not in declared:
                declared.add((key, tensor.in_steps))
                domain = schema_pb2.IntDomain(min=0, max=tensor.size - 1) if key == tensor.indices_key else None
                home.feature.add(name=key, type=schema_pb2.INT, int_domain=domain)
        feature = home.feature.add(name=tensor.values_key, type=_TYPES[tensor.kind])
        # TFMD allows a shape only on a feature that every record has.
        if tensor.shape is not None and tensor.default is None and not tensor.in_steps:
            feature.presence.min_fraction = 1
            _set_shape(feature.shape, tensor.shape)
        _represent(proto.tensor_representation_group[""].tensor_representation[tensor.name], tensor)
    if schema.record == "sequence_example":
        proto.feature.append(steps)
    return text_format.MessageToString(proto, as_utf8=True)


def _set_shape(shape: Any, sizes: tuple[int, ...]) -> None:
    shape.SetInParent()
    for size in sizes:
        shape.dim.add(size=size)


def _represent(target: Any, tensor: Tensor) -> None:
    if tensor.indices_key is not None:
        target.sparse_tensor.index_column_names.append(tensor.indices_key)
        target.sparse_tensor.value_column_name = tensor.values_key
        _set_shape(target.sparse_tensor.dense_shape, (tensor.size,))
    elif tensor.shape is None or tensor.in_steps:
        target.ragged_tensor.feature_path.step.extend([_SEQUENCE] * tensor.in_steps + [tensor.values_key])
        for axis in tensor.inner_axes or (tensor.shape or ())[1:]:
            target.ragged_tensor.partition.add(
                **{"row_length" if isinstance(axis, str) else "uniform_row_length": axis}
            )
    else:
        target.dense_tensor.column_name = tensor.values_key
        _set_shape(target.dense_tensor.shape, tensor.shape)
        if tensor.default is not None:
            setattr(target.dense_tensor.default_value, _DEFAULT_FIELDS[tensor.kind], tensor.default)


def from_pbtxt(content: bytes, path: str) -> Schema:
    try:
        proto = text_format.Parse(content.decode("utf-8-sig"), schema_pb2.Schema())
    except (text_format.ParseError, UnicodeDecodeError) as error:
        place = f"line {error.GetLine()}" if isinstance(error, text_format.ParseError) else None
        raise SchemaError(f"it is not a TFMD schema: {error}", "Mend it.", path=path, place=place) from error
    dense = {
        each.dense_tensor.column_name: each.dense_tensor
        for group in proto.tensor_representation_group.values()
        for each in group.tensor_representation.values()
        if each.HasField("dense_tensor")
    }
    features, record = {}, "example"
    for feature in filter(_is_live, proto.feature):
        if feature.type == schema_pb2.STRUCT:
            record = "sequence_example"
            for step in filter(_is_live, feature.struct_domain.feature):
                inner = _feature(step, None, path)
                shape = [None, *inner.get("shape", ())]
                features[step.name] = {"type": inner["type"], "shape": shape, "sequence": True, "if_missing": "absent"}
        else:
            features[feature.name] = _feature(feature, dense.get(feature.name), path)
    return Schema.of(features, record=record)


def _is_live(feature: Any) -> bool:
    return not feature.deprecated and feature.lifecycle_stage not in _RETIRED


def _feature(feature: Any, dense: Any, path: str) -> dict[str, Any]:
    if feature.type not in _TYPE_NAMES:
        raise SchemaError("its type is not INT, FLOAT or BYTES", "Give it one.", path=path, column=feature.name)
    has_words = feature.WhichOneof("domain_info") in ("domain", "string_domain", "natural_language_domain")
    described: dict[str, Any] = {
        "type": "string" if has_words and feature.type == schema_pb2.BYTES else _TYPE_NAMES[feature.type]
    }
    if dense is not None or feature.HasField("shape"):
        if shape := [dim.size for dim in (feature if dense is None else dense).shape.dim]:
            described["shape"] = shape
    elif feature.value_count.max != 1:
        described["shape"] = [None]
    # An environment is how TFMD says that some data, such as serving requests, lacks a feature.
    if feature.presence.min_fraction < 1 or feature.in_environment or feature.not_in_environment:
        described["if_missing"] = "absent"
    elif feature.HasField("shape"):  # without one, a key that holds no values counts as present
        described["required"] = True
    if dense is not None and (field := dense.default_value.WhichOneof("kind")):
        value = getattr(dense.default_value, field)
        described["default"] = value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
    return described
