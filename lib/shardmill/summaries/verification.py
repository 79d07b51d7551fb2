"""`verify`: checks datasets without converting them."""

from typing import NamedTuple

from shardmill.dataset.inputs import InputFile, discover
from shardmill.dataset.modes import file_checksum
from shardmill.errors import DataError, ShardmillError
from shardmill.formats.base import Advance, BadRow, Section, batch_bytes
from shardmill.formats.tfrecord.framing import blocks
from shardmill.job import Progress, local
from shardmill.job.stages import Work
from shardmill.storage import files

_MOST_FAULTS = 10_000  # for one file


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
    results = local.in_threads(workers, progress)("verify", Work(_verify_file, entries, size))
    faults += [fault for _, found in results for fault in found]
    count = sum(count for count, _ in results)
    return Verdict(len(entries), count, size, sum(entry.stored is None for entry in entries), faults)


def _verify_file(entry: InputFile, advance: Advance) -> tuple[int, list[ShardmillError]]:
    """Count a file's intact records, and list its faults."""
    count, path = 0, entry.file.path
    faults: list[ShardmillError] = []
    try:
        if entry.manifest and entry.stored and not entry.manifest.has_records:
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
