"""Splits by layers, and splits over several hosts, give one rank's bits."""

import os
import random
import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

import anyshard as ash
from anyshard.backends.native import NativeRunner
from anyshard.distributed import context_of
from anyshard.distributed.mesh_group import MeshGroup
from anyshard.engine import scheduler
from anyshard.engine.client import Client
from anyshard.engine.core import Engine
from anyshard.engine.loading import Loader
from anyshard.engine.pipeline import Pipeline
from anyshard.engine.settings import Settings
from anyshard.spec.widths import Widths
from tests.decoder.models import VARIANTS, save_variant
from tests.engine.test_same_bits import outcomes_under_load, plain_outcomes, random_requests
from tests.families.configs import tiny_config
from tests.marks import slow_except
from tests.ranks import mesh_on_hosts, on

LAYERS = 4


@contextmanager
def llm_on(hosts, folder, shares=None, bits=4, sockets=True, **settings):
    """Runs an engine on a pool's ranks. The first gets its `LLM`, and the others None once that has closed."""
    mesh = mesh_on_hosts(hosts, sockets)
    settings = Settings(model=str(folder), shares=list(shares or [1.0] * len(hosts)), widths=Widths(bits), **settings)
    with warnings.catch_warnings(action="ignore"), mock.patch.dict(os.environ, ANYSHARD_SOCKETS=str(int(sockets))):
        loader = Loader(settings, settings.find_sources(), MeshGroup(context_of(mesh)))
        if mesh.get_rank() > 0:
            loader.follow()
            yield None
            return
        llm = object.__new__(ash.LLM)
        llm._client = Client(loader)
        with llm:
            yield llm


def same_bits(folder, hosts, stages, seed, **settings):
    rng = random.Random(seed)
    with (
        mock.patch.object(scheduler, "STAGED_STEP_TOKENS", rng.choice([7, 50, 128])),
        llm_on(hosts, folder, **settings) as llm,
    ):
        if llm:
            assert [stage.ranks for stage in llm._client.info.arrangement] == stages
            requests = list(random_requests(rng, 12))
            assert outcomes_under_load(llm, requests) == plain_outcomes(folder, requests, bits=4)


@pytest.mark.parametrize("name", slow_except(VARIANTS, "llama", "gemma3", "gpt2", "gpt_oss"))
def test_every_family_of_the_native_decoder(name, variant, on_ranks):
    on_ranks(2, partial(same_bits, split="layers"), variant(name), "ab", [[0], [1]], name)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_variant("llama", tmp_path_factory.mktemp("deep"), num_hidden_layers=LAYERS)


@pytest.mark.parametrize(
    ("hosts", "stages", "settings"),
    [
        ("aaaa", [[0], [1], [2], [3]], {"split": "layers", "cache_bytes": 1_000_000}),  # so that requests lose pages
        ("aabb", [[0, 1], [2, 3]], {"split": "layers", "shares": (1, 2, 3, 1)}),
        ("abbc", [[0], [2], [3]], {"split": "layers", "shares": (0, 0, 1, 1), "sockets": False}),
        ("aabc", [[0, 1, 2, 3]], {"split": "tensor", "shares": (2, 1, 1, 3)}),
        ("abbc", [[0, 1, 2]], {"split": "tensor", "shares": (1, 1, 1, 0), "sockets": False}),
        ("abcd", [[0]], {"shares": (1, 0, 0, 0), "split": "layers"}),
    ],
)
@on(4)
def test_hosts_of_several_ranks_and_ranks_with_no_work(hosts, stages, settings, folder):
    same_bits(folder, hosts, stages, hosts, **settings)


@on(3)
def test_a_draft_runs_on_the_first_stage(folder):
    same_bits(folder, "aab", [[0, 1], [2]], 0, split="layers", draft_model=str(folder), cache_bytes=2_000_000)


@on(3)
def test_a_rank_holds_its_own_layers_alone_and_all_stages_work_at_once(folder):
    run, advance, under_way = Pipeline.start, Engine._advance, []
    with llm_on("abc", folder, split="layers", shares=(1, 1, 2), speculation=False) as llm:
        if llm is None:
            return
        first, second, third = llm._client.info.weight_bytes
        assert [stage.layers for stage in llm._client.info.arrangement] == [range(1), range(1, 2), range(2, 4)]
        assert second < first < third < 2 * second

        def counted(pipeline, sequences):
            under_way.append(("start", len(sequences)))
            return run(pipeline, sequences)

        def note_the_end(engine, work, logits):
            under_way.append(("end", 0))
            advance(engine, work, logits)

        with mock.patch.object(Pipeline, "start", counted), mock.patch.object(Engine, "_advance", note_the_end):
            llm.generate([[5] * 400], 1)
            assert [kind for kind, _ in under_way[:4]] == ["start", "start", "start", "end"]
            under_way.clear()
            llm.generate([[token] for token in range(6)], 9, ignore_eos=True)
            assert [size for kind, size in under_way if kind == "start"][2:20] == [2] * 18


@pytest.mark.parametrize("failing", [{0}, {1, 2}])
@on(3)
def test_an_error_in_one_stage_fails_its_request_alone(failing, folder):
    run = NativeRunner.run

    def fail_on_id_7(runner, sequences, hidden):
        if int(os.environ["RANK"]) in failing and sequences[0].tokens[0] == 7 and sequences[0].start == 128:
            raise ZeroDivisionError
        return run(runner, sequences, hidden)

    with mock.patch.object(NativeRunner, "run", fail_on_id_7), llm_on("abb", folder, split="layers") as llm:
        if llm:
            with pytest.raises(RuntimeError, match="the model failed on this request: ZeroDivisionError"):
                llm.generate([[7] * 400], 3)
            requests = [([7] * 128 + [8] * 200, {"max_new_tokens": 9, "logprobs": True})]
            assert outcomes_under_load(llm, requests) == plain_outcomes(folder, requests, bits=4)


def save_family(model_type, folder):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(tiny_config(model_type)).save_pretrained(folder)
    return folder


def same_floats(folder, hosts, bits):
    requests = [(list(range(5, 5 + length)), {"max_new_tokens": 6, "logprobs": True}) for length in (1, 9, 30)]
    requests.append(([5, 6, 7], {"max_new_tokens": 2, "prompt_logprobs": True}))
    with llm_on(hosts, folder, bits=bits, split="layers") as llm:
        if llm:
            found, expected = outcomes_under_load(llm, requests), plain_outcomes(folder, requests, bits=bits)
            if len(set(hosts)) == len(hosts):
                assert found == expected
            for ours, theirs in zip(found, expected):  # within a stage, ranks sum in another order
                assert ours.tokens == theirs.tokens and ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "hosts", "bits"), [("jamba", "ab", None), ("bloom", "ab", 8), ("gemma2", "aabb", None)]
)
def test_families_outside_the_native_decoder(model_type, hosts, bits, on_ranks, tmp_path):
    on_ranks(len(hosts), same_floats, save_family(model_type, tmp_path), hosts, bits)


def refused_by_layers_and_served_by_auto(folder):
    refusal = pytest.raises(ValueError, match="cannot be split by layers: its layers take more from the embeddings")
    with refusal, llm_on("ab", folder, bits=None, split="layers"):
        pass
    with llm_on("ab", folder, bits=None) as llm:
        assert llm is None or len(llm.generate([[5]], 3, ignore_eos=True)[0].tokens) == 3


def test_layers_that_form_no_plain_sequence(on_ranks, tmp_path):
    on_ranks(2, refused_by_layers_and_served_by_auto, save_family("gemma4_text", tmp_path))


@on(3)
def test_auto_measures_the_hosts_and_says_what_memory_is_missing(folder):
    with llm_on("aab", folder, finds_shares=True, cache_bytes=10**7) as llm:
        if llm:
            requests = list(random_requests(random.Random(0), 3))
            assert outcomes_under_load(llm, requests) == plain_outcomes(folder, requests, bits=4)
    with (
        mock.patch("anyshard.planning.measuring.free_memory", return_value=10**9),
        pytest.raises(ValueError, match=r"does not fit: 2.\d+ GB more free memory is needed"),
        llm_on("aab", folder, finds_shares=True),
    ):
        pass
