"""The oracle is DataParallel on one rank, as torch's own masks cannot be divided."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import anyshard as ash
from anyshard.parallel.data import dropout_ops
from anyshard.parallel.masks import Mask, drawing_from
from tests.parallel.data.helpers import assert_same_gradients, own_mesh
from tests.ranks import on
from tests.tiny import tiny_model


class Calling(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers, self.scale = function, nn.ModuleList(layers), nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.function(x * self.scale, *self.layers)


def dropping(p=0.5):
    return Calling(lambda x: functional.dropout(x, p))


def beside_one_rank(module, mesh=None, **options):
    """The other ranks have seeds of their own."""
    torch.manual_seed(0)
    alone = ash.DataParallel(copy.deepcopy(module), own_mesh())
    return ash.DataParallel(module, mesh or ash.init(), **options), alone


def seeded(model, x, seed):
    torch.manual_seed(seed)
    return model(x)


KINDS = {
    "in place": lambda: Calling(lambda x: functional.dropout(x, 0.3, inplace=True)),
    "channels": lambda: Calling(lambda x, layer: layer(x), nn.Dropout1d(0.3)),
    "alpha": lambda: Calling(
        lambda x, *layers: layers[1](layers[0](x)), nn.AlphaDropout(0.2), nn.FeatureAlphaDropout(0.2)
    ),
    "flattened": lambda: Calling(lambda x: functional.dropout(x.flatten(0, 1), 0.3).view_as(x)),
    "encoder": lambda: Calling(lambda x, layer: layer(x), nn.TransformerEncoderLayer(8, 2, 16, 0.3, batch_first=True)),
    "weights": lambda: Calling(lambda x, layer: layer(x, x, x)[0], nn.MultiheadAttention(8, 2, 0.3, batch_first=True)),
    "recurrent": lambda: Calling(lambda x, layer: layer(x)[0], nn.LSTM(8, 8, 3, dropout=0.3, batch_first=True)),
    "time first": lambda: Calling(lambda x, layer: layer(x), nn.TransformerEncoderLayer(8, 2, 16, 0.3)),
}


@on(2)
def test_every_kind_of_dropout_gives_a_row_the_same_mask_on_any_split():
    rank = ash.init().get_rank()
    for name, make in KINDS.items():
        torch.manual_seed(0)
        x, dim, (model, alone) = torch.randn(5, 6, 8), int(name == "time first"), beside_one_rank(make())
        x, outputs = x.transpose(0, dim), []
        for sizes in ((2, 3), (4, 1)):
            outputs.append(expected := seeded(alone, x, 7))
            own = seeded(model, x.split(sizes, dim)[rank], 7 + rank)
            assert_close(own, expected.split(sizes, dim)[rank], msg=name)
            for each in (own, expected):
                each.square().mean().backward()
        assert_same_gradients(model, alone)
        assert not torch.allclose(*outputs) and not torch.allclose(expected, alone.eval()(x))


def test_masks_are_independent_and_have_their_probability():
    masks = [
        Mask((seed, step), (0, call), 0, 512, False).draw((512, 8, 64), 0.25, torch.ones(()))
        for seed, step, call in ((0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1))
    ]
    z = (torch.stack(masks) - 0.75) / (0.25 * 0.75) ** 0.5

    def is_noise(values):
        """The means along each dim are as large as those of independent values."""
        spreads = [(values.mean(dim) * values.shape[dim] ** 0.5).std() for dim in range(values.ndim)]
        return abs(values.mean()) < 4 / values.numel() ** 0.5 and all(abs(each - 1) < 0.1 for each in spreads)

    assert is_noise(z[0]) and all(is_noise(z[0] * other) for other in z[1:])
    products = z[0]
    for dim in range(3):  # of neighbours, then of the corners of squares and of cubes
        products = products.narrow(dim, 1, products.shape[dim] - 1) * products.narrow(dim, 0, products.shape[dim] - 1)
        assert abs(products.mean()) < 0.02
    rows = z[0].flatten(1)
    assert (rows @ rows.T / 512).triu(1).abs().max() < 0.25


def test_alpha_dropout_keeps_the_mean_and_the_variance(on_ranks):
    def moments():
        model = ash.DataParallel(Calling(lambda x, layer: layer(x), nn.AlphaDropout(0.3)), ash.init())
        return torch.std_mean(model(torch.randn(400, 400)).detach())

    assert_close(on_ranks(2, moments)[0], (torch.tensor(1.0), torch.tensor(0.0)), atol=0.02, rtol=0)


@pytest.mark.parametrize("reentrant", [None, False, True])
@on(2)
def test_a_language_model_whose_ranks_pad_to_their_own_lengths(reentrant):
    rank, ids = ash.init().get_rank(), torch.randint(3, 100, (3, 9), generator=torch.Generator().manual_seed(0))
    labels = ids.masked_fill(torch.arange(9) >= torch.tensor([[4], [9], [6]]), -100)
    model, alone = beside_one_rank(tiny_model("gpt2", attn_pdrop=0.2, resid_pdrop=0.2).train(), shard=bool(reentrant))
    if reentrant is not None:
        model.module.gradient_checkpointing_enable({"use_reentrant": reentrant})
    mine = (slice(0, 1), slice(0, 4)) if rank == 0 else slice(1, 3)
    losses = [model(ids[mine], labels=labels[mine], use_cache=False).loss for _ in range(2)]  # both in flight
    for loss in losses:
        assert_close(model.backward(loss), alone.backward(alone(ids, labels=labels).loss))
    assert_same_gradients(model, alone)


@on(4)
def test_beside_an_axis_that_splits_the_model():
    mesh, ids = (
        ash.init((2, 2), names=("dp", "tp")),
        torch.randint(3, 100, (3, 7), generator=torch.Generator().manual_seed(0)),
    )
    dense = tiny_model("gpt2", attn_pdrop=0.2, resid_pdrop=0.2).train()
    model = ash.DataParallel(ash.parallelize(copy.deepcopy(dense), mesh["tp"]), mesh["dp"])
    model.module.gradient_checkpointing_enable()
    alone = ash.DataParallel(dense, own_mesh())
    for sizes in ((0, 3), (2, 1)):
        mine = ids.split(sizes)[mesh["dp"].get_local_rank()]
        torch.manual_seed(mesh.get_rank())
        loss = model.backward(model(mine, labels=mine, use_cache=False).loss if len(mine) else None)
        torch.manual_seed(0)
        assert_close(loss, alone.backward(alone(ids, labels=ids).loss))
    assert_same_gradients(model, alone)


@on(2)
def test_masks_go_on_from_a_checkpoint_on_other_ranks(tmp_path):
    x, (model, alone) = torch.ones(4, 50), beside_one_rank(dropping())
    for _ in range(2):
        model(x[:2]).mean().backward()
        alone(x).mean().backward()
    ash.save_sharded({"model": model}, tmp_path)
    torch.save(nn.Sequential(model).state_dict(), stream := io.BytesIO())
    assert list(model.state_dict()) == ["scale"]
    expected = alone(x)
    torch.manual_seed(123)
    ash.load_sharded(tmp_path, {"model": (resumed := ash.DataParallel(dropping(), own_mesh()))})
    assert resumed(x).equal(expected)
    resumed = nn.Sequential(ash.DataParallel(dropping(), own_mesh()))
    resumed.load_state_dict(torch.load(io.BytesIO(stream.getvalue())))
    assert resumed(x).equal(expected)


@on(2)
def test_seeds_wrappers_replays_and_other_models():
    mesh, x = ash.init(), torch.ones(2, 50, requires_grad=True)
    first, second = (ash.DataParallel(dropping(), mesh) for _ in range(2))
    assert not seeded(first, x, 1).equal(second(x)) and not seeded(first, x, 2).equal(seeded(first, x, 3))
    assert len(ash.all_gather(seeded(first, x, 4), mesh).unique(dim=0)) == 4
    with torch.random.fork_rng(), torch.no_grad():
        cached = first(x)
    assert first(x).equal(cached)
    # A model that is not wrapped keeps torch's own masks, also where the generator is as it was for a wrapped one.
    torch.manual_seed(4)
    expected = torch.empty(2, 50).bernoulli_(0.5) * 2
    torch.manual_seed(4)
    assert torch.autograd.grad(checkpoint(dropping(), x, use_reentrant=False).sum(), x)[0].equal(expected)
    if mesh.get_rank():
        assert first.eval()(x).shape == x.shape


def test_a_kernel_that_draws_its_own_mask_gets_a_seed_for_the_ranks_rows():
    def drawn(first_row):
        torch.manual_seed(0)
        with drawing_from(lambda _: Mask((0, 0), (0, 0), first_row, 1, False)):
            return dropout_ops._fused_attention(lambda *_: torch.rand(4), *[torch.ones(1)] * 3, None, 0.1)

    assert drawn(0).equal(drawn(0)) and not drawn(0).equal(drawn(1))
