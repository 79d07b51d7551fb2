"""Image files, with what their headers and their folders say. No pixel is decoded."""

import re
import struct
from collections.abc import Sequence
from io import BytesIO
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DataError, needs_extra
from shardmill.formats.base import Section, Wanted
from shardmill.formats.files import DATA, FilesReader
from shardmill.schema.binding import Binding
from shardmill.schema.model import Schema
from shardmill.storage import files

with needs_extra("images"):
    from PIL import (
        AvifImagePlugin,
        BmpImagePlugin,
        GifImagePlugin,
        JpegImagePlugin,
        PngImagePlugin,
        TiffImagePlugin,
        WebPImagePlugin,
    )

# Not through Image.open, which refuses a large image for fear of decoding it, and calls some cameras' JPEGs MPO.
_KINDS: dict[str, Any] = {
    "jpeg": JpegImagePlugin.JpegImageFile,
    "png": PngImagePlugin.PngImageFile,
    "gif": GifImagePlugin.GifImageFile,
    "bmp": BmpImagePlugin.BmpImageFile,
    "tiff": TiffImagePlugin.TiffImageFile,
    "webp": WebPImagePlugin.WebPImageFile,
    "avif": AvifImagePlugin.AvifImageFile,
}
_READ_IN_ORDER = ("jpeg", "png")
_FOR_TFDS = ("jpeg", "png", "bmp")
_HEADER = {"format": "string", "height": "int64", "width": "int64"}
LABEL, LABEL_NAME = "label", "label_name"
_SET_ASIDE = "Remove it, leave it out with a glob, or pass `--on-bad-rows quarantine`."

Header = tuple[str, int, int]  # the format, the height and the width

_JPEG_SIZE = struct.Struct(">HH")
_JPEG_FRAME = re.compile(rb"\xff[\xc0-\xc3\xc5-\xc7\xc9-\xcb\xcd-\xcf]..\x08", re.DOTALL)  # the size follows


class _Pattern(NamedTuple):
    """A header that Pillow has read. Small images mostly come from one program, so the next differs at most in size."""

    header: Header
    start: bytes = b""  # all its bytes, or those before a JPEG's size
    end: bytes = b""  # those after that size

    def match(self, content: bytes) -> Header | None:
        if not (self.start and content.startswith(self.start)):
            return None
        if not self.end:
            return self.header
        if not content.startswith(self.end, len(self.start) + _JPEG_SIZE.size):
            return None
        height, width = _JPEG_SIZE.unpack_from(content, len(self.start))
        return ("jpeg", height, width) if height and width else None


class ImagesReader(FilesReader):
    label_column, image_column = LABEL, DATA
    _last = _Pattern(("", 0, 0))

    def found(self, sections: list[Section], facts: Any, wanted: Wanted) -> Schema:
        header = {name: {"type": type_, "required": True} for name, type_ in _HEADER.items()}
        labels = {LABEL: "int64", LABEL_NAME: "string"} if self.tree.classes else {}
        return Schema.of({**super().found(sections, facts, wanted).features, **header, **labels})

    def resolve(self, sections: list[Section], facts: Any, schema: Schema | None) -> Binding:
        binding = super().resolve(sections, facts, schema)
        if self.tree.doubt and binding.schema.sources().keys() & {LABEL, LABEL_NAME}:
            first = sections[0]
            raise DataError(*self.tree.doubt, path=files.parent(first.file.path).removesuffix(f"/{first.detail[:-1]}"))
        return binding

    def examined(self, content: bytes) -> Header:
        if not (header := self._last.match(content)):
            self._last = pattern = _pattern_of(content)
            header = pattern.header
        if self.is_for_tfds and header[0] not in _FOR_TFDS:
            cause = f"it is a {header[0].upper()} image, and TFDS decodes only JPEG, PNG and BMP as still images"
            raise DataError(cause, "Leave out --tfds, or pass `--on-bad-rows quarantine`.")
        return header

    def columns(
        self, own: Sequence[Section], contents: Sequence[bytes], findings: Sequence[Any]
    ) -> dict[str, pa.Array]:
        columns = super().columns(own, contents, findings)
        for (name, type_), values in zip(_HEADER.items(), zip(*findings, strict=True), strict=True):
            columns[name] = pa.array(values, type_)
        if self.tree.classes:
            names = pa.array([self.tree.class_names.get(each.detail) for each in own], pa.string())
            labels = pc.index_in(names, pa.array(self.tree.classes, pa.string())).cast(pa.int64())
            columns |= {LABEL: labels, LABEL_NAME: names}
        return columns


def _pattern_of(content: bytes) -> _Pattern:
    """The content decides the format: many a .jpg is a PNG."""
    if not content:
        raise DataError("it is empty, so it is no image", _SET_ASIDE)
    for name, kind in _KINDS.items():
        try:
            width, height = kind(stream := BytesIO(content)).size
        except Exception:  # Pillow has many ways to say that these bytes are not of this kind
            continue
        read = content[: stream.tell()] if name in _READ_IN_ORDER else b""
        places = [each.end() for each in _JPEG_FRAME.finditer(read)] if name == "jpeg" else []
        if len(places) == 1 and read.startswith(_JPEG_SIZE.pack(height, width), places[0]):  # a thumbnail has one too
            return _Pattern((name, height, width), read[: places[0]], read[places[0] + _JPEG_SIZE.size :])
        return _Pattern((name, height, width), read)
    raise DataError("it is not a JPEG, PNG, GIF, BMP, TIFF, WebP or AVIF image, or its header is damaged", _SET_ASIDE)
