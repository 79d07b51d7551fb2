"""`shardmill.tensorflow.load`, beside TensorFlow's own reader on the same shards."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf

import shardmill.tensorflow
from job_speed import PARQUET, convert
from measuring import Settings, heading, row, seconds

_BATCH = 256
_SHARDS = 8
_ROUNDS = 5


def _drain(dataset: Any) -> None:
    """Inside TensorFlow, as Keras does it: a loop in Python would be what is measured."""
    dataset.reduce(0, lambda count, _: count + 1)


def _theirs(out: Path, shuffle: bool, **tuning: Any) -> Any:
    spec = shardmill.tensorflow.parse_spec(out)
    return tf.data.experimental.make_batched_features_dataset(
        str(out / "part-*"), _BATCH, spec, num_epochs=1, shuffle=shuffle, **tuning
    )


def _best(works: list[Callable[[], object]]) -> list[float]:
    """In turns, so that a slow spell of the machine falls on all alike."""
    rounds = [[seconds(work, 1) for work in works] for _ in range(_ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def load(settings: Settings) -> None:
    columns = "make_batched_features_dataset", "the same, autotuned", "load", "speed over the default"
    heading(f"One pass in batches of {_BATCH}, seconds", "input", "shuffle", *columns)
    out, auto = settings.folder / "out", tf.data.AUTOTUNE
    for name in settings.chosen(PARQUET):
        convert(settings.file(name), out, num_shards=_SHARDS)
        for shuffle in (False, True):
            datasets = [
                _theirs(out, shuffle),
                _theirs(out, shuffle, reader_num_threads=auto, parser_num_threads=auto),
                shardmill.tensorflow.load(out, batch_size=_BATCH, shuffle=shuffle),
            ]
            times = _best([partial(_drain, dataset) for dataset in datasets])
            row(name, "yes" if shuffle else "no", *(f"{each:.2f}" for each in [*times, times[0] / times[-1]]))
