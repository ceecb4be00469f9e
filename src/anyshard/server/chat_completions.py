"""/v1/chat/completions"""

import secrets
import string
from collections.abc import Iterator

from anyshard.chat.grammars import grammar_of
from anyshard.chat.prompts import PromptEncoder
from anyshard.engine.commands import Answer, Update
from anyshard.server import logprobs
from anyshard.server.bodies import ChatBody
from anyshard.server.errors import ApiError
from anyshard.server.parsers import (
    CONTENT,
    Call,
    ForcedCallParser,
    Parser,
    PlainParser,
    TemplateParser,
    finds_reasoning,
)
from anyshard.server.replies import Json, Names, Reply
from anyshard.server.served_model import ServedModel, require_few_answers
from anyshard.server.tools import Tools, tools_of

_NAMES = Names("chatcmpl-", "chat.completion", "chat.completion.chunk")
_CALL_ID_LENGTH = 9  # Mistral's templates take an id of this many letters and digits, and no other


def prepare_chat(model: ServedModel, data: bytes, most_answers: int) -> Reply:
    body = ChatBody.model_validate_json(data)
    model.require_name(body.model)
    require_few_answers(body.answers, most_answers)
    tools = tools_of(body)
    tokens = encode_body(model.client.encoder, body, tools)
    max_tokens = body.max_completion_tokens or body.max_tokens
    options = model.options_of(body, len(tokens), max_tokens, logprobs=body.logprobs, top_logprobs=body.top_logprobs)
    grammar = tools.grammar() or grammar_of(options.response_format)
    if tools.offered and not tools.forced:
        _require_free_choice(model, tools, has_format=grammar is not None)
    # Only an answer that can have reasoning or calls in the model's own syntax is searched for them.
    syntax = model.response_template
    if syntax and (grammar or not (tools.offered or finds_reasoning(syntax))):
        syntax = None

    def new_parser() -> Parser:
        if syntax:
            return TemplateParser(model.tokenizer, syntax, tokens, tools)
        return ForcedCallParser() if tools.forced else PlainParser()

    prompts = model.prompts_for(body, tokens, options, grammar=grammar, shows_special_tokens=syntax is not None)
    choices = [_Choice(new_parser(), model.spellings if body.logprobs else None) for _ in prompts]
    return Reply(_NAMES, model.name, body, prompts, choices)


def encode_body(encoder: PromptEncoder, body: ChatBody, tools: Tools) -> list[int]:
    variables = body.chat_template_kwargs.model_dump(exclude_none=True)
    if effort := body.reasoning_effort:
        source = str(encoder.require_tokenizer().settings.chat_template)
        if "reasoning_effort" not in source and "enable_thinking" not in source:
            message = "reasoning_effort is not supported by this model's chat template"
            raise ApiError(400, message, param="reasoning_effort", code="unsupported_parameter")
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
    return encoder.encode_chat(body.messages, tools=tools.for_template() or None, **variables)


def _require_free_choice(model: ServedModel, tools: Tools, has_format: bool) -> None:
    """Raises unless the model can be left to choose whether it calls a tool."""
    if not model.client.encoder.chat_template.writes_tools:
        reason = "this model's chat template has no place for tools"
    elif "tool_calls" not in (model.response_template or {}).get("fields", ()):
        reason = "this model has no response template by which to find its calls"
    elif has_format:
        reason = "a response_format leaves the model no way to call one"
    elif any(each.strict for each in tools.offered):
        reason = 'only a forced call is held to its schema, and a tool is strict: send it with "strict": false'
    else:
        return
    message = f'tool_choice cannot be "auto", as {reason}. "required" and a named tool always work'
    raise ApiError(400, message, param="tool_choice", code="unsupported_value")


class _Choice:
    def __init__(self, parser: Parser, spellings: logprobs.Spellings | None) -> None:
        """`spellings` is None unless log-probabilities are wanted."""
        self._parser, self._spellings = parser, spellings
        self._calls = 0

    def opening(self) -> Iterator[Json]:
        yield {"delta": {"role": "assistant", CONTENT: ""}, "logprobs": None, "finish_reason": None}

    def chunks(self, update: Update) -> Iterator[Json]:
        delta = self._parse(update)
        if delta or update.scores:
            yield {"delta": delta, "logprobs": self._logprobs(update), "finish_reason": None}
        if update.outcome is not None:
            yield {"delta": {}, "logprobs": None, "finish_reason": self._finish_reason(update)}

    def whole(self, update: Update) -> Json:
        fields = self._parse(update)
        for call in fields.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", CONTENT: None if self._calls else "", "refusal": None} | fields
        return {"message": message, "logprobs": self._logprobs(update), "finish_reason": self._finish_reason(update)}

    def _parse(self, update: Update) -> Json:
        fields: Json = {}
        for part in self._parser.feed(update.text, is_last=update.outcome is not None):
            if isinstance(part, Call):
                call = {"index": self._calls, "id": _new_call_id(), "type": "function", "function": part._asdict()}
                fields.setdefault("tool_calls", []).append(call)
                self._calls += 1
            elif part.text:
                fields[part.field] = fields.get(part.field, "") + part.text
        return fields

    def _logprobs(self, update: Update) -> Json | None:
        return logprobs.for_chat(update.scores, self._spellings) if self._spellings else None

    def _finish_reason(self, last: Update) -> str:
        assert isinstance(last.outcome, Answer)
        return "tool_calls" if self._calls and last.outcome.finish_reason == "stop" else last.outcome.finish_reason


def _new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_CALL_ID_LENGTH))
