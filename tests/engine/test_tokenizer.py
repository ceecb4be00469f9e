"""Chat templates and tokens against transformers'."""

import pytest
from jinja2.exceptions import SecurityError, UndefinedError
from transformers import AutoTokenizer

from tests.server.servers import byte_tokenizer
from tests.tiny import own_tokenizer

TOOLS = [{"type": "function", "function": {"name": "größe", "description": "<b>&'", "parameters": {"z": 1, "a": 2}}}]
MESSAGES = [{"role": "system", "content": " Be brief. "}, {"role": "user", "content": "é 🙂\n"}]


def assert_same(tokenizer, **variables):
    expected = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False, **variables)
    own = own_tokenizer(tokenizer)
    assert own.render(MESSAGES, **variables) == expected and own.encode(expected).ids == tokenizer.encode(expected)


@pytest.mark.parametrize(
    "template",
    [
        "{{ tools | tojson }} {{ tools | tojson(indent=2, sort_keys=true) }} {{ documents is none }}",
        "  {% for m in messages %}\n  {{ m.content | trim }}\n  {% if loop.first %}{% continue %}{% endif %}\n"
        "{% break %}{% endfor %}\n",
        "{% generation %}{{ eos_token }}{{ bos_token }}{% endgeneration %}{{ add_generation_prompt }} {{ thinking }}",
        "{% set state = namespace(count=0) %}{% for m in messages %}"
        "{% set state.count = state.count + 1 %}{% endfor %}{{ state.count }}",
        "{{ strftime_now('%Y') }}",
        {"default": "plain", "tool_use": "with tools"},
    ],
)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_template_gives_transformers_text(template, tools):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    assert_same(tokenizer, tools=tools, thinking=False)


@pytest.mark.parametrize(
    "expression", ["messages.__class__.__mro__", "messages.append(1)", "cycler.__init__.__globals__"]
)
def test_a_template_stays_in_the_sandbox(expression):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ " + expression + " }}"
    with pytest.raises((SecurityError, UndefinedError)):
        own_tokenizer(tokenizer).render(list(MESSAGES))


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_real_templates(name):
    assert_same(AutoTokenizer.from_pretrained(name), tools=TOOLS)
