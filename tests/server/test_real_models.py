"""Pretrained models behind the server."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.server.servers import Server

pytestmark = pytest.mark.hub
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


class Capital(pydantic.BaseModel):
    capital: Literal["Berlin", "Paris", "Rome"]


@pytest.mark.slow
def test_smollm_on_three_ranks(tmp_path):
    with Server(tmp_path / "log", "HuggingFaceTB/SmolLM2-135M-Instruct", "--ranks", 3, "--bits", 4) as server:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        (choice,) = server.chat(messages=messages, temperature=0, logprobs=True).choices
        assert "Paris" in choice.message.content and choice.finish_reason == "stop"
        assert "".join(each.token for each in choice.logprobs.content) == choice.message.content
        parsed = server.client.chat.completions.parse(
            model=server.name, messages=messages, temperature=0, response_format=Capital
        )
        assert parsed.choices[0].message.parsed.capital == "Paris"

        fields = {"prompt": "Tokyo (東京) is large. " * 5 + "Tokyo", "temperature": 0, "stop": "s lar"}
        pieces = [chunk.choices[0].text for chunk in server.complete(stream=True, **fields)]
        assert "".join(pieces) == server.complete(**fields).choices[0].text == " (東京) i"

        (choice,) = server.chat(messages=QUESTION, tools=[WEATHER], tool_choice=WEATHER, temperature=0).choices
        assert json.loads(choice.message.tool_calls[0].function.arguments) == {"city": "Paris"}
        with pytest.raises(openai.BadRequestError, match="no place for tools"):
            server.chat(messages=QUESTION, tools=[WEATHER])


@pytest.mark.slow
def test_granite_chooses_a_tool_and_uses_its_result(tmp_path):
    with Server(tmp_path / "log", "ibm-granite/granite-3.1-1b-a400m-instruct", "--bits", 8) as server:
        (choice,) = server.chat(messages=QUESTION, tools=[WEATHER], temperature=0, max_tokens=100).choices
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})
        result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "cloudy"}'}
        answer = server.chat(messages=[*QUESTION, choice.message, result], tools=[WEATHER], temperature=0)
        assert "17" in answer.choices[0].message.content
