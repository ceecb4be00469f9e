"""Sorts an answer's text, as it comes, into content, reasoning and tool calls."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from anyshard.server.tools import Tools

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
                yield from [_call_of(each) for each in json.loads(self._text)]
            except (ValueError, RecursionError):  # it was cut short
                yield Text(CONTENT, self._text)


class TemplateParser:
    """For a model's own syntax, which transformers reads by its response template."""

    def __init__(self, response_parser: Any, tools: Tools) -> None:
        self._parser, self._tools = response_parser, tools
        self._begun: set[str] = set()
        self._call_text = ""  # of a call that has not closed
        self._calls = 0

    def feed(self, text: str, is_last: bool) -> Iterator[Text | Call]:
        if self._parser is None:
            yield Text(CONTENT, text)
            return
        fed = 0
        try:
            # A character at a time, as the parser drops all that it has made of a piece in which it raises.
            for fed, character in enumerate(text, start=1):  # noqa: B007
                yield from self._take(self._parser.feed(character))
            if is_last:
                yield from self._take(self._parser.finalize()[1])
        except (KeyError, TypeError, ValueError, RecursionError):  # the model broke its own syntax
            self._parser = None
            yield Text(CONTENT, self._call_text + text[fed:])

    def _take(self, events: list[dict[str, Any]]) -> Iterator[Text | Call]:
        for event in events:
            is_call = event["field"] == "tool_calls"
            if event["type"] == "region_chunk" and is_call:
                self._call_text += event["text"]
            elif event["type"] == "region_chunk":
                yield self._text(_TEXT_FIELDS.get(event["field"], CONTENT), event["text"])
            elif event["type"] == "region_close" and is_call:
                yield from self._close_call(event["value"])

    def _text(self, field: str, text: str) -> Text:
        """Drops the blank lines that set a field off from the one before."""
        if field not in self._begun and (text := text.lstrip()):
            self._begun.add(field)
        return Text(field, text)

    def _close_call(self, value: Any) -> Iterator[Text | Call]:
        calls = [_call_of(each["function"]) for each in (value if isinstance(value, list) else [value])]
        if not self._tools.offered:
            yield self._text(CONTENT, self._call_text)
        else:
            yield from calls if self._tools.allows_several else calls[: max(0, 1 - self._calls)]
        self._call_text, self._calls = "", self._calls + len(calls)


def _call_of(function: Any) -> Call:
    name, arguments = function["name"], function["arguments"]
    if not isinstance(name, str):
        raise TypeError("a function's name must be a string")
    return Call(name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
