"""Independent readers and writers, which share no code with Shardmill."""

import gzip
import struct
import sys
import zlib
from pathlib import Path

import crc32c
import pyarrow as pa

ROOT = Path(__file__).parents[2]


def _masked(data):
    crc = crc32c.crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def framed(*payloads):
    lengths = [struct.pack("<Q", len(payload)) for payload in payloads]
    return b"".join(n + _masked(n) + data + _masked(data) for n, data in zip(lengths, payloads, strict=True))


def unframed(data):
    data, payloads, at = bytes(data), [], 0
    while at < len(data):
        (length,) = struct.unpack_from("<Q", data, at)
        payload = data[at + 12 : at + 12 + length]
        assert data[at : at + 16 + length] == framed(payload)
        payloads.append(payload)
        at += 16 + length
    return payloads


def shards(path):
    return [path] if path.is_file() else sorted(path.rglob("part-*"))


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def payloads_in(path):
    inflate = {b"\x1f\x8b\x08": gzip.decompress}
    contents = [(shard.name, shard.read_bytes()) for shard in shards(Path(path))]
    return [
        payload
        for name, data in contents
        for payload in unframed(
            zlib.decompress(data) if name.endswith(".deflate") else inflate.get(data[:3], bytes)(data)
        )
    ]


def protos():
    if sys.version_info < (3, 15):
        from tensorflow.core.example import example_pb2
    else:  # TensorFlow has no build for it
        from tfrecord import example_pb2

    return example_pb2


def _fill(feature, values):
    """`values` is a list, or (kind, list) where a list cannot tell, or None for no kind."""
    feature.SetInParent()
    if values is not None:
        kinds = {int: "int64_list", float: "float_list", bytes: "bytes_list"}
        kind, values = values if isinstance(values, tuple) else (kinds[type(values[0])], values)
        getattr(feature, kind).SetInParent()
        getattr(feature, kind).value.extend(values)


def example(features, feature_lists=None):
    message = protos().SequenceExample()
    for key, values in features.items():
        _fill(message.context.feature[key], values)
    for key, steps in (feature_lists or {}).items():
        message.feature_lists.feature_list[key].SetInParent()
        for values in steps:
            _fill(message.feature_lists.feature_list[key].feature.add(), values)
    return message.SerializeToString(deterministic=True)


def _values(feature):
    kind = feature.WhichOneof("kind")
    return list(getattr(feature, kind).value) if kind else None


def features_of(payload):
    return {key: _values(feature) for key, feature in protos().Example.FromString(payload).features.feature.items()}


def feature_lists_of(payload):
    lists = protos().SequenceExample.FromString(payload).feature_lists.feature_list
    return {key: [_values(step) for step in steps.feature] for key, steps in lists.items()}


def field(number, content):
    """A length-delimited protobuf field."""
    return bytes([number << 3 | 2]) + varint(len(content)) + content


def varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def exact(scalar):
    """A value in a form that tells NaN payloads and signed zeros apart, and has no range limits."""
    if isinstance(scalar, pa.ExtensionScalar | pa.DictionaryScalar | pa.RunEndEncodedScalar):
        return None if scalar.value is None else exact(scalar.value)
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.UnionScalar):
        return scalar.type_code, exact(scalar.value)
    if isinstance(scalar, pa.StructScalar):
        return [exact(scalar[index]) for index in range(scalar.type.num_fields)]
    if isinstance(scalar, pa.ListScalar):
        return [exact(value) for value in scalar.values]
    if pa.types.is_floating(scalar.type):
        return struct.pack("<d", scalar.as_py())
    return scalar.value if pa.types.is_temporal(scalar.type) else scalar.as_py()


def assert_same(found, expected):
    """Values, nulls, types, column order and row order."""
    assert found.schema.remove_metadata() == expected.schema.remove_metadata()
    assert found.num_rows == expected.num_rows
    found.validate(full=True)
    for name, ours, theirs in zip(found.schema.names, found.columns, expected.columns, strict=True):
        if len(ours) < 200 or not ours.equals(theirs):
            assert list(map(exact, ours)) == list(map(exact, theirs)), name
