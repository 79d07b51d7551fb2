"""Finds a job's input files, and holds them against their manifests."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache

from shardmill.dataset.manifest import Manifest
from shardmill.dataset.places import INTENT, MANIFEST, WORK, Place
from shardmill.errors import DataError, ShardmillError, StorageError
from shardmill.formats.base import Stored
from shardmill.formats.names import Format, format_of
from shardmill.formats.tfrecord import is_tfrecord
from shardmill.storage import files
from shardmill.storage.files import File
from shardmill.storage.listing import expand, is_hidden, natural_order

# What people and tools keep beside data, and which holds no rows.
_SIDE_FILE = re.compile(
    r"(.*\.(md|pbtxt|ya?ml|tfindex|crc)|readme(\.\w+)?|licen[sc]e(\.\w+)?|thumbs\.db|desktop\.ini|~\$.*"
    r"|dataset_info\.json|features\.json|.*_\$folder\$)",
    re.IGNORECASE,
)
_REWRITE = "Restore the dataset, or write it again."


@dataclass(frozen=True)
class Source:
    file: File
    manifest: Manifest | None = None
    stored: Stored | None = None


@dataclass
class Inputs:
    sources: list[Source] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # side files in folders


def _fail(error: ShardmillError) -> None:
    raise error


def discover(
    paths: Iterable[str], output: str | None = None, on_fault: Callable[[ShardmillError], None] = _fail
) -> Inputs:
    """Each file once: the paths in the order given, and a folder's or a glob's files in natural order."""
    finder = _Finder(output, on_fault)
    found: dict[str, Source] = {}
    for path in paths:
        named, folders = expand(path)
        if named and named[0].path != path:
            named = [file for file in named if not finder.is_output(file.path)]
        sources = [*map(finder.file, named), *(source for folder in folders for source in finder.folder(folder))]
        if not sources and not finder.faults:
            cause = "it holds no data files" if folders else "no file, folder or glob matches this"
            raise StorageError(cause, "Check the path.", path=path)
        sources.sort(key=lambda source: natural_order(source.file.path))
        for source in sources:
            found.setdefault(source.file.path, source)
    return Inputs(list(found.values()), finder.skipped)


def _incomplete(path: str) -> DataError:
    return DataError(
        "the dataset is incomplete: a job is publishing it, or was stopped while doing so",
        "Wait for that job, or run it again.",
        path=path,
    )


class _Finder:
    def __init__(self, output: str | None, on_fault: Callable[[ShardmillError], None]) -> None:
        self._output, self._on_fault = output, on_fault
        self.skipped: list[str] = []
        self.faults = 0
        self._listed = cache(self._read_manifest)

    def _fault(self, error: ShardmillError) -> None:
        self.faults += 1
        self._on_fault(error)

    def is_output(self, path: str) -> bool:
        return self._output is not None and f"{path}/".startswith(f"{self._output}/")

    def _read_manifest(self, place: Place) -> dict[str, Source] | None:
        if files.size(place.intent) is not None:
            raise _incomplete(place.path)
        if files.size(place.manifest) is None:
            return None
        manifest = Manifest.load(place.manifest)
        sources = (
            Source(
                File(files.join(place.folder, shard.path), shard.bytes),
                manifest,
                Stored(manifest.schema, shard.records, shard.crc32c),
            )
            for shard in manifest.shards
        )
        return {source.file.path: source for source in sources}

    def file(self, file: File) -> Source:
        listed = self._listed(Place(file.path, is_file=True))
        if listed is None:
            listed = self._listed(Place(files.parent(file.path)))
        if listed is None or file.path not in listed:
            return Source(file)
        source = listed[file.path]
        if source.file.size != file.size:
            cause = f"it has {file.size} bytes, but its manifest says {source.file.size}"
            self._fault(DataError(cause, _REWRITE, path=file.path))
        return Source(file, source.manifest, source.stored)

    def folder(self, folder: str) -> list[Source]:
        # An output inside the input folder is no input, unless it is that very folder.
        excludes = folder != self._output and not self.is_output(folder)
        every = [
            file for file in files.children(folder, recursive=True)[0] if not (excludes and self.is_output(file.path))
        ]
        paths = {file.path for file in every}
        datasets = []
        for path in sorted(paths):
            home = files.parent(files.parent(path) if path.endswith(f"/{WORK}/{INTENT}") else path)
            if path in (files.join(home, MANIFEST), files.join(home, WORK, INTENT)) and not is_hidden(
                files.relative(f"{home}/", folder)
            ):
                datasets.append(home)
                for shard in self._listed(Place(home)) or ():
                    if shard not in paths:
                        self._fault(DataError("its manifest lists this shard, but it is missing", _REWRITE, path=shard))
        sources = []
        for file in every:
            if is_hidden(files.relative(file.path, folder)):
                continue
            source = self.file(file)
            if source.manifest is None and _SIDE_FILE.fullmatch(files.name(file.path)):
                self.skipped.append(file.path)
            elif source.manifest is None and files.parent(file.path) in datasets:
                remedy = "Move it away, or name the files to read with a glob."
                self._fault(DataError("it lies in a dataset whose manifest does not list it", remedy, path=file.path))
            else:
                sources.append(source)
        return sources


def _format(source: Source) -> Format | None:
    if source.manifest:
        return source.manifest.format
    if (named := format_of(source.file.path)) or not source.file.size:
        return named
    with files.open_read(source.file.path) as stream:
        if stream.read(4) == b"PAR1":
            return "parquet"
    if is_tfrecord(source.file):
        return "tfrecord"
    raise DataError(
        "neither its name nor its content tells its format",
        "Say which it is with --from, or leave it out with a glob.",
        path=source.file.path,
    )


def common_format(sources: list[Source]) -> Format:
    first: dict[Format, str] = {}
    for source, format in zip(sources, files.in_parallel(_format, sources), strict=True):
        if format:
            first.setdefault(format, source.file.path)
    if len(first) > 1:
        raise DataError(
            "the input mixes formats: " + " but ".join(f"{path} is {format}" for format, path in first.items()),
            "Choose the files with a glob, or read them all one way with --from.",
        )
    return next(iter(first), "tfrecord")
