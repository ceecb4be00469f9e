"""The native decoder against transformers' forward on the same quantized layers, and against itself on any split."""

import warnings

import pytest
import torch
from transformers import DynamicCache

import anyshard as ash
from anyshard.hf.fast_path import forward as decoding
from anyshard.models.families import all_families
from tests.decoder.models import VARIANTS, ordinary, random_ids
from tests.marks import slow_except

pytestmark = pytest.mark.filterwarnings("ignore:left in floats")


def test_every_family_has_a_variant():
    assert {name for name, each in all_families().items() if each.decoder} == {kind for kind, _ in VARIANTS.values()}


@torch.no_grad()
def logits_in_steps(model, ids, mask, sizes):
    cache, positions, logits, end = DynamicCache(config=model.config), (mask.cumsum(1) - 1).clamp(0), [], 0
    for size in sizes:
        new, end = slice(end, end + size), end + size
        logits.append(
            model(ids[:, new], attention_mask=mask[:, :end], position_ids=positions[:, new], cache=cache).logits
        )
    return torch.cat(logits, 1)


def padded(length, paddings=(0, 3, 1)):
    return random_ids(len(paddings), length), (torch.arange(length) >= torch.tensor(paddings)[:, None]).long()


def load(folder, *arguments, **options):
    """Only eager attention has Gemma 2's cap."""
    return ash.from_pretrained(folder, *arguments, bits=8, attn_implementation="eager", **options)


@pytest.mark.parametrize("muted_layer", [None, 0, 1])
@pytest.mark.parametrize("name", VARIANTS)
def test_it_equals_transformers_forward(name, muted_layer, variant):
    """The cache's rounding now and then moves an activation to the next int8 value, or a token to another expert.

    The next layer's attention passes that on to all later tokens. With one layer's attention muted nothing does, so
    many tokens must be all but exact, while any other difference in what is computed would show in every token.
    """
    model, (ids, mask), sizes = load(variant(name), group_size=32), padded(300), (20, 1, 1, 50, 225, 1, 1, 1)
    if muted_layer is not None:
        o_projs = [module for key, module in model.named_modules() if key.endswith(("o_proj", "attn.c_proj"))]
        o_projs[muted_layer].scales.zero_()
    with warnings.catch_warnings(action="error"):  # as the model would warn if it left the fast path
        found = logits_in_steps(model, ids, mask, sizes)
    with ordinary():
        expected = logits_in_steps(model, ids, mask, sizes)
    assert not found.equal(expected)
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    for tokens in (slice(3, 40), slice(260, 300)):
        assert errors[:, tokens].quantile(0.98) < 0.03
        assert muted_layer is None or errors[:, tokens].quantile(0.25) < 1e-5


@pytest.mark.parametrize("name", VARIANTS)
@torch.no_grad()
def test_the_converted_model_equals_the_loaded_one(name, variant):
    model, ids = ash.from_pretrained(variant(name), bits=8), random_ids(1, 25)
    expected = model(ids, cache=DynamicCache()).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    with ash.LLM(variant(name), bits=8) as llm:
        (answer,) = llm.generate(ids.tolist(), 0, prompt_logprobs=True)
        assert llm.backend == "native"
    torch.testing.assert_close(torch.tensor(answer.prompt_logprobs), expected, rtol=0, atol=2e-6)


def same_bits_on_a_split(folder, shares):
    (ids, mask), one, split = padded(29), load(folder), load(folder, ash.init(), shares=shares)
    with warnings.catch_warnings(action="error"):
        found = logits_in_steps(split, ids, mask, (20, 1, 7, 1))
    assert found.equal(logits_in_steps(one, ids, mask, (29,)))
    assert found[1:2, 3:].equal(logits_in_steps(one, ids[1:2, 3:], mask[1:2, 3:], (26,)))

    # The same split layers under transformers' own code, with gradients.
    gradients = []
    for model in (one, split):
        embeddings = one.get_input_embeddings()(ids).detach().requires_grad_()
        model(inputs_embeds=embeddings).logits.square().sum().backward()
        gradients.append(embeddings.grad)
    assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[0].norm()


@pytest.mark.parametrize("name", slow_except(VARIANTS, "llama", "gemma3", "phi3", "gpt2", "mixtral", "gpt_oss"))
def test_any_split_and_any_padding_give_the_same_bits(name, variant, on_ranks):
    on_ranks(4, same_bits_on_a_split, variant(name), [1, 0, 5, 3])


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_gloo_gives_the_same_bits(name, variant, on_ranks):
    on_ranks(3, same_bits_on_a_split, variant(name), [1, 0, 2], shared_memory=False)


def test_a_hook_on_one_rank_takes_all_off_the_fast_path(variant, on_ranks):
    def body(folder):
        mesh, calls = ash.init(), []
        model = ash.from_pretrained(folder, mesh, bits=8, shares=(1, 0))
        expected = model.generate(random_ids(1, 5), max_new_tokens=2, return_dict_in_generate=True)
        if mesh.get_rank() == 1:
            model.model.layers[1].register_forward_hook(lambda *_: calls.append(True))
        with warnings.catch_warnings(action="ignore"):
            model.generate(expected.sequences, max_new_tokens=2, min_new_tokens=2, cache=expected.cache)
        return len(calls)

    assert on_ranks(2, body, variant("llama")) == [0, 2]


def test_the_trace_has_the_decoders_collectives(variant, on_ranks):
    @torch.no_grad()
    def body(folder):
        model = ash.from_pretrained(folder, ash.init(), bits=8)
        cache = model(random_ids(1, 5)).cache
        with ash.trace() as trace:
            model(random_ids(1, 1), cache=cache)
        return [each.kind for each in trace.collectives].count("all_gather")

    # The inputs' summary, the embedding, four in each layer, and the logits.
    assert on_ranks(2, body, variant("llama")) == [11, 11]


def test_a_long_prompt_takes_several_steps(variant, monkeypatch):
    model, (ids, mask) = load(variant("llama")), padded(100)
    expected = logits_in_steps(model, ids, mask, (100,))
    monkeypatch.setattr(decoding, "_STEP_TOKENS", 20)
    assert logits_in_steps(model, ids, mask, (100,)).equal(expected)
