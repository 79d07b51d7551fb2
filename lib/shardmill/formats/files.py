"""Whole files, with a row for each."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import pyarrow as pa

from shardmill.arrays.plain import to_plain
from shardmill.codec import Codec
from shardmill.codec.records import Block
from shardmill.errors import DataError, SchemaError, StorageFailedError, excerpt, listing
from shardmill.formats import base
from shardmill.formats.base import Advance, LineStyle, Reader, Section, Wanted, Writer
from shardmill.formats.chunks import BadRow, Chunk
from shardmill.formats.class_folders import FolderTree
from shardmill.schema import types
from shardmill.schema.model import Schema
from shardmill.storage import many
from shardmill.storage.files import File

PATH, DATA = "path", "data"
_ROW_BYTES = 128  # about what a record takes besides the file
_BATCH_BYTES, _STORE_BATCH_BYTES, _BATCH_FILES = 4 << 20, 64 << 20, 2048
_MOST_FILE_BYTES = 2**31 - (1 << 16)
_MOST_NAME_BYTES, _MOST_PATH_BYTES = 255, 1024
# What a dataset calls its own files.
_RESERVED = re.compile(
    r"_(shardmill.*|SUCCESS|.*(manifest|classes|tokenizer|chat_template)\.json"
    r"|(vocabulary|normalize)-.*\.json|.*quarantine\.jsonl)",
    re.IGNORECASE,
)


def weight_of_file(file: File) -> int:
    return file.size + _ROW_BYTES


class FilesReader(Reader):
    """A section is one file, and its detail is its folder below what was named, up to the last slash."""

    reads_as_written = False
    tree = FolderTree({}, {}, ())
    label_column: str | None = None
    image_column: str | None = None
    is_for_tfds = False

    def sections(self, file: File) -> list[Section]:
        return [Section(file, 0, 1, weight_of_file(file), 1, "")]

    def needs_survey(self, sections: list[Section], schema: Schema | None) -> bool:
        return False

    def survey(self, section: Section, advance: Advance) -> tuple[int, Any]:
        advance(section.weight)
        return 1, None

    def found(self, sections: list[Section], facts: Any, wanted: Wanted) -> Schema:
        return Schema.of({PATH: {"type": "string", "required": True}, DATA: {"type": "large_binary", "required": True}})

    def examined(self, content: bytes) -> Any:
        """What `columns` needs to know of a file. A DataError makes it a bad row."""

    def columns(
        self, own: Sequence[Section], contents: Sequence[bytes], findings: Sequence[Any]
    ) -> dict[str, pa.Array]:
        names = [each.detail + each.file.path.rpartition("/")[2] for each in own]
        return {PATH: pa.array(names, pa.string()), DATA: pa.array(contents, pa.large_binary())}

    def read(self, sections: list[Section], schema: Schema) -> Iterator[Chunk]:
        wanted = list(schema.sources())
        for batch in _batches(sections):
            for is_bad, run in groupby(self._loaded(batch), lambda row: isinstance(row[2], DataError)):
                own, contents, findings = zip(*run, strict=True)
                if is_bad:
                    yield from map(self._bad, own, findings)
                    continue
                columns = self.columns(own, contents, findings)
                data, paths = base.batch_of(columns, wanted, len(own)), [each.file.path for each in own]
                yield Chunk(data, sum(each.weight for each in own), paths[0], _no_place, paths=paths)

    def _loaded(self, batch: list[Section]) -> Iterator[tuple[Section, bytes, Any]]:
        if batch[0].file.size > _MOST_FILE_BYTES:  # which is alone in its batch
            yield batch[0], b"", DataError("it is too large for a record, which holds 2 GiB", "Leave it out.")
            return
        for section, content in zip(batch, many.contents([each.file for each in batch]), strict=True):
            if len(content) != section.file.size:
                raise StorageFailedError("it changed while the job ran", "Run the job again.", path=section.file.path)
            try:
                finding = self.examined(content)
            except DataError as error:
                finding = error.with_traceback(None)
            yield section, content, finding

    def _bad(self, section: Section, error: DataError) -> Chunk:
        error.path = section.file.path
        if not self.sifts:
            raise error
        return Chunk(BadRow(error, None), section.weight, error.path, _no_place)


def _no_place(row: int) -> str:
    return ""


def _batches(sections: list[Section]) -> Iterator[list[Section]]:
    """Runs of files to read together. All of a run are in one split, as a chunk has only one."""
    batch: list[Section] = []
    room = 0
    for section in sections:
        if batch and (section.weight > room or len(batch) == _BATCH_FILES or section.split != batch[0].split):
            yield batch
            batch = []
        if not batch:
            room = _STORE_BATCH_BYTES if "://" in section.file.path else _BATCH_BYTES
        batch.append(section)
        room -= section.weight
    if batch:
        yield batch


class FilesWriter(Writer):
    """Writes the column `data` to the file that the column `path` names."""

    def __init__(self, codec: Codec, path: str, style: LineStyle) -> None:
        super().__init__(codec, path, style)
        givers = codec.schema.givers()
        for column in (PATH, DATA):
            type_ = types.plain(givers[column][0].type) if column in givers else pa.null()
            if not (types.is_text(type_) or types.is_bytes(type_)):
                raise SchemaError(
                    f"`--to files` needs this column, as text or bytes. The rows have {listing(givers)}",
                    "Give the column that name with a --schema, in which `key` or `from` finds it.",
                    column=column,
                )
        self._room = _MOST_PATH_BYTES - len(path.encode()) - 1

    def named(self, batch: pa.RecordBatch) -> list[tuple[str, Block]]:
        """Each row's path in the output, and its content."""
        names, contents = (to_plain(batch.column(column)).cast(pa.large_binary()) for column in (PATH, DATA))
        named = []
        for row, (name, content) in enumerate(zip(names.to_pylist(), contents, strict=True)):
            if name is None or not content.is_valid:
                column = PATH if name is None else DATA
                raise DataError("it is null", "Leave such rows out with --where.", column=column, row=row)
            if fault := self._fault(name := name.removeprefix(b"./")):
                cause = f"{excerpt(name.decode(errors='replace'))} {fault}"
                raise DataError(cause, "Mend the path, or pass `--on-bad-rows quarantine`.", column=PATH, row=row)
            named.append((name.decode(), Block(content.as_buffer(), 1)))
        return named

    def _fault(self, name: bytes) -> str | None:
        parts = name.split(b"/")
        if {b"", b".", b".."}.intersection(parts) or b"\\" in name or (os.name == "nt" and b":" in name):
            return "is not a plain path inside the output"
        if b"\0" in name or (text := name.decode(errors="replace")).encode() != name:
            return "cannot be a file's name"
        if len(name) > self._room or max(map(len, parts)) > _MOST_NAME_BYTES:
            return "is too long for a file's name"
        return "is a name that datasets keep for themselves" if any(map(_RESERVED.fullmatch, text.split("/"))) else None
