"""Checks messages, in OpenAI's form or transformers', and puts them into the form that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any

Message = dict[str, Any]

MAX_MESSAGES = 10_000
_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_FIELDS = ("name", "tool_call_id", "reasoning_content", "reasoning", "thinking")
_UNSUPPORTED_FIELDS = ("audio", "function_call")


class BadMessage(ValueError):
    def __init__(self, place: str, fault: str) -> None:
        super().__init__(place, fault)
        self.place = place

    def __str__(self) -> str:
        return ": ".join(self.args)


def checked_messages(messages: object) -> list[Message]:
    """Each has a role, and a string as its content. Unknown fields are dropped, as clients send their own back."""
    if not isinstance(messages, (list, tuple)) or not messages or not all(map(_has_role, messages)):
        raise TypeError('a conversation must be a list of messages such as {"role": "user", "content": "Hello"}')
    if len(messages) > MAX_MESSAGES:
        raise BadMessage("messages", f"there are {len(messages):,}, and the limit is {MAX_MESSAGES:,}")
    return [_checked_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _has_role(message: object) -> bool:
    return isinstance(message, Mapping) and isinstance(message.get("role"), str)


def _checked_message(message: Mapping[str, Any], place: str) -> Message:
    given = {name: value for name, value in message.items() if value is not None}
    role = given.pop("role")
    if role not in _ROLES:
        raise BadMessage(f"{place}.role", f"it must be one of {', '.join(_ROLES)}, not {role!r:.80}")
    if name := next(filter(given.__contains__, _UNSUPPORTED_FIELDS), None):
        raise BadMessage(f"{place}.{name}", "it is not supported")
    result: Message = {"role": "system" if role == "developer" else role}
    result |= {name: _string(given, name, place) for name in _TEXT_FIELDS if name in given}
    texts = _texts(given.get("content", []), f"{place}.content")
    if "refusal" in given:
        texts.append(_string(given, "refusal", place))
    if calls := _list(given.get("tool_calls", []), f"{place}.tool_calls"):
        result["tool_calls"] = [_call(call, f"{place}.tool_calls[{index}]") for index, call in enumerate(calls)]
    # An answer may be empty, but not for having its text under another name.
    is_misnamed = len(result) == 1 and not texts and any(given.values())
    if "content" not in given and (role != "assistant" or is_misnamed):
        raise BadMessage(place, f"a message of the {role} needs content")
    return result | {"content": "\n".join(filter(None, texts))}


def _texts(content: object, place: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    texts = []
    for index, part in enumerate(_list(content, place, "a string, or a list of parts")):
        match part:
            case {"type": "text" | "refusal", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": "text" | "refusal"}:
                raise BadMessage(f"{place}[{index}].text", "it must be a string")
            case _:
                raise BadMessage(f"{place}[{index}].type", 'it must be "text" or "refusal"')
    return texts


def _call(call: object, place: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), "arguments": str() | Mapping() as arguments}, **rest} if rest.get(
            "type"
        ) in (None, "function"):
            ids = {} if rest.get("id") is None else {"id": _string(rest, "id", place)}
            return ids | {"type": "function", "function": {"name": name, "arguments": _arguments(arguments)}}
    raise BadMessage(place, 'it must be a call such as {"id": "1", "function": {"name": "f", "arguments": "{}"}}')


def _arguments(arguments: str | Mapping[str, Any]) -> Any:
    """OpenAI has them as a string, and templates as a dict."""
    if not isinstance(arguments, str):
        return dict(arguments)
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):  # clients send a model's bad call back, to ask it for a better one
        return arguments


def _string(fields: Mapping[Any, Any], name: str, place: str) -> str:
    if not isinstance(fields[name], str):
        raise BadMessage(f"{place}.{name}", "it must be a string")
    return fields[name]


def _list(value: Any, place: str, kind: str = "a list") -> list[Any]:
    if not isinstance(value, (list, tuple)):
        raise BadMessage(place, f"it must be {kind}")
    return list(value)
