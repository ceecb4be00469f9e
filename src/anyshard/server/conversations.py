"""Puts OpenAI's messages and tools into the form that a model's chat template takes."""

import json
from typing import Any

from anyshard.engine.prompts import PromptEncoder
from anyshard.server.bodies import ChatBody, Function, Message, ToolCall
from anyshard.server.errors import ApiError
from anyshard.server.tools import Tools

TemplateMessage = dict[str, Any]

# A template is given this text in one place, and shows that it can write that place if the text comes out.
_MARK = "a_mark_to_look_for"
_QUESTION = {"role": "user", "content": "Hello"}
_TOOLS_AS_TEXT = 'Answer with a JSON list of calls, each with a "name" and "arguments". These are the functions:'
_RESULT_AS_TEXT = "The function returned: "


class ChatTemplate:
    """Many templates skip tools, earlier calls or their results without a word. Those are then given as text."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder
        self.writes_tools = self._writes_mark([_QUESTION], tool=_MARK)
        self._writes_one_call = self._writes_mark(_exchange([_MARK]))
        self._writes_several_calls = self._writes_mark(_exchange(["first", _MARK]))
        answer, result = {"role": "assistant", "content": "Hello"}, {"role": "tool", "content": _MARK}
        self._writes_result_without_call = self._writes_mark([_QUESTION, answer, result])
        source = str(encoder.tokenizer.chat_template)
        self._controls_reasoning = "reasoning_effort" in source or "enable_thinking" in source
        self.response_template = encoder.find_response_template()

    def _writes_mark(self, messages: list[TemplateMessage], tool: str = "first") -> bool:
        tools = Tools([Function(name=tool)], [], allows_several=False).for_template()
        try:
            return _MARK in self._encoder.render_chat(messages, tools=tools)
        except ValueError:
            return False

    def encode(self, body: ChatBody, tools: Tools) -> list[int]:
        messages, variables = self._messages(body), self._variables(body)
        if tools.offered and self.writes_tools:
            variables["tools"] = tools.for_template()
        elif tools.offered:
            functions = [json.dumps(each["function"], ensure_ascii=False) for each in tools.for_template()]
            messages[0]["content"] = "\n".join([_TOOLS_AS_TEXT, *functions, "", messages[0]["content"]])
        return self._encoder.encode_chat(messages, **variables)

    def _messages(self, body: ChatBody) -> list[TemplateMessage]:
        messages = list(map(_template_message, body.messages))
        has_several_calls = any(len(each.tool_calls) > 1 for each in body.messages)
        if self._writes_several_calls if has_several_calls else self._writes_one_call:
            return messages
        for message in messages:
            if calls := message.pop("tool_calls", None):
                message["content"] += json.dumps([call["function"] for call in calls], ensure_ascii=False)
        return messages if self._writes_result_without_call else _with_results_from_the_user(messages)

    def _variables(self, body: ChatBody) -> dict[str, Any]:
        variables = body.chat_template_kwargs.model_dump(exclude_none=True)
        effort = body.reasoning_effort
        if effort is None:
            return variables
        if not self._controls_reasoning:
            message = "reasoning_effort is not supported by this model's chat template"
            raise ApiError(400, message, param="reasoning_effort", code="unsupported_parameter")
        return {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables


def _exchange(names: list[str]) -> list[TemplateMessage]:
    """A question, an answer that calls these functions, and their results."""
    calls: list[dict[str, Any]] = [
        {"id": f"{number:09}", "type": "function", "function": {"name": name, "arguments": {}}}
        for number, name in enumerate(names)
    ]
    results = [{"role": "tool", "content": "0", "tool_call_id": call["id"]} for call in calls]
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _template_message(message: Message) -> TemplateMessage:
    result = message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    result["role"] = "system" if message.role == "developer" else message.role
    result["content"] = "".join(part.text for part in message.content or ()) + message.refusal
    if message.tool_calls:
        result["tool_calls"] = list(map(_template_call, message.tool_calls))
    return result


def _template_call(call: ToolCall) -> dict[str, Any]:
    """OpenAI has the arguments as a string, and templates as a dict."""
    try:
        arguments = json.loads(call.function.arguments or "{}")
    except (ValueError, RecursionError):  # clients send a model's bad call back, to ask it for a better one
        arguments = call.function.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _with_results_from_the_user(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Results share a message with whatever the user says next, as some templates need the roles to alternate."""
    merged: list[TemplateMessage] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": _RESULT_AS_TEXT + message["content"]}
        if follows_result and message["role"] == "user":
            merged[-1]["content"] += "\n" + message["content"]
        else:
            merged.append(message)
        follows_result = is_result
    return merged
