"""The files with which `tfds.builder_from_directory` loads a dataset. Needs neither TFDS nor TensorFlow."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from shardmill.dataset.manifest import Manifest, Recipe, Shard
from shardmill.dataset.recipe import CLASSES
from shardmill.errors import SchemaError, UsageError
from shardmill.options.writing import Compression
from shardmill.schema import types
from shardmill.schema.layout import Kind, Node, kind_of, lay_out
from shardmill.schema.model import Feature, Schema

INFO = "dataset_info.json"
FEATURES = "features.json"
LABELS = ".labels.txt"  # after a feature's name

_CLASSES = "tensorflow_datasets.core.features"
_SPLIT_NAME = re.compile(r"[\w-]*[^\W_][\w-]*")
_SHARD_INDEX = re.compile(r"(?<![^/])part-0{5,}-")
_OR_LOAD = "Or leave out --tfds, and read it with shardmill.tensorflow.load."

Json = dict[str, Any]
Shape = tuple[int | None, ...]

# With three channels, a grey or a transparent image is decoded as RGB too.
_IMAGE: Json = {
    "pythonClassName": f"{_CLASSES}.image_feature.Image",
    "image": {"shape": {"dimensions": ["-1", "-1", "3"]}, "dtype": "uint8"},
}


def check(schema: Schema, compression: Compression = "none", splits: Iterable[str] = ()) -> None:
    """Raises for what TFDS could not load, or would load wrongly."""
    if compression != "none":
        raise UsageError("TFDS cannot read compressed shards", f"Leave out --compression. {_OR_LOAD}")
    for split in splits:
        if split == "all" or not _SPLIT_NAME.fullmatch(split):
            remedy = "Name it with letters, digits, _ and -, and not 'all'."
            raise UsageError(f"TFDS cannot select a split named {split!r}", remedy)
    _features(schema, {})


def metadata(manifest: Manifest, name: str, classes: Sequence[str] = ()) -> dict[str, bytes]:
    """Each file's content by its name, for the dataset's folder. `name` is respelt as TFDS needs it."""
    check(manifest.schema, manifest.compression, manifest.splits)
    splits: dict[str, list[Shard]] = {}
    for shard in manifest.shards:
        splits.setdefault(manifest.split_of(shard) or "train", []).append(shard)
    info = {
        "name": re.sub(r"^(?![a-z])", "dataset_", re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")).rstrip("_"),
        "version": "1.0.0",
        "fileFormat": "tfrecord",
        # One empty split would make TFDS fail for all of them.
        "splits": [_split(split, shards) for split, shards in splits.items() if any(each.records for each in shards)],
    }
    schema, recipe = manifest.schema, manifest.recipe or Recipe()
    labels = [name for name, each in recipe.encodings.items() if each.option == CLASSES and classes]
    labels = [name for name in labels if _is_single(schema, name, pa.types.is_integer)]
    special = {name: _IMAGE for name in recipe.images if _is_single(schema, name, types.is_bytes)}
    special |= dict.fromkeys(labels, _class_label(len(classes)))
    contents = {INFO: info, FEATURES: _features(schema, special)}
    texts = {file: json.dumps(content, indent=2) for file, content in contents.items()}
    if all(each.splitlines() == [each.strip()] for each in classes):  # TFDS would misread other names
        texts |= {f"{schema.key(name).replace('/', '.')}{LABELS}": "\n".join(classes) for name in labels}
    return {file: f"{text}\n".encode() for file, text in texts.items()}


def _is_single(schema: Schema, name: str, is_kind: Callable[[pa.DataType], bool]) -> bool:
    feature = schema.features.get(name)
    return feature is not None and not (feature.shape or feature.encoding) and is_kind(feature.value_type)


def _class_label(count: int) -> Json:
    return {"pythonClassName": f"{_CLASSES}.class_label_feature.ClassLabel", "classLabel": {"numClasses": str(count)}}


def _split(name: str, shards: list[Shard]) -> Json:
    template = _SHARD_INDEX.sub("part-{SHARD_INDEX}-", shards[0].path.replace("{", "{{").replace("}", "}}"))
    digits = max(5, len(str(len(shards))))
    for index, shard in enumerate(shards):
        if template.format(SHARD_INDEX=f"{index:0{digits}}") != shard.path:
            raise UsageError(
                "TFDS finds a split's shards by their numbers alone, and this one's name is out of line",
                "Write the dataset in one run, without partitions.",
                path=shard.path,
            )
    return {
        "name": name,
        "numBytes": str(sum(shard.bytes for shard in shards)),
        "shardLengths": [str(shard.records) for shard in shards],
        "filepathTemplate": template,
    }


def _features(schema: Schema, special: Mapping[str, Json]) -> Json:
    if schema.record != "example":
        cause = f"TFDS reads only Examples, and these records are of the kind {schema.record}"
        raise SchemaError(cause, f"Write them with `record: example`. {_OR_LOAD}")
    found = _dictionary(_top_level(schema, special))
    if found is None:
        raise SchemaError("TFDS needs a feature, and no column has a type", "Give the columns types with --schema.")
    return found


def _top_level(schema: Schema, special: Mapping[str, Json]) -> Iterator[tuple[str, Json | None]]:
    for name, node in lay_out(schema).items():
        feature, key = schema.features[name], schema.key(name)
        if feature.default is not None and feature.fill is None and not feature.required:
            remedy = f"Make it a `fill`, which is written in place of null. {_OR_LOAD}"
            raise SchemaError("TFDS cannot give a `default` for a null", remedy, column=name)
        if name in special:
            yield key, special[name]
        elif feature.encoding == "raw":
            yield key, _tensor(*types.axes(types.plain(feature.value_type)), is_raw=True)
        else:
            yield key, _connector(node, key, _outer_shape(feature), name)


def _outer_shape(feature: Feature) -> Shape:
    """`shape: [1]` takes a scalar, and a trainer sees the axis."""
    return (1,) if feature.shape == (1,) and feature.value_type != feature.declared_type else ()


def _connector(node: Node, key: str, shape: Shape, column: str) -> Json | None:
    """Describe a column to TFDS, or return None if its type is null, so that no record has it."""
    if node.lengths:
        remedy = f"Give its inner axes fixed sizes, or store it with `encoding: json`. {_OR_LOAD}"
        raise SchemaError("TFDS cannot read a ragged list inside a list", remedy, column=column)
    if types.is_list(node.type):
        return _connector(node.children[0], key, (*shape, types.list_size(node.type)), column)
    if node.values is None:
        fields = zip(node.type.names, node.children, strict=True)
        return _dictionary((name, _connector(child, f"{key}/{name}", shape, column)) for name, child in fields)
    if node.values.key != key:
        raise SchemaError(f"TFDS would take its field for the column {key!r}", "Rename one of them.", column=column)
    return None if node.type == pa.null() and not shape else _tensor(node.type, shape)


def _dictionary(members: Iterable[tuple[str, Json | None]]) -> Json | None:
    features = {name: member for name, member in members if member}
    if not features:
        return None
    return {"pythonClassName": f"{_CLASSES}.features_dict.FeaturesDict", "featuresDict": {"features": features}}


def _tensor(element: pa.DataType, shape: Shape, *, is_raw: bool = False) -> Json:
    """Describe a tensor to TFDS. It is never `optional`, or TFDS would give a null as the type's lowest value."""
    # TFDS does not read companions, so as a double a value would only look exact.
    is_kept = is_raw or pa.types.is_integer(element) or element in (pa.bool_(), pa.float16())
    stored = {Kind.INT64: "int64", Kind.FLOAT: "float32", Kind.BYTES: "string"}[kind_of(element)]
    tensor = {
        "shape": {"dimensions": [str(-1 if size is None else size) for size in shape]},
        "dtype": types.spell(element) if is_kept else stored,
        "encoding": "bytes" if is_raw else "none",
    }
    return {"pythonClassName": f"{_CLASSES}.tensor_feature.Tensor", "tensor": tensor}
