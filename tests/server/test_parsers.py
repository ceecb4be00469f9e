"""Chat templates, and the reading of a model's own syntax."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

from anyshard.engine.prompts import PromptEncoder
from anyshard.models.hf.responses import response_template
from anyshard.models.io.folder import ModelFolder
from anyshard.server.bodies import ChatBody, Function
from anyshard.server.conversations import ChatTemplate
from anyshard.server.parsers import Call, ForcedCallParser, TemplateParser
from anyshard.server.tools import Tools, tools_of
from tests.server.servers import CALL, byte_tokenizer, save_model

TOKENIZER = byte_tokenizer()
QWEN = response_template(TOKENIZER, AutoConfig.for_model("qwen3"))
ADD = Call("add", '{"a": 1}')
PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, "[1]", '{"name": 1}', "a", "\n", "<", "é"]


def parse(pieces, template=QWEN, prefix="", allows_several=True):
    tools = Tools([Function(name="add")], [], allows_several)
    parser = TemplateParser(TOKENIZER.get_response_parser(template, prefix=prefix), tools)
    parts = [part for index, piece in enumerate(pieces, 1) for part in parser.feed(piece, index == len(pieces))]
    texts = [part for part in parts if not isinstance(part, Call)]
    fields = ["".join(part.text for part in texts if part.field == name) for name in ("reasoning_content", "content")]
    return *fields, [part for part in parts if isinstance(part, Call)]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=10))
def test_the_result_does_not_depend_on_the_pieces(pieces):
    assert parse(pieces) == parse(["".join(pieces)])


def test_calls_and_what_only_looks_like_one():
    twice = [f"Hi\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>"]
    assert parse(twice) == ("", "Hi", [ADD, ADD]) and parse(twice, allows_several=False)[2] == [ADD]
    assert parse(["Hi <tool_call>{oops}</tool_call> there"]) == ("", "Hi <tool_call>{oops}</tool_call> there", [])
    assert parse(['<think>so</think><tool_call>{"name": "ad']) == ("so", '<tool_call>{"name": "ad', [])
    infinite = '<tool_call>{"name": "add", "arguments": {"a": 1e999}}</tool_call>'
    assert parse([infinite]) == ("", infinite, [])
    assert parse(["so</think>\n\nyes"], prefix="<|im_start|>assistant\n<think>\n") == ("so", "yes", [])


def test_a_response_template_counts_only_if_it_fits_the_chat_template():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }} <|tool_call|> <|start_of_role|>assistant<|end_of_role|>"
    assert response_template(tokenizer, AutoConfig.for_model("qwen3")) is None
    granite = response_template(tokenizer, AutoConfig.for_model("granitemoe"))
    assert parse([f"<|tool_call|>[{CALL}, {CALL}]"], granite) == ("", "", [ADD, ADD])
    for text in "<a>\n<tool_call>\n<b>", "<tool_call>[]":
        assert parse([text], granite) == ("", text, [])


def test_a_forced_calls_arguments_are_the_models_own_text():
    first, second = '{"a": 1e999, "b": {"name": 0.12345678901234567890123}}', "{}"
    text = f'[{{"name": "f", "arguments": {first}}}, {{"name": "g", "arguments": {second}}}]'
    assert list(ForcedCallParser().feed(text, is_last=True)) == [Call("f", first), Call("g", second)]


@pytest.mark.parametrize("knows_tools", [False, True])
def test_tools_and_earlier_calls_reach_the_model_whatever_its_template(tmp_path, knows_tools):
    save_model(tmp_path)
    if not knows_tools:
        (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role + m.content }}{% endfor %}")
    call = {"id": "1", "function": {"name": "earlier", "arguments": '{"city": "Köln"}'}}
    fields = {
        "messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": "offered", "description": "Does it."}}],
        "tool_choice": "required",
    }
    body, template = (
        ChatBody.model_validate_json(json.dumps(fields)),
        ChatTemplate(PromptEncoder(ModelFolder(tmp_path))),
    )
    prompt = TOKENIZER.decode(template.encode(body, tools_of(body)))
    assert template.writes_tools == knows_tools
    assert prompt.count("Does it.") == prompt.count('{"name": "earlier", "arguments": {"city": "Köln"}}') == 1
