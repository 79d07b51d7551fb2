"""ORC, as input."""

import pyarrow as pa
from pyarrow import orc

from shardmill.formats.base import Section
from shardmill.formats.typed import Parts, TypedReader


class OrcReader(TypedReader):
    title = "ORC"

    def outline(self, handle: pa.NativeFile) -> tuple[pa.Schema, int | None]:
        file = orc.ORCFile(handle)
        return file.schema, file.nstripes

    def parts(self, handle: pa.NativeFile, section: Section, columns: list[str]) -> Parts:
        file = orc.ORCFile(handle)
        # ORC's library takes a dot in a name for a path into a struct.
        chosen = columns if columns and all(map(str.isidentifier, columns)) else None
        for index in range(section.start, section.stop):
            yield f"stripe {index + 1}", file.read_stripe(index, chosen)
