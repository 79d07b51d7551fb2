"""Folders that the real TFDS writes."""

import importlib.resources
import sys

import numpy as np
import pyarrow as pa
import pytest
import tensorflow_datasets as tfds

import shardmill
import shardmill.tensorflow
from shardmill import DataError, UsageError

SPLITS = {"train": [1, 2, 3], "hold_out": [4]}
GRID = np.arange(6).reshape(2, 3)


def features():
    kinds = tfds.features
    return {
        "id": np.int32,
        "big": np.uint64,
        "flag": np.bool_,
        "price": np.float64,
        "label": kinds.ClassLabel(names=["cat", "dog"]),
        "text": kinds.Text(),
        "blob": kinds.Tensor(shape=(), dtype=np.str_),
        "image": kinds.Image(shape=(2, 3, 1)),
        "grid": kinds.Tensor(shape=(2, 3), dtype=np.int16),
        "one": kinds.Tensor(shape=(1,), dtype=np.int64),
        "raw": kinds.Tensor(shape=(2, 3), dtype=np.float64, encoding="bytes"),
        "objects": kinds.Sequence({"box": kinds.BBoxFeature(), "name": kinds.Text()}),
        "ragged": kinds.Sequence(kinds.Sequence(np.int64)),
    }


def row(number):
    return {
        "id": number,
        "big": 2**64 - 1,
        "flag": True,
        "price": 0.5,
        "label": "dog",
        "text": "é",
        "blob": b"\xff",
        "image": GRID.astype(np.uint8)[..., None],
        "grid": GRID.astype(np.int16),
        "one": [7],
        "raw": GRID / 10,
        "objects": [{"box": tfds.features.BBox(0.0, 0.0, 0.5, 1.0), "name": "a"}] * (number % 2),
        "ragged": [[1, 2], [3]],
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    class Pets(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features()))

        def _split_generators(self, _):
            return {name: self._generate_examples(numbers) for name, numbers in SPLITS.items()}

        def _generate_examples(self, numbers):
            return ((number, row(number)) for number in numbers)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        patch.setitem(sys.modules, "importlib_resources", importlib.resources)  # which TFDS does not install
        builder = Pets(data_dir=tmp_path_factory.mktemp("tfds"), file_format="tfrecord")
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return builder.data_path


def test_splits_shapes_and_types_go_there_and_back(folder, tmp_path, engine):
    assert (folder / "label.labels.txt").exists()
    shardmill.convert(str(folder), tmp_path / "out", engine=engine)
    for path in str(folder), tmp_path / "out":
        tables = {name: shardmill.read(path, input_split=name).read_all().sort_by("id") for name in SPLITS}
        assert {name: table["id"].to_pylist() for name, table in tables.items()} == SPLITS
        first, second, _ = tables["train"].to_pylist()
        assert first.pop("image").startswith(b"\x89PNG")
        assert first == {
            **{name: row(1)[name] for name in ("id", "big", "flag", "price", "text", "blob", "one")},
            "label": 1,
            "grid": GRID.tolist(),
            "raw": (GRID / 10).tolist(),
            "objects/box": [[0, 0, 0.5, 1]],
            "objects/name": ["a"],
            "ragged/ragged_flat_values": [1, 2, 3],
            "ragged/ragged_row_lengths_0": [2, 1],
        }
        assert (second["objects/box"], second["objects/name"]) == ([], [])
        types = [tables["train"][name].type for name in ("id", "flag", "grid")]
        assert types == [pa.int32(), pa.bool_(), pa.list_(pa.list_(pa.int16(), 3), 2)]


def test_a_trainer_gets_one_split(folder):
    with pytest.raises(UsageError, match="Choose one"):
        shardmill.tensorflow.load(str(folder))
    for arguments in (str(folder), "hold_out"), (f"{folder}/*-hold_out.tfrecord*",):
        (record,) = shardmill.tensorflow.load(*arguments)
        assert (int(record["id"]), record["grid"].numpy().tolist()) == (4, GRID.tolist())


def test_a_damaged_description_is_an_error(folder, saved):
    for file in folder.iterdir():
        copy = saved(file.name, b"{" if file.name == "features.json" else file.read_bytes())
    with pytest.raises(DataError, match=r"features\.json"):
        shardmill.read(copy.parent)
