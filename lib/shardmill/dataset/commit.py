"""Publishing staged shards, so that a dataset is whole or visibly incomplete.

A commit first writes an intent that says all that it will do. Each step can be repeated, so whoever
finds an intent can finish it.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from shardmill.dataset import Mode
from shardmill.dataset.manifest import Manifest, checked_inside
from shardmill.dataset.packing import missing_piece
from shardmill.dataset.pieces import Piece
from shardmill.dataset.places import MANIFEST, SUCCESS, WORK, Place
from shardmill.errors import DataError, ShardmillError, StorageError, listing
from shardmill.storage import files

# Shards and markers as Shardmill, Spark, Hadoop, Beam and TFDS name them, and Hadoop's checksums of those.
_SHARD = r"part-(?:[mr]-)?[0-9]{5,}(?:[-.][^/]*)?|[^/]*-[0-9]{5,}-of-[0-9]{5,}(?:\.[^/]*)?"
_MARKER = rf"{SUCCESS}|_(?:started|committed)_[^/]+"
_OWN = re.compile(rf"(?:[^/=]+=[^/]*/)*(?:{_SHARD}|{_MARKER}|\.(?:{_SHARD}|{_MARKER})\.crc)|{re.escape(MANIFEST)}")
_HARMLESS = (".DS_Store", "Thumbs.db")


def make_way(place: Place, mode: Mode, inputs: Iterable[str]) -> list[str]:
    """Finish any earlier commit, and return the files that this one would replace. Refuse where it may not."""
    finish(place)
    path = place.path
    if place.is_file:
        if files.is_folder(path):
            raise StorageError("it is a folder, but this job writes one file", "Choose another output.", path=path)
        old = [files.name(path)] if files.size(path) is not None else []
    else:
        if files.size(path) is not None:
            raise StorageError("it is a file, but this job writes a folder", "Choose another output.", path=path)
        names = (files.relative(file.path, path) for file in files.children(path, recursive=True)[0])
        old = sorted(name for name in names if not name.startswith(f"{WORK}/") and files.name(name) not in _HARMLESS)
    if old and mode == "error":
        raise StorageError("the output already exists", "Pass --mode overwrite, or choose another output.", path=path)
    if not place.is_file and (others := [name for name in old if not _OWN.fullmatch(name)]):
        cause = f"overwrite removes only a dataset's own files, and this folder also holds {listing(others, 3)}"
        raise StorageError(cause, "Move them away, or choose another output.", path=path)
    if old:
        doomed = {files.identity(files.join(place.folder, name)) for name in old}
        if any(files.identity(source) in doomed for source in inputs):
            raise StorageError("the output holds this job's own input", "Choose another output.", path=path)
    return old


def commit(place: Place, mode: Mode, manifest: Manifest, pieces: list[Piece], inputs: Iterable[str]) -> None:
    run = manifest.runs[-1]
    finish(place)
    if _is_published(place, run):  # an engine may run this step again
        return
    staged = dict(files.children(place.staging(run))[0])
    for piece in pieces:
        if staged.get(piece.path) != piece.size:
            raise missing_piece(piece.path)
    old = make_way(place, mode, inputs)
    published = {
        shard.path: files.relative(piece.path, place.work) for shard, piece in zip(manifest.shards, pieces, strict=True)
    }
    intent = {
        "publish": published,
        # What a step replaces is not removed, or repeating the commit would remove the new file.
        "remove": [name for name in old if name not in published and name != MANIFEST],
        "manifest": manifest.to_dict() if manifest.format == "tfrecord" or not place.is_file else None,
    }
    files.write_bytes(place.intent, json.dumps(intent).encode(), staging=place.staging(run))
    _carry_out(place, intent)


def _is_published(place: Place, run: str) -> bool:
    with suppress(ShardmillError):
        return run in Manifest.load(place.manifest).runs
    return False


def finish(place: Place) -> None:
    """Roll forward a commit that was interrupted."""
    if files.size(place.intent) is None:
        return
    try:
        intent = json.loads(files.read_bytes(place.intent))
        for name in (*intent["publish"], *intent["publish"].values(), *intent["remove"]):
            checked_inside(name)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(
            f"it is damaged: {error}", "Delete the output and write it again.", path=place.intent
        ) from error
    _carry_out(place, intent, keeps_work=True)


def _carry_out(place: Place, intent: dict[str, Any], *, keeps_work: bool = False) -> None:
    def remove(name: str) -> None:
        files.remove(path := files.join(place.folder, name))
        while (path := files.parent(path)) != place.folder:
            files.remove_if_empty(path)

    def publish(name: str) -> None:
        staged, final = files.join(place.work, intent["publish"][name]), files.join(place.folder, name)
        if files.size(staged) is not None:
            files.move(staged, final)
        elif files.size(final) is None:
            raise StorageError(
                "an unfinished commit has lost this shard", "Delete the output and write it again.", path=final
            )

    success = files.join(place.folder, SUCCESS)
    if not place.is_file:
        files.remove(success)
    files.in_parallel(remove, intent["remove"])
    files.in_parallel(publish, intent["publish"])
    if intent["manifest"] is None:
        files.remove(place.manifest)
    else:
        content = json.dumps(intent["manifest"], indent=1, ensure_ascii=False) + "\n"
        files.write_bytes(place.manifest, content.encode(), staging=place.work)
    if not place.is_file:
        files.write_bytes(success, b"", staging=place.work)
    files.remove(place.intent)
    if not keeps_work:  # the job that found the intent may have staged files of its own
        files.remove_folder(place.work)


def abandon(place: Place, run: str, new_folders: Iterable[str]) -> None:
    """Leave nothing of a failed run, unless its commit has begun and must be finished."""
    with suppress(ShardmillError):
        if files.size(place.intent) is None:
            files.remove_folder(place.staging(run))
            for folder in (place.work, *new_folders):
                files.remove_if_empty(folder)


def missing_folders(place: Place) -> list[str]:
    """The folders that writing there will make, deepest first."""
    missing, folder = [], place.folder
    while "://" not in folder and not files.is_folder(folder):
        missing.append(folder)
        folder = files.parent(folder)
    return missing
