"""Publishing staged shards, so that a dataset is whole or visibly incomplete.

A commit first writes an intent that says all that it will do. Each step can be repeated, so whoever
finds an intent can finish it.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import NamedTuple

from shardmill.dataset.intents import Intent, carry_out, done_path, finish_interrupted, load_intent
from shardmill.dataset.manifest import Manifest
from shardmill.dataset.modes import Target, present_files
from shardmill.dataset.ownership import stored_manifest
from shardmill.dataset.packing import missing_piece
from shardmill.dataset.pieces import Piece
from shardmill.dataset.places import MANIFEST, QUARANTINE, SUCCESS, Place, index_name
from shardmill.errors import DataError, ShardmillError, StorageError, StorageFailedError
from shardmill.options.writing import ADDING_MODES
from shardmill.storage import files


class Staged(NamedTuple):
    """The files that a job has staged, ready to commit."""

    home: str  # its folder's name, in the place's work folder
    manifest: Manifest
    shards: list[Piece]  # in the manifest's order, as are the indexes and the side files
    indexes: list[Piece]
    side_files: list[Piece]
    inputs: list[str]
    fingerprint: str | None  # of the inputs, where the job can be run again
    # Asked under the lock, of the dataset as it then is: whether another job has added these very rows meanwhile.
    is_repeat: Callable[[Manifest], bool] = lambda _: False


@contextmanager
def settled(place: Place) -> Iterator[bool]:
    """Take the output's lock if its store has locks, finish an interrupted commit, and yield whether there was one."""
    with files.locked(place.folder):
        yield finish_interrupted(place)


def unacknowledged(target: Target, home: str, fingerprint: Callable[[], str]) -> Manifest | None:
    """Return the manifest that an earlier run of this job committed just before it died, if there is one."""
    place = target.place
    with settled(place):
        if files.size(done_path(place, home)) is None:
            return None
        intent = load_intent(done_path(place, home))
        is_same = intent.fingerprint == fingerprint()
        is_there = is_same and intent.publish.keys() <= present_files(place).keys()
        _clear(place, home)
    return Manifest.from_dict(intent.manifest) if is_there else None


def commit(target: Target, base: Manifest | None, staged: Staged) -> Manifest:
    """Publish the staged files and return the new manifest. `base` is the dataset that the job found at its start."""
    place, new = target.place, staged.manifest
    with settled(place) as has_helped:
        old = None
        with suppress(DataError):
            old = stored_manifest(place)
        if old and (new.runs[0] in old.runs or staged.is_repeat(old)):  # an engine may run this step again
            _clear(place, staged.home)
            return old
        if has_helped:  # that job may be alive, and still at its last steps
            raise _contested(place)
        present = present_files(place)
        target.check(present, staged.inputs)
        sizes = {file.path: file.size for file in files.children(place.staging(staged.home), recursive=True)[0]}
        for piece in (*staged.shards, *staged.indexes, *staged.side_files):
            if sizes.get(piece.path) != piece.size:
                raise missing_piece(piece.path)
        current = target.base(present, base)
        if current and not (_agree(current, new) or (base and _agree(current, base))):
            raise StorageError(
                "another job changed its schema or its recipe meanwhile", "Run this job again.", path=place.path
            )
        if current and not base and new.side_files and set(new.side_files) & set(current.side_files):
            raise StorageError("another job has begun this dataset meanwhile", "Run this job again.", path=place.path)
        manifest, doomed = target.change(present, current, new)
        intent = _intent(place, staged, manifest, doomed, old)
        # A power cut must not cost what was there, so the new files reach the disk before any old one is touched.
        if syncs := bool(present):
            paths = [piece.path for piece in (*staged.shards, *staged.indexes, *staged.side_files)]
            files.sync([*paths, *(folder for path in paths for folder in files.folders_between(path, place.folder))])
        _declare(place, intent, new.runs[0], present)
        if target.mode not in ADDING_MODES:
            _clear_others(place, staged.home)
        carry_out(place, intent, syncs=syncs)
        _clear(place, staged.home)
    return manifest


def _intent(place: Place, staged: Staged, manifest: Manifest, doomed: list[str], old: Manifest | None) -> Intent:
    def paths(names: Iterable[str], pieces: list[Piece]) -> dict[str, str]:
        return {name: files.relative(piece.path, place.work) for name, piece in zip(names, pieces, strict=True)}

    listed, new = {shard.path for shard in manifest.shards}, staged.manifest
    shards = paths((shard.path for shard in new.shards), staged.shards)
    published = {name: path for name, path in shards.items() if name in listed}
    if staged.indexes:
        offsets = paths(shards, staged.indexes)
        published |= {index_name(name): offsets[name] for name in published}
    if place.is_file and old and old.has_indexes:
        doomed = [*doomed, index_name(files.name(place.path))]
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
        keeps_manifest=manifest.has_records or not place.is_file or place.outside_manifest is not None,
        manifest_is_outside=place.outside_manifest is not None,
    )


def _declare(place: Place, intent: Intent, run: str, present: dict[str, int]) -> None:
    """Write the intent. Of two jobs without a lock, at least one sees the other's claim or its result, and stops."""
    claim = files.join(place.work, f"{run}.claim")
    files.put(claim, json.dumps(intent._asdict()).encode())
    files.sync([claim] if present else [])
    for other in files.children(place.work)[0]:
        if other.path.endswith(".claim") and other.path != claim:
            files.remove(other.path)
    if files.size(place.intent) is not None or present_files(place) != present or files.size(claim) is None:
        files.remove(claim)
        raise _contested(place)
    files.move(claim, place.intent)
    files.sync([place.work] if present else [])


def _contested(place: Place) -> StorageFailedError:
    return StorageFailedError("another job is committing to it", "Run this job again.", path=place.path)


def _agree(first: Manifest, second: Manifest) -> bool:
    layout = attrgetter("schema", "format", "compression", "partition_by")
    recipes = [each.recipe and (each.recipe.options, each.recipe.encodings) for each in (first, second)]
    return layout(first) == layout(second) and bool(first.splits) == bool(second.splits) and recipes[0] == recipes[1]


def _clear_others(place: Place, home: str) -> None:
    """Remove what other jobs staged for the dataset that is being replaced. The intent keeps them from committing."""
    found, folders = files.children(place.work)
    files.in_parallel(files.remove_folder, set(folders) - {place.staging(home)})
    files.in_parallel(files.remove, [file.path for file in found if file.path.endswith(".done")])


def _clear(place: Place, home: str) -> None:
    files.remove_folder(place.staging(home))
    files.remove(done_path(place, home))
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
