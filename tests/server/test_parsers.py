"""The reading of a model's own syntax."""

import functools
import re

from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

from anyshard.server.bodies import Function
from anyshard.server.parsers import Call, ForcedCallParser, TemplateParser, usable_response_template
from anyshard.server.tools import Tools
from tests.server.servers import CALL, byte_tokenizer
from tests.tiny import own_tokenizer

TOKENIZER = byte_tokenizer()
OWN_TOKENIZER = own_tokenizer(TOKENIZER)
ADD = Call("add", '{"a": 1}')
XML_CALL = "<tool_call><function=add><parameter=a>1</parameter></function></tool_call>"
PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, "[1]", '{"name": 1}', "a", "\n", "<", "é"]
PIECES += [XML_CALL, "<|tool_call>call:add", "{a:1}", "<tool_call|>", "<|channel>thought\n", "<channel|>"]


def response_template(tokenizer, config):
    return usable_response_template(own_tokenizer(tokenizer, config))


@functools.cache
def template_for(model_type):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template += "<|turn>model\n" if model_type == "gemma4" else ""
    return response_template(tokenizer, AutoConfig.for_model(model_type))


def parse(pieces, template=None, prefix="", allows_several=True, names=("add",)):
    tools = Tools([Function(name=name) for name in names], [], allows_several)
    parser = TemplateParser(OWN_TOKENIZER, template or template_for("qwen3"), TOKENIZER.encode(prefix), tools)
    parts = [part for index, piece in enumerate(pieces, 1) for part in parser.feed(piece, index == len(pieces))]
    texts = [part for part in parts if not isinstance(part, Call)]
    fields = ["".join(part.text for part in texts if part.field == name) for name in ("reasoning_content", "content")]
    return *fields, [part for part in parts if isinstance(part, Call)]


@given(st.sampled_from(["qwen3", "qwen3_5_text", "gemma4"]), st.lists(st.sampled_from(PIECES), max_size=10), st.data())
def test_the_result_does_not_depend_on_where_the_text_is_cut(model_type, pieces, data):
    text = "".join(pieces)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=5)))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)])]
    assert parse(pieces, template_for(model_type)) == parse([text], template_for(model_type))


@given(st.lists(st.sampled_from(PIECES[2:]), max_size=10))
def test_all_but_the_calls_is_content(pieces):
    text = "".join(pieces)
    _, content, calls = parse([text])
    rest = text.replace(f"<tool_call>{CALL}</tool_call>", "", len(calls))
    if not text.rstrip().endswith(CALL):  # a call at the very end needs no closing tag
        assert re.sub(r"\s", "", content) == re.sub(r"\s", "", rest)
    for model_type in "qwen3", "qwen3_5_text":
        assert parse([text], template_for(model_type), names=()) == ("", text.lstrip(), [])


def test_calls_and_what_only_looks_like_one():
    twice = [f"Hi\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>"]
    assert parse(twice) == ("", "Hi", [ADD, ADD]) and parse(twice, allows_several=False)[2] == [ADD]
    assert parse(["Hi <tool_call>{oops}</tool_call> there"]) == ("", "Hi <tool_call>{oops}</tool_call> there", [])
    assert parse(['<think>so</think><tool_call>{"name": "ad']) == ("so", '<tool_call>{"name": "ad', [])
    for value in "1e999", '"\\ud800"', "oops":
        text = f'<<tool_call>{{"name": "add", "arguments": {{"a": {value}}}}}</tool_call>'
        assert parse([text]) == ("", text, [])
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
