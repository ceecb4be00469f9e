"""What a chat template makes of OpenAI's messages."""

import json

import pytest
from transformers import AutoConfig, ByT5Tokenizer

from anyshard.chat.prompts import PromptEncoder
from anyshard.convert.formats.folder import ModelFolder
from anyshard.server.bodies import ChatBody
from anyshard.server.chat_completions import encode_body
from anyshard.server.tools import tools_of
from tests.server.servers import TEMPLATE, byte_tokenizer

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


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer")
    AutoConfig.for_model("qwen3").save_pretrained(path)
    byte_tokenizer().save_pretrained(path)
    return PromptEncoder(ModelFolder(path))


def prompt_for(encoder, template, **fields):
    encoder.tokenizer.chat_template = template
    vars(encoder).pop("chat_template", None)
    body = ChatBody.model_validate_json(json.dumps(fields))
    return encoder.tokenizer.decode(encode_body(encoder, body, tools_of(body)))


def call(name, arguments):
    return {"id": name, "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize("kind", TEMPLATES)
def test_tools_calls_and_results_reach_the_model_whatever_its_template(encoder, kind):
    calls = [call("one", '{"city": "Köln"}'), call("two", "{not JSON")]
    results = [{"role": "tool", "tool_call_id": each["id"], "content": f"from {each['id']}"} for each in calls]
    messages = [HI, {"role": "assistant", "tool_calls": calls}, *results, {"role": "user", "content": "Go on."}]
    tools = [{"type": "function", "function": {"name": "offered", "description": "Does it."}}]
    prompt = prompt_for(encoder, TEMPLATES[kind], messages=messages, tools=tools, tool_choice="required")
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
def test_a_refusal_is_content(encoder, fields):
    messages = [HI, {"role": "assistant"} | fields]
    assert prompt_for(encoder, TEMPLATES["writes any role"], messages=messages) == "userhiassistantNo."


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "/"),
        ({"reasoning_effort": "none"}, "none/False"),
        ({"reasoning_effort": "low"}, "low/True"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, "low/False"),
    ],
)
def test_the_template_gets_the_reasoning_effort(encoder, fields, expected):
    template = "{{ messages[0].content }}{{ reasoning_effort }}/{{ enable_thinking }}"
    assert prompt_for(encoder, template, messages=[HI], **fields) == "hi" + expected


def test_a_tokenizer_that_has_no_offsets_is_named(encoder, monkeypatch):
    monkeypatch.setattr(encoder, "tokenizer", ByT5Tokenizer())
    with pytest.raises(ValueError, match="give the prompt as ids"):
        encoder.token_offsets("hi")
