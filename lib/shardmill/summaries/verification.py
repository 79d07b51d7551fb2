"""Looking into datasets without converting them: their schema, and `verify`."""

from typing import NamedTuple

from shardmill.dataset.inputs import InputFile, discover
from shardmill.dataset.manifest import Manifest
from shardmill.dataset.modes import file_checksum
from shardmill.errors import DataError, ShardmillError
from shardmill.formats.base import Advance, BadRow, Section, batch_bytes
from shardmill.formats.tfrecord.framing import blocks
from shardmill.job import local
from shardmill.job.progress import Progress
from shardmill.job.source import open_input
from shardmill.job.spec import ReadSpec
from shardmill.schema.model import Schema
from shardmill.storage import files

_MOST_FAULTS = 10_000  # for one file


def schema_at(path: str) -> Schema:
    """The schema in a schema file, or that of some data."""
    if path.lower().endswith((".yaml", ".yml", ".json", ".pbtxt")):
        return Manifest.load(files.absolute(path)).schema if path.endswith("manifest.json") else Schema.load(path)
    return local.settle(open_input(ReadSpec.of(input=path)), Progress())


class Verdict(NamedTuple):
    files: int
    records: int
    bytes: int
    unlisted: int  # files that no manifest vouches for
    faults: list[ShardmillError]


def verify(paths: list[str], manifest: str | None, workers: int | None, progress: Progress) -> Verdict:
    """Checks every checksum, and every file against its manifest. It goes on past each fault."""
    faults: list[ShardmillError] = []
    entries = discover(map(files.absolute, paths), None, manifest, on_fault=faults.append).entries
    size = sum(entry.file.size for entry in entries)
    progress.begin("verify", size)
    results = local.map_tasks(_verify_file, None, entries, workers, progress)
    faults += [fault for _, found in results for fault in found]
    count = sum(count for count, _ in results)
    return Verdict(len(entries), count, size, sum(entry.stored is None for entry in entries), faults)


def _verify_file(_: None, entry: InputFile, advance: Advance) -> tuple[int, list[ShardmillError]]:
    """Its intact records, and its faults."""
    count, path = 0, entry.file.path
    faults: list[ShardmillError] = []
    try:
        if entry.manifest and entry.stored and entry.manifest.format != "tfrecord":
            if file_checksum(path) != entry.stored.end.crc32c:
                cause = "its checksum is not the manifest's, so it was altered"
                raise DataError(cause, "Write the dataset again.", path=path)
            return entry.stored.records, []
        for chunk in blocks(Section(entry.file, 0, -1, 0, stored=entry.stored), batch_bytes(1), salvages=True):
            if not isinstance(chunk.data, BadRow):
                count += chunk.rows
            elif len(faults) < _MOST_FAULTS:
                faults.append(chunk.data.error)
            else:
                raise DataError(f"it has over {_MOST_FAULTS:,} faults", "Restore it from its source.", path=path)
            advance(chunk.weight)
    except ShardmillError as error:
        faults.append(error)
    return count, faults
