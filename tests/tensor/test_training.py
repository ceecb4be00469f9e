"""Ordinary modules and optimizers, with sharded parameters and batches."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import anyshard as ash
from anyshard import Replicate, Shard
from tests.ranks import on
from tests.splits import awkward_placements, ragged_sizes


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(12), nn.RMSNorm(12)])
        self.query, self.key, self.value = (nn.Linear(12, 12, bias=False) for _ in range(3))
        self.mix, self.up, self.down = nn.Linear(12, 12), nn.Linear(12, 17), nn.Linear(17, 12)

    def forward(self, x):
        normed = self.norms[0](x)
        heads = [f(normed).unflatten(-1, (3, 4)).transpose(1, 2) for f in (self.query, self.key, self.value)]
        x = x + self.mix(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norms[1](x))))


def shard_module(module, mesh, placements_of):
    for name, tensor in module.state_dict(keep_vars=True).items():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, ash.distribute(tensor, mesh, placements_of(name, tensor)))
    return module


def transformer_pair(mesh):
    torch.manual_seed(0)
    dense = nn.Sequential(nn.Embedding(23, 12), Layer(), Layer(), nn.Linear(12, 23))
    cuts = dict.fromkeys(("query", "key", "value"), Shard(0, (8, 4))) | {"mix": Shard(1, (8, 4)), "down": Shard(1)}
    cuts |= dict.fromkeys(("up", "0", "3"), Shard(0))

    def placements(name, tensor):
        return [Replicate(), cuts[name.split(".")[-2]] if tensor.ndim == 2 else Replicate()]

    return shard_module(copy.deepcopy(dense), mesh, placements), dense


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
@on(4)
def test_a_transformer_trains_as_in_one_process(options):
    mesh, rng = ash.init((2, 2)), random.Random(0)
    models = transformer_pair(mesh)
    optimizers = [torch.optim.AdamW(model.parameters(), lr=3e-3, **options) for model in models]
    for step in range(8):
        ids = torch.randint(23, (rng.randint(1, 5), rng.randint(2, 6)))
        batches = ash.distribute(ids, mesh, [Shard(0, ragged_sizes(rng, len(ids), 2)), Replicate()]), ids
        outcomes = []
        for model, optimizer, batch in zip(models, optimizers, batches):
            with ash.strict():
                loss = functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
                loss.backward()
                power = [2, 1, float("inf"), 3.5][step % 4]
                norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0, power, foreach=options.get("foreach"))
                optimizer.step()
                optimizer.zero_grad()
            outcomes.append(torch.tensor([loss.item(), norm.item()]))
        assert_close(*outcomes, rtol=1e-4, atol=1e-5)
    assert_close([p.full_tensor() for p in models[0].parameters()], list(models[1].parameters()), rtol=1e-4, atol=1e-5)


@on(4)
def test_autocast_and_inference_mode():
    mesh = ash.init((2, 2))
    (model, dense), ids = transformer_pair(mesh), torch.randint(23, (3, 5))
    batch = ash.distribute(ids, mesh, [Shard(0), Replicate()])
    with torch.inference_mode():
        assert_close(model(batch).full_tensor(), dense(ids))
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = model(batch), dense(ids)
    assert found.dtype is torch.bfloat16 and (found.full_tensor() - expected).norm() < 0.02 * expected.norm()
    found.sum().backward()
    assert all(p.grad.dtype is torch.float32 and p.grad.placements == p.placements for p in model.parameters())


@pytest.mark.parametrize(
    "name", ["SGD", "Adam", "Adagrad", "Adadelta", "Adamax", "RMSprop", "NAdam", "RAdam", "Adafactor", "Rprop"]
)
@on(3)
def test_a_convolutional_net_trains_in_random_layouts(name):
    mesh, rng = ash.init(), random.Random(name)
    torch.manual_seed(0)
    convolutions = (
        nn.Conv2d(2, 6, 3, bias=False),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.Conv2d(6, 6, 2, groups=3),
        nn.MaxPool2d(2),
    )
    dense = nn.Sequential(
        *convolutions, nn.GroupNorm(2, 6), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 2)
    ).double()
    model = shard_module(copy.deepcopy(dense), mesh, lambda _, x: awkward_placements(rng, x.shape, (3,), pending=False))
    optimizers = [getattr(torch.optim, name)(each.parameters(), lr=0.01, foreach=True) for each in (model, dense)]
    for dim in (0, 1, 2):
        images = torch.randn(4, 2, 7, 7).double()
        batches = ash.distribute(images, mesh, [Shard(dim, ragged_sizes(rng, images.shape[dim], 3))]), images
        for each, optimizer, batch in zip((model, dense), optimizers, batches):
            each(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close({name: x.full_tensor() for name, x in model.state_dict().items()}, dict(dense.state_dict()))


@pytest.mark.parametrize("option", [{}, {"foreach": True}, {"fused": True}, {"amsgrad": True}])
@on(2)
def test_views_and_autograd_see_a_step_that_ran_on_local_tensors(option):
    plain = torch.nn.Parameter(torch.ones(3, 3))
    for optimizer_class in (torch.optim.AdamW, torch.optim.SGD)[: 1 if "amsgrad" in option else 2]:
        parameter = ash.distribute(plain, ash.init(), [ash.Shard(0)])
        diagonal, square = parameter.detach().diagonal(), parameter.square().sum()
        parameter.grad = torch.ones_like(parameter)
        optimizer_class([parameter], lr=0.5, weight_decay=0, **option).step()
        assert diagonal.tolist() == pytest.approx([0.5] * 3)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            square.backward()
