"""Log-probabilities of prompts, biases, and answers that are held to a schema."""

import json
from unittest import mock

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

import anyshard as ash
from anyshard.engine import speculation
from tests.server.servers import save_model
from tests.tiny import save_with_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "names": {"type": "array", "items": {"enum": ["Köln", "東京"]}, "minItems": 4, "maxItems": 6},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        "size": {"type": "integer", "minimum": -5, "maximum": 2**53 - 1},
    },
    "required": ["names", "code", "size"],
    "additionalProperties": False,
}


def format_of(schema):
    return {"type": "json_schema", "json_schema": {"schema": schema}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("bits", [None, 8])
def test_a_prompts_log_probabilities_are_those_of_the_models_forward(folder, bits):
    prompt = torch.randint(256, (300,), generator=torch.Generator().manual_seed(0))
    model = ash.from_pretrained(folder, bits=bits) if bits else AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():  # given a cache, a quantized model rounds its keys and values as the engine does
        expected = model(prompt[None], cache=DynamicCache(config=model.config)).logits[0].log_softmax(-1)
    with ash.LLM(folder, bits=bits) as llm:
        llm.generate([prompt], 1)  # which leaves it in the cache, without its logits
        long, short = llm.generate([prompt, prompt[:1]], 1, logprobs=True, prompt_logprobs=True, top_logprobs=3)
        (scored,) = llm.generate([prompt], 0, prompt_logprobs=True)
    assert long.prompt_logprobs == pytest.approx(expected[range(299), prompt[1:]].tolist(), abs=1e-4)
    for top, row in zip(long.prompt_top_logprobs + long.top_logprobs, expected, strict=True):
        assert list(top.values()) == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
        assert list(top.values()) == pytest.approx(row[list(top)].tolist(), abs=1e-4)
    assert short.prompt_logprobs == [] and len(short.tokens) == 1
    assert (scored.prompt_logprobs, scored.tokens, scored.finish_reason) == (long.prompt_logprobs, [], "length")
    assert scored.logprobs is scored.prompt_top_logprobs is None


def test_a_prompt_whose_logits_would_be_too_large_is_refused(folder):
    in_one_piece = mock.patch("anyshard.backends.transformers.can_prefill_in_chunks", return_value=False)
    with in_one_piece, mock.patch("anyshard.engine.client._MOST_LOGITS", 2700), ash.LLM(folder) as llm:
        with pytest.raises(ValueError, match="at most 10 can"):
            llm.generate("a" * 11, prompt_logprobs=True)
        assert llm.generate("a" * 11, 1)[0].tokens


def test_a_bias_is_added_to_the_logit(folder):
    with ash.LLM(folder, bits=8) as llm:
        (top,) = llm.generate("a", 1, logprobs=True, top_logprobs=20)[0].top_logprobs
        first, second, *_ = (token for token in top if token < 256)
        for margin, winner in (-0.01, first), (0.01, second):
            (answer,) = llm.generate("a", 1, logprobs=True, logit_bias={second: top[first] - top[second] + margin})
            assert (answer.tokens, answer.logprobs) == ([winner], [top[winner]])


def test_answers_fit_the_schema_with_and_without_speculation(folder):
    def answers(llm):
        return [
            llm.generate("ab", temperature=1.0, seed=seed, response_format=format_of(SCHEMA))[0] for seed in range(8)
        ]

    with ash.LLM(folder, bits=8, speculation=False) as llm:
        expected = answers(llm)
        (number,) = llm.generate("a", response_format=format_of({"type": "integer", "minimum": 3, "maximum": 40}))
    assert 3 <= int(number.text) <= 40 and {each.finish_reason for each in expected} == {"stop"}
    for answer in expected:
        jsonschema.validate(json.loads(answer.text), SCHEMA)
    for draft in None, folder:
        with (
            mock.patch.object(speculation, "count_worth_proposing", return_value=4),
            ash.LLM(folder, bits=8, draft_model=draft) as llm,
        ):
            assert answers(llm) == expected


def test_a_tokenizer_that_llguidance_cannot_read_is_named(tmp_path):
    with ash.LLM(save_with_tokenizer(tmp_path)) as llm, pytest.raises(ValueError, match="model's tokenizer"):
        llm.generate("a", response_format={"type": "json_object"})
