"""Many small images, beside a loop that reads them, opens their headers and writes as many bytes."""

import os
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from job_speed import convert, write_plainly
from measuring import Settings, at_most, heading, in_turns, row

_IMAGES, _CLASSES, _SIDE = 20_000, 100, 64


def class_folders(settings: Settings, sizes: int = 1) -> Path:
    count = int(_IMAGES * settings.scale)
    folder, random = settings.folder / f"images-{count}-{sizes}-{settings.seed}", np.random.default_rng(settings.seed)
    for index in range(0 if folder.exists() else count):
        (own := folder / f"class{index % _CLASSES}").mkdir(parents=True, exist_ok=True)
        shape = _SIDE - sizes // 2 + random.integers(sizes), _SIDE, 3
        Image.fromarray(random.integers(0, 256, shape, np.uint8)).save(own / f"{index}.jpg")
    return folder


def floor(folder: Path, output: Path, size: int) -> None:
    for parent, _, names in os.walk(folder):
        for name in names:
            with open(f"{parent}/{name}", "rb") as file:
                Image.open(BytesIO(file.read()))
    write_plainly(output, size)


def run(settings: Settings) -> None:
    heading("Small JPEG files in class folders", "images", "sizes", "MB", "floor, s", "job, s", "job over floor")
    for sizes in (1, 48):  # images of one size share their header, which the job then parses only once
        job = partial(convert, folder := class_folders(settings, sizes), settings.output())
        settings.clear()
        manifest = job()
        least, own = in_turns(partial(floor, folder, settings.output(), manifest.bytes), job, before=settings.clear)
        row(f"{manifest.records:,}", sizes, manifest.bytes // 10**6, least, own, at_most(own / least, 1.5))
