"""What a user can say about delimited text, in options or in a schema file."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from shardmill.schema.yaml_file import Model, mistake

WHITESPACE, NONE = "whitespace", "none"
_CODE = re.compile(r"\\(?:([0-7]{1,3})|x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4}))")


def _character(text: str) -> str | None:
    if code := _CODE.fullmatch(text):
        text = chr(int(code[1], 8) if code[1] else int(code[2] or code[3], 16))
    text = {"tab": "\t", "\\t": "\t", "\\\\": "\\"}.get(text, text)
    return text if len(text) == 1 and text.isascii() and text not in "\r\n\0" else None


def _delimiter(text: str) -> str:
    if (found := text if text == WHITESPACE else _character(text)) is None or found == '"':
        raise ValueError(
            f"{text!r} cannot separate cells. Give one ASCII character, a code such as \\001, tab or whitespace"
        )
    return found


def _mark(text: str) -> str:
    if text != NONE and ((found := _character(text)) is None or found.isalnum() or found.isspace()):
        raise ValueError(f"{text!r} cannot mark cells. Give one ASCII sign, or the word none")
    return _character(text) or NONE


def _words(given: Any) -> Any:
    if isinstance(given, list | tuple) and None in given:
        raise ValueError("YAML reads one of these as no value. Put it in quotes")
    return given.split(",") if isinstance(given, str) else given


Delimiter = Annotated[str, AfterValidator(_delimiter)]
Sign = Annotated[str, AfterValidator(_mark)]
NullWords = Annotated[tuple[str, ...], BeforeValidator(_words)]


def check_signs(delimiter: str | None, quote: str | None, escape: str | None) -> None:
    if quote not in (None, NONE) and quote == delimiter:
        raise mistake("it is also the delimiter. Give each its own character", "quote")
    if escape not in (None, NONE) and escape == delimiter:
        raise mistake("it is also the delimiter. Give each its own character", "escape")


class CsvDialect(Model):
    """How CSV files are spelt. Whatever is left out is detected, and an option of the same name overrides each."""

    delimiter: Delimiter | None = Field(default=None, description="One character, a code such as \\001, or whitespace.")
    quote: Sign | None = Field(default=None, description="What encloses cells, or none.")
    escape: Sign | None = Field(default=None, description="What makes the next character plain, or none.")
    null: NullWords = Field(default=(), description="The cells that stand for null, in place of the empty one.")
    header: bool | None = Field(default=None, description="Whether the first row holds the names.")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        check_signs(self.delimiter, self.quote, self.escape)
        return self

    def settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)
