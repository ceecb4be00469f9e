"""Random ops give the numbers of one process, and leave the generator where it would."""

import os
import random
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import anyshard as ash
from anyshard.tensor import drawing
from tests.ranks import on
from tests.splits import awkwardly
from tests.tensor.checks import LargestTensor

DRAWS = {
    "rand_like": torch.rand_like,
    "randn_like": lambda x: torch.randn_like(x, dtype=torch.float64),
    "randint_like": lambda x: torch.randint_like(x, 3, 1 << 20),
    "normal_": lambda x: x.normal_(1, 2),
    "normal_ of a transposed view": lambda x: x.mT.normal_(),
    "normal_ of a slice": lambda x: (x[1:, :, ::2].normal_(), x)[1],
    "normal_ of a few": lambda x: x[0, 0].normal_(),
    "bfloat16": lambda x: x.bfloat16().normal_(),
    "exponential_": lambda x: x.permute(2, 0, 1).exponential_(),
    "dropout": lambda x: F.dropout(x.mT, 0.3),
    "dropout1d": F.dropout1d,
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, training=True),
    "native_dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "bernoulli": lambda x: torch.bernoulli(x.mT),
    "bernoulli_ of a row": lambda x: torch.empty_like(x).bernoulli_(x[:1]),
    "normal": lambda x: torch.normal(x, x[:, :1]),
    "poisson": lambda x: torch.poisson(20 * x.mT),
    "binomial": lambda x: torch.binomial((x * 50).floor(), x),
    "gamma": lambda x: torch.distributions.Gamma(x, 1.0).sample(),
    "dirichlet": torch._sample_dirichlet,
    "multinomial": lambda x: x.flatten(0, 1).multinomial(2),
    "multinomial of columns": lambda x: x[0].T.multinomial(2),
    "multinomial with replacement": lambda x: x.flatten(0, 1).multinomial(9, replacement=True),
    "rrelu": lambda x: F.rrelu(x - 0.5, training=True),
    "gumbel_softmax": F.gumbel_softmax,
    "kaiming_uniform_": nn.init.kaiming_uniform_,
    "trunc_normal_": nn.init.trunc_normal_,
    "orthogonal_": nn.init.orthogonal_,
    "a generator of its own": lambda x: x.uniform_(generator=torch.Generator().manual_seed(5)),
}


@pytest.mark.parametrize("mesh_shape", [(4,), (2, 2)])
@on(4)
def test_any_draw_in_any_layout(mesh_shape):
    mesh, rng = ash.init(mesh_shape), random.Random(0)
    x = torch.rand(5, 6, 7, generator=torch.Generator().manual_seed(0)) * 0.9 + 0.05
    for name, draw in [*DRAWS.items()] * 2:
        torch.manual_seed(1)
        expected, state = draw(x.clone()), torch.get_rng_state()
        sharded = awkwardly(rng, x, mesh)
        torch.manual_seed(1)
        with mock.patch.object(drawing, "_SLAB_SIZE", 48), ash.strict(), ash.implicit_replication():
            found = draw(sharded)
        assert_close(found.full_tensor(), expected, msg=f"{name} of {sharded}")
        assert torch.get_rng_state().equal(state), name


@on(3)
def test_no_rank_holds_the_whole_draw():
    x = ash.distribute(torch.ones(1000, 900), ash.init(), [ash.Shard(1)], src=None)
    with LargestTensor() as largest:
        F.dropout(x).normal_(), torch.poisson(x)
    assert largest.size == x.numel() // 3


@on(3)
def test_ranks_with_other_seeds_draw_the_first_ones_numbers_and_keep_their_own():
    mesh = ash.init()
    x = ash.distribute(torch.ones(40), mesh, [ash.Shard(0)])
    torch.manual_seed(0)
    expected = torch.rand(40), torch.rand(40)
    torch.manual_seed(mesh.get_rank())
    assert_close((torch.rand_like(x).full_tensor(), torch.rand_like(x).full_tensor()), expected)
    assert len(ash.ShardedTensor.from_local(torch.rand(1), mesh, [ash.Shard(0)]).full_tensor().unique()) == 3


@on(2)
def test_the_setting_lets_each_rank_draw_only_its_shard():
    mesh = ash.init()
    x = ash.distribute(torch.ones(40), mesh, [ash.Shard(0)])
    with mock.patch.dict(os.environ, ANYSHARD_EXACT_RANDOM="0"):
        torch.manual_seed(0)
        drawn = torch.rand_like(x).full_tensor()
    assert len(drawn.unique()) == 40 and not drawn.equal(torch.rand(40, generator=torch.Generator().manual_seed(0)))
    with (
        mock.patch.dict(os.environ, ANYSHARD_EXACT_RANDOM=str(mesh.get_rank())),
        pytest.raises(ValueError, match="EXACT_RANDOM"),
    ):
        torch.rand_like(x)
    with pytest.raises(RuntimeError, match="p_in >= 0"):
        torch.bernoulli(x.cumsum(0) / 30)
