"""Sorts an answer's text, as it comes, into content, reasoning and tool calls."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from anyshard.server.tools import BEFORE_ARGUMENTS, BEFORE_NAME, Tools

CONTENT, REASONING = "content", "reasoning_content"
# By a response template's names for them.
_TEXT_FIELDS = {"content": CONTENT, "reasoning_content": REASONING, "reasoning": REASONING, "thinking": REASONING}


class Text(NamedTuple):
    field: str  # CONTENT or REASONING
    text: str


class Call(NamedTuple):
    name: str
    arguments: str  # as JSON


class Parser(Protocol):
    def feed(self, text: str, is_last: bool) -> Iterator[Text | Call]:
        """What comes out in all does not depend on where the text was cut. What is no whole call is content."""


class PlainParser:
    def feed(self, text: str, is_last: bool) -> Iterator[Text | Call]:
        yield Text(CONTENT, text)


class ForcedCallParser:
    """For the text of `Tools.grammar`."""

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


def finds_reasoning(response_template: dict[str, Any]) -> bool:
    return any(_TEXT_FIELDS.get(field) == REASONING for field in response_template["fields"])


class TemplateParser:
    """For a model's own syntax, which transformers reads by its response template."""

    def __init__(self, response_parser: Any, tools: Tools) -> None:
        self._parser, self._tools = response_parser, tools
        self._begun: set[str] = set()
        self._held = ""  # what has come since the last text or call that went out
        self._calls = 0

    def feed(self, text: str, is_last: bool) -> Iterator[Text | Call]:
        characters = iter(text)
        try:
            # One at a time, as the parser drops all that it has made of a piece in which it raises.
            for character in characters if self._parser else ():
                self._held += character
                yield from self._take(self._parser.feed(character))
            if is_last and self._parser:
                yield from self._take(self._parser.finalize()[1])
        except (KeyError, TypeError, ValueError, RecursionError):  # the model broke its own syntax
            self._parser = None
        if self._parser is None:
            yield Text(CONTENT, self._take_held() + "".join(characters))

    def _take(self, events: list[dict[str, Any]]) -> Iterator[Text | Call]:
        for event in events:
            field = _TEXT_FIELDS.get(event["field"], CONTENT)
            if event["field"] == "tool_calls":
                if event["type"] == "region_close":
                    yield from self._close_call(event["value"])
            elif event["type"] == "region_chunk":
                self._held = self._held.rpartition(event["text"])[2]
                yield self._text(field, event["text"])
            elif event["type"] == "region_close" and field == REASONING:
                self._held = ""

    def _text(self, field: str, text: str) -> Text:
        """Drops the blank lines that set a field off from the one before."""
        if field not in self._begun and (text := text.lstrip()):
            self._begun.add(field)
        return Text(field, text)

    def _close_call(self, value: Any) -> Iterator[Text | Call]:
        calls = [_call_of(each["function"]) for each in (value if isinstance(value, list) else [value])]
        text = self._take_held()
        if not calls or not self._tools.offered:
            yield self._text(CONTENT, text)
        else:
            yield from calls if self._tools.allows_several else calls[: max(0, 1 - self._calls)]
        self._calls += len(calls)

    def _take_held(self) -> str:
        text, self._held = self._held, ""
        return text


def _call_of(function: Any) -> Call:
    name, arguments = function["name"], function["arguments"]
    if not isinstance(name, str):
        raise TypeError("a function's name must be a string")
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return Call(name, arguments)
