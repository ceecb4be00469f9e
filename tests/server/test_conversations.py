"""What a chat template makes of OpenAI's messages."""

import json

import pytest
from transformers import ByT5Tokenizer

from anyshard.chat.prompts import PromptEncoder
from anyshard.server.bodies import ChatBody
from anyshard.server.chat_completions import encode_body
from anyshard.server.tools import tools_of
from anyshard.spec.model_spec import GenerationRules, TextMetadata
from tests.server.servers import TEMPLATE, byte_tokenizer
from tests.tiny import own_tokenizer

HI = {"role": "user", "content": "hi"}
TEMPLATES = {
    "knows tools": TEMPLATE,
    "writes the first call alone": TEMPLATE.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]"),
    "writes any role": "{% for m in messages %}{{ m.role + m.content }}{% endfor %}",
    "skips results": "{% for m in messages if m.role != 'tool' %}{{ m.role + m.content }}{% endfor %}",
    "needs turns": (
        "{% for m in messages %}{{ m.content if m.role == loop.cycle('user', 'assistant') else raise_exception('no') }}"
        "{% endfor %}"
    ),
}


def encoder_for(tokenizer):
    text = TextMetadata(vocabulary=400, context_length=10**4, rules=GenerationRules(), tokenizer=None)
    return PromptEncoder("a model", text, own_tokenizer(tokenizer))


def prompt_for(template, **fields):
    (tokenizer := byte_tokenizer()).chat_template = template
    body = ChatBody.model_validate_json(json.dumps(fields))
    return tokenizer.decode(encode_body(encoder_for(tokenizer), body, tools_of(body)))


def call(name, arguments):
    return {"id": name, "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize("kind", TEMPLATES)
def test_tools_calls_and_results_reach_the_model_whatever_its_template(kind):
    calls = [call("one", '{"city": "Köln"}'), call("two", "{not JSON")]
    results = [{"role": "tool", "tool_call_id": each["id"], "content": f"from {each['id']}"} for each in calls]
    messages = [HI, {"role": "assistant", "tool_calls": calls}, *results, {"role": "user", "content": "Go on."}]
    tools = [{"type": "function", "function": {"name": "offered", "description": "Does it."}}]
    prompt = prompt_for(TEMPLATES[kind], messages=messages, tools=tools, tool_choice="required")
    expected = [
        "Does it.",
        '{"name": "one", "arguments": {"city": "Köln"}}',
        "{not JSON",
        "from one",
        "from two",
        "Go on.",
    ]
    assert [prompt.count(each) for each in expected] == [1] * len(expected)
    assert sorted(expected, key=prompt.index) == expected
    assert ("The function returned" in prompt) == (kind in ("skips results", "needs turns"))


@pytest.mark.parametrize("fields", [{"refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}])
def test_a_refusal_is_content(fields):
    messages = [HI, {"role": "assistant"} | fields]
    assert prompt_for(TEMPLATES["writes any role"], messages=messages) == "userhiassistantNo."


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "/"),
        ({"reasoning_effort": "none"}, "none/False"),
        ({"reasoning_effort": "low"}, "low/True"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, "low/False"),
    ],
)
def test_the_template_gets_the_reasoning_effort(fields, expected):
    template = "{{ messages[0].content }}{{ reasoning_effort }}/{{ enable_thinking }}"
    assert prompt_for(template, messages=[HI], **fields) == "hi" + expected


def test_a_tokenizer_that_has_no_offsets_is_named():
    with pytest.raises(ValueError, match="give the prompt as ids"):
        encoder_for(ByT5Tokenizer()).token_offsets("hi")
