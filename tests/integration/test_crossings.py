"""Features that are each tested alone, together: on more ranks than the models have heads, and with shares of 0."""

import random
from functools import partial

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from torch.testing import assert_close
from transformers import Trainer

import anyshard as ash
from tests.decoder.models import save_variant
from tests.engine.test_same_bits import outcome
from tests.engine.test_stages import llm_on
from tests.foreign.files import rewrite_gguf
from tests.foreign.samples import FOLDERS
from tests.integrations import test_trainer
from tests.integrations.test_peft import adapted, logits
from tests.ranks import on, saved_for_all
from tests.tiny import tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

RANKS = 5
ARRANGEMENTS = [
    ("aaaaa", "tensor", (1, 1, 1, 1, 1)),
    ("aabbc", "tensor", (0, 3, 0, 1, 1)),
    ("aaaaa", "layers", (1, 1, 1, 1, 1)),
    ("aabbb", "layers", (0, 1, 2, 0, 1)),
]
FOUR_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
# Each makes a model at a path, and gives the bits to load it with.
SOURCES = {
    "gguf mixture": lambda path: (rewrite_gguf("gpt_oss", path, [Type.Q4_0, Type.Q8_0]), None),
    "gguf of one layer": lambda path: (rewrite_gguf("granitemoe", path, [Type.Q4_1]), None),
    "act-order": lambda path: (FOLDERS / "gptq-4-act-order", None),
    "fp8": lambda path: (FOLDERS / "fp8", None),
    "float mixture": lambda path: (save_variant("qwen3_moe", path, **FOUR_HEADS), 4),
}


def answers(llm):
    rng = random.Random(0)
    prompts = [rng.choices(range(3, 90), k=length) for length in (1, 9, 40)]
    options = {"max_new_tokens": 12, "ignore_eos": True, "logprobs": True, "temperature": 0.8, "seed": 0}
    return [outcome(each) for each in llm.generate(prompts, **options)]


def answers_on_ranks(model, hosts, **settings):
    with llm_on(hosts, model, **settings) as llm:
        return llm and answers(llm)


@pytest.mark.parametrize("source", SOURCES)
def test_an_adapted_model_gives_one_ranks_bits(source, on_ranks, tmp_path):
    model, bits = SOURCES[source](tmp_path / "model")
    adapted(ash.from_pretrained(model, bits=bits)).save_pretrained(adapter := tmp_path / "adapter")
    settings = {"bits": bits, "cache_bits": 8, "draft_model": str(model)}
    with ash.LLM(model, **settings) as llm:
        unadapted = answers(llm)
    with ash.LLM(model, **settings, adapter=adapter) as llm:
        expected = answers(llm)
    assert expected != unadapted
    for hosts, split, shares in ARRANGEMENTS:
        run = partial(answers_on_ranks, **settings, adapter=str(adapter), split=split, shares=shares)
        assert on_ranks(RANKS, run, model, hosts)[0] == expected, (hosts, split, shares)


@pytest.mark.parametrize("shares", [(1, 1, 1, 1, 1), (0, 1, 0, 2, 1)])
@pytest.mark.parametrize("way", ["split", "sharded"])
@on(RANKS)
def test_lora_trains_resumes_on_other_shares_and_merges(way, shares, tmp_path):
    mesh, folder = ash.init(), saved_for_all(tiny_model(heads=4, kv_heads=2), tmp_path / "base")

    def train(shares, resume):
        if way == "split":
            model, options = adapted(ash.from_pretrained(folder, mesh, shares=shares)), {}
        else:
            model = adapted(ash.from_pretrained(folder, data_mesh=mesh, data_shares=shares))
            options = {"shard": True, "batch_shares": shares[::-1]}
        arguments = {"save_strategy": "steps", "save_steps": 5, "accelerator_config": {"split_batches": True}}
        _, weights = test_trainer.run(ash.Trainer, lambda: model, tmp_path / "run", 6, options, resume, **arguments)
        return model, weights

    dense = adapted(tiny_model(heads=4, kv_heads=2))
    _, expected = test_trainer.run(Trainer, lambda: dense, tmp_path / "alone", 6)
    assert_close(train(shares, None)[1], expected, atol=1e-4, rtol=1e-3)
    model, weights = train(shares[::-1], tmp_path / "run" / "checkpoint-5")
    assert_close(weights, expected, atol=1e-4, rtol=1e-3)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    ash.all_reduce(torch.zeros(()), mesh)
    assert_close(logits(ash.from_pretrained(tmp_path / "merged")), logits(dense), atol=2e-3, rtol=1e-3)
