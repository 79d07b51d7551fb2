"""Spells plain arrays as JSON text, without loss."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import arrays
from shardmill.cells.spelling import TEXT, holds_byte, joined, literal, respelt, to_text
from shardmill.kernels import escapes
from shardmill.schema import types


def to_json(array: pa.Array, format: str | None = None) -> pa.Array:
    """Return a JSON document for each value, and null for a null."""
    type_ = array.type
    if isinstance(type_, pa.StructType):
        members = [to_json(child) for child in array.flatten()]
        return arrays.with_valid(json_objects(type_.names, members, len(array)), arrays.valid_mask(array))
    if types.is_list(type_):
        offsets, values = arrays.list_parts(array)
        with arrays.inside_lists(offsets):
            items = to_json(values).fill_null(literal("null"))
        lists = arrays.make_list(pa.large_list(TEXT), offsets, items, arrays.valid_mask(array))
        return joined("[", pc.binary_join(lists, literal(",")), "]")
    text = to_text(array, None if types.is_number(type_) else format)
    if pa.types.is_floating(type_) and holds_byte(text, b"n"):  # JSON has no word for these; Python's are usual
        return pc.replace_substring(pc.replace_substring(text, "nan", "NaN"), "inf", "Infinity")
    is_quoted = types.is_text(type_) or types.is_bytes(type_) or types.is_moment(type_)
    return respelt(escapes.quote_json, text, 6) if is_quoted else text


def json_objects(keys: list[str], members: list[pa.Array], count: int) -> pa.Array:
    if not keys:
        return arrays.make_strings(TEXT, np.arange(count + 1) * 2, b"{}" * count)
    parts: list[pa.Array | str] = []
    for key, member in zip(keys, members, strict=True):
        parts += [f"{',' if parts else '{'}{json.dumps(key, ensure_ascii=False)}:", member.fill_null(literal("null"))]
    return joined(*parts, "}")
