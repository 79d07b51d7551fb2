"""Publishing staged shards, so that a dataset is whole or visibly incomplete.

A commit first writes an intent that says all that it will do. Each step can be repeated, so whoever
finds an intent can finish it.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from shardmill.dataset.manifest import Manifest, checked_inside
from shardmill.dataset.modes import ADDING_MODES, Target, present_files, stored_manifest
from shardmill.dataset.packing import missing_piece
from shardmill.dataset.pieces import Piece
from shardmill.dataset.places import MANIFEST, SUCCESS, Place
from shardmill.errors import DataError, ShardmillError, StorageError
from shardmill.storage import files
from shardmill.storage.locks import locked

_START_OVER = "Delete the output and write it again."


def look(place: Place) -> dict[str, int]:
    """The files at an output, once any earlier commit there is finished."""
    with locked(place.folder):
        _finish(place)
        return present_files(place)


def commit(
    target: Target, base: Manifest | None, new: Manifest, pieces: list[Piece], inputs: Iterable[str]
) -> Manifest:
    """`base` is the dataset that the job found when it began, and `new` describes the pieces."""
    place, (run,) = target.place, new.runs
    with locked(place.folder):
        _finish(place)
        with suppress(DataError):
            now = stored_manifest(place)
            # An engine may run this step again, and a scheduler may run a whole append again.
            if now and (run in now.runs or (target.mode == "append" and set(new.run_ids) & set(now.run_ids))):
                abandon(place, run, ())
                return now
        staged = dict(files.children(place.staging(run))[0])
        for piece in pieces:
            if staged.get(piece.path) != piece.size:
                raise missing_piece(piece.path)
        present = present_files(place)
        target.check(present, inputs)
        current = target.base(present, base)
        if current and not (_agree(current, new) or (base and _agree(current, base))):
            raise StorageError("another job changed its schema meanwhile", "Run this job again.", path=place.path)
        manifest, doomed = target.change(present, current, new)
        listed = {shard.path for shard in manifest.shards}
        published = {
            shard.path: files.relative(piece.path, place.work)
            for shard, piece in zip(new.shards, pieces, strict=True)
            if shard.path in listed
        }
        # What a step replaces is not removed, or repeating the commit would remove the new file.
        replaced = {*published, SUCCESS, *([] if place.outside_manifest else [MANIFEST])}
        keeps_manifest = manifest.format == "tfrecord" or not place.is_file or place.outside_manifest
        intent = {
            "publish": published,
            "remove": [name for name in doomed if name not in replaced],
            "manifest": manifest.to_dict() if keeps_manifest else None,
            "manifest_is_outside": place.outside_manifest is not None,
        }
        files.write_bytes(place.intent, json.dumps(intent).encode(), staging=place.staging(run))
        _carry_out(place, intent)
        # Other jobs may be adding to the dataset too. Once it is replaced, what they staged is of no use.
        files.remove_folder(place.staging(run) if target.mode in ADDING_MODES else place.work)
        files.remove_if_empty(place.work)
    return manifest


def _agree(first: Manifest, second: Manifest) -> bool:
    return all(
        getattr(first, part) == getattr(second, part) for part in ("schema", "format", "compression", "partition_by")
    )


def _finish(place: Place) -> None:
    """Roll forward a commit that was interrupted."""
    if files.size(place.intent) is None:
        return
    try:
        intent = json.loads(files.read_bytes(place.intent))
        for name in (*intent["publish"], *intent["publish"].values(), *intent["remove"]):
            checked_inside(name)
        is_outside = intent["manifest_is_outside"]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(f"it is damaged: {error}", _START_OVER, path=place.intent) from error
    if is_outside and not place.outside_manifest:
        raise StorageError("a job was stopped while publishing it", "Give that job's --manifest.", path=place.path)
    _carry_out(place if is_outside else Place(place.path, place.is_file), intent)
    for staging in {files.parent(staged) for staged in intent["publish"].values()} - {"/"}:
        files.remove_folder(files.join(place.work, staging))
    files.remove_if_empty(place.work)


def _carry_out(place: Place, intent: dict[str, Any]) -> None:
    def remove(name: str) -> None:
        files.remove(path := files.join(place.folder, name))
        while (path := files.parent(path)) != place.folder:
            files.remove_if_empty(path)

    def publish(name: str) -> None:
        staged, final = files.join(place.work, intent["publish"][name]), files.join(place.folder, name)
        if files.size(staged) is not None:
            files.move(staged, final)
        elif files.size(final) is None:
            raise StorageError("an unfinished commit has lost this shard", _START_OVER, path=final)

    success = files.join(place.folder, SUCCESS)
    if not place.is_file:
        files.remove(success)
    files.in_parallel(remove, intent["remove"])
    files.in_parallel(publish, intent["publish"])
    if intent["manifest"] is None:
        files.remove(place.manifest)
    else:
        staging = files.parent(place.manifest) if place.outside_manifest else place.work
        files.write_bytes(place.manifest, _manifest_text(intent["manifest"]).encode(), staging=staging)
    if not place.is_file:
        files.write_bytes(success, b"", staging=place.work)
    files.remove(place.intent)


def _manifest_text(content: dict[str, Any]) -> str:
    """Indented, but with each shard on one line."""
    head = json.dumps({key: value for key, value in content.items() if key != "shards"}, indent=1, ensure_ascii=False)
    shards = ",\n".join(f"  {json.dumps(shard, ensure_ascii=False)}" for shard in content["shards"])
    return f'{head[:-2]},\n "shards": [\n{shards}\n ]\n}}\n'


def abandon(place: Place, run: str, new_folders: Iterable[str]) -> None:
    """Leave nothing of a run that publishes nothing, unless a commit has begun and must be finished."""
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
