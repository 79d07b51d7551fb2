"""Renders a chat, and finds the assistant's turns in the text.

Few templates say where a turn is. Nor need a chat's text start with that of its first messages, as a template may
treat the last turn differently. So the chat is rendered again with a stand-in for the turn, and the two are compared.
"""

import json
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import Any

from shardmill.errors import DataError, excerpt, listing
from shardmill.steps.chats.messages import (
    ASSISTANT,
    ROLES,
    Message,
    as_parts,
    forms,
    functions,
    is_learnt,
    text_of,
    with_calls,
)
from shardmill.steps.chats.templates import Template
from shardmill.steps.tokenizer import Tokenizer, any_of

Span = tuple[int, int]
Tools = list[Message] | None

# Digits pass through any filter unchanged. These start with the digits that `escaped` takes out of a user's text.
RESERVED = "90817263544536271801"
_STAND_IN, _OPEN, _CLOSE = (f"{RESERVED}999999{digit}" for digit in "789")
_ANOTHER = "Give another template with --chat-template, or mend the row."


class Renderer:
    def __init__(self, template: Template, tokenizer: Tokenizer, escaped: Callable[[Any], Any]) -> None:
        self._template, self._escaped = template, escaped
        self._render, self._marked = template.renderer(), template.renderer(lambda text: _OPEN + text + _CLOSE)
        self._token = re.compile(token := any_of(word for word in tokenizer.added if word.strip()))
        end = any_of(filter(None, [template.tokens.get("eos_token")]))
        self._marker = re.compile(rf"\s*(?:(?:{token})??(?:{end})|{token})")
        self._longest = max(map(len, tokenizer.added), default=0)
        self._marks_turns, self._has_prompt = template.marks_turns, "add_generation_prompt" in template.chat_template

    def rendered(self, chat: list[Message], tools: Tools) -> tuple[str, list[Span]]:
        """The chat's text, in which its own strings are escaped, and the spans to learn."""
        for role in dict.fromkeys(message["role"] for message in chat):
            if role not in ROLES and not re.search(f"['\"]{re.escape(role)}['\"]", self._template.chat_template):
                raise DataError(f"the role {excerpt(role)} is unknown", f"Use one of {listing(ROLES)}.")
        if not any(map(is_learnt, chat)):
            remedy = "Mend the row, or set such rows aside with `--on-bad-rows quarantine`."
            raise DataError("the chat has no turn of the assistant's to learn", remedy)
        tools, failures = self._escaped(tools), []
        for messages in map(self._escaped, forms(list(map(self._as_taken, chat)))):
            try:
                text = self._whole(messages, tools)
                break
            except DataError as error:
                failures.append(error)
        else:
            raise failures[1]  # of the form that most templates take
        if self._marks_turns:
            return text, list(self._marked_turns(messages, tools, text))
        return text, [self._turn(messages, tools, text, index) for index, each in enumerate(chat) if is_learnt(each)]

    def _text(self, messages: list[Message], tools: Tools, *, prompts: bool = False, marks: bool = False) -> str:
        try:
            render = self._marked if marks else self._render
            return render(messages=messages, tools=tools, documents=None, add_generation_prompt=prompts)
        except Exception as error:  # a template is a program, and can fail in any way
            raise DataError(f"the chat template fails on it: {error}", _ANOTHER) from None

    def _after(self, content: Any) -> str | None:
        """What follows the stand-in in the shortest chat, where both sides say this. None if the template cannot."""
        with suppress(DataError):
            text = self._text([{"role": "user", "content": content}, {"role": ASSISTANT, "content": content}], None)
            # One that takes only strings may print a list as Python does.
            return text.rpartition(_STAND_IN)[2] if text.count(_STAND_IN) > 1 and "'type'" not in text else None
        return None

    @cached_property
    def _takes(self) -> tuple[bool, bool]:
        """Whether content may be a string, and whether it may be a list of parts."""
        return self._after(_STAND_IN) is not None, self._after(as_parts(_STAND_IN)) is not None

    @cached_property
    def _closing(self) -> str:
        return (self._after(_STAND_IN) or "").rstrip()

    def _as_taken(self, message: Message) -> Message:
        takes_string, takes_parts = self._takes
        if isinstance(content := message.get("content"), list) and not takes_parts:
            return message | {"content": text_of(message)}
        if isinstance(content, str) and takes_parts and not takes_string:
            return message | {"content": as_parts(content)}
        return message

    def _with(self, messages: list[Message], tools: Tools, index: int, other: Message) -> str:
        return self._text([*messages[:index], other, *messages[index + 1 :]], tools)

    def _with_stand_in(self, messages: list[Message], tools: Tools, index: int) -> str:
        kept = {"role": ASSISTANT} if messages[index]["role"] == ASSISTANT else messages[index]
        return self._with(messages, tools, index, self._as_taken(kept | {"content": _STAND_IN}))

    def _whole(self, messages: list[Message], tools: Tools) -> str:
        """The text. Many templates pass over what they do not know, and that would lose it in silence."""
        text = self._text(messages, tools)
        for index, message in enumerate(messages):
            name, calls = f"message {index + 1}", functions(message)
            is_changed = not calls and text_of(message).strip() not in text
            if is_changed and _STAND_IN not in self._with_stand_in(messages, tools, index):
                raise DataError(f"the chat template leaves out {name}, whose role is {message['role']!r}", _ANOTHER)
            renamed = with_calls(message, lambda call: call | {"name": _STAND_IN})
            if calls and self._with(messages, tools, index, renamed).count(_STAND_IN) < len(calls):
                raise DataError(f"the chat template leaves out a tool call of {name}", _ANOTHER)
            for arguments in (each.get("arguments") for each in calls):
                if (
                    isinstance(arguments, str)
                    and '"' in arguments
                    and json.dumps(arguments, ensure_ascii=False) in text
                ):
                    raise DataError(f"the chat template quotes the arguments of {name} a second time", _ANOTHER)
        return text

    def _marked_turns(self, messages: list[Message], tools: Tools, text: str) -> Iterator[Span]:
        parts = re.split(f"{_OPEN}|{_CLOSE}", self._text(messages, tools, marks=True))
        learnt = [is_learnt(each) for each in messages if each["role"] == ASSISTANT]
        learnt = [True] * (len(parts) // 2) if all(learnt) else learnt
        if "".join(parts) != text or len(parts) != 2 * len(learnt) + 1 or not learnt:
            raise DataError("the chat template's generation blocks do not match the assistant's turns", _ANOTHER)
        stop = 0
        for before, own, is_wanted in zip(parts[::2], parts[1::2], learnt, strict=False):
            start = stop + len(before)
            stop = start + len(own)
            last = self._token_around(text, start + len(own.rstrip()) - 1)
            if is_wanted:  # a model stops at the marker, and never says the line break after it
                yield start, last[1] if last else stop

    def _turn(self, messages: list[Message], tools: Tools, text: str, index: int) -> Span:
        before = after = None
        with suppress(DataError, ValueError):  # a template may insist on the tool call that it stands in for
            before, after = self._with_stand_in(messages, tools, index).split(_STAND_IN)
        start, stop = self._start(messages[:index], tools, text, before), self._stop(text, after)
        limit = len(text)
        if "tool_calls" in messages[index] and index + 1 < len(messages):  # some write the result inside the turn
            limit = self._shared(self._with_stand_in(messages, tools, index + 1).partition(_STAND_IN)[0], text)
        if stop is None or stop > limit:
            so_far = self._text(messages[: index + 1], tools).rstrip()
            stop = len(so_far) if text.startswith(so_far) else None
        if start is None or stop is None or stop < start:
            remedy = "Mark the assistant's turns with {% generation %} in a --chat-template."
            raise DataError(f"message {index + 1} cannot be found in what the chat template gives", remedy)
        return start, stop

    def _start(self, earlier: list[Message], tools: Tools, text: str, before: str | None) -> int | None:
        """The model is given the prompt, and says the rest. `before` is what precedes the stand-in."""
        if self._has_prompt or before is None:
            with suppress(DataError):
                if text.startswith(prompt := self._text(earlier, tools, prompts=True)):
                    return len(prompt)
        return None if before is None else self._shared(before, text)

    def _stop(self, text: str, after: str | None) -> int | None:
        """The end of the turn's marker. `after` is what follows the stand-in."""
        if after is None:
            return None
        marker = self._marker.match(after)
        rest = after[marker.end() :] if marker else after.removeprefix(self._closing)
        return len(text) - len(rest) if text.endswith(rest) else None

    def _shared(self, other: str, text: str) -> int:
        """How far two texts agree, short of any token in which they part."""
        size = sum(takewhile(bool, map(operator.eq, other, text)))
        return (self._token_around(text, size) or (size,))[0]

    def _token_around(self, text: str, at: int) -> Span | None:
        near = self._token.finditer(text, max(at - self._longest, 0), at + self._longest)
        return next((each.span() for each in near if each.start() <= at < each.end()), None)
