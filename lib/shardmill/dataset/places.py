"""Where a dataset keeps each of its files."""

from dataclasses import dataclass

from shardmill.formats.names import COMPRESSED_SUFFIXES, SUFFIXES, Compression, Format
from shardmill.storage import files

MANIFEST = "_manifest.json"
SUCCESS = "_SUCCESS"
WORK = "_shardmill"
INTENT = "intent.json"


@dataclass(frozen=True)
class Place:
    """A dataset's folder, or its single file."""

    path: str
    is_file: bool = False

    @property
    def folder(self) -> str:
        return files.parent(self.path) if self.is_file else self.path

    @property
    def _tag(self) -> str:
        """A single file's name without its dots, so that no glob for shards matches what lies beside it."""
        return files.name(self.path).replace("-", "--").replace(".", "-")

    @property
    def manifest(self) -> str:
        return files.join(self.folder, f"_{self._tag}.manifest.json" if self.is_file else MANIFEST)

    @property
    def work(self) -> str:
        return files.join(self.folder, f"{WORK}-{self._tag}" if self.is_file else WORK)

    @property
    def intent(self) -> str:
        return files.join(self.work, INTENT)

    def staging(self, run: str) -> str:
        return files.join(self.work, run)

    def shard_names(self, count: int, run: str, format: Format, compression: Compression) -> list[str]:
        if self.is_file:
            return [files.name(self.path)]
        digits = max(5, len(str(count - 1)))
        return [f"part-{index:0{digits}}-{run}{_suffix(format, compression)}" for index in range(count)]

    def glob(self, format: Format, compression: Compression) -> str:
        return self.path if self.is_file else files.join(self.path, f"part-*{_suffix(format, compression)}")


def _suffix(format: Format, compression: Compression) -> str:
    return SUFFIXES[format][0] + COMPRESSED_SUFFIXES[compression]
