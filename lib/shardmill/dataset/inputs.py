"""Finds a job's input files, and holds them against their manifests."""

import re
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field, replace
from functools import cache

from shardmill import formats
from shardmill.dataset import partitions
from shardmill.dataset.manifest import Manifest
from shardmill.dataset.places import INTENT, MANIFEST, OUR_SHARD, WORK, Place
from shardmill.dataset.recipe import Dataset
from shardmill.errors import DataError, ShardmillError, StorageError, UsageError, did_you_mean
from shardmill.formats.base import Mark, SharedSchema, Stored
from shardmill.formats.tfrecord.framing import is_tfrecord
from shardmill.storage import files
from shardmill.storage.files import File
from shardmill.storage.globs import expand, is_hidden, natural_order

# What people and tools keep beside data, and which holds no rows.
_NOT_DATA = re.compile(
    r"(.*\.(md|pbtxt|ya?ml|tfindex|crc)|readme(\.\w+)?|licen[sc]e(\.\w+)?|thumbs\.db|desktop\.ini|~\$.*"
    r"|dataset_info\.json|features\.json|.*_\$folder\$)",
    re.IGNORECASE,
)
OnFault = Callable[[ShardmillError], None]
_REWRITE = "Restore the dataset, or write it again."


@dataclass(frozen=True)
class InputFile:
    """A file to read, with what its manifest and its folders say about it."""

    file: File
    dataset: Dataset | None = None
    stored: Stored | None = None
    folders: tuple[tuple[str, str | None], ...] = ()
    name: str = ""  # its path below what was named
    split: str | None = None  # train, test or the like

    @property
    def manifest(self) -> Manifest | None:
        return self.dataset.manifest if self.dataset else None


@dataclass
class Inputs:
    entries: list[InputFile] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # files in folders that hold no rows, such as a README
    in_output: list[File] = field(default_factory=list)  # files that were passed over only for being the output


def _fail(error: ShardmillError) -> None:
    raise error


def discover(
    paths: Iterable[str],
    output: str | None = None,
    manifest: str | None = None,
    on_fault: OnFault = _fail,
    *,
    checks_sizes: bool = True,
) -> Inputs:
    """Each file once: the paths in the order given, and a folder's or a glob's files in natural order.

    `manifest` is one that is kept outside the first path. Without `checks_sizes`, a cut shard is left to its reader.
    """
    every = list(paths)
    finder = _Finder(output, on_fault, {every[0]: files.absolute(manifest)} if manifest else {}, checks_sizes)
    found: dict[str, InputFile] = {}
    for path in every:
        named, folders = expand(path)
        is_literal = folders == [path] or [file.path for file in named] == [path]
        if not is_literal:
            inside = [folder for folder in folders if finder.is_output(folder)]
            named = finder.without_output(
                [*named, *(each for own in inside for each in files.children(own, recursive=True)[0])]
            )
            folders = [folder for folder in folders if folder not in inside]
        entries = [
            *map(finder.file if is_literal else finder.matched, named),
            *(entry for folder in folders for entry in finder.folder(folder)),
        ]
        if not entries and not finder.faults:
            if any(files.is_folder(files.join(folder, WORK)) for folder in folders):
                raise _incomplete(path)
            cause = "it holds no data files" if folders else "no file, folder or glob matches this"
            raise StorageError(cause, "Check the path.", path=path)
        # As in Spark, only the folders below what was named give columns.
        root = path if is_literal else files.parent(re.split(r"[*?\[]", path)[0])
        for entry in sorted(entries, key=lambda entry: natural_order(entry.file.path)):
            found.setdefault(entry.file.path, _with_folders(entry, root))
    return Inputs(list(found.values()), finder.skipped, finder.in_output)


def split_names(entries: list[InputFile]) -> list[str]:
    """The splits of the datasets that the files belong to, in the order in which their jobs named them."""
    return list({name: None for entry in entries if entry.manifest for name in entry.manifest.splits})


def of_split(entries: list[InputFile], name: str) -> list[InputFile]:
    if name not in (known := split_names(entries)):
        raise UsageError(f"the input has no split {name!r}", did_you_mean(name, known) or "It has no splits.")
    return [entry for entry in entries if entry.split == name]


def _with_folders(entry: InputFile, root: str) -> InputFile:
    path, manifest = entry.file.path, entry.manifest
    name = files.name(path) if path == root else files.relative(path, root)
    values = partitions.values_in(name.rpartition("/")[0])
    if manifest is not None:
        own = partitions.values_in(files.parent(path))[-len(manifest.partition_by) :] if manifest.partition_by else ()
        values = tuple(
            pair
            for pair in dict([*values, *own]).items()
            if pair[0] in manifest.folder_columns or pair[0] not in manifest.partition_by
        )
    return replace(entry, folders=values, name=name)


def _incomplete(path: str) -> DataError:
    return DataError(
        "the dataset is incomplete: a job is writing it, or was stopped while doing so",
        "Wait for that job, or run it again.",
        path=path,
    )


class _Finder:
    def __init__(self, output: str | None, on_fault: OnFault, outside: dict[str, str], checks_sizes: bool) -> None:
        self._checks_sizes = checks_sizes
        self._output, self._on_fault, self._outside = output, on_fault, outside
        self.skipped: list[str] = []
        self.in_output: list[File] = []
        self.faults = 0
        self._listed = cache(self._read_manifest)
        self._around = cache(self._dataset_around)
        self._names = cache(self._list_names)

    def _fault(self, error: ShardmillError) -> None:
        self.faults += 1
        self._on_fault(error)

    def is_output(self, path: str) -> bool:
        return self._output is not None and f"{path}/".startswith(f"{self._output}/")

    def without_output(self, found: list[File]) -> list[File]:
        inside = {file: files.relative(file.path, self._output or "") for file in found if self.is_output(file.path)}
        self.in_output += [
            file
            for file, name in inside.items()
            if file.path == self._output or not (is_hidden(name) or _NOT_DATA.fullmatch(files.name(name)))
        ]
        return [file for file in found if file not in inside]

    def _read_manifest(self, path: str, is_file: bool) -> dict[str, InputFile] | None:
        place = Place(path, is_file, self._outside.get(path))
        if files.size(place.intent) is not None:
            raise _incomplete(place.path)
        if not place.outside_manifest and files.size(place.manifest) is None:
            return None
        manifest, listed = Manifest.load(place.manifest), {}
        dataset, schema = Dataset(place, manifest), SharedSchema(manifest.schema)
        for shard in manifest.shards:
            file = File(files.join(place.folder, shard.path), shard.bytes)
            end = Mark(shard.bytes, shard.records, shard.crc32c)
            listed[file.path] = InputFile(
                file, dataset, Stored(schema, end, marks=shard.marks), split=manifest.split_of(shard)
            )
        return listed

    def _list_names(self, folder: str) -> set[str]:
        found, folders = files.children(folder)
        return {*(file.path for file in found), *folders}

    def _dataset(self, folder: str, may_be_split: bool) -> dict[str, InputFile] | None:
        """Return the shards of the dataset that this folder is, or belongs to as a split or a partition."""
        if (listed := self._listed(folder, False)) is not None:
            return listed
        if "=" in files.name(folder):
            return self._dataset(files.parent(folder), may_be_split)
        return self._around(folder) if may_be_split else None

    def _dataset_around(self, split: str) -> dict[str, InputFile] | None:
        try:
            listed = self._listed(files.parent(split), False)
        except StorageError:  # a user may be allowed only the folder itself
            return None
        manifest = next(iter(listed.values())).manifest if listed else None
        return listed if manifest and files.name(split) in manifest.splits else None

    def file(self, file: File, neighbours: Container[str] | None = None) -> InputFile:
        """Describe one file. `neighbours` lists its folder, which saves asking the store for its manifest."""
        place, listed = Place(file.path, is_file=True), None
        if neighbours is None or place.manifest in neighbours or place.intent in neighbours or place.work in neighbours:
            listed = self._listed(file.path, True)
        listed = listed or self._dataset(files.parent(file.path), bool(OUR_SHARD.search(file.path)))
        if listed is None or file.path not in listed:
            return InputFile(file)
        entry = listed[file.path]
        if entry.file.size != file.size and (
            self._checks_sizes or not (formats.by_name(file.path) or formats.RECORDS).has_records
        ):
            cause = f"it has {file.size} bytes, but its manifest says {entry.file.size}"
            self._fault(DataError(cause, _REWRITE, path=file.path))
        return replace(entry, file=file)

    def matched(self, file: File) -> InputFile:
        return self.file(file, self._names(files.parent(file.path)))

    def folder(self, folder: str) -> list[InputFile]:
        # An output inside the input folder is no input, unless it is that very folder.
        every = files.children(folder, recursive=True)[0]
        if self._output and not self.is_output(folder) and not is_hidden(files.relative(self._output, folder)):
            every = self.without_output(every)
        paths = {file.path for file in every}
        ends = f"/{MANIFEST}", f"/{WORK}/{INTENT}"
        homes = {path.removesuffix(end) for path in paths for end in ends if path.endswith(end)} | {folder}
        homes = {home for home in homes if not is_hidden(files.relative(f"{home}/", folder))}
        has_ours = any(map(OUR_SHARD.search, paths))
        for shard in sorted({shard for home in homes for shard in self._dataset(home, has_ours) or ()} - paths):
            if shard.startswith(f"{folder}/"):
                self._fault(DataError("its manifest lists this shard, but it is missing", _REWRITE, path=shard))
        entries = []
        for file in every:
            if is_hidden(files.relative(file.path, folder)):
                continue
            entry = self.file(file, paths)
            if entry.manifest is None and _NOT_DATA.fullmatch(files.name(file.path)):
                self.skipped.append(file.path)
            elif entry.manifest is None and self._dataset(files.parent(file.path), has_ours) is not None:
                remedy = "Move it away, or name the files to read with a glob."
                self._fault(DataError("it lies in a dataset whose manifest does not list it", remedy, path=file.path))
            else:
                entries.append(entry)
        return entries


def _format(entry: InputFile) -> formats.Format | None:
    if entry.manifest:
        return formats.FORMATS[entry.manifest.format]
    if (named := formats.by_name(entry.file.path)) or not entry.file.size:
        return named
    if is_tfrecord(entry.file):  # first, since a record's length could spell another format's magic
        return formats.RECORDS
    with files.open_read(entry.file.path) as stream:
        if told := formats.by_start(stream.read(16)):
            return told
    raise DataError(
        "neither its name nor its content tells its format",
        "Say which it is with --from, or leave it out with a glob.",
        path=entry.file.path,
    )


def common_format(entries: list[InputFile]) -> formats.Format:
    first: dict[formats.Format, str] = {}
    for entry, format in zip(entries, files.in_parallel(_format, entries), strict=True):
        if format:
            first.setdefault(format, entry.file.path)
    if len(first) > 1:
        raise DataError(
            "the input mixes formats: " + " but ".join(f"{path} is {format.name}" for format, path in first.items()),
            "Choose the files with a glob, or read them all one way with --from.",
        )
    return next(iter(first), formats.RECORDS)


def refuse_passed_over(inputs: Inputs, format: formats.Format) -> None:
    """Refuse a job that would have read a file, were that not also its output. Output in another format is no input."""
    read = {format, *(formats.by_name(entry.file.path) for entry in inputs.entries)} if inputs.in_output else set()
    for file in inputs.in_output:
        own = formats.by_name(file.path) or (formats.RECORDS if is_tfrecord(file) else format)
        if own in read:
            remedy = "Write the output where the input's folder or glob does not reach."
            raise StorageError("it is both among the input's files and in the output", remedy, path=file.path)


def datasets_of(entries: list[InputFile]) -> list[Dataset]:
    return list({entry.dataset: None for entry in entries if entry.dataset})


def dataset_at(path: str) -> Dataset:
    """The one dataset that a folder, a single file or a manifest's own path names."""
    if path.endswith(".json"):
        is_usual = files.name(path) == MANIFEST
        return Dataset(Place(files.parent(path), outside_manifest=None if is_usual else path), Manifest.load(path))
    if len(found := datasets_of(discover([path]).entries)) != 1:
        cause = f"it holds {len(found)} datasets" if found else "it has no manifest, so it is not a dataset"
        raise StorageError(cause, "Name one folder that Shardmill wrote, or its manifest.", path=path)
    return found[0]
