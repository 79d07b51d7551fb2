"""Each format's classes, imported only when a job uses that format."""

from importlib import import_module

from shardmill.formats.base import Reader
from shardmill.formats.lines import LineWriter
from shardmill.formats.names import Format

_PREFIXES = {"tfrecord": "TFRecord", "csv": "Csv", "parquet": "Parquet", "jsonl": "Json", "text": "Text"}


def reader_class(format: Format, text_unit: str = "line") -> type[Reader]:
    module, prefix = (format, _PREFIXES[format]) if text_unit == "line" else ("text", text_unit.capitalize())
    found: type[Reader] = getattr(
        import_module("shardmill.formats." + {"jsonl": "json.lines", "text": "text"}.get(module, module + ".reader")),
        f"{prefix}Reader",
    )
    return found


def line_writer_class(format: Format) -> type[LineWriter]:
    found: type[LineWriter] = getattr(
        import_module("shardmill.formats." + {"jsonl": "json.lines", "text": "text"}.get(format, format + ".reader")),
        f"{_PREFIXES[format]}Writer",
    )
    return found
