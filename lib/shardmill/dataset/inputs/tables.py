"""Folders in which a log says which files count. Delta's is followed, and the others are refused."""

import re
from collections.abc import Iterable
from functools import cache

from shardmill.dataset.inputs import delta
from shardmill.dataset.inputs.choosing import named_format
from shardmill.dataset.inputs.entries import InputFile
from shardmill.errors import DataError, StorageError
from shardmill.storage import files
from shardmill.storage.files import File
from shardmill.storage.globs import is_hidden

_ICEBERG = "metadata"
_KINDS = {
    delta.LOG: "a Delta table",
    _ICEBERG: "an Iceberg table",
    ".hoodie": "a Hudi table",
    "_spark_metadata": "the sink of a Spark stream",
}
_MARK = re.compile(
    r"/(?:(_delta_log|_spark_metadata)/|(\.hoodie)(?:/|_partition_metadata)|(metadata)/[^/]+\.metadata\.json(\.gz)?$)"
)


def _marks(found: Iterable[File]) -> dict[str, str]:
    """The folders that these files show to be tables, each with its log's name. Delta may keep others' logs too."""
    marks: dict[str, str] = {}
    for file in found:
        if (mark := _MARK.search(file.path)) and marks.get(folder := file.path[: mark.start()]) != delta.LOG:
            marks[folder] = mark[1] or mark[2] or mark[3]
    return marks


def _may_be_in_table(entry: InputFile) -> bool:
    """Saves asking a store about the folders of files that no such table has."""
    format = named_format(entry)
    if entry.manifest or (format and format.takes_any_file):
        return False
    return files.name(entry.file.path).startswith("part-") or bool(format and not format.has_blocks)


class TableFinder:
    def __init__(self) -> None:
        self.snapshots: dict[str, delta.Snapshot] = {}
        self._around = cache(self._table_around)

    def _open(self, folder: str, log: str) -> delta.Snapshot:
        if log != delta.LOG:
            cause = f"it is {_KINDS[log]}, and only its {log} folder tells which files hold its rows"
            raise DataError(cause, delta.BY_DATAFRAME, path=folder)
        if folder not in self.snapshots:
            self.snapshots[folder] = delta.snapshot(folder)
        return self.snapshots[folder]

    def _table_around(self, folder: str) -> str | None:
        """The Delta table that a folder is, or is a partition of."""
        if "=" in files.name(folder):
            return self._around(files.parent(folder))
        places = [(folder, log) for log in _KINDS] + [(files.parent(folder), _ICEBERG)] * (files.name(folder) == "data")
        for home, log in places:
            try:
                path = files.join(home, log)
                is_table = home in _marks(files.children(path)[0]) if log == _ICEBERG else files.is_folder(path)
            except StorageError:  # a user may be allowed only the files themselves
                return None
            if is_table:
                self._open(home, log)
                return home
        return None

    def _entry(self, table: str, path: str, file: File | None) -> InputFile:
        schema, live = self.snapshots[table]
        size, values = live[path]
        file = file or files.described(path)  # it may have been committed since the folder was listed
        if file is None or file.size != size:
            fault = "it is missing" if file is None else f"with {size} bytes, and it has {file.size}"
            raise DataError(f"its Delta table lists this file, but {fault}", "Restore the table.", path=path)
        return InputFile(file, folders=values, declared=schema, table=table)

    def in_folder(self, folder: str, entries: list[InputFile], hidden: list[File]) -> list[InputFile]:
        """A folder's files, with each table's live files in place of all that lies in it."""
        marks = _marks([*hidden, *(each.file for each in entries if _ICEBERG in each.file.path)])
        homes = [home for home in marks if f"{home}/".startswith(f"{folder}/")]
        homes = sorted(home for home in homes if not is_hidden(files.relative(f"{home}/", folder)))
        for home in homes:
            self._open(home, marks[home])
        is_part = "=" in files.name(folder) or files.name(folder) == "data"
        if is_part and not homes and any(map(_may_be_in_table, entries)) and (above := self._around(folder)):
            homes = [above]
        if not homes:
            return entries
        listed, inside = {each.file.path: each.file for each in entries}, tuple(f"{home}/" for home in homes)
        entries = [each for each in entries if not each.file.path.startswith(inside)]
        for home in homes:
            live = (path for path in self.snapshots[home].live if path.startswith(f"{folder}/"))
            entries += [self._entry(home, path, listed.get(path)) for path in live]
        if not entries:
            raise DataError("the Delta table has no rows here", "Check the path.", path=folder)
        return entries

    def named(self, entries: list[InputFile], *, is_literal: bool) -> list[InputFile]:
        """Of the files of a table, a glob gives the live ones."""
        chosen = []
        for entry in entries:
            path = entry.file.path
            if not (table := _may_be_in_table(entry) and self._around(files.parent(path))):
                chosen.append(entry)
            elif path in self.snapshots[table].live:
                chosen.append(self._entry(table, path, entry.file))
            elif is_literal:
                remedy = "Name the table's folder. To read this file all the same, copy it out."
                raise DataError("it lies in a Delta table, and is not among its live files", remedy, path=path)
        return chosen
