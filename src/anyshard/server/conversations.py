"""Puts OpenAI's messages and tools into the form that a model's chat template takes."""

import json
from collections.abc import Sequence
from typing import Any

from anyshard.engine.prompts import PromptEncoder
from anyshard.server.bodies import ChatBody, Function, Message, ToolCall
from anyshard.server.tools import Tools

# A template shows what it can write by whether these come out of it.
_TOOL_MARK, _CALL_MARK = "mark_of_a_tool", "mark_of_a_call"
_TOOLS = Tools([Function(name=_TOOL_MARK)], [], allows_several=False).for_template()
_QUESTION = {"role": "user", "content": "Hello"}
_CALL = {"id": "123456789", "type": "function", "function": {"name": _CALL_MARK, "arguments": {}}}
_CALL_AND_RESULT: list[dict[str, Any]] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "0", "tool_call_id": _CALL["id"]},
]
_TOOLS_AS_TEXT = 'Answer with a JSON list of calls, each with a "name" and "arguments". These are the functions:'


class ChatTemplate:
    """Many templates skip tools, or earlier calls, without a word. Those are then given as text."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder
        self.writes_tools = self._writes(_TOOL_MARK, [_QUESTION])
        self._writes_calls = self._writes(_CALL_MARK, [_QUESTION, *_CALL_AND_RESULT])
        self.response_template = encoder.find_response_template()

    def _writes(self, mark: str, messages: Sequence[dict[str, Any]]) -> bool:
        try:
            return mark in self._encoder.render_chat(messages, tools=_TOOLS)
        except ValueError:
            return False

    def encode(self, body: ChatBody, tools: Tools) -> list[int]:
        messages = [self._message(each) for each in body.messages]
        variables = body.chat_template_kwargs.model_dump(exclude_none=True)
        if tools.offered and self.writes_tools:
            variables["tools"] = tools.for_template()
        elif tools.offered:
            functions = [json.dumps(each["function"], ensure_ascii=False) for each in tools.for_template()]
            messages[0]["content"] = "\n".join([_TOOLS_AS_TEXT, *functions, "", messages[0]["content"]])
        return self._encoder.encode_chat(messages, **variables)

    def _message(self, message: Message) -> dict[str, Any]:
        result = message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
        result["role"] = "system" if message.role == "developer" else message.role
        result["content"] = "".join(part.text for part in message.content or ())
        calls = [_with_parsed_arguments(call) for call in message.tool_calls]
        if calls and self._writes_calls:
            result["tool_calls"] = calls
        elif calls:
            result["content"] += json.dumps([call["function"] for call in calls], ensure_ascii=False)
        return result


def _with_parsed_arguments(call: ToolCall) -> dict[str, Any]:
    """OpenAI has them as a string, and templates as a dict."""
    try:
        arguments = json.loads(call.function.arguments or "{}")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the arguments of the tool call {call.id!r} are not JSON: {error}") from None
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
