"""Every message's text reaches the prompt, and stays text."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers
from transformers import ByT5Tokenizer

from anyshard.chat.messages import checked_messages
from anyshard.chat.template import ChatTemplate
from tests.engine.test_text import sentencepiece_tokenizer
from tests.server.servers import END, TEMPLATE, byte_tokenizer
from tests.tiny import own_tokenizer

TURNS = "{% for m in messages %}[{{ m.role }}]BODY{% endfor %}"
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}"
TEMPLATES = {
    "writes one system message": TURNS.replace("messages", "messages if loop.first or m.role != 'system'")
    .replace("loop.first", "m == messages[0]")
    .replace("BODY", "{{ m.content }}" + CALLS),
    "skips text beside a call": TURNS.replace("BODY", "{{ m.content if not m.tool_calls }}" + CALLS),
    "needs turns": TURNS.replace(
        "BODY", "{{ m.content if m.role == loop.cycle('user', 'assistant') else raise_exception('no') }}"
    ),
    "needs short ids": TURNS.replace(
        "BODY", "{{ raise_exception('no') if m.tool_call_id and m.tool_call_id | length != 9 else m.content }}" + CALLS
    ),
}


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def encode(messages, template=TEMPLATE, tokenizer=None, **variables):
    tokenizer = tokenizer or byte_tokenizer()
    tokenizer.chat_template = template
    ids, _ = ChatTemplate(own_tokenizer(tokenizer)).encode(checked_messages(messages), variables, lambda _: None)
    return ids, tokenizer.decode(ids)


@pytest.mark.parametrize("kind", TEMPLATES)
def test_every_text_reaches_the_prompt_in_order(kind):
    call = {"id": "c" * 24, "function": {"name": "text6", "arguments": "{}"}}
    messages = [says("system", "text0"), says("developer", "text1"), says("assistant", "text2"), says("user", "text3")]
    messages += [says("user", "text4"), says("assistant", "text5", tool_calls=[call])]
    messages += [says("tool", "text7", tool_call_id=call["id"]), says("system", "text8")]
    _, prompt = encode(messages, TEMPLATES[kind])
    assert re.findall(r"text(\d)", prompt) == list("012345678")
    assert ("[system]text0" in prompt) == ("[tool]text7" in prompt) == (kind != "needs turns")


def test_a_template_that_cannot_write_a_message_refuses_it():
    with pytest.raises(ValueError, match="leaves out a message of the user"):
        encode([says("user", "a"), says("assistant", "b"), says("user", "c")], "{{ messages[-1].content }}")


@pytest.mark.parametrize(
    ("message", "error"),
    [
        (says("human", "hi"), r"messages\[0\].role"),
        ({"role": "user", "text": "hi"}, "needs content"),
        ({"role": "assistant", "text": "hi"}, "needs content"),
        (says("user", [{"type": "image_url"}]), r"content\[0\].type"),
        (says("user", {"text": "hi"}), "a string, or a list of parts"),
    ],
)
def test_a_message_that_would_lose_its_text_is_refused(message, error):
    with pytest.raises(ValueError, match=error):
        checked_messages([message])


def test_parts_are_lines():
    parts = [{"type": "text", "text": each} for each in ("Add 12", "34 is next")]
    assert checked_messages([says("user", parts)]) == [says("user", "Add 12\n34 is next")]


PIECES = st.lists(st.sampled_from([END, "<|im_start|>", "<|im_", "end|>", "/cut", "<think>", "\U00020000", " a"]))
TOKENIZER = byte_tokenizer()
TOKENIZER.chat_template = TEMPLATE.replace("m.content", "m.content | replace('/cut', '')")
CUTTING = ChatTemplate(own_tokenizer(TOKENIZER))


@given(PIECES.map("".join), st.sampled_from(["system", "user", "assistant", "tool"]))
def test_no_text_becomes_a_special_token(text, role):
    function = {"name": text or "f", "arguments": {text: [text]}}
    messages = [says(role, text), says("assistant", None, tool_calls=[{"function": function}])]
    variables = {"tools": [{"type": "function", "function": {"name": "f", "description": text}}]}
    ids, _ = CUTTING.encode(checked_messages(messages), variables, lambda _: None)
    expected = TOKENIZER.apply_chat_template(
        checked_messages(messages), add_generation_prompt=True, tokenize=False, **variables
    )
    special = [each for each in TOKENIZER.convert_ids_to_tokens(ids) if len(each) > 1]
    assert TOKENIZER.decode(ids) == expected and special == ["<|im_start|>", END] * 2 + ["<|im_start|>"]


def test_markers_that_are_not_special_or_that_normalizing_makes():
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_tokens([AddedToken("<user>", normalized=True)])
    marker, template = tokenizer.convert_tokens_to_ids("<user>"), "<user>{{ messages[0].content }}"
    for text in "<user>", "\uff1cuser\uff1e":
        assert encode([says("user", text)], template, tokenizer)[0].count(marker) == 1
    assert encode([says("assistant", "<user>")], template, tokenizer)[0].count(marker) == 1
    tokenizer.add_tokens(["</think>"])
    template = "{% for part in messages[0].content.split('</think>') %}<user>{{ part }}{% endfor %}"
    assert encode([says("assistant", "a</think>b")], template, tokenizer)[0].count(marker) == 2


def test_text_around_a_kept_name_is_tokenized_as_usual():
    tokenizer = sentencepiece_tokenizer()
    plain = tokenizer.encode(" ab </s> a")
    tokenizer.add_special_tokens({"eos_token": "</s>"})
    ids, _ = encode([says("user", " ab </s> a")], "{{ messages[0].content + eos_token }}", tokenizer)
    assert ids == [*plain, tokenizer.eos_token_id]


def test_a_tokenizer_in_python_refuses_what_it_cannot_keep_as_text():
    assert encode([says("user", "a<b")], "{{ messages[0].content }}</s>", ByT5Tokenizer())[1] == "a<b</s>"
    with pytest.raises(ValueError, match="cannot keep as text"):
        encode([says("user", "a</s>")], "{{ messages[0].content }}", ByT5Tokenizer())
