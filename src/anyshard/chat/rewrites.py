"""Other ways to say a conversation, for a chat template that would refuse it or skip a part of it."""

import itertools
import json
from collections.abc import Callable

from anyshard.chat.messages import Message

Rewrite = Callable[[list[Message]], list[Message]]

_RESULT_AS_TEXT = "The function returned: "


def _number_the_calls(messages: list[Message]) -> list[Message]:
    """Mistral's templates take only ids of 9 letters and digits. A result with no id answers the first open call."""
    numbers, result = (f"{number:09}" for number in itertools.count()), []
    open_calls: dict[object, str] = {}
    for message in messages:
        if "tool_calls" in message:
            calls = [call | {"id": next(numbers)} for call in message["tool_calls"]]
            open_calls = {old.get("id", id(old)): new["id"] for old, new in zip(message["tool_calls"], calls)}
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            own = open_calls.pop(message.get("tool_call_id", next(iter(open_calls), None)), None)
            message = message | {"tool_call_id": own or next(numbers)}
        result.append(message)
    return result


def _text_before_calls(messages: list[Message]) -> list[Message]:
    result = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            result.append({"role": message["role"], "content": message["content"]})
            message = message | {"content": ""}
        result.append(message)
    return result


def _calls_as_text(messages: list[Message]) -> list[Message]:
    result = list(map(dict, messages))
    for message in result:
        if calls := message.pop("tool_calls", None):
            message["content"] += json.dumps([call["function"] for call in calls], ensure_ascii=False)
    return result


def _results_from_the_user(messages: list[Message]) -> list[Message]:
    return [
        {"role": "user", "content": _RESULT_AS_TEXT + each["content"]} if each["role"] == "tool" else each
        for each in messages
    ]


def _later_systems_from_the_user(messages: list[Message]) -> list[Message]:
    opening = list(itertools.takewhile(lambda each: each["role"] == "system", messages))
    return opening + _systems_from_the_user(messages[len(opening) :])


def _systems_from_the_user(messages: list[Message]) -> list[Message]:
    return [each | {"role": "user"} if each["role"] == "system" else each for each in messages]


def _user_speaks_first(messages: list[Message]) -> list[Message]:
    first = next((index for index, each in enumerate(messages) if each["role"] != "system"), len(messages))
    if first < len(messages) and messages[first]["role"] == "user":
        return messages
    return [*messages[:first], {"role": "user", "content": ""}, *messages[first:]]


def _merge_neighbours(messages: list[Message]) -> list[Message]:
    """Joins neighbours of one role, unless they have calls or results."""

    def kind(message: Message) -> object:
        return object() if message["role"] == "tool" or "tool_calls" in message else message["role"]

    runs = [list(run) for _, run in itertools.groupby(messages, kind)]
    return [run[0] | {"content": "\n\n".join(each["content"] for each in run if each["content"])} for run in runs]


# In the order in which they are applied.
REWRITES: list[Rewrite] = [
    _number_the_calls,
    _text_before_calls,
    _calls_as_text,
    _results_from_the_user,
    _later_systems_from_the_user,
    _systems_from_the_user,
    _user_speaks_first,
    _merge_neighbours,
]
# From the one that changes a conversation most, which is the first to be left out if the others will do.
BY_HARM: list[Rewrite] = [
    _systems_from_the_user,
    _results_from_the_user,
    _calls_as_text,
    _later_systems_from_the_user,
    _user_speaks_first,
    _merge_neighbours,
    _text_before_calls,
    _number_the_calls,
]
