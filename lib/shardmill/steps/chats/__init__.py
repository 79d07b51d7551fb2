"""Chats to tokens, with a mask of those that the assistant says."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.cells.json_text import to_json
from shardmill.dataset.manifest import Encoding
from shardmill.dataset.recipe import TOKENIZER_FILE, TOKENS
from shardmill.errors import DataError, SchemaError, in_column
from shardmill.options.commands import ConvertOptions
from shardmill.schema import types
from shardmill.schema.model import Feature, Schema
from shardmill.steps.base import Context, Rows, Step
from shardmill.steps.chats import messages
from shardmill.steps.chats.masking import Masker
from shardmill.steps.chats.templates import TEMPLATE_FILE, Template, chosen_template
from shardmill.steps.chats.turns import Renderer
from shardmill.steps.columns import Column
from shardmill.steps.tokenizer import as_lists, compiled, encoding_of

LOSS_MASK, TOOLS = "loss_mask", "tools"


def steps(context: Context, definition: str) -> Iterator[Step]:
    template = chosen_template(context.options, context.saved(TEMPLATE_FILE))
    if not context.has_ids(LOSS_MASK, _encoding(template)):
        yield Chats(context.schema, context.options, definition, template)


def with_chats_as_json(options: ConvertOptions, schema: Schema | None) -> Schema | None:
    """The schema for JSON input. Inferred structs would give every tool call the same keys, order and types."""
    if not options.has_chats or options.transform or (schema is not None and schema.extra_columns != "include"):
        return schema
    schema = schema or Schema.of({}, record=options.record_type or "example", extra_columns="include")
    added = {options.chat: Feature(type="json")} if options.chat and "/" not in options.chat else {}
    added.setdefault(TOOLS, Feature(type="json", if_missing="absent"))
    known = {*schema.features, *schema.sources()}
    return schema.model_copy(
        update={"features": schema.features | {name: each for name, each in added.items() if name not in known}}
    )


def _encoding(template: Template) -> Encoding:
    return Encoding.of_file("chat_template", TEMPLATE_FILE, template.content)


@lru_cache(maxsize=2)
def _workers(definition: str, content: bytes) -> tuple[Renderer, Masker]:
    masker = Masker(tokenizer := compiled(definition))
    return Renderer(Template.parsed(content), tokenizer, masker.escaped), masker


class Chats(Step):
    is_slow = True

    def __init__(self, schema: Schema, options: ConvertOptions, definition: str, template: Template) -> None:
        givers = schema.givers()
        named = {name: getattr(options, name) for name in ("chat", "prompt", "response") if getattr(options, name)}
        named |= {TOOLS: TOOLS} if TOOLS in givers and TOOLS not in named.values() else {}
        self._columns = {part: Column(schema, name, f"--{part}", givers) for part, name in named.items()}
        self._types = {
            part: each.type if each.route else givers[each.name][0].type for part, each in self._columns.items()
        }
        used = {each.feature for each in self._columns.values() if not each.route}
        kept = {name: each for name, each in schema.features.items() if name not in used}
        others = Schema.of(kept, record="sequence_example")
        for name in {TOKENS, LOSS_MASK} & {*kept, *others.givers(), *others.sources()}:
            raise SchemaError(
                "a step makes a feature of this name", "Leave the input's out with a schema.", column=name
            )
        made = dict.fromkeys((TOKENS, LOSS_MASK), Feature(type="int32", shape=(None,), required=True))
        super().__init__(Schema.of(kept | made, record=schema.record), step="chat", **named)
        self._definition, self._template = definition, template

    def encodings(self) -> dict[str, Encoding]:
        return {TOKENS: encoding_of(self._definition), LOSS_MASK: _encoding(self._template)}

    def side_files(self) -> dict[str, bytes]:
        return {TOKENIZER_FILE: self._definition.encode(), TEMPLATE_FILE: self._template.content}

    def apply(self, rows: Rows) -> Rows:
        renderer, masker = _workers(self._definition, self._template.content)
        texts, rendered = {}, []
        for part, column in self._columns.items():
            with in_column(column.name):
                texts[part] = to_json(column.of(rows), None, self._types[part]).to_pylist()
        for row in range(len(rows)):
            try:
                rendered.append(self._rendered({part: each[row] for part, each in texts.items()}, renderer))
            except DataError as error:
                error.row, error.others = row, tuple
                raise
        offsets, ids, mask = masker.tokenized(rendered)
        rows = rows.with_column(TOKENS, as_lists(offsets, ids)).with_column(LOSS_MASK, as_lists(offsets, mask))
        return rows.counted(tokens=len(ids), tokens_to_learn=np.count_nonzero(mask))

    def _rendered(self, texts: dict[str, str | None], renderer: Renderer) -> tuple[str, list[tuple[int, int]]]:
        parts = {}
        for part, text in texts.items():
            with in_column(self._columns[part].name):
                value = _without_nulls(json.loads(text or "null"), self._types[part])
                parts[part] = messages.READERS[part](value)
        tools = parts.pop(TOOLS, None)
        with in_column(self._columns[list(parts)[-1]].name):
            return renderer.rendered([message for each in parts.values() for message in each], tools or None)


def _without_nulls(value: Any, type_: pa.DataType) -> Any:
    """A struct has the keys of all the objects in its column, and so a null stands for a key that was not there."""
    if value is not None and isinstance(type_, pa.StructType):
        return {key: _without_nulls(each, type_.field(key).type) for key, each in value.items() if each is not None}
    if isinstance(value, list) and types.is_list(type_) and not isinstance(type_, pa.MapType):
        return [_without_nulls(each, type_.value_type) for each in value]
    return value
