"""Tokens and log-probabilities do not depend on ranks, shares, threads, batches, prefix reuse or speculation."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch

import anyshard as ash
from anyshard.engine import scheduler, speculation
from anyshard.engine.request import Request
from tests.decoder.models import VARIANTS, save_variant
from tests.marks import slow_cases

pytestmark = pytest.mark.filterwarnings("ignore:left in floats")


def random_requests(rng, count):
    """Prompts that often start alike and repeat themselves, with options of all kinds."""
    stems = [rng.choices(range(3, 101), k=rng.choice([4, 70])) * 80 for _ in range(2)]
    for _ in range(count):
        prompt = rng.choice(stems)[: rng.choice([1, 20, 63, 64, 65, 128, 300])]
        prompt += rng.choices(range(3, 101), k=rng.choice([0, 0, 1, 30]))
        options = {"max_new_tokens": rng.choice([1, 9, 70]), "logprobs": True, "ignore_eos": rng.random() < 0.8}
        if rng.random() < 0.5:
            options |= {"temperature": rng.choice([0.2, 1.0]), "seed": rng.randrange(3), "top_k": rng.choice([0, 3])}
            options |= {"top_p": rng.choice([0.7, 1.0]), "frequency_penalty": rng.choice([0.0, 0.3])}
        if len(prompt) % 3 == 0:
            options |= {"prompt_logprobs": True, "top_logprobs": 2, "logit_bias": {7: 1.5}}
        yield prompt, options


def outcome(answer):
    return replace(answer, reused_tokens=0)


def plain_outcomes(folder, requests, **settings):
    """One rank of one thread takes one request at a time."""
    with (
        mock.patch.object(torch, "get_num_threads", return_value=1),
        ash.LLM(folder, **settings, prefix_reuse=False, speculation=False) as llm,
    ):
        return [outcome(llm.generate([prompt], **options)[0]) for prompt, options in requests]


def outcomes_under_load(llm, requests):
    def ask(request):
        llm.stream(request[0][:-1] or [5], max_new_tokens=50).close()
        return outcome(llm.generate([request[0]], **request[1])[0])

    with ThreadPoolExecutor(7) as callers:
        return list(callers.map(ask, requests))


def random_settings(rng):
    return {"bits": rng.choice([3, 4, 8]), "group_size": rng.choice([32, 64]), "cache_bits": rng.choice([8, 16, 16])}


@pytest.mark.parametrize("name", VARIANTS)
def test_on_one_rank(name, variant, monkeypatch):
    rng = random.Random(name)
    settings, requests = random_settings(rng), list(random_requests(rng, 25))
    expected = plain_outcomes(variant(name), requests, **settings)
    monkeypatch.setattr(scheduler, "STEP_TOKENS", rng.choice([7, 50, 512]))
    monkeypatch.setattr(torch, "get_num_threads", lambda: rng.choice([2, 3]))
    # Room for eight pages or so, which makes requests wait, and give up their pages.
    budget = 8 * (12 if name == "gpt2" else 4) * (64 * 32 * settings["cache_bits"] // 4 + 512)
    with ash.LLM(variant(name), **settings, cache_bytes=rng.choice([budget, 10**9])) as llm:
        assert outcomes_under_load(llm, requests) == expected


@pytest.mark.parametrize(
    ("name", "shares", "shared_memory"),
    [("llama", (3, 0, 1), "1"), ("gpt_oss", (1, 2), "0"), *slow_cases(("phi3-longrope", (1, 1), "1"))],
)
def test_on_several_ranks(name, shares, shared_memory, variant, monkeypatch):
    rng = random.Random(name + "ranks")
    settings, requests = random_settings(rng), list(random_requests(rng, 12))
    monkeypatch.setenv("ANYSHARD_SHARED_MEMORY", shared_memory)
    draft = variant("qwen3") if name == "llama" else None
    with ash.LLM(variant(name), shares=shares, **settings, draft_model=draft) as llm:
        assert outcomes_under_load(llm, requests) == plain_outcomes(variant(name), requests, **settings)


@pytest.mark.parametrize("draft", [None, "itself", "another"])
def test_draft_tokens_are_accepted_and_change_nothing(draft, variant, tmp_path):
    requests, folder, right = list(random_requests(random.Random(0), 20)), variant("llama"), []
    drafts = {None: None, "itself": folder, "another": save_variant("qwen3", tmp_path, vocab_size=90, pad_token_id=0)}
    expected, advance = plain_outcomes(folder, requests, bits=8), Request.advance

    def counted(request, logits, draft_tokens):
        right.append((advance(request, logits, draft_tokens), len(draft_tokens), request.outcome))
        return right[-1][0]

    with (
        mock.patch.object(Request, "advance", counted),
        mock.patch.object(speculation, "count_worth_proposing", return_value=4),
        ash.LLM(folder, bits=8, draft_model=drafts[draft], cache_bytes=600_000) as llm,
    ):
        assert outcomes_under_load(llm, requests) == expected
    assert any(count for count, _, _ in right)
    # A draft with the model's own weights is never wrong, unless its cache is.
    assert all(count == draft_tokens or ended for count, draft_tokens, ended in right) == (draft == "itself")


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3", "granitemoe", "phi3-longrope"])
def test_it_gives_the_tokens_of_transformers_generate(name, variant):
    prompt, model = list(range(5, 25)), ash.from_pretrained(variant(name), bits=8)
    options = {"max_new_tokens": 20, "repetition_penalty": 1.3}
    expected = model.generate(
        torch.tensor([prompt]), **options, eos_token_id=None, return_dict_in_generate=True, output_logits=True
    )
    with ash.LLM(variant(name), bits=8) as llm:
        (answer,) = llm.generate([prompt], **options, ignore_eos=True, logprobs=True)
    assert prompt + answer.tokens == expected.sequences[0].tolist()
    logprobs = torch.cat(expected.logits).log_softmax(-1)[range(20), answer.tokens]
    # transformers starts anew with its own forward where Phi-3's frequencies change.
    assert answer.logprobs == pytest.approx(logprobs.tolist(), abs=0.05 if "longrope" in name else 1e-5)
