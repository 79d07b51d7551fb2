"""`column=value` folders, spelt as Hive and Spark spell them."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from shardmill import arrays
from shardmill.arrays.plain import to_plain
from shardmill.cells.casting import parse_cells, spell_cells
from shardmill.dataset.manifest import Manifest
from shardmill.errors import DataError, excerpt, in_column
from shardmill.schema import types

_NULL = "__HIVE_DEFAULT_PARTITION__"
_SPECIAL = re.compile(r"""[\x00-\x1f\x7f"#%'*/:=?\\{\[\]^<>|]""")
_MOST_NAME_BYTES = 255


def _escaped(text: str) -> str:
    return _SPECIAL.sub(lambda match: f"%{ord(match[0]):02X}", text)


@lru_cache(maxsize=1 << 16)
def folder_name(column: str, value: str | None) -> str:
    name = re.sub(r"^\.", "%2E", _escaped(column))  # which would hide the folder
    return f"{name}={_NULL if value is None else '%5F' + value[1:] if value == _NULL else _escaped(value)}"


def values_in(folders: str) -> tuple[tuple[str, str | None], ...]:
    """The columns and values that a relative path's folders name."""
    pairs = (part.partition("=") for part in folders.split("/") if "=" in part[1:])
    return tuple((unquote(column), None if value == _NULL else unquote(value)) for column, _, value in pairs)


def folders_of(keys: pa.RecordBatch) -> tuple[list[str], arrays.Ints]:
    """The distinct folders of a batch of partition columns, and which one each row belongs in."""
    folders, groups = [""], np.zeros(keys.num_rows, np.int64)
    for column, values in zip(keys.schema.names, keys.columns, strict=True):
        with in_column(column):
            distinct = spell_cells(to_plain(values)).dictionary_encode(null_encoding="encode")
            texts, codes = distinct.dictionary.to_pylist(), arrays.numbers(distinct.indices, np.int32)
            names = [folder_name(column, text) for text in texts]
            for code, name in enumerate(names):
                if len(name.encode()) > _MOST_NAME_BYTES:
                    cause = f"{excerpt(texts[code])} is too long for a folder's name"
                    raise DataError(cause, "Partition by another column.", row=int((codes == code).argmax()))
        pairs, groups = np.unique(groups * len(names) + codes, return_inverse=True)
        folders = [f"{folders[pair // len(names)]}{names[pair % len(names)]}/" for pair in pairs.tolist()]
    return folders, groups


def partition_of(name: str) -> str:
    """The `column=value` folders in a file's name, without any split above them."""
    return "".join(f"{part}/" for part in name.split("/")[:-1] if "=" in part[1:])


def speller(manifest: Manifest) -> Callable[[str], str]:
    """A function that spells a partition as this dataset's types do, so that one value has one name."""
    givers = manifest.schema.givers() if manifest.partition_by else {}
    known = {column: givers[column][0].type for column in manifest.partition_by if column in givers}
    known |= {column: each.value_type for column, each in manifest.folder_columns.items() if each}

    @cache
    def respelt(column: str, text: str | None) -> str:
        if column in known and not types.is_text(type_ := types.plain(known[column])):
            with suppress(DataError):  # another tool's folder may hold anything
                text = spell_cells(parse_cells(pa.array([text], pa.string()), type_))[0].as_py()
        return f"{folder_name(column, text)}/"

    return lambda partition: "".join(respelt(*pair) for pair in values_in(partition))
