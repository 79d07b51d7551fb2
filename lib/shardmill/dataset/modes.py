"""What each mode makes of what is already at an output."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce

import crc32c

from shardmill.codec.inference import RecordFacts
from shardmill.dataset import partitions
from shardmill.dataset.manifest import Manifest, Shard
from shardmill.dataset.places import INDEX_SUFFIX, MANIFEST, SUCCESS, WORK, Place, index_name
from shardmill.errors import DataError, StorageError, listing
from shardmill.formats import RECORDS
from shardmill.formats.base import ReadSettings, Section, batch_bytes
from shardmill.formats.tfrecord.examples import TFRecordReader
from shardmill.formats.tfrecord.framing import compression_of
from shardmill.options.reading import ParseOptions
from shardmill.options.writing import ADDING_MODES, Mode
from shardmill.storage import files
from shardmill.storage.files import File
from shardmill.storage.globs import is_hidden, natural_order

# Shards and markers as Shardmill, Spark, Hadoop, Beam and TFDS name them, and Hadoop's checksums of those.
_SHARD = r"part-(?:[mr]-)?[0-9]{5,}(?:[-.][^/]*)?|[^/]*-[0-9]{5,}-of-[0-9]{5,}(?:\.[^/]*)?"
_MARKER = rf"{SUCCESS}|_(?:started|committed)_[^/]+"
_OWN = re.compile(rf"(?:[^/=]+=[^/]*/)*(?:{_SHARD}|{_MARKER}|\.(?:{_SHARD}|{_MARKER})\.crc)|{re.escape(MANIFEST)}")
_HARMLESS = (".DS_Store", "Thumbs.db")


def present_files(place: Place) -> dict[str, int]:
    """The sizes of the files at an output, by their names there."""
    path = place.path
    if place.is_file:
        if files.is_folder(path):
            raise StorageError("it is a folder, but this job writes one file", "Choose another output.", path=path)
        return {} if (size := files.size(path)) is None else {files.name(path): size}
    if files.size(path) is not None:
        raise StorageError("it is a file, but this job writes a folder", "Choose another output.", path=path)
    found = sorted((files.relative(file.path, path), file.size) for file in files.children(path, recursive=True)[0])
    return {name: size for name, size in found if not name.startswith(f"{WORK}/") and files.name(name) not in _HARMLESS}


def stored_manifest(place: Place) -> Manifest | None:
    return None if files.size(place.manifest) is None else Manifest.load(place.manifest)


@dataclass(frozen=True)
class Target:
    """An output, and how a job may change it."""

    place: Place
    mode: Mode
    drops_partitions: bool = False

    def check(self, present: dict[str, int], inputs: Iterable[str]) -> None:
        """Refuse what the mode does not allow, as far as that can be told before writing."""
        place, path = self.place, self.place.path
        if present and self.mode in ("error", "ignore"):
            raise StorageError(
                "the output already exists", "Pass `--mode overwrite`, or choose another output.", path=path
            )
        if place.outside_manifest and files.size(place.manifest) is not None:
            try:
                Manifest.load(place.manifest)
            except DataError as error:
                raise StorageError(
                    "it exists and is no manifest", "Choose another --manifest.", path=place.manifest
                ) from error
            if self.mode in ("error", "ignore"):
                raise StorageError("the manifest already exists", "Pass `--mode overwrite`.", path=place.manifest)
        others = [name for name in present if not _OWN.fullmatch(name)]
        if self.mode == "overwrite" and not place.is_file and others and (others := self._unlisted(others)):
            cause = f"overwrite removes only a dataset's own files, and this folder also holds {listing(others, 3)}"
            raise StorageError(cause, "Move them away, or choose another output.", path=path)
        if present and self.mode != "append":
            doomed = {files.identity(files.join(place.folder, name)) for name in present}
            if any(files.identity(each) in doomed for each in inputs):
                raise StorageError("the output holds this job's own input", "Choose another output.", path=path)

    def _unlisted(self, names: list[str]) -> list[str]:
        """Keep the names that the manifest does not list, as an adopted shard may have any name."""
        try:
            manifest = stored_manifest(self.place)
        except DataError:
            return names
        listed = {*(shard.path for shard in manifest.shards), *manifest.side_files} if manifest else set()
        return [name for name in names if name not in listed]

    def base(self, present: dict[str, int], known: Manifest | None = None) -> Manifest | None:
        """The dataset that this job adds to. `known` saves adopting the same files twice."""
        shards = {name: size for name, size in present.items() if not (is_hidden(name) or name.endswith(INDEX_SUFFIX))}
        if self.mode not in ADDING_MODES or not shards:
            return None
        manifest = stored_manifest(self.place) or known or _adopted(self.place, shards)
        shards = {name: size for name, size in shards.items() if name not in manifest.side_files}
        listed = {shard.path: shard.bytes for shard in manifest.shards}
        if wrong := sorted(name for name in shards.keys() | listed.keys() if shards.get(name) != listed.get(name)):
            cause = f"its manifest and its files disagree about {listing(wrong, 3)}"
            raise DataError(
                cause, "Run `shardmill verify` on it, and mend it before adding to it.", path=self.place.path
            )
        return manifest

    def change(self, present: dict[str, int], base: Manifest | None, new: Manifest) -> tuple[Manifest, list[str]]:
        """The manifest after the commit, and the files to remove."""

        def partition(name: str) -> str:
            """Return a file's partition folder, without its split."""
            return _folder(name).partition("/")[2] if new.splits else _folder(name)

        written = {partition(shard.path) for shard in new.shards}
        if self.mode == "overwrite" and new.partition_by and not self.drops_partitions:
            dropped = {partition(name) for name in present if not is_hidden(name)} - written - {""}
            if dropped:
                raise StorageError(
                    f"overwrite would drop partitions that this job does not write: {listing(sorted(dropped), 3)}",
                    "Pass `--mode overwrite-partitions` to keep them, or --drop-other-partitions.",
                    path=self.place.path,
                )
        if base is None:
            return new, list(present)
        replaced = written if self.mode == "overwrite-partitions" else set()
        # The one shard of an empty dataset has no place in a fuller one.
        gone = {shard.path for shard in base.shards if partition(shard.path) in replaced or not base.records}
        fresh = new.shards
        if not new.records:
            gone, fresh = set(), ()
        shards = sorted(
            [*(shard for shard in base.shards if shard.path not in gone), *fresh],
            key=lambda shard: natural_order(shard.path),
        )
        manifest = replace(
            new,
            runs=base.runs + new.runs,
            run_ids=tuple(dict.fromkeys(base.run_ids + new.run_ids)),
            shards=tuple(shards),
            line_style=None,
            side_files=tuple(dict.fromkeys(base.side_files + new.side_files)),
            quarantined=base.quarantined + new.quarantined,
            filtered=base.filtered + new.filtered,
            steps=base.steps + new.steps,
            splits=tuple(dict.fromkeys(base.splits + new.splits)),
            before_steps=base.before_steps | new.before_steps,
            spark_fields=base.spark_fields | new.spark_fields,
        )
        gone |= set(map(index_name, gone))
        return manifest, [
            name for name in present if name in gone or (new.records and partition(name) in replaced - {""})
        ]


def _folder(name: str) -> str:
    return name.rpartition("/")[0]


def _adopted(place: Place, sizes: dict[str, int]) -> Manifest:
    """A manifest for shards that another tool wrote. It takes a read of them all."""
    reader = TFRecordReader(ReadSettings(ParseOptions(), 0))

    def describe(name: str) -> tuple[Shard, RecordFacts, str]:
        file = File(files.join(place.folder, name), sizes[name])
        records, facts = reader.survey(Section(file, 0, -1, 0), lambda _: None)
        return Shard(name, records, file.size, file_checksum(file.path)), facts, compression_of(file)

    shards, facts, compressions = zip(*files.in_parallel(describe, sorted(sizes, key=natural_order)), strict=True)
    used = {compression for shard, compression in zip(shards, compressions, strict=True) if shard.bytes} or {"none"}
    layouts = {tuple(column for column, _ in partitions.values_in(_folder(name))) for name in sizes}
    if len(used) > 1 or len(layouts) > 1:
        cause = "its files differ in their compression or their partitions, so they are not one dataset"
        raise DataError(cause, "Convert it to a new folder, and add to that.", path=place.path)
    schema, (partition_by,) = reduce(RecordFacts.merged, facts).schema(), layouts
    outside = tuple(column for column in partition_by if column not in schema.features)
    return Manifest(
        RECORDS.name, used.pop(), (), schema, shards, partition_by=partition_by, folder_columns=dict.fromkeys(outside)
    )


def file_checksum(path: str) -> int:
    checksum = 0
    with files.reporting(path, "read"), files.open_read(path) as stream:
        while data := stream.read(batch_bytes(1)):
            checksum = crc32c.crc32c(data, checksum)
    return checksum
