"""Publishing staged shards, so that a dataset is whole or visibly incomplete.

A commit first writes an intent that says all that it will do. Each step can be repeated, so whoever
finds an intent can finish it.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from shardmill.dataset import intents
from shardmill.dataset.intents import Intent
from shardmill.dataset.manifest import Manifest
from shardmill.dataset.modes import ADDING_MODES, Target, present_files, stored_manifest
from shardmill.dataset.packing import missing_piece
from shardmill.dataset.pieces import Piece
from shardmill.dataset.places import MANIFEST, QUARANTINE, SUCCESS, Place
from shardmill.errors import DataError, ShardmillError, StorageError, StorageFailedError
from shardmill.storage import files
from shardmill.storage.locks import locked


class Staged(NamedTuple):
    """What a job has made."""

    home: str  # its folder's name, in the place's work folder
    manifest: Manifest
    shards: list[Piece]  # in the manifest's order, as are the side files
    side_files: list[Piece]
    inputs: list[str]
    fingerprint: str | None  # of the inputs, where the job can be run again


def look(place: Place) -> dict[str, int]:
    """The files at an output, once any earlier commit there is finished."""
    with locked(place.folder):
        intents.finish(place)
        return present_files(place)


def unacknowledged(target: Target, home: str, fingerprint: Callable[[], str]) -> Manifest | None:
    """What the same job committed, if it died before it could say so."""
    place = target.place
    with locked(place.folder):
        intents.finish(place)
        if files.size(intents.done_path(place, home)) is None:
            return None
        intent = intents.load(intents.done_path(place, home))
        is_same = intent.fingerprint == fingerprint()
        is_there = is_same and intent.publish.keys() <= present_files(place).keys()
        _clear(target, home)
    return Manifest.from_dict(intent.manifest) if is_there else None


def commit(target: Target, base: Manifest | None, staged: Staged) -> Manifest:
    """`base` is the dataset that the job found when it began."""
    place, new = target.place, staged.manifest
    with locked(place.folder):
        intents.finish(place)
        old = None
        with suppress(DataError):
            old = stored_manifest(place)
        # An engine may run this step again, and a scheduler may run a whole append again.
        if old and (new.runs[0] in old.runs or (target.mode == "append" and set(new.run_ids) & set(old.run_ids))):
            _clear(target, staged.home)
            return old
        present = present_files(place)
        target.check(present, staged.inputs)
        sizes = {file.path: file.size for file in files.children(place.staging(staged.home), recursive=True)[0]}
        for piece in (*staged.shards, *staged.side_files):
            if sizes.get(piece.path) != piece.size:
                raise missing_piece(piece.path)
        current = target.base(present, base)
        if current and not (_agree(current, new) or (base and _agree(current, base))):
            raise StorageError("another job changed its schema meanwhile", "Run this job again.", path=place.path)
        manifest, doomed = target.change(present, current, new)
        intent = _intent(place, staged, manifest, doomed, old)
        _declare(place, intent, new.runs[0], present)
        intents.carry_out(place, intent)
        _clear(target, staged.home)
    return manifest


def _intent(place: Place, staged: Staged, manifest: Manifest, doomed: list[str], old: Manifest | None) -> Intent:
    def paths(names: Iterable[str], pieces: list[Piece]) -> dict[str, str]:
        return {name: files.relative(piece.path, place.work) for name, piece in zip(names, pieces, strict=True)}

    listed, new = {shard.path for shard in manifest.shards}, staged.manifest
    shards = paths((shard.path for shard in new.shards), staged.shards)
    published = {name: path for name, path in shards.items() if name in listed}
    # What a step replaces is not removed, or repeating the commit would remove the new file.
    replaced = {*published, *new.side_files, SUCCESS, *([] if place.outside_manifest else [MANIFEST])}
    # A single file in another format has no manifest to list its quarantine.
    earlier = {*(old.side_files if old else ()), *([place.side_name(QUARANTINE)] if place.is_file else [])}
    return Intent(
        home=staged.home,
        fingerprint=staged.fingerprint,
        publish=published,
        remove=[name for name in doomed if name not in replaced],
        publish_beside=paths(new.side_files, staged.side_files),
        remove_beside=sorted(
            name for name in earlier - set(manifest.side_files) if name.startswith(place.side_name(""))
        ),
        manifest=manifest.to_dict(),
        keeps_manifest=manifest.format == "tfrecord" or not place.is_file or place.outside_manifest is not None,
        manifest_is_outside=place.outside_manifest is not None,
    )


def _declare(place: Place, intent: Intent, run: str, present: dict[str, int]) -> None:
    """Of two jobs without a lock, at least one sees the other's claim and revokes it, or sees what came of it."""
    claim = files.join(place.work, f"{run}.claim")
    files.put(claim, json.dumps(intent._asdict()).encode())
    for other in files.children(place.work)[0]:
        if other.path.endswith(".claim") and other.path != claim:
            files.remove(other.path)
    if files.size(place.intent) is not None or present_files(place) != present or files.size(claim) is None:
        files.remove(claim)
        raise StorageFailedError("another job is committing to it", "Run this job again.", path=place.path)
    files.move(claim, place.intent)


def _agree(first: Manifest, second: Manifest) -> bool:
    parts = "schema", "format", "compression", "partition_by", "splits"
    return all(getattr(first, part) == getattr(second, part) for part in parts)


def _clear(target: Target, home: str) -> None:
    """Other jobs may be adding to the dataset too. Once it is replaced, what they staged is of no use."""
    place = target.place
    done = intents.done_path(place, home)
    found, folders = ([], [place.staging(home)]) if target.mode in ADDING_MODES else files.children(place.work)
    files.in_parallel(files.remove_folder, folders)
    files.in_parallel(files.remove, {file.path for file in found if file.path.endswith(".done")} - {done})
    files.remove(done)
    with suppress(ShardmillError):  # a job that failed now would be run again, and not know that it is done
        files.remove_if_empty(place.work)


def abandon(place: Place, staging: str, new_folders: Iterable[str]) -> None:
    """Leave nothing of a run that publishes nothing, unless a commit has begun and must be finished."""
    with suppress(ShardmillError):
        if files.size(place.intent) is None:
            files.remove_folder(place.staging(staging))
            for folder in dict.fromkeys([files.parent(place.staging(staging)), place.work, *new_folders]):
                files.remove_if_empty(folder)


def missing_folders(place: Place) -> list[str]:
    """The folders that writing there will make, deepest first."""
    missing, folder = [], place.folder
    while "://" not in folder and not files.is_folder(folder):
        missing.append(folder)
        folder = files.parent(folder)
    return missing
