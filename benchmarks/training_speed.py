"""What prepares data for training, and what feeds it to a trainer."""

import sysconfig
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardmill
from job_speed import PARQUET, convert
from measuring import Settings, at_least, at_most, heading, in_turns, peak, row

_BATCH = 256
_SHARDS = 8
_TOKENIZER = "openai-community/gpt2"
_TEXTS_IN_A_BATCH = 1000


def steps(settings: Settings) -> None:
    source, out = settings.file("clicks.parquet", 10), settings.output()
    heading(
        f"clicks at scale {10 * settings.scale:g}, seconds",
        "options",
        "job",
        "over the plain job",
        "one worker's peak MB",
    )
    split = {"split": "train=0.8,test=0.2"}
    ways = {
        "none": ({}, 1),
        "`--shuffle`": ({"shuffle": True}, 2.5),
        "`--split`": (split, 1.25),
        "`--split --split-by`": (split | {"split_by": "cat_4"}, 1.25),
    }
    times = in_turns(
        *(partial(convert, source, out, **each) for each, _ in ways.values()), rounds=2, before=settings.clear
    )
    for (name, (options, target)), job in zip(ways.items(), times, strict=True):
        settings.clear()
        flags = [
            f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}") for key, value in options.items()
        ]
        _, memory = peak("shardmill", "convert", source, out, "--workers=1", *flags)
        row(name, job, at_most(job / times[0], target) if options else "", at_most(memory, 1000))


def learning(settings: Settings) -> None:
    """The steps that read the input twice."""
    counts = ",".join(f"int_{index}" for index in range(13))
    ways = {"clicks": [("normalize", counts), ("dedup", "cat_3,cat_4,int_9")], "text": [("dedup", "text")]}
    columns = "input", "option", "plain job", "job", "over the plain job", "one worker's peak MB at 2.5 times the size"
    heading(f"Scale {4 * settings.scale:g}, seconds", *columns)
    for name in settings.chosen(ways):
        source, out = settings.file(f"{name}.parquet", 4), settings.output()
        works = [partial(convert, source, out, **{option: value}) for option, value in ways[name]]
        plain, *times = in_turns(partial(convert, source, out), *works, before=settings.clear)
        for (option, value), job in zip(ways[name], times, strict=True):
            settings.clear()
            large = settings.file(f"{name}.parquet", 10)
            _, memory = peak("shardmill", "convert", large, out, "--workers=1", f"--{option}={value}")
            row(name, f"`--{option}`", plain, job, at_most(job / plain, 2.5), at_most(memory, 1000))


def _library(tokenizer: Any, texts: list[str], takes_ids: bool) -> None:
    for start in range(0, len(texts), _TEXTS_IN_A_BATCH):
        encoded = tokenizer.encode_batch(texts[start : start + _TEXTS_IN_A_BATCH])
        if takes_ids:
            np.concatenate([np.from_dlpack(each.ids_dlpack) for each in encoded])


def tokens(settings: Settings) -> None:
    from tokenizers import Tokenizer

    columns = "encode_batch", "and its ids taken", "job", "share of the first", "job with windows"
    heading("Tokenising with GPT-2's tokenizer, MB of text a second", "text", *columns)
    saved = Tokenizer.from_pretrained(_TOKENIZER)
    saved.save(definition := settings.folder / "tokenizer.json")
    code = [path.read_text("utf-8", "replace") for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))]
    lines = settings.file("text.txt").read_text("utf-8").splitlines()
    for name, texts in {"short lines": lines, "Python files": code[: int(len(code) * min(settings.scale, 1))]}.items():
        pq.write_table(pa.table({"text": texts}), source := settings.folder / "texts.parquet", len(texts) // 8)
        ours = partial(convert, source, settings.output(), tokenizer=definition)
        theirs = partial(_library, saved.compile(), texts)
        works = partial(theirs, False), partial(theirs, True), ours, partial(ours, sequence_length=1024)
        size = sum(len(text.encode()) for text in texts) / 1e6
        bare, with_ids, job, windows = (size / each for each in in_turns(*works, rounds=2, before=settings.clear))
        row(name, bare, with_ids, job, at_least(job / bare, 0.8), windows)


def _drain(dataset: Any) -> None:
    """Inside TensorFlow, as Keras does it: a loop in Python would be what is measured."""
    dataset.reduce(0, lambda count, _: count + 1)


def load(settings: Settings) -> None:
    import tensorflow as tf

    def by_hand(pattern: str, spec: dict[str, Any], shuffle: bool, readers: int | None) -> Any:
        records = tf.data.TFRecordDataset(tf.io.gfile.glob(pattern), num_parallel_reads=readers)
        batches = (records.shuffle(10_000) if shuffle else records).batch(_BATCH)
        return batches.map(lambda each: tf.io.parse_example(each, spec), tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)

    columns = "by hand, one reader", "by hand, parallel reads", "load", "speed over the faster"
    heading(f"One pass in batches of {_BATCH}, scale {settings.scale / 2:g}, seconds", "input", "shuffle", *columns)
    out = settings.output()
    for name in settings.chosen(PARQUET):
        convert(settings.file(name, 0.5), out, num_shards=_SHARDS)
        theirs = partial(by_hand, str(out / "part-*"), shardmill.tensorflow.parse_spec(out))
        for shuffle in (False, True):
            ours = shardmill.tensorflow.load(out, batch_size=_BATCH, shuffle=shuffle)
            times = in_turns(
                *(partial(_drain, each) for each in (theirs(shuffle, None), theirs(shuffle, _SHARDS), ours))
            )
            row(name, "yes" if shuffle else "no", *times, at_least(min(times[:2]) / times[2], 1))
