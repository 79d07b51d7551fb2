"""What a job does where a row is a whole file: their folders' splits and classes, and their names on the way back."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from shardmill.dataset.inputs import InputFile, Inputs
from shardmill.dataset.pieces import Piece
from shardmill.errors import DataError, StorageError, excerpt
from shardmill.formats import Format
from shardmill.formats.base import Section
from shardmill.formats.class_folders import FolderTree
from shardmill.formats.files import weight_of_file
from shardmill.storage import files


@dataclass
class FilesInTree(Inputs):
    """Files, with the tree of all that were found. Leaving some out therefore shifts no label.

    An entry's name is only its folder's, up to the last slash. Files share that, which saves memory.
    """

    format: Format = field(kw_only=True)
    tree: FolderTree = field(kw_only=True)


def in_tree(inputs: Inputs, format: Format, classes: Sequence[str]) -> FilesInTree:
    """Give each file its split. A manifest around the files describes the rows that they were, so it is dropped."""
    entries = inputs.entries
    folders = {folder: folder for folder in dict.fromkeys(map(_folder, entries))}
    tree = FolderTree.of(folders, classes)
    for index, entry in enumerate(entries):  # in place, as there may be millions
        folder = folders[_folder(entry)]
        entries[index] = InputFile(entry.file, folders=entry.folders, name=folder, split=tree.splits.get(folder))
    return FilesInTree(**vars(inputs), format=format, tree=tree)


def _folder(entry: InputFile) -> str:
    return entry.name[: entry.name.rfind("/") + 1]


def with_full_names(entries: list[InputFile]) -> list[InputFile]:
    return [replace(entry, name=entry.name + files.name(entry.file.path)) for entry in entries]


def file_sections(entries: list[InputFile]) -> list[Section]:
    return [
        Section(each.file, 0, 1, weight_of_file(each.file), 1, each.name, folders=each.folders, split=each.split)
        for each in entries
    ]


def refuse_clashes(pieces: list[Piece], output: str) -> None:
    """Refuse the staged files, each of which has its path as its group, unless all can lie in the output."""
    staged = pieces[0].path if pieces else None
    ignores_case = staged and files.size(files.join(files.parent(staged), files.name(staged).upper())) is not None
    names = [unicodedata.normalize("NFC", each.group).casefold() if ignores_case else each.group for each in pieces]
    folders = {name[:index] for name in names for index, character in enumerate(name) if character == "/"}
    taken: set[str] = set()
    for name, piece in zip(names, pieces, strict=True):
        if name in taken or name in folders:
            other = "another row's file" if name in taken else "a folder in another row's path"
            remedy = "Give each row a path of its own, or choose the rows with --where or --input-split."
            raise DataError(f"{excerpt(piece.group)} is also {other}", remedy, path=output, column="path")
        taken.add(name)
    if "://" not in output:
        top = files.absolute(files.identity(output))
        for folder in sorted({piece.group.rpartition("/")[0] for piece in pieces} - {""}):
            if files.absolute(files.identity(path := files.join(output, folder))) != files.absolute(
                files.join(top, folder)
            ):
                cause = "it is reached through a link, so its files could land outside the output"
                raise StorageError(cause, "Remove the link, or choose another output.", path=path)
