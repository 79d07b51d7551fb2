"""HTML in which every string is text, unless `tag` made it."""

from collections.abc import Iterable
from html import escape
from typing import TypeAlias

from shardmill.summaries.wording import printable


class Markup(str):
    __slots__ = ()


Content: TypeAlias = str | Iterable["Content"] | None


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else escape(printable(content))
    return "".join(map(_joined, content or ()))


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """`name` may carry classes, as in `div.row`. Attributes that are None are left out."""
    element, *classes = name.split(".")
    written = "".join(
        f' {key.replace("_", "-")}="{_joined(str(given))}"'
        for key, given in {"class": " ".join(classes) or None, **attributes}.items()
        if given is not None
    )
    return Markup(f"<{element}{written}>" + ("" if element in ("meta", "input") else f"{_joined(content)}</{element}>"))
