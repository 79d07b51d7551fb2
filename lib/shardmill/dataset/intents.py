"""An intent: all that a commit will do, in steps that anyone can repeat."""

import json
from typing import Any, NamedTuple

from shardmill.dataset.manifest import checked_inside
from shardmill.dataset.places import SUCCESS, Place
from shardmill.errors import DataError, StorageError
from shardmill.storage import files

_START_OVER = "Delete the output and write it again."


class Intent(NamedTuple):
    home: str
    fingerprint: str | None
    publish: dict[str, str]  # each name in the dataset, with the staged file's in the work folder
    remove: list[str]
    publish_beside: dict[str, str]  # the same for side files, which lie beside the manifest
    remove_beside: list[str]
    manifest: dict[str, Any]
    keeps_manifest: bool
    manifest_is_outside: bool


def done_path(place: Place, home: str) -> str:
    """Return where a finished intent is kept until its job ends, so that a rerun adds no rows twice."""
    return files.join(place.work, f"{home}.done")


def load_intent(path: str) -> Intent:
    try:
        intent = Intent(**json.loads(files.read_bytes(path)))
        moves = [*intent.publish.items(), *intent.publish_beside.items()]
        for name in (intent.home, *(name for move in moves for name in move), *intent.remove, *intent.remove_beside):
            checked_inside(name)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(f"it is damaged: {error}", _START_OVER, path=path) from error
    return intent


def finish_interrupted(place: Place) -> bool:
    """Roll forward a commit that was interrupted, if there is one."""
    if files.size(place.intent) is None:
        return False
    intent = load_intent(place.intent)
    if intent.manifest_is_outside and not place.outside_manifest:
        raise StorageError("a job was stopped while publishing it", "Give that job's --manifest.", path=place.path)
    carry_out(place if intent.manifest_is_outside else Place(place.path, place.is_file), intent)
    files.remove_folder(place.staging(intent.home))
    files.remove_if_empty(place.work)
    return True


def carry_out(place: Place, intent: Intent, *, syncs: bool = True) -> None:
    """Take each step. If it `syncs`, all are on the disk before the intent goes."""

    def publish(move: tuple[str, str]) -> None:
        final, staged = move[0], files.join(place.work, move[1])
        if files.size(staged) is not None:
            files.move(staged, final)
        elif files.size(final) is None:
            raise StorageError("an unfinished commit has lost this shard", _START_OVER, path=final)

    success = files.join(place.folder, SUCCESS)
    if not place.is_file:
        files.remove(success)
    doomed = [*(files.join(place.folder, name) for name in intent.remove), *map(place.side_path, intent.remove_beside)]
    files.in_parallel(files.remove, dict.fromkeys(doomed))
    emptied = {name[:index] for name in intent.remove for index, character in enumerate(name) if character == "/"}
    for folder in sorted(emptied, reverse=True):
        files.remove_if_empty(files.join(place.folder, folder))
    moves = [(files.join(place.folder, name), staged) for name, staged in intent.publish.items()]
    beside = [(place.side_path(name), staged) for name, staged in intent.publish_beside.items()]
    files.in_parallel(publish, moves if place.outside_manifest else moves + beside)
    for final, staged in beside if place.outside_manifest else ():  # which may be in another store
        content = files.read_bytes(files.join(place.work, staged))
        files.write_bytes(final, content, staging=files.parent(final), syncs=syncs)
    if intent.keeps_manifest:
        scratch = files.parent(place.manifest) if place.outside_manifest else place.staging(intent.home)
        files.write_bytes(place.manifest, _manifest_text(intent.manifest).encode(), staging=scratch, syncs=syncs)
    else:
        files.remove(place.manifest)
    if not place.is_file:
        files.put(success, b"")
    if syncs:
        changed = [files.join(place.folder, name) for name in (*intent.remove, *intent.publish, SUCCESS)]
        folders = {folder for path in changed for folder in files.folders_between(path, place.folder)}
        files.sync(filter(files.is_folder, [folder for folder in folders if "://" not in folder]))
        files.sync([files.parent(place.manifest)])
    if intent.fingerprint is None:
        files.remove(place.intent)
    else:
        files.move(place.intent, done_path(place, intent.home))


def _manifest_text(content: dict[str, Any]) -> str:
    """Spell a manifest as indented JSON, with each intake and each shard on one line."""
    lists = [key for key in ("intakes", "shards") if key in content]
    text = json.dumps({key: value for key, value in content.items() if key not in lists}, indent=1, ensure_ascii=False)
    for key in lists:
        lines = ",".join(f"\n  {json.dumps(each, ensure_ascii=False)}" for each in content[key])
        text = f'{text[:-2]},\n "{key}": [{lines}\n ]\n}}'
    return text + "\n"
