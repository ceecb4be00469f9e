import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import anyshard as ash
from tests.marks import slow_cases

pytestmark = pytest.mark.hub
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GPT2 = "openai-community/gpt2"
RANKS = {SMALL: (1, 2, 3, 4, 5), GPT2: (2, 4), "HuggingFaceTB/SmolLM2-360M-Instruct": (2, 4), MIXTURE: (1, 2, 3)}


@torch.no_grad()
def answer(model, ids):
    return model(ids).logits, model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, do_sample=False
    )


def split_answer(name, ids, dtype=None):
    model = ash.from_pretrained(name, ash.init(), dtype=dtype)
    held = sum((p.to_local() if isinstance(p, ash.ShardedTensor) else p).numel() for p in model.parameters())
    return *answer(model, ids), held


@pytest.mark.slow
@pytest.mark.parametrize("name", RANKS)
def test_logits_and_greedy_tokens_match_transformers(name, on_ranks):
    ids = AutoTokenizer.from_pretrained(name)("The capital of France is a city called", return_tensors="pt").input_ids
    dense = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    logits, tokens = answer(dense, ids)
    for count in RANKS[name]:
        for found_logits, found_tokens, held in on_ranks(count, split_answer, name, ids):
            assert (found_logits - logits).abs().max() < 2e-3 and found_tokens.equal(tokens)
            assert count < 4 or held <= 0.35 * dense.num_parameters()


@pytest.mark.slow
def test_pythia_matches_in_float64(on_ranks):
    """Its logits are near 1,000, and in float32 transformers' own are off by 0.004."""
    name, ids = "EleutherAI/pythia-70m", torch.arange(500, 508)[None]
    logits, tokens = answer(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64), ids)
    for found_logits, found_tokens, _ in on_ranks(3, split_answer, name, ids, torch.float64):
        assert (found_logits - logits).abs().max() < 1e-8 and found_tokens.equal(tokens)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3, 4])  # the README's command, which is always run, has 2
def test_the_main_job(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYSHARD_CACHE", str(tmp_path))
    arguments = ["generate", SMALL, "--ranks", str(ranks), "--bits", "8", "--prompt", "What is the capital of France?"]
    done = subprocess.run([sys.executable, "-m", "anyshard", *arguments], capture_output=True, text=True, timeout=250)
    assert (done.returncode, done.stdout) == (0, "The capital of France is Paris.\n"), done.stderr
    assert all(
        done.stderr.count(part) == 1
        for part in ("converting: 100%", " hold" if ranks == 1 else "KV heads", "kernel:", "answer:")
    )


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_real_mixture_answers(ranks, bits):
    arguments = [MIXTURE, "--ranks", str(ranks), "--bits", str(bits), "--prompt", "What is the capital of France?"]
    command = [sys.executable, "-m", "anyshard", "generate", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=250)
    assert done.returncode == 0 and "Paris" in done.stdout, done.stderr


@pytest.mark.filterwarnings("ignore:left in floats")
@pytest.mark.parametrize("name", [SMALL, *slow_cases(GPT2, MIXTURE)])
def test_the_engine_follows_transformers_with_the_same_bits_on_any_split(name):
    """Real weights have outliers, which the cache's 16 bits must hold."""
    prompt = AutoTokenizer.from_pretrained(name)(
        "The river rose in the night, and the town woke to water. " * 7
    ).input_ids
    options = {"max_new_tokens": 40, "temperature": 1.0, "seed": 0, "logprobs": True, "ignore_eos": True}
    with ash.LLM(name, bits=8, speculation=False) as llm:
        (plain,) = llm.generate([prompt], **options)
    with ash.LLM(name, bits=8, shares=(3, 1, 2)) as llm:
        _, split = llm.generate([prompt[:70], prompt], **options)
    assert (split.tokens, split.logprobs) == (plain.tokens, plain.logprobs)

    dense = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    logits = dense(torch.tensor([prompt + plain.tokens])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(plain.tokens)), plain.tokens]
    assert (torch.tensor(plain.logprobs) - expected).abs().mean() < 0.05
