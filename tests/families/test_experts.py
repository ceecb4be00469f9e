"""Mixtures of experts, beyond what the sweep compares."""

import copy
import json

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import anyshard as ash
from anyshard.convert.formats.folder import ModelFolder
from anyshard.models.families import all_families
from anyshard.models.families.block_readers import MoeReader
from anyshard.quality.quantizing import write_quantized
from anyshard.quant import QuantizedStack
from anyshard.spec.widths import Widths
from tests.families.compare import random_model
from tests.ranks import on
from tests.tiny import padded_batch, whole

pytestmark = pytest.mark.filterwarnings("ignore:left in floats", "ignore:.*transformers' own")
IDS = padded_batch()["input_ids"]


def mixture(model_type="mixtral", **changes):
    return random_model(model_type, **{"num_hidden_layers": 4 if "qwen3_5" in model_type else 2} | changes)


def stacks_of(model):
    return {name: each.dequantize() for name, each in model.named_modules() if isinstance(each, QuantizedStack)}


def error(found, expected):
    return (found.float() - expected).norm() / expected.norm()


@pytest.mark.parametrize("model_type", ["qwen3_moe", "granitemoe", "gpt_oss"])
@on(3)
def test_training_with_the_routers_loss(model_type, tmp_path):
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        for ids in (IDS, IDS[:1, :2], IDS):  # two tokens leave some experts with none
            model(ids, labels=ids, output_router_logits=True).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return model

    dense = mixture(model_type, router_aux_loss_coef=0.5).train()
    model, dense = train(ash.parallelize(copy.deepcopy(dense), ash.init(), (2, 0, 1))), train(dense)
    model.save_pretrained(tmp_path)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), dense.state_dict())


@pytest.mark.parametrize("bits", [None, 8])
@on(2)
def test_experts_that_are_given_no_token(bits, tmp_path):
    mixture().save_pretrained(tmp_path)
    dist.barrier()
    experts = ash.from_pretrained(tmp_path, ash.init(), bits=bits).model.layers[0].mlp.experts
    x = torch.empty(0, 80, requires_grad=True)
    output = experts(x, torch.empty(0, 2, dtype=torch.int64), torch.empty(0, 2))
    output.sum().backward()
    assert output.shape == x.grad.shape == (0, 80)
    assert not any(whole(each.grad).any() for each in experts.parameters())


@pytest.mark.parametrize("model_type", ["mixtral", "deepseek_v3", "qwen3_5_moe_text"])
@on(3)
def test_16_bits_lose_no_more_than_in_one_process(model_type):
    dense = mixture(model_type, num_experts_per_tok=6)  # so that rounding cannot change the choice
    exact, narrow = dense(IDS).logits, copy.deepcopy(dense).bfloat16()
    found = ash.parallelize(copy.deepcopy(narrow), ash.init())(IDS).logits
    assert found.dtype is torch.bfloat16 and error(found, exact) < 1.2 * error(narrow(IDS).logits, exact)


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
@on(3)
def test_a_folder_and_a_split_give_the_same_experts(model_type, tmp_path):
    mesh, dense = ash.init(), mixture(model_type, num_experts_per_tok=6)
    dense.save_pretrained(floats := tmp_path / "floats")
    dist.barrier()
    small = tmp_path / f"small-{mesh.get_rank()}"
    write_quantized(ModelFolder(floats), Widths(5, 64), small)
    one = ash.from_pretrained(floats, bits=5, group_size=64)
    assert len(stacks_of(one)) == 4
    assert_close(stacks_of(ash.from_pretrained(small)), stacks_of(one), rtol=0, atol=0)
    # Without data it rounds otherwise, and each way is within 5% of the float weights.
    in_memory = stacks_of(ash.quantize(dense, 5, 64))
    assert all(error(in_memory[name], stack) < 0.1 for name, stack in stacks_of(one).items())
    logits = [ash.from_pretrained(each, mesh, 5, 64, shares=(1, 0, 2))(IDS).logits for each in (floats, small)]
    assert logits[0].equal(logits[1]) and error(logits[0], one(IDS).logits) < 0.03


def test_a_quantized_mixture_saves_and_loads_its_state(tmp_path):
    model, other = ash.quantize(mixture(), 4), ash.quantize(mixture(initializer_range=0.1), 4)
    ash.save(model.state_dict(), tmp_path / "state")
    other.load_state_dict(ash.load(tmp_path / "state"))
    assert other(IDS).logits.equal(model(IDS).logits)
    with pytest.raises(ValueError, match="bits=4"):
        ash.quantize(mixture(), 3).load_state_dict(model.state_dict())


def test_what_stays_in_floats_is_named_with_its_share(tmp_path):
    dense = mixture(tie_word_embeddings=True)
    dense.save_pretrained(tmp_path)
    for quantize in (lambda: ash.from_pretrained(tmp_path, bits=8), lambda: ash.quantize(copy.deepcopy(dense), 8)):
        with pytest.warns(match=r"left in floats, with \d+\.\d% .*model\.layers\.\*\.mlp\.gate \(\d\.\d%\)"):
            assert quantize().num_parameters() == dense.num_parameters()


@pytest.mark.parametrize("damage", ["missing", "narrow", "integers", "renumbered", "surplus"])
def test_a_checkpoint_with_a_bad_expert_is_refused(damage, tmp_path):
    mixture().save_pretrained(tmp_path)
    weights = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    name = "model.layers.1.block_sparse_moe.experts.3.w2.weight"
    if damage == "narrow":
        weights[name] = weights[name][:, 1:].contiguous()
    elif damage == "integers":
        weights[name] = weights[name].to(torch.int8)
    elif damage == "renumbered":
        weights[name.replace(".3.", ".6.")] = weights.pop(name)
    elif damage == "missing":
        del weights[name]
    else:
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"num_local_experts": 5}))
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"model\.layers\.\d\.mlp"):
        ash.from_pretrained(tmp_path, bits=4)


@on(2)
def test_a_hook_between_the_stacks_warns():
    model = ash.parallelize(mixture(), ash.init())
    model.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda *_: None)
    with pytest.warns(match="act_fn of a split model sees only this rank's features"):
        model(IDS)


NATIVE_MIXTURES = [
    name
    for name, each in all_families().items()
    if each.decoder and any(isinstance(block, MoeReader) for block in each.decoder.blocks)
]


@torch.no_grad()
def next_output(model, **options):
    return model(IDS[:, -1:], cache=model(IDS[:, :-1]).cache, **options)


@pytest.mark.parametrize("model_type", NATIVE_MIXTURES)
def test_the_fast_path_gives_way_when_router_logits_are_asked_for(model_type, tmp_path):
    mixture(model_type).save_pretrained(tmp_path)
    with pytest.warns(match="router logits are asked for"):
        output = next_output(ash.from_pretrained(tmp_path, bits=8), output_router_logits=True)
    assert [each.shape for each in output.router_logits] == [(3, 6)] * 2


@on(2)
def test_ranks_whose_routers_differ_take_the_first_ones_routing():
    mesh, ids = ash.init(), torch.arange(5, 12)[None]
    expected = (model := random_model("mixtral").eval())(ids).logits

    def choose_others(module, args, result):
        *rest, experts = result
        return *rest, (experts + mesh.get_rank()) % model.config.num_local_experts

    for layer in ash.parallelize(model, mesh).model.layers:
        layer.mlp.gate.register_forward_hook(choose_others)
    torch.testing.assert_close(model(ids).logits, expected, rtol=1e-4, atol=1e-4)
