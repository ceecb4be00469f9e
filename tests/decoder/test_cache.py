"""A cache that the native decoder holds in pages is still a `DynamicCache` to all other code."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from transformers import DynamicCache

import anyshard as ash
from anyshard.hf.fast_path.batch_cache import BatchCache
from tests.decoder.models import ordinary, random_ids

INT8_ROUNDING = 0.03  # how far activations that round the other way can move the logits


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def filled(model, ids):
    return model(ids, cache=DynamicCache(config=model.config)).cache


def error(found, expected):
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize("name", ["llama", "qwen2"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 16}])
def test_generating_never_takes_it_out_of_its_pages(name, options, variant):
    model, ids = ash.from_pretrained(variant(name), bits=8), random_ids(1, 10).repeat(1, 6)
    with mock.patch.object(BatchCache, "read", side_effect=AssertionError):
        output = model.generate(ids, max_new_tokens=12, min_new_tokens=12, return_dict_in_generate=True, **options)
    if "num_beams" not in options:
        assert output.sequences.equal(model.generate(ids, max_new_tokens=12, min_new_tokens=12))
    assert type(output.cache) is DynamicCache and output.cache.get_seq_length() == 71


def test_rows_that_are_reordered_and_cropped_keep_their_own_tokens(variant):
    model, ids = ash.from_pretrained(variant("llama"), bits=8), random_ids(3, 60)
    cache, generator = filled(model, ids), torch.Generator().manual_seed(0)
    for step in range(25):
        order, new = torch.randint(3, (3,), generator=generator), random_ids(3, 5, seed=step)
        cache.reorder_cache(order)
        cache.crop(-2)
        ids = torch.cat([ids[order, :-2], new], 1)
        logits = model(new, cache=cache).logits
    assert logits.equal(model(ids, cache=DynamicCache()).logits[:, -5:])


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_its_tensors_are_transformers_own(name, variant):
    model, ids = ash.from_pretrained(variant(name), bits=8), random_ids(2, 70)
    cache = filled(model, ids)
    with ordinary():
        expected = filled(model, ids)
    for each in (cache, expected):
        each.reorder_cache(torch.tensor([1, 1, 0]))
    for layer, other in zip(cache.layers, expected.layers):
        assert layer.keys.shape == other.keys.shape and type(layer) is type(other)
        assert layer.get_seq_length() == 70 and layer.get_mask_sizes(1) == other.get_mask_sizes(1)
    assert error(cache.layers[0].keys, expected.layers[0].keys) < 1e-4
    assert error(cache.layers[0].values, expected.layers[0].values) < 1e-4


def test_reading_it_at_each_step_keeps_its_tokens_and_copies_stay_apart(variant):
    model, token = ash.from_pretrained(variant("llama"), bits=8), torch.tensor([[9]])
    cache = filled(model, random_ids(1, 2))
    layer, history = cache.layers[1], []
    for _ in range(100):
        model(token, cache=cache)
        history.append(layer.keys[:, :, -1].clone())
    model(token, cache=cache)
    twin, stored = copy.deepcopy(cache), pickle.dumps(cache)
    model(token + 1, cache=twin)
    model(token + 2, cache=cache)
    assert layer.keys[:, :, 2:-2].equal(torch.stack(history, 2))
    assert (
        twin.layers[1].keys[:, :, -1].equal(model(token + 1, cache=pickle.loads(stored)).cache.layers[1].keys[:, :, -1])
    )


@pytest.mark.parametrize(
    "edit", [lambda layer: layer.values.mul_(-1), lambda layer: layer.reorder_cache(torch.tensor([1, 0]))]
)
def test_an_edit_of_one_layer_counts(edit, variant):
    model, ids = ash.from_pretrained(variant("llama"), bits=8), random_ids(2, 9)

    def logits(edit):
        cache = filled(model, ids[:, :-1])
        edit(cache.layers[1])
        return model(ids[:, -1:], cache=cache).logits

    found = logits(edit)
    with ordinary():
        assert error(found, logits(edit)) < INT8_ROUNDING < 0.1 < error(found, logits(lambda _: None))


def test_a_mask_may_hide_any_token_and_show_it_again(variant):
    model, ids = ash.from_pretrained(variant("qwen2"), bits=8), random_ids(2, 12)
    masks = [(torch.rand(2, end, generator=torch.Generator().manual_seed(end)) < 0.6).long() for end in (10, 11, 12)]

    def logits():
        cache = filled(model, ids[:, :9])
        return torch.cat([model(ids[:, [m.shape[1] - 1]], attention_mask=m, cache=cache).logits for m in masks])

    found = logits()
    with ordinary():
        assert error(found, logits()) < INT8_ROUNDING


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_threads_that_copy_or_read_one_cache_get_the_same_bits(name, variant):
    model, ids = ash.from_pretrained(variant(name), bits=8), random_ids(1, 300)
    cache, expected = filled(model, ids[:, :280]), model(ids, cache=DynamicCache()).logits[:, 280:]

    @torch.no_grad()
    def go_on(index):
        assert index < 4 or cache.layers[1].keys.shape[2] == 280
        return model(ids[:, 280:], cache=copy.deepcopy(cache)).logits

    with ThreadPoolExecutor(4) as threads:
        assert all(logits.equal(expected) for logits in threads.map(go_on, range(8)))
    assert model(ids[:, 280:], cache=cache).logits.equal(expected)


def test_a_bad_id_leaves_it_as_it_was(variant):
    model, ids = ash.from_pretrained(variant("llama"), bits=8), random_ids(1, 600)
    cache = filled(model, ids[:, :5])
    with pytest.raises(IndexError, match="101"):
        model(torch.cat([ids, torch.tensor([[101]])], 1), cache=cache)
    assert model(ids[:, 5:6], cache=cache).logits.equal(model(ids[:, :6], cache=DynamicCache()).logits[:, 5:])
