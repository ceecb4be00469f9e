"""Finds the response template by which transformers parses a model's reasoning and tool calls."""

from typing import Any

# transformers has none for Granite 3, whose calls are a JSON list that follows one token. 3.1 spells out a tag.
_GRANITE_CALLS = "<|tool_call|>"
_GRANITE = {
    "start_anchor": "<|start_of_role|>assistant<|end_of_role|>",
    "fields": {
        "content": {"content": "text"},
        "tool_calls": {
            "open": [_GRANITE_CALLS, "<tool_call>"],
            "content": "json",
            "transform_each": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
        },
    },
}
_QUESTION = "a-question-that-no-template-holds"


def response_template(tokenizer: Any, config: Any) -> dict[str, Any] | None:
    """The tokenizer's own, or else one for the model's type, if that fits its chat template."""
    from transformers.cli.serving.utils import get_response_template

    template = get_response_template(tokenizer, config)
    if template is None and config.model_type.startswith("granite") and _GRANITE_CALLS in str(tokenizer.chat_template):
        template = _GRANITE
    return template if template and _finds_the_answer(tokenizer, template) else None


def _finds_the_answer(tokenizer: Any, template: dict[str, Any]) -> bool:
    """A fine-tune may have other turns than its type's. The parser would take all of its prompt for the answer."""
    chat = [{"role": "user", "content": _QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return _QUESTION not in str(tokenizer.get_response_parser(template, prefix=prompt).initial_events)
