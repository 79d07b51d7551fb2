"""Where a dataset keeps each of its files."""

from dataclasses import dataclass

from shardmill.formats.names import COMPRESSED_SUFFIXES, SUFFIXES, Compression, Format
from shardmill.storage import files

MANIFEST = "_manifest.json"
SUCCESS = "_SUCCESS"
WORK = "_shardmill"
INTENT = "intent.json"
QUARANTINE = "quarantine.jsonl"


@dataclass(frozen=True)
class Place:
    """A dataset's folder, or its single file."""

    path: str
    is_file: bool = False
    outside_manifest: str | None = None

    @property
    def folder(self) -> str:
        return files.parent(self.path) if self.is_file else self.path

    @property
    def _tag(self) -> str:
        """A single file's name without its dots, so that no glob for shards matches what lies beside it."""
        return files.name(self.path).replace("-", "--").replace(".", "-")

    @property
    def manifest(self) -> str:
        name = f"_{self._tag}.manifest.json" if self.is_file else MANIFEST
        return self.outside_manifest or files.join(self.folder, name)

    @property
    def work(self) -> str:
        return files.join(self.folder, f"{WORK}-{self._tag}" if self.is_file else WORK)

    @property
    def intent(self) -> str:
        return files.join(self.work, INTENT)

    def staging(self, run: str) -> str:
        return files.join(self.work, run)

    def side_name(self, name: str) -> str:
        """A file of the dataset's that is no shard. It lies beside the manifest, where readers pass it over."""
        is_alone = not (self.is_file or self.outside_manifest)
        return f"_{name}" if is_alone else f"{files.name(self.manifest).removesuffix('.json')}.{name}"

    def side_path(self, side_name: str) -> str:
        return files.join(files.parent(self.manifest), side_name)

    def shard_names(
        self, folders: list[str], first: int, run: str, format: Format, compression: Compression
    ) -> list[str]:
        if self.is_file:
            return [files.name(self.path)]
        digits, suffix = max(5, len(str(first + len(folders) - 1))), _suffix(format, compression)
        return [f"{folder}part-{index:0{digits}}-{run}{suffix}" for index, folder in enumerate(folders, first)]

    def glob(self, format: Format, compression: Compression, depth: int) -> str:
        """`depth` is the number of partition columns."""
        pattern = f"{'*=*/' * depth}part-*{_suffix(format, compression)}"
        return self.path if self.is_file else files.join(self.path, pattern)


def _suffix(format: Format, compression: Compression) -> str:
    return SUFFIXES[format][0] + COMPRESSED_SUFFIXES[compression]
