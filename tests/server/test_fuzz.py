"""Any body is answered or refused, in OpenAI's shapes."""

import json

from hypothesis import given, settings
from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.mutations import mutations_of

COMMON = {
    "n": 2,
    "seed": 1,
    "temperature": 1.5,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "presence_penalty": 1,
    "frequency_penalty": -1,
    "repetition_penalty": 1.1,
    "ignore_eos": False,
    "stop": ["a", "é"],
    "logit_bias": {"5": -100, "200": 3},
    "stream": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    "model": "tiny/<b>",
}
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
ADD = {"type": "function", "function": {"name": "add"}}
CHAT = COMMON | {
    "logprobs": True,
    "top_logprobs": 0,
    "tools": [{"type": "function", "function": {"name": "add", "description": "Adds.", "strict": False}}],
    "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [ADD]}},
    "parallel_tool_calls": False,
    "chat_template_kwargs": {"enable_thinking": True},
}
MESSAGES = [
    {"role": "user", "name": "me", "content": [{"type": "text", "text": "hi"}]},
    {"role": "assistant", "content": None, "reasoning_content": "so", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "2"},
]
COMPLETION = COMMON | {"echo": True, "logprobs": 2, "response_format": {"type": "json_object"}}
FEW = settings(max_examples=settings().max_examples // 2)


def answers_to(server, path, body):
    """The JSON of the response, or of each of its events. There is none if the body is refused."""
    if body["max_tokens"] is None:
        body["max_tokens"] = 3
    response = server.http.post(path, content=json.dumps(body))
    if response.status_code != 200:
        assert response.status_code in (400, 404) and ErrorObject.model_validate(response.json()["error"]).message
        return []
    if not body.get("stream"):
        return [response.json()]
    *events, last, rest = response.text.split("\n\n")
    assert (last, rest) == ("data: [DONE]", "") and all(event.startswith("data: ") for event in events)
    return [json.loads(event.removeprefix("data: ")) for event in events]


def assert_each_choice_ends_once(answers):
    choices = [choice for answer in answers for choice in answer["choices"]]
    ended = [choice["index"] for choice in choices if choice["finish_reason"]]
    assert sorted(ended) == list(range(len({choice["index"] for choice in choices})))


@FEW
@given(body=mutations_of({"messages": MESSAGES, "max_tokens": 3} | CHAT))
def test_chats(server, body):
    answers = answers_to(server, "/v1/chat/completions", body)
    assert_each_choice_ends_once(answers)
    for answer in answers:
        (ChatCompletionChunk if body.get("stream") else ChatCompletion).model_validate(answer, strict=True)


@FEW
@given(body=mutations_of({"prompt": ["é", [5, 200]], "max_tokens": 3} | COMPLETION))
def test_completions(server, body):
    answers = answers_to(server, "/v1/completions", body)
    assert_each_choice_ends_once(answers)
    for answer in answers:
        # OpenAI's types lack the nulls of its own chunks and echoes.
        Completion.model_validate(answer | {"choices": []}, strict=True)
        for scores in filter(None, (choice["logprobs"] for choice in answer["choices"])):
            assert len({len(column) for column in scores.values()}) == 1
