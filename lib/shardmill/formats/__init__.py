"""The table of formats, and what file names say. A format's own module is imported only when it is used."""

import re
from pkgutil import resolve_name
from typing import Any, NamedTuple

from shardmill.options.writing import Compression

_OF_FILES = ("from", "input_manifest", "input_split", "source_field", "new_files", "limit")
_OF_LINES = (*_OF_FILES, "encoding")


class Format(NamedTuple):
    name: str
    suffixes: tuple[str, ...] = ()  # the first is the one that is written
    reader: str = ""  # a Reader, as module:class inside this package
    writer: str = ""  # a Writer, if the format has one
    magic: bytes = b""  # what its files start with
    is_text: bool = False  # its values have no types of their own
    has_records: bool = False  # it holds Examples, in shards that can be sized, partitioned, shuffled and added to
    takes_any_file: bool = False  # a row is a whole file, so no name in a folder is passed over but a hidden one
    options: tuple[str, ...] = _OF_FILES  # those that its input obeys, among the options that not every input does

    @property
    def has_blocks(self) -> bool:
        """Whether its files are blocks of rows laid end to end, so that they can be joined, cut and compressed."""
        return self.is_text or self.has_records

    def load(self, part: str) -> Any:
        """Import the class that `reader` or `writer` names."""
        return resolve_name(f"{__name__}.{part}")


RECORDS = Format(
    "tfrecord",
    (".tfrecord", ".tfrecords", ".record", ".tfrec", ".tfr"),
    "tfrecord.examples:TFRecordReader",
    "tfrecord.examples:TFRecordWriter",
    has_records=True,
)
IMAGES = Format(
    "images",
    (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".avif"),
    "images:ImagesReader",
    takes_any_file=True,
)
DELTA = Format("delta", reader="parquet:ParquetReader")  # its log is read where the input's files are found
_TABLE = (
    RECORDS,
    Format(
        "csv",
        (".csv", ".tsv", ".tab", ".psv"),
        "csv.reader:CsvReader",
        "csv.writer:CsvWriter",
        is_text=True,
        options=(*_OF_LINES, "delimiter", "header", "skip_rows", "quote", "escape", "null"),
    ),
    Format("parquet", (".parquet", ".parq", ".pq"), "parquet:ParquetReader", "parquet:ParquetWriter", b"PAR1"),
    Format(
        "jsonl",
        (".jsonl", ".ndjson", ".json"),
        "json:JsonReader",
        "json.writer:JsonWriter",
        is_text=True,
        options=(*_OF_LINES, "json_field"),
    ),
    Format(
        "text",
        (".txt", ".text"),
        "text:reader_for_unit",
        "text:TextWriter",
        is_text=True,
        options=(*_OF_LINES, "text_field", "text_unit"),
    ),
    Format("arrow", (".arrow", ".arrows", ".feather", ".ipc"), "arrow:ArrowReader", "arrow:ArrowWriter", b"ARROW1"),
    Format("orc", (".orc",), "orc:OrcReader", magic=b"ORC"),
    Format("files", (), "files:FilesReader", "files:FilesWriter", takes_any_file=True),
    IMAGES,
    DELTA,
)
FORMATS = {format.name: format for format in _TABLE}
_BY_SUFFIX = {suffix: format for format in _TABLE for suffix in format.suffixes}
IN_MEMORY = Format("memory", options=("temp_dir",))

# What others write. An output with such a name would be a folder of TFRecords in disguise.
_FOREIGN = re.compile(
    r"\.(array_?record|riegeli|bagz?|avro|lance|mds|xls[xmb]?|ods|np[yz]|h5|hdf5?|nc|zarr|mat|pkl|pickle|pth?|safetensors"
    r"|sqlite3?|duckdb|lmdb|sav|dta|sas7bdat|rds|xml|html?|ya?ml|msgpack|bson|zip|tar|tgz|7z|rar|xz|lz4|br|snappy)$"
)

COMPRESSED_SUFFIXES: dict[Compression, str] = {"none": "", "gzip": ".gz", "zlib": ".deflate"}
_CODECS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bz2": "bz2",
    ".xz": "xz",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".deflate": "zlib",
    ".zlib": "zlib",
}


def without_codec(path: str) -> tuple[str, str | None]:
    """A lower-case name without its compression suffix, and the codec which that suffix names."""
    name = path.rpartition("/")[2].lower()
    codec = _CODECS.get(suffix := name[name.rfind(".") :])
    return name.removesuffix(suffix) if codec else name, codec


def by_name(path: str) -> Format | None:
    name, _ = without_codec(path)
    return _BY_SUFFIX.get(name[name.rfind(".") :])


def foreign_suffix(path: str) -> str | None:
    """The end of a name, if it is that of a format which is not in the table."""
    match = _FOREIGN.search(without_codec(path)[0]) or _FOREIGN.search(path.lower())
    return match[0] if match else None


def takers(option: str) -> list[Format]:
    """The only inputs that obey an option, or none if it does not depend on the input."""
    return [format for format in (*_TABLE, IN_MEMORY) if option in format.options]


def by_start(head: bytes) -> Format | None:
    return next((format for format in _TABLE if format.magic and head.startswith(format.magic)), None)
