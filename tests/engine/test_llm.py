"""`LLM` as its callers see it."""

import gc
import json
import math
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from transformers import AutoModelForCausalLM, AutoTokenizer

import anyshard as ash
from anyshard.backends.transformers import TransformersRunner
from tests.families.configs import tiny_config
from tests.marks import slow_cases
from tests.ranks import started_ranks
from tests.server.mutations import ODD_JSON, mutations_of
from tests.tiny import save_with_tokenizer, tiny_model

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
ENDLESS = {"max_new_tokens": 10**5, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = save_with_tokenizer(tmp_path_factory.mktemp("model"), max_position_embeddings=10**5, eos_token_id=None)
    (path / "chat_template.jinja").write_text(TEMPLATE)
    return path


@pytest.fixture(scope="module")
def llm(folder):
    with ash.LLM(folder, bits=8) as llm:
        yield llm


def test_text_ids_chat_and_streams_agree(llm, folder):
    options, messages = {"max_new_tokens": 30, "temperature": 1.0, "seed": 3}, [{"role": "user", "content": "hi"}]
    text = "<user>hi<assistant>"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    first, second = llm.generate([text, tokenizer.encode(text)], **options)
    assert first.text == second.text == tokenizer.decode(first.tokens, skip_special_tokens=True)
    assert (len(first.tokens), first.finish_reason, first.logprobs, first.prompt_tokens) == (30, "length", None, 19)
    assert llm.chat(messages, **options).text == llm.chat([messages] * 2, **options)[1].text == first.text
    assert "".join(llm.stream(messages, **options)) == llm.stream(text, **options).answer().text == first.text
    assert llm.generate([]) == []


def test_samples_differ_unless_they_have_one_seed(llm):
    assert len({each.text for each in llm.generate(["a"] * 4, 20, 1.0)}) == 4


def test_an_answer_ends_before_a_stop_string(llm):
    options = {"max_new_tokens": 60, "temperature": 1.0, "seed": 0}
    text = llm.generate("hello", **options)[0].text
    stream = llm.stream("hello", **options, stop=[text[5:8] + "\0", text[20:24]])
    assert "".join(stream) == text[:20] == stream.answer().text and stream.answer().finish_reason == "stop"


def test_a_prompt_that_starts_like_an_earlier_one_reuses_its_tokens(llm):
    prompt = list(range(3, 93)) * 2
    (first,) = llm.generate([prompt], 10)
    assert llm.generate([prompt + first.tokens + [4, 4]], 1)[0].reused_tokens == 189
    assert llm.generate([[*prompt[:100], 3, 3]], 1)[0].reused_tokens == 64
    for reused in (0, 100):
        assert llm.generate([[*prompt[:100], reused]], 1, cache_salt="secret")[0].reused_tokens == reused


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["a", ""], {}, "prompt 1: the prompt is empty"),
        ([[5, 101]], {}, "outside the vocabulary"),
        ([[5, 1.5]], {}, "list of ids"),
        ([[True]], {}, "list of ids"),
        ({"input_ids": [[5]]}, {}, "must be a list"),
        ([5, 6], {}, "list of ids"),
        (["\ud800"], {}, "surrogate"),
        (["a" * 10**5], {}, "context holds"),
        (["a"], {"max_new_tokens": 0}, "max_new_tokens"),
        (["a"], {"temperature": float("nan")}, "temperature"),
        (["a"], {"top_p": 2}, "top_p"),
        (["a"], {"top_k": 2**70}, "top_k"),
        (["a"], {"seed": "1"}, "seed"),
        (["a"], {"stop": [""]}, "stop"),
        (["a"], {"ignore_eos": torch.ones(2)}, "True or False"),
    ],
)
def test_a_bad_request_is_refused_and_affects_no_other(prompts, options, message, llm):
    other = llm.stream("hello", max_new_tokens=50)
    with pytest.raises((TypeError, ValueError), match=message):
        llm.generate(prompts, **options)
    assert other.answer().text == llm.generate("hello", 50)[0].text


VALID_CALL = {
    "prompts": ["ab", [5, 6]],
    "max_new_tokens": 3,
    "temperature": 1.5,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "seed": 1,
    "stop": ["a", "bc"],
    "repetition_penalty": 1.1,
    "presence_penalty": 1,
    "frequency_penalty": -1,
    "logit_bias": {5: -100, 6: 3},
    "response_format": {"type": "text"},
    "logprobs": True,
    "prompt_logprobs": True,
    "top_logprobs": 0,
    "ignore_eos": False,
}
ODD_VALUES = [
    *ODD_JSON,
    b"a",
    1j,
    {1},
    (5, 6),
    range(3),
    np.int64(2),
    np.float32(0.5),
    np.ones(2),
    torch.tensor([5, 6]),
]


@given(arguments=mutations_of(VALID_CALL, ODD_VALUES))
def test_any_arguments_are_answered_or_refused_before_they_reach_the_engine(llm, arguments):
    if type(arguments["max_new_tokens"]) is int and arguments["max_new_tokens"] > 21:
        arguments["max_new_tokens"] = 21
    try:
        answers = llm.generate(**arguments)
    except (TypeError, ValueError):
        return
    for answer in answers:
        assert answer.finish_reason == "stop" or len(answer.tokens) == arguments["max_new_tokens"]
        assert all(-math.inf < each <= 0 for each in (answer.logprobs or []) + (answer.prompt_logprobs or []))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ranks": 0}, "ranks"),
        ({"ranks": 3, "shares": (1, 2)}, "shares"),
        ({"split": "rows"}, "split"),
        ({"bits": 8, "cache_bytes": 10}, "the cache needs"),
        ({"cache_bits": 4}, "8 or 16"),
        ({"cache_bits": 8}, "needs the native decoder"),
        ({"ranks": 2, "dtype": "int8"}, "dtype"),
    ],
)
def test_bad_settings(settings, message, folder):
    with pytest.raises(ValueError, match=message):
        ash.LLM(folder, **settings)


def test_a_stream_that_is_closed_or_dropped_frees_its_place(folder):
    with ash.LLM(folder, bits=8) as llm, mock.patch("anyshard.engine.scheduler.MAX_RUNNING", 1):
        closed, dropped = llm.stream("a", **ENDLESS), llm.stream("b", **ENDLESS)
        waiting = llm.stream("c", max_new_tokens=5)
        next(closed)
        closed.close()
        del dropped
        assert len(waiting.answer().tokens) == 5 and closed.answer().finish_reason == "cancelled"


def test_a_short_prompt_is_answered_while_a_long_one_is_read(llm):
    with llm.stream([99] * 90000) as long:
        assert len(llm.generate("hello", 3)[0].tokens) == 3
    assert long.answer().tokens == []


def test_a_draft_with_a_smaller_table_follows_the_generation_config(tmp_path):
    model = tiny_model()
    model.generation_config.bad_words_ids = [[7], [100]]
    model.save_pretrained(tmp_path / "model")
    tiny_model(vocab_size=90).save_pretrained(tmp_path / "draft")
    with ash.LLM(tmp_path / "model", bits=8, draft_model=tmp_path / "draft") as llm:
        tokens = llm.generate([[5, 95]], 120, 2.0, seed=0, ignore_eos=True)[0].tokens
    assert len(tokens) == 120 and not {7, 100} & set(tokens)


def test_requests_wait_for_the_budget_and_one_that_can_never_fit_is_refused(folder):
    with ash.LLM(folder, bits=8, cache_bytes=120_000) as llm:
        assert [len(each.tokens) for each in llm.generate(["a", "b" * 100, "c"], 500)] == [127, 28, 127]
        with pytest.raises(ValueError, match="cache's budget holds 128"):
            llm.generate("a" * 128)


def test_logits_that_are_not_finite_fail_their_request_alone(tmp_path):
    model = tiny_model(tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[100] = torch.inf
    model.generation_config.suppress_tokens = [100]
    model.save_pretrained(tmp_path)
    with ash.LLM(tmp_path) as llm:
        good, bad = llm.stream([5, 6], max_new_tokens=30, ignore_eos=True), llm.stream([5, 100, 6])
        with pytest.raises(RuntimeError, match="not finite"):
            bad.answer()
        assert len(good.answer().tokens) == 30


def test_an_error_in_the_models_forward_fails_its_request_alone(folder):
    run = TransformersRunner.run

    def fail_on_id_7(runner, sequences, hidden):
        return run(runner, sequences, hidden) if sequences[0].tokens != [7, 7] else 1 / 0

    with mock.patch.object(TransformersRunner, "run", fail_on_id_7), ash.LLM(folder) as llm:
        good, bad = llm.stream([5, 6], max_new_tokens=30), llm.stream([7, 7])
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            bad.answer()
        assert len(good.answer().tokens) == 30


@pytest.mark.parametrize(
    ("model_type", "ranks"), [("llama", 2), ("mamba", 1), ("jamba", 1), ("gpt_neox", 1), ("rwkv", 1)]
)
def test_float_models_and_other_families_give_transformers_tokens(model_type, ranks, tmp_path):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(model_type)).eval()
    model.generation_config.no_repeat_ngram_size = 2
    model.save_pretrained(tmp_path)
    prompts = [[5, 6, 7], [9], [5, 6, 7, 8, 20]]
    with ash.LLM(tmp_path, ranks) as llm:
        for prompt, answer in zip(prompts, llm.generate(prompts, 8, ignore_eos=True)):
            expected = model.generate(torch.tensor([prompt]), max_new_tokens=8, eos_token_id=None)
            assert prompt + answer.tokens == expected[0].tolist() and answer.text == ""


def test_an_answer_ends_at_an_end_token(folder, llm, tmp_path):
    (full,) = llm.generate("hello", 20, 1.0, seed=1)
    save_with_tokenizer(tmp_path, max_position_embeddings=10**5, eos_token_id=None)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [full.tokens[5]]}))
    with ash.LLM(tmp_path, bits=8) as other:
        (answer,) = other.generate("hello", 20, 1.0, seed=1)
        assert (answer.tokens, answer.text, answer.finish_reason) == (full.tokens[:6], full.text[:5], "stop")
        assert other.generate("hello", 20, 1.0, seed=1, ignore_eos=True)[0].tokens == full.tokens


def test_closing_fails_those_who_wait_and_an_unused_model_closes_itself(folder):
    before = threading.active_count()
    with ash.LLM(folder, bits=8) as llm:
        stream = llm.stream("a", **ENDLESS)
    for call in (stream.answer, lambda: llm.generate("a")):
        with pytest.raises(RuntimeError, match="closed"):
            call()
    assert len(ash.LLM(folder, bits=8).stream("a", max_new_tokens=9).answer().tokens) == 9
    gc.collect()
    assert threading.active_count() <= before


def cpu_seconds(processes):
    return sum(sum(each.cpu_times()[:2]) for each in processes)


@pytest.mark.parametrize(("bits", "victim"), [(8, 1), *slow_cases((None, 0), (None, 1))])
def test_idle_ranks_outlast_the_timeout_and_a_dead_one_fails_every_caller(bits, victim, folder, monkeypatch):
    monkeypatch.setenv("ANYSHARD_TIMEOUT", "8")
    with started_ranks(lambda: ash.LLM(folder, 2, bits=bits)) as (llm, processes), ThreadPoolExecutor(3) as callers:
        expected, before = llm.generate("hello", 5)[0].text, cpu_seconds(processes.values())
        time.sleep(10)
        assert cpu_seconds(processes.values()) - before < 1
        assert llm.generate("hello", 5)[0].text == expected
        calls = [callers.submit(llm.generate, "a", **ENDLESS) for _ in range(3)]
        next(stream := llm.stream("b", **ENDLESS))
        processes[victim].send_signal(signal.SIGKILL)
        for call in (*(each.result for each in calls), stream.answer, lambda: llm.generate("a")):
            with pytest.raises(RuntimeError, match=f"rank {victim} was killed by SIGKILL"):
                call()
    assert not any(process.is_running() for process in processes.values())
