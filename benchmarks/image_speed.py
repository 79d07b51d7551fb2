"""Many small images, beside a loop that reads them, opens their headers and writes as many bytes."""

import os
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from job_speed import convert, write_plainly
from measuring import Settings, at_most, heading, in_turns, row

_IMAGES, _CLASSES, _SIDE, _SIZES = 20_000, 100, 64, 48


def class_folders(settings: Settings, *, has_own_tables: bool = False) -> Path:
    """JPEG files of many sizes. Unless each has its own Huffman tables, their headers differ in nothing else."""
    count = int(_IMAGES * settings.scale)
    folder, random = (
        settings.folder / f"images-{count}-{has_own_tables}-{settings.seed}",
        np.random.default_rng(settings.seed),
    )
    for index in range(0 if folder.exists() else count):
        (own := folder / f"class{index % _CLASSES}").mkdir(parents=True, exist_ok=True)
        shape = _SIDE - _SIZES // 2 + random.integers(_SIZES), _SIDE, 3
        Image.fromarray(random.integers(0, 256, shape, np.uint8)).save(own / f"{index}.jpg", optimize=has_own_tables)
    return folder


def floor(folder: Path, output: Path, size: int) -> None:
    for parent, _, names in os.walk(folder):
        for name in names:
            with open(f"{parent}/{name}", "rb") as file:
                Image.open(BytesIO(file.read()))
    write_plainly(output, size)


def run(settings: Settings) -> None:
    heading("Small JPEG files in class folders", "images", "headers", "MB", "floor, s", "job, s", "job over floor")
    for headers in ("alike", "all different"):
        job = partial(convert, folder := class_folders(settings, has_own_tables=headers != "alike"), settings.output())
        settings.clear()
        manifest = job()
        least, own = in_turns(partial(floor, folder, settings.output(), manifest.bytes), job, before=settings.clear)
        row(f"{manifest.records:,}", headers, manifest.bytes // 10**6, least, own, at_most(own / least, 1.5))
