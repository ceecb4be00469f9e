"""Uses of a split or quantized model that would give a wrong number, and raise instead."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from transformers import GenerationConfig, LogitsProcessorList, SuppressTokensLogitsProcessor, T5Config, T5Model
from transformers.utils import PushToHubMixin

import anyshard as ash
from tests.ranks import on
from tests.tiny import tiny_model


@on(2)
def test_ranks_that_part_ways():
    mesh, ids = ash.init(), torch.tensor([[5, 6]])
    model, rank = ash.parallelize(tiny_model(), mesh), mesh.get_rank()
    rows, best = model.model.embed_tokens(ids), int(model(ids).logits[0, -1].argmax())
    processors = LogitsProcessorList([SuppressTokensLogitsProcessor([best])] * rank)
    for message, attempt in (
        ("same inputs", lambda: model(inputs_embeds=rows.roll(rank, -1))),
        ("same inputs", lambda: model.model(ids - rank)),
        ("arguments of generate", lambda: model.generate(ids, GenerationConfig(max_new_tokens=2 + rank))),
        ("arguments of generate", lambda: model.generate(ids, max_new_tokens=1, suppress_tokens=[rank])),
        ("same tokens", lambda: model.generate(ids, max_new_tokens=1, logits_processor=processors)),
    ):
        with pytest.raises(ValueError, match=message):
            attempt()
    model(inputs_embeds=rows * (1 + 1e-7 * rank))


@on(2)
def test_hooks_and_modules_that_a_plan_leaves_out():
    mesh, hooked = ash.init(), tiny_model()
    hooked.model.layers[0].mlp.down_proj.register_forward_hook(lambda *args: args[2] * 0)
    ids, mlp = torch.tensor([[5, 6]]), hooked.model.layers[0].mlp
    torch.testing.assert_close(ash.parallelize(copy.deepcopy(hooked), mesh)(ids).logits, hooked(ids).logits)
    with pytest.raises(ValueError, match="down_proj has hooks"):
        ash.parallelize(mlp, mesh, plan={"gate_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"})
    with pytest.warns(UserWarning, match="left in floats.*down_proj"):
        ash.quantize(hooked)
    model = nn.Sequential(nn.Linear(2, 64), nn.PReLU(), nn.Linear(64, 2))
    with pytest.raises(RuntimeError, match="1 runs between"):
        ash.parallelize(model, mesh, plan={"0": "colwise", "2": "rowwise"})(torch.ones(2))


def test_a_quantized_model_writes_no_folder_that_would_load_as_noise(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    for model in (ash.from_pretrained(tmp_path, bits=4), ash.quantize(tiny_model())):
        with pytest.raises(NotImplementedError, match="anyshard quantize"):
            model.save_pretrained(tmp_path)


@on(2)
def test_hooks_and_adapters_that_come_after_the_split():
    model, ids = ash.parallelize(tiny_model(), ash.init()), torch.tensor([[5, 6]])
    mlp, expected = model.model.layers[1].mlp, model(ids).logits
    with mlp.up_proj.register_forward_hook(lambda *_: None), pytest.raises(RuntimeError, match="up_proj is split"):
        model(ids)
    with mlp.register_forward_hook(lambda *_: None):
        assert copy.deepcopy(model)(ids).logits.equal(expected)
    with mock.patch.object(mlp.gate_proj, "forward"), pytest.raises(RuntimeError, match="gate_proj is split"):
        mlp(torch.ones(72))
    mlp.down_proj = nn.Sequential(mlp.down_proj)
    with pytest.raises(RuntimeError, match="1.mlp.down_proj is split"):
        model.model(ids)


def test_a_model_that_asks_whether_a_weight_is_a_tensor():
    torch.manual_seed(0)
    dense = T5Model(T5Config(vocab_size=50, d_model=32, d_ff=64, d_kv=8, num_layers=1, num_heads=2)).eval()
    model, ids = ash.quantize(copy.deepcopy(dense), bits=8), torch.tensor([[5, 6]])
    assert (model(ids, decoder_input_ids=ids)[0] - dense(ids, decoder_input_ids=ids)[0]).abs().max() < 0.1
    with pytest.raises(AttributeError, match="dequantize"):
        model.encoder.block[0].layer[1].DenseReluDense.wo.weight.sum()


def test_no_model_around_or_inside_a_quantized_one_writes_such_a_folder(tmp_path):
    holder, outer = ash.quantize(nn.ModuleDict({"inner": tiny_model()})), tiny_model()
    ash.quantize(outer.model.layers[0])
    for model in (holder.inner, holder.inner.model, outer):
        with pytest.raises(NotImplementedError, match="anyshard quantize"):
            model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors")) and "model.layers.0.mlp.up_proj.codes" in outer.state_dict()


def test_a_wrapper_with_transformers_mixin_is_quantized():
    class Wrapper(PushToHubMixin, nn.ModuleDict):  # as peft's is
        pass

    count = (inner := tiny_model()).num_parameters()
    assert ash.quantize(Wrapper({"inner": inner})).inner.num_parameters() == count


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.up, self.down, self.function = nn.Linear(4, 70), nn.Linear(70, 4), function

    def forward(self, x):
        return self.down(self.function(self.up(x)))


@on(2)
def test_a_plan_around_code_that_mixes_features_is_refused():
    mesh, x, plan = ash.init(), torch.linspace(-1, 1, 24).view(2, 3, 4), {"up": "colwise", "down": "rowwise"}
    model = nn.Sequential(nn.Linear(4, 70), nn.Softmax(-1), nn.Linear(70, 4))
    with pytest.raises(ValueError, match="softmax combines features"):
        ash.parallelize(model, mesh, plan={"0": "colwise", "2": "rowwise"})
    for function in (
        lambda y: y.relu().softmax(2),
        lambda y: y / y.square().mean(-1, keepdim=True).sqrt(),
        lambda y: y - y.max(),
        lambda y: nn.functional.layer_norm(y, y.shape[-1:]),
        lambda y: y.cumsum(-1),
        lambda y: y.mT.softmax(1).mT,
    ):
        model = ash.parallelize(Between(function), mesh, shares=(1, 0), plan=plan)
        for mode in (torch.enable_grad, torch.inference_mode):
            with mode(), pytest.raises(ValueError, match="combines features"):
                model(x)
    with pytest.raises(ValueError, match="combines features"):
        ash.parallelize(Between(lambda y: nn.functional.max_pool1d(y, 3, 1, 1)), mesh, plan=plan)(x)

    def pool(y):
        return nn.functional.avg_pool1d(y.permute(0, 2, 1), 3, 1, 1).mT

    for function in (lambda y: y.softmax(1), lambda y: (y.sum(), y.tanh())[1], lambda y: y.mT.cumsum(-1).mT, pool):
        torch.manual_seed(0)
        expected = (dense := Between(function))(x)
        torch.testing.assert_close(ash.parallelize(dense, mesh, plan=plan)(x), expected)
