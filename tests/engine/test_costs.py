"""What would cost more than its job, and what an 8-bit cache would lose."""

import multiprocessing
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma2Model

import anyshard as ash
from anyshard.chat.grammar_trial import MAX_TRIALS, try_grammar
from anyshard.convert.calibration.corpus import ids_from_text
from anyshard.engine.options import Options
from anyshard.engine.sampler import Sampler
from tests.decoder.models import random_ids
from tests.engine.test_scheduler import RULES
from tests.server.servers import byte_tokenizer
from tests.tiny import tiny_model


def test_a_float_models_prompt_is_read_in_chunks(tmp_path):
    tiny_model("gemma2", max_position_embeddings=2000, sliding_window=300).save_pretrained(tmp_path)
    ids = random_ids(1, 1300)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits[0].log_softmax(-1)
    with ash.LLM(tmp_path) as llm, mock.patch.object(Gemma2Model, "forward", Gemma2Model.forward):
        lengths, forward = [], Gemma2Model.forward
        Gemma2Model.forward = lambda *args, **kwargs: (
            lengths.append(kwargs["input_ids"].shape[1]) or forward(*args, **kwargs)
        )
        (answer,) = llm.generate(ids.tolist(), 1, logprobs=True)
        assert lengths == [512, 512, 276] and answer.logprobs == pytest.approx([expected[-1].max().item()], abs=1e-4)
        (answer,) = llm.generate(ids.tolist(), 0, prompt_logprobs=True)
    assert answer.prompt_logprobs == pytest.approx(expected[:-1].gather(1, ids[0, 1:, None])[:, 0].tolist(), abs=1e-4)


def test_penalties_read_each_token_once():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += len(found := super().__getitem__(index))
            return found

        def __iter__(self):
            return iter(self[:])

    sampler, tokens = Sampler(Options(repetition_penalty=1.3, frequency_penalty=0.1), RULES, 2), Counted([1, 2])
    for _ in range(200):
        tokens.append(sampler.choose(torch.linspace(-1, 1, 9).numpy(), tokens))
    assert tokens.reads <= len(tokens) and len(set(tokens)) == 9


def test_only_a_few_schemas_are_tried_at_once():
    running, most, lock = set(), [0], threading.Lock()

    def trial(*args, input, **kwargs):
        with lock:
            running.add(input)
            most[0] = max(most[0], len(running))
        time.sleep(0.005)
        running.remove(input)
        return subprocess.CompletedProcess(args, 0, b"")

    with mock.patch("subprocess.run", trial), ThreadPoolExecutor(60) as pool:
        list(pool.map(try_grammar, [f"a made-up grammar {index}" for index in range(60)]))
    assert most[0] <= MAX_TRIALS


def test_only_the_windows_of_a_long_text_are_tokenized():
    tokenizer = mock.Mock(wraps=byte_tokenizer(), bos_token_id=None)
    config = tiny_model(vocab_size=270, max_position_embeddings=1024).config
    windows = ids_from_text(tokenizer, config, "a" * 10**6 + "b" * 10**6, 512)
    assert sum(len(call.args[0]) for call in tokenizer.call_args_list) < 10**4
    assert byte_tokenizer().batch_decode(windows) == ["a" * 256, "b" * 256]


@pytest.mark.parametrize("shares", [(1,), pytest.param((1, 0, 2), marks=pytest.mark.slow)])
def test_a_large_key_bias_does_not_spoil_an_8_bit_cache(tmp_path, shares):
    model, ids = tiny_model("qwen2"), random_ids(1, 100)
    model.model.layers[1].self_attn.k_proj.bias.data[3] = 300
    model.save_pretrained(tmp_path)
    expected, errors, cache_tokens = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0], [], []
    for cache_bits in (16, 8):
        with ash.LLM(tmp_path, shares=shares, bits=8, cache_bits=cache_bits) as llm:
            (answer,) = llm.generate(ids.tolist(), 0, prompt_logprobs=True)
            cache_tokens.append(llm._client.info.cache_tokens)
        errors.append((torch.tensor(answer.prompt_logprobs) - expected).norm())
    assert errors[1] < 1.5 * errors[0] and cache_tokens[1] > 1.2 * cache_tokens[0]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_parents_stream_raises_in_a_forked_child(variant):
    def read():
        with pytest.raises(RuntimeError, match="before a fork"):
            stream.answer()

    with ash.LLM(variant("llama"), bits=8) as llm, llm.stream([5], max_new_tokens=600, ignore_eos=True) as stream:
        (child := multiprocessing.get_context("fork").Process(target=read, daemon=True)).start()
        child.join(20)
    assert child.exitcode == 0
