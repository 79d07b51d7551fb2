"""The formats, and what file names say about them. The command line imports this, so it stays light."""

from typing import Literal

Format = Literal["tfrecord", "csv", "parquet", "jsonl", "text"]
Compression = Literal["none", "gzip", "zlib"]

SUFFIXES: dict[Format, tuple[str, ...]] = {
    "tfrecord": (".tfrecord", ".tfrecords", ".record", ".tfrec", ".tfr"),
    "csv": (".csv", ".tsv", ".tab", ".psv"),
    "parquet": (".parquet", ".parq", ".pq"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "text": (".txt", ".text"),
}
COMPRESSED_SUFFIXES: dict[Compression, str] = {"none": "", "gzip": ".gz", "zlib": ".deflate"}
_CODECS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bz2": "bz2",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".deflate": "zlib",
    ".zlib": "zlib",
}


def without_codec(path: str) -> tuple[str, str | None]:
    """A lower-case name without its compression suffix, and the codec which that suffix names."""
    name = path.rpartition("/")[2].lower()
    for suffix, codec in _CODECS.items():
        if name.endswith(suffix):
            return name.removesuffix(suffix), codec
    return name, None


def format_of(path: str) -> Format | None:
    name, _ = without_codec(path)
    return next((format for format, suffixes in SUFFIXES.items() if name.endswith(suffixes)), None)
