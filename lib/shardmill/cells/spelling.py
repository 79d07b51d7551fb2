"""Spells plain scalars as text and parses them back without loss, in number and date formats too."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import arrays
from shardmill.arrays.refusals import checked
from shardmill.errors import DataError
from shardmill.kernels import escapes, integers
from shardmill.kernels.cells import NOT_FINITE, NULL_WORDS
from shardmill.kernels.lines import find_byte
from shardmill.schema import types

TEXT = pa.large_string()
_FIRST_SECOND, _LAST_SECOND = -62_167_219_200, 253_402_300_799  # the years 0000 to 9999
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_ISO_TIMESTAMP = re.compile(r" *\d{4}-\d\d-\d\d[T ]\d\d:")
_MARKED_NUMBER = re.compile(r" *[-+]?\d+(?:,\d+|(?:[.,'\s]\d{3})+[.,]\d+|(?:['\s]\d{3})+) *")
# Each takes in all that can be parsed, and more.
_SHAPES = (
    (pa.types.is_integer, r"[-+]?[0-9]+(?:\.0*)?"),
    (pa.types.is_floating, r"[-+]*(?:[0-9.]+(?:e[-+0-9]*)?|nan(?:\(.*)?|inf(?:inity)?)"),
    (pa.types.is_boolean, r"true|false|yes|no|[ytnf]|[01](?:\.0)?"),
    (pa.types.is_date, r"[0-9]{4}-(?:0[1-9]|1[0-2])-(?:[0-2][0-9]|3[01]).*"),
    (pa.types.is_timestamp, r"[0-9]{4}-(?:0[1-9]|1[0-2])-(?:[0-2][0-9]|3[01]).*"),
)


def texts(words: Iterable[str], type_: pa.DataType = TEXT) -> pa.Array:
    """`pa.array` would import pandas, which takes longer than a small job."""
    encoded = [word.encode() for word in words]
    return arrays.make_strings(type_, arrays.offsets_from(np.array(list(map(len, encoded)), int)), b"".join(encoded))


def literal(text: str) -> pa.Scalar:
    return texts([text])[0]


def joined(*parts: pa.Array | str, between: str = "") -> pa.Array:
    """Concatenate arrays and strings row by row. A row is null where any part is."""
    each = [literal(part) if isinstance(part, str) else part for part in parts]
    return pc.binary_join_element_wise(*each, literal(between))


def holds_byte(strings: pa.Array, byte: bytes) -> bool:
    data = arrays.content(strings)
    return bool(find_byte(data.address, data.size, ord(byte)) < data.size)


def respelt(
    kernel: Callable[[int, int, int, int, int], int], strings: pa.Array, growth: int, type_: pa.DataType = TEXT
) -> pa.Array:
    """Run a kernel of `escapes` that turns a value of n bytes into at most growth * n + 2."""
    offsets = arrays.offsets_of(strings)
    new_offsets = np.zeros_like(offsets)
    out = arrays.allocate(growth * int(offsets[-1] - offsets[0]) + 2 * len(strings) + 8, np.uint8)
    source = arrays.address(offsets), arrays.data_address(strings), len(strings)
    refused = kernel(*source, arrays.address(new_offsets), arrays.address(out))
    if refused >= 0:
        raise DataError(
            f"{arrays.shown(strings, refused)} is not base64, which is how text files spell binary values",
            "Declare the column as string to keep its text.",
            row=refused,
        )
    return arrays.make_strings(type_, new_offsets, out, arrays.valid_mask(strings))


def to_text(array: pa.Array, format: str | None = None) -> pa.Array:
    """Spell each scalar as text. Binary values become base64, and durations a count of their unit."""
    type_ = array.type
    if types.is_bytes(type_):
        return respelt(escapes.to_base64, array.cast(pa.large_binary()), 2)
    if format is not None and types.is_number(type_):
        return with_marks(to_text(array), format)
    if pa.types.is_floating(type_):
        return _float_text(array)
    if pa.types.is_duration(type_):
        return array.view(pa.int64()).cast(TEXT)
    if not pa.types.is_temporal(type_):
        return array.cast(TEXT)
    if not pa.types.is_time(type_):
        _refuse_far_dates(array)
    if format is not None:
        return checked(
            lambda part: _formatted(part, format), array, type_, f"Its format, {format!r}, cannot spell it whole."
        )
    if getattr(type_, "tz", None):  # in UTC, since text cuts old offsets to whole minutes
        return joined(array.view(pa.timestamp(type_.unit)).cast(TEXT), "Z")
    return array.cast(TEXT)


def _float_text(array: pa.Array) -> pa.Array:
    """Spell floats. Whole numbers keep a `.0`, so that the column reads back as floats."""
    values = arrays.numbers(array, f"f{array.type.byte_width}")
    with np.errstate(invalid="ignore", over="ignore"):
        whole = (values == np.rint(values)) & (np.abs(values) < np.float64(1e15))
    if not whole.any():
        return array.cast(TEXT)
    sizes = arrays.from_numbers(np.abs(np.where(whole, values, 0)).astype(np.int64), arrays.valid_mask(array))
    signs = pc.if_else(arrays.from_numbers(np.signbit(values)), literal("-"), literal(""))
    return pc.if_else(arrays.from_numbers(whole), joined(signs, sizes.cast(TEXT), ".0"), array.cast(TEXT))


def _refuse_far_dates(array: pa.Array) -> None:
    counts = arrays.numbers(array, f"i{array.type.byte_width}").astype(np.int64)
    unit = getattr(array.type, "unit", "ms")
    seconds = counts * 86_400 if array.type == pa.date32() else counts // _PER_SECOND[unit]
    far = (seconds < _FIRST_SECOND) | (seconds > _LAST_SECOND)
    valid = arrays.valid_mask(array)
    arrays.refuse(
        far if valid is None else far & valid,
        "its year is outside 0000-9999, which text cannot spell",
        "Write Parquet instead.",
    )


def _by_distinct(array: pa.Array, convert: Callable[..., object], type_: pa.DataType) -> pa.Array:
    encoded = array.dictionary_encode()
    return pa.array([convert(value) for value in encoded.dictionary.to_pylist()], type_).take(encoded.indices)


def _formatted(array: pa.Array, format: str) -> pa.Array:
    if "%f" in format or pa.types.is_time(array.type):
        text = _by_distinct(array, lambda value: value.strftime(format), TEXT)
    else:
        text = pc.strftime(array.cast(pa.timestamp("s", getattr(array.type, "tz", None))), format).cast(TEXT)
    if not _parse_formatted(text, array.type, format).equals(array):
        raise ValueError
    return text


def from_text(strings: pa.Array, type_: pa.DataType, format: str | None = None) -> pa.Array:
    """Parse what `to_text` spells. Also accept padding, `NA` and the like for null, `+5`, `5.0` and `yes`."""
    if types.is_text(type_):
        return strings.cast(type_)
    if types.is_bytes(type_):
        decoded = respelt(escapes.from_base64, strings, 1, pa.large_binary())
        return checked(lambda part: part.cast(type_), decoded, type_, "Declare it as binary.")
    if type_ == pa.int64() and format is None:
        return _integers(strings)
    return _by_arrow(strings, type_, format)


def _integers(strings: pa.Array) -> pa.Array:
    """A kernel reads the plain spellings, several times quicker than Arrow's cast, which takes the others."""
    values, rows = arrays.allocate(len(strings), np.int64), arrays.allocate(len(strings), np.int64)
    source = *arrays.addresses(strings), strings.offset, len(strings)
    rows = rows[: integers.parse_plain(*source, arrays.address(values), arrays.address(rows))]
    if not len(rows) and not strings.offset:
        buffers = [strings.buffers()[0], pa.py_buffer(values)]
        return pa.Array.from_buffers(pa.int64(), len(values), buffers, strings.null_count)
    try:
        others = _by_arrow(strings.take(arrays.from_numbers(rows)), pa.int64(), None)
    except DataError as error:
        error.move(rows.item)
        raise
    values[rows], valid = arrays.numbers(others, np.int64), arrays.valid_mask(strings)
    if others.null_count:
        valid = np.ones(len(values), bool) if valid is None else valid
        valid[rows] = arrays.valid_mask(others)
    return arrays.from_numbers(values, valid)


def _by_arrow(strings: pa.Array, type_: pa.DataType, format: str | None) -> pa.Array:
    with suppress(ValueError):
        return _read(strings, type_, format)
    return checked(
        lambda part: _read(part, type_, format, is_untidy=True),
        strings,
        type_,
        lambda row: _remedy(strings[row].as_py(), type_, format),
        lambda: _shapeless(strings, type_) if format is None else None,
    )


def _shapeless(strings: pa.Array, type_: pa.DataType) -> arrays.Mask | None:
    """The strings that do not even look like values of the type."""
    if (shape := next((shape for is_kind, shape in _SHAPES if is_kind(type_)), None)) is None:
        return None
    pattern = f"^ *(?:(?is:{shape})|{'|'.join(map(re.escape, NULL_WORDS))}) *$"
    return arrays.true_mask(pc.invert(pc.match_substring_regex(strings, pattern)))


def _read(strings: pa.Array, type_: pa.DataType, format: str | None, *, is_untidy: bool = False) -> pa.Array:
    if format is not None and types.is_number(type_):
        strings = without_marks(strings, format)
    return _parse(_tidied(strings, type_) if is_untidy else strings, type_, format if types.is_moment(type_) else None)


def _remedy(cell: str, type_: pa.DataType, format: str | None) -> str:
    if format is not None and (types.is_moment(type_) or types.is_number(type_)):
        return f"Mend the value, or change the feature's type or its format, {format!r}."
    if types.is_moment(type_) and _ISO_TIMESTAMP.match(cell):
        return "Mend the value, or declare timestamp(us) for text without an offset, timestamp(us, UTC) for text with."
    if types.is_moment(type_):
        usual = "%H:%M:%S" if pa.types.is_time(type_) else "%d/%m/%Y"
        return f"Mend the value, or give the feature a `format`, such as {usual!r}."
    if types.is_number(type_) and _MARKED_NUMBER.fullmatch(cell):
        return "Give the feature a `format` that spells 1234.5 as the file would, such as '1.234,5' or '1,234.5'."
    return "Mend the value, or declare a type that holds it."


def without_null_words(strings: pa.Array) -> pa.Array:
    """Trim the spaces around each string, and turn words such as `NA` into nulls."""
    strings = pc.ascii_trim(strings, " ")
    return pc.if_else(pc.is_in(strings, _null_words(strings.type)), pa.nulls(1, strings.type)[0], strings)


@cache
def _null_words(type_: pa.DataType) -> pa.Array:
    return texts(NULL_WORDS, type_)


def _tidied(strings: pa.Array, type_: pa.DataType) -> pa.Array:
    strings = without_null_words(strings)
    if pa.types.is_boolean(type_):
        strings = pc.replace_substring_regex(strings, r"(?i)^(?:yes|y|t|1\.0)$", "true")
        return pc.replace_substring_regex(strings, r"(?i)^(?:no|n|f|0\.0)$", "false")
    if pa.types.is_integer(type_) and (holds_byte(strings, b"+") or holds_byte(strings, b".")):
        return pc.replace_substring_regex(strings, r"^(?:\+|(-))?([0-9]+)(?:\.0*)?$", r"\1\2")
    return strings


def _parse(strings: pa.Array, type_: pa.DataType, format: str | None) -> pa.Array:
    if strings.null_count == len(strings):
        return pa.nulls(len(strings), type_)
    if format is not None:
        return _parse_formatted(strings, type_, format)
    if getattr(type_, "tz", None) and holds_byte(strings, b"U"):
        strings = pc.replace_substring(strings, " UTC", "Z")
    if pa.types.is_time(type_):
        return joined("1970-01-01 ", strings.cast(TEXT)).cast(pa.timestamp(type_.unit)).cast(type_)
    if pa.types.is_duration(type_):
        return _parse(strings, pa.int64(), None).view(type_)
    # Arrow would read 0xFF as the int8 -1.
    if type_ == pa.null() or (pa.types.is_integer(type_) and _has_hexadecimal(strings)):
        raise ValueError
    parsed = strings.cast(type_)
    if pa.types.is_floating(type_) and np.isinf(arrays.numbers(parsed, f"f{type_.byte_width}")).any():
        overflown = pc.and_not(
            pc.is_inf(parsed.cast(pa.float64())), pc.match_substring(strings, "inf", ignore_case=True)
        )
        if overflown.true_count:
            raise ValueError
    if pa.types.is_decimal(type_):  # Arrow lets too many digits wrap around
        nearly, exactly = (array.cast(pa.float64()).fill_null(0).to_numpy() for array in (strings, parsed))
        if not np.allclose(nearly, exactly, rtol=1e-9, atol=0):
            raise ValueError
    return parsed


def _has_hexadecimal(strings: pa.Array) -> bool:
    suspect = holds_byte(strings, b"x") or holds_byte(strings, b"X")
    return suspect and bool(pc.match_substring(strings, "x", ignore_case=True).true_count)


def quick_moments(strings: pa.Array, format: str) -> pa.Array | None:
    """Parse with Arrow, or return None unless that spells the same text back: it turns 31 February into March."""
    if "%z" in format.lower():  # an offset is not spelt back
        return None
    moments = pc.strptime(strings, format, "s", error_is_null=True).cast(pa.timestamp("s"))
    if moments.null_count > strings.null_count:
        return None
    both = pc.strftime(moments, format).cast(strings.type), strings
    if not both[0].equals(strings):
        both = tuple(pc.replace_substring_regex(text, r"\b0([0-9])\b", r"\1") for text in both)
    return moments if both[0].equals(both[1]) else None


def _parse_formatted(strings: pa.Array, type_: pa.DataType, format: str) -> pa.Array:
    def strictly(text: str) -> datetime:
        moment = datetime.strptime(text, format)
        return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment

    distinct = strings.dictionary_encode()
    if (quick := quick_moments(distinct.dictionary, format)) is not None:
        moments = quick.cast(pa.timestamp("us")).take(distinct.indices)
    else:
        moments = _by_distinct(strings, strictly, pa.timestamp("us"))
    if zone := getattr(type_, "tz", None):
        moments = pc.assume_timezone(moments, "UTC" if "%z" in format else zone)
    parsed = moments.cast(type_)
    if pa.types.is_date(type_) and not parsed.cast(moments.type).equals(moments):
        raise ValueError
    return parsed


@cache
def number_pattern(format: str) -> str:
    """Return a regex, for Python or Arrow, of a cell in this format. Thousands marks may be absent, not misplaced."""
    group, point = (re.escape(mark).replace("\\ ", " ") for mark in types.number_marks(format))
    whole = f"[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+" if group else "[0-9]+"
    number = f"(?:(?:{whole})(?:{point}[0-9]+)?|{point}[0-9]+)(?:[eE][-+]?[0-9]+)?"
    return f"^ *(?:[-+]?{number}|{'|'.join(map(re.escape, NOT_FINITE + NULL_WORDS))}) *$"


def without_marks(strings: pa.Array, format: str) -> pa.Array:
    """Respell numbers in a format as plain ones. Raise ValueError if one is not in that format."""
    if pc.match_substring_regex(strings, number_pattern(format)).false_count:
        raise ValueError
    group, point = types.number_marks(format)
    strings = pc.replace_substring(strings, group, "") if group else strings
    return strings if point == "." else pc.replace_substring(strings, point, ".")


def with_marks(strings: pa.Array, format: str) -> pa.Array:
    group, point = types.number_marks(format)
    strings = strings if point == "." else pc.replace_substring(strings, ".", point)
    while group:
        grouped = pc.replace_substring_regex(strings, "^(-?[0-9]+)([0-9]{3})", rf"\1{group}\2", max_replacements=1)
        if grouped.equals(strings):
            break
        strings = grouped
    return strings
