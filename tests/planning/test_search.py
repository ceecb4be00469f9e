"""The choice of a plan, on described hardware."""

import itertools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import Llama4TextConfig, LlamaConfig, MixtralConfig

from anyshard.hf.pipeline.probing import whole_cut
from anyshard.models.describing import native_spec
from anyshard.models.matrices import matrices_to_quantize, requested_formats
from anyshard.models.skeleton import build_skeleton
from anyshard.planning.arrangement import Stage, by_layers, by_tensors, with_layers, working_ranks
from anyshard.planning.costs import CostModel
from anyshard.planning.hardware import Hardware, Host, Link, RankSpeed
from anyshard.planning.search import best_of, fastest, judge
from anyshard.planning.sizes import SpecSizes
from anyshard.spec.widths import Widths

GB = 10**9
FAST, SLOW = Link(10e-6, 3 * GB), Link(2e-3, GB / 8)
SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "vocab_size": 49152}


def workload_for(config):
    skeleton = build_skeleton(config, torch.float32)
    formats = requested_formats(Widths(4), skeleton, matrices_to_quantize(skeleton))
    return SpecSizes(native_spec(skeleton, formats)).workload(16)


@pytest.fixture(scope="module")
def workload():
    return workload_for(LlamaConfig(**SIZES, tie_word_embeddings=True))


def host(*speeds, memory=16 * GB, link=FAST):
    return Host("", [RankSpeed(20 * GB * speed, 130 * GB * speed) for speed in speeds], memory, link)


def choose(workload, *hosts, cache=GB):
    model = CostModel(workload, Hardware([hosts[0]._replace(link=Link()), *hosts[1:]]), cache)
    return best_of([fastest(model, "tensor"), fastest(model, "layers")])


def test_the_workload_of_a_dense_model_and_of_a_mixture(workload):
    assert workload.layer.multiply_adds == pytest.approx(4 * 2048**2 + 3 * 2048 * 8192, rel=1e-3)
    assert workload.gathered_bytes == 12 * 2048 + 4 * 8192 and workload.cached_bytes == 2 * 2048 * 2
    assert workload.output.dense_bytes == workload.vocabulary_bytes  # they are tied
    mixture = workload_for(MixtralConfig(**SIZES, num_local_experts=8, num_experts_per_tok=2, num_key_value_heads=32))
    assert mixture.layer.multiply_adds == pytest.approx(4 * 2048**2 + 2 * 3 * 2048 * 8192, rel=1e-3)
    assert mixture.gathered_bytes == 12 * 2048 + 2 * 4 * 8192
    assert mixture.layer.bytes_read(1) < mixture.layer_bytes[0] / 3 < mixture.layer.bytes_read(99) / 2.9


def test_the_link_decides_the_split(workload):
    assert choose(workload, host(1), host(1)).arrangement == [Stage([0, 1], [0.5, 0.5])]
    assert [stage.ranks for stage in choose(workload, host(1, 1), host(1, link=SLOW)).arrangement] == [[0, 1], [2]]


@pytest.mark.parametrize(
    "hosts",
    [
        (host(1), host(1), host(0.01)),
        (host(1), host(1), host(1, link=Link(0.5, 10**4))),
        (host(1), host(1, 0.01)),
        (host(1), host(1, link=SLOW), host(1, memory=GB // 10)),
    ],
)
def test_a_rank_that_would_slow_the_rest_gets_nothing(hosts, workload):
    assert working_ranks(choose(workload, *hosts).arrangement) == [0, 1]


@pytest.mark.parametrize("link", [FAST, SLOW])
def test_a_slow_host_is_used_if_the_model_does_not_fit_without_it(link, workload):
    choice = choose(workload, host(1, memory=2 * GB), host(0.02, link=link))
    assert working_ranks(choice.arrangement) == [0, 1] and not choice.missing_bytes


def test_a_small_host_is_not_given_a_kv_head_that_it_has_no_room_for():
    workload = workload_for(LlamaConfig(hidden_size=576, num_attention_heads=9, num_key_value_heads=3))
    model = CostModel(workload, Hardware([host(1, link=Link()), host(1, memory=GB)]), 4 * GB)
    assert model.missing_bytes(by_tensors([8, 1]))[1] > 0.3 * GB  # it has one of four cached heads
    assert not fastest(model, "tensor").missing_bytes


def test_missing_memory_is_counted(workload):
    weights = sum(workload.layer_bytes) + workload.vocabulary_bytes
    choice = choose(workload, host(1, memory=GB), host(1, memory=GB))
    assert sum(choice.missing_bytes.values()) == pytest.approx(weights + GB + 2 * 0.3 * GB - 2 * GB, rel=0.01)


@pytest.mark.parametrize("seed", range(8))
def test_the_search_comes_close_to_trying_everything(seed, workload):
    rng = random.Random(seed)
    hosts = [host(rng.uniform(0.2, 2), memory=rng.choice([1.2, 9]) * GB, link=rng.choice([FAST, SLOW])) for _ in "abc"]
    model = CostModel(workload, Hardware([hosts[0]._replace(link=Link()), *hosts[1:]]), GB)
    arrangements = []
    for counts in itertools.product(range(1, 25), range(24), range(24)):
        if sum(counts) == 24:
            stages = [Stage([rank], [1]) for rank in range(3) if counts[rank]]
            arrangements += [by_tensors(counts), with_layers(stages, [count for count in counts if count])]
    best, found = best_of([judge(model, each) for each in arrangements]), choose(workload, *hosts)
    assert not found.missing_bytes and not best.missing_bytes
    assert found.speeds.overall >= 0.95 * best.speeds.overall


def test_given_shares_divide_the_layers_and_count_the_output_layer(workload):
    def layers(hosts, shares):
        return [(stage.ranks, stage.layers) for stage in by_layers(workload, hosts, shares)]

    assert layers([range(1), range(1, 3)], [1, 2, 1]) == [([0], range(5)), ([1, 2], range(5, 24))]
    assert layers([range(3)], [0, 0, 1]) == [([0], range(1)), ([2], range(1, 24))]
    assert layers([range(30)], [1] * 30) == [([rank], range(rank, rank + 1)) for rank in range(24)]


@pytest.mark.parametrize("config", [MixtralConfig, Llama4TextConfig])
def test_a_stack_of_experts_may_be_larger_than_memory(config):
    sizes = {"num_hidden_layers": 2, "num_local_experts": 1024, "intermediate_size": 1 << 20}
    assert whole_cut(build_skeleton(config(**sizes), torch.float32)).layers == range(2)


SHARES = st.sampled_from([0, 1]) | st.floats(min_value=0, allow_infinity=False)


@settings(max_examples=50)
@given(st.lists(st.lists(SHARES, min_size=1, max_size=3), min_size=1, max_size=4).filter(lambda x: any(map(any, x))))
def test_any_shares_give_each_layer_one_stage_and_have_a_speed(workload, shares_by_host):
    hardware = Hardware([host(*[1] * len(own)) for own in shares_by_host])
    shares = list(itertools.chain(*shares_by_host))
    for arrangement in by_tensors(shares), by_layers(workload, hardware.ranks_by_host, shares):
        assert working_ranks(arrangement) == [rank for rank, share in enumerate(shares) if share or rank == 0]
        assert [layer for stage in arrangement for layer in stage.layers or range(24)] == list(range(24))
        assert all(0 < speed < 1e4 for speed in judge(CostModel(workload, hardware, GB), arrangement).speeds)
