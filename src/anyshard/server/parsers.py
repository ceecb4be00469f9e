"""Sorts an answer's text, as it comes, into content, reasoning and tool calls."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from anyshard.chat.tokenizer import Tokenizer
from anyshard.server.tools import BEFORE_ARGUMENTS, BEFORE_NAME, Tools

_QUESTION = "a-question-that-no-template-holds"
CONTENT, REASONING = "content", "reasoning_content"
# The field of a message, by the name that a response template has for it.
_TEXT_FIELDS = {"content": CONTENT, "reasoning_content": REASONING, "reasoning": REASONING, "thinking": REASONING}


class Text(NamedTuple):
    field: str  # CONTENT or REASONING
    text: str


class Call(NamedTuple):
    name: str
    arguments: str  # as JSON


class Parser(Protocol):
    def feed(self, text: str, is_last: bool) -> Iterator[Text | Call]:
        """Takes the answer's next piece. The result does not depend on the cuts, and a broken call is content."""


class PlainParser:
    def feed(self, text: str, is_last: bool) -> Iterator[Text | Call]:
        yield Text(CONTENT, text)


class ForcedCallParser:
    """Reads the JSON list of calls that `Tools.grammar` forces."""

    def __init__(self) -> None:
        self._text = ""

    def feed(self, text: str, is_last: bool) -> Iterator[Text | Call]:
        self._text += text
        if is_last:
            try:
                yield from _forced_calls(self._text)
            except (ValueError, RecursionError):  # it was cut short
                yield Text(CONTENT, self._text)


def _forced_calls(text: str) -> list[Call]:
    """The arguments stay the model's own text, as Python would round their numbers."""
    read, calls, position = json.JSONDecoder().raw_decode, [], 0
    for _ in json.loads(text):
        name, position = read(text, text.index(BEFORE_NAME, position) + len(BEFORE_NAME))
        start = position + len(BEFORE_ARGUMENTS)
        _, position = read(text, start)
        calls.append(Call(name, text[start:position]))
    return calls


def _response_parser(template: dict[str, Any], prompt: str, tools: Any = None) -> Any:
    from transformers.utils.chat_parsing import ResponseParser  # which needs no torch

    return ResponseParser(template, prefix=prompt, tools=tools)


def usable_response_template(tokenizer: Tokenizer) -> dict[str, Any] | None:
    """A fine-tune may have other turns than its type's. The parser would take all of its prompt for the answer."""
    if (template := tokenizer.settings.response_template) is None:
        return None
    prompt = tokenizer.render([{"role": "user", "content": _QUESTION}])
    return None if _QUESTION in str(_response_parser(template, prompt).initial_events) else template


def finds_reasoning(response_template: dict[str, Any]) -> bool:
    return any(_TEXT_FIELDS.get(field) == REASONING for field in response_template["fields"])


class TemplateParser:
    """Reads a model's own syntax, through transformers' parser for its response template."""

    def __init__(self, tokenizer: Tokenizer, template: dict[str, Any], prompt: list[int], tools: Tools) -> None:
        if not tools.offered:  # what looks like a call is then content
            fields = {name: field for name, field in template["fields"].items() if name != "tool_calls"}
            template = template | {"fields": fields}
        self._parser = _response_parser(template, tokenizer.backend.decode(prompt, False), tools.for_template())
        self._allows_several = tools.allows_several
        self._is_broken = False  # once the model breaks its own syntax, the rest is content
        self._begun: set[str] = set()  # the fields that have had text
        self._held = ""  # what has come since the last text or call that went out
        self._has_called = False

    def feed(self, text: str, is_last: bool) -> Iterator[Text | Call]:
        if self._is_broken:
            yield Text(CONTENT, text)
            return
        characters = iter(text)
        try:
            # One at a time, as the parser drops all that it has made of a piece in which it raises.
            for character in characters:
                self._held += character
                yield from self._take(self._parser.feed(character))
            if is_last:
                yield from self._take(self._parser.finalize()[1])
        except (KeyError, TypeError, ValueError, RecursionError):
            self._is_broken = True
            yield Text(CONTENT, self._held + "".join(characters))

    def _take(self, events: list[dict[str, Any]]) -> Iterator[Text | Call]:
        for event in events:
            field = _TEXT_FIELDS.get(event["field"], CONTENT)
            if event["field"] == "tool_calls":
                if event["type"] == "region_close":
                    yield from self._close_call(event["value"])
            elif event["type"] == "region_chunk":
                self._release(event["text"])
                yield self._text(field, event["text"])
            elif event["type"] == "region_close" and field == REASONING:
                self._held = ""

    def _release(self, text: str) -> None:
        """Stops holding text that goes out, and any delimiter before it. What follows it may start a call."""
        if self._held.startswith(text):
            self._held = self._held.removeprefix(text)
        else:
            self._held = self._held.rpartition(text)[2]

    def _text(self, field: str, text: str) -> Text:
        """Drops the blank lines that set a field off from the one before."""
        if field not in self._begun and (text := text.lstrip()):
            self._begun.add(field)
        return Text(field, text)

    def _close_call(self, value: Any) -> Iterator[Call]:
        calls = [_call_of(each["function"]) for each in (value if isinstance(value, list) else [value])]
        if not calls:
            raise ValueError("the list of calls is empty")
        self._held = ""
        for call in calls:
            if self._allows_several or not self._has_called:
                yield call
            self._has_called = True


def _call_of(function: Any) -> Call:
    name, arguments = function["name"], function["arguments"]
    if not isinstance(name, str):
        raise TypeError("a function's name must be a string")
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + arguments).encode()  # which raises for an escape of half a character, as strict clients would
    return Call(name, arguments)
