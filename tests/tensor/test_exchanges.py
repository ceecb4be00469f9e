"""Ops along a sharded dim that exchange a little, where a gather would send everything."""

import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import anyshard as ash
from anyshard import Replicate, Shard
from anyshard.layout import ResolvedShard, as_placements
from anyshard.tensor import get_spec
from tests.ranks import on
from tests.splits import awkward_runs, awkwardly, ragged_sizes
from tests.tensor.checks import LargestTensor, assert_same_as_one_process


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def random_window_op(rng):
    """A function of an image and a weight."""
    kernel, stride, dilation = rng.randint(1, 4), rng.randint(1, 3), rng.randint(1, 2)
    pooling = {
        "kernel_size": kernel,
        "stride": stride,
        "padding": rng.randint(0, kernel // 2),
        "ceil_mode": rng.random() < 0.5,
    }
    sliding = {"stride": stride, "padding": rng.randint(0, 4), "dilation": dilation}
    extra, counts_padding = rng.randrange(stride), rng.random() < 0.5
    resampling = {"scale_factor": rng.choice([1, 2, 4]), "mode": rng.choice(["nearest", "bilinear", "bicubic"])}
    padding = rng.choice(["reflect", "replicate", "circular"])
    return rng.choice([
        lambda x, w: F.conv2d(x, w[..., :kernel, :kernel], w[:, 0, 0, 0], **sliding),
        lambda x, w: F.conv_transpose2d(x, w[..., :kernel, :kernel], output_padding=extra, **sliding),
        lambda x, w: F.max_pool2d(x, dilation=dilation, return_indices=True, **pooling),
        lambda x, w: F.avg_pool2d(x, count_include_pad=counts_padding, **pooling),
        lambda x, w: F.interpolate(x, **resampling),
        lambda x, w: F.pad(x, [kernel, stride, extra, 2], padding),
    ])  # fmt: skip


@on(4)
def test_windows_of_any_geometry_on_any_split():
    rng = random.Random(0)
    for case in range(150):
        torch.manual_seed(case)
        mesh = ash.init((2, 2) if case % 2 else (4,))
        x, w = leaf(1, 2, rng.randint(9, 14), rng.randint(9, 14)), leaf(2, 2, 4, 4)
        if case % 3:
            dims = [rng.choice([2, 3]) for _ in mesh.shape]
            image = ash.distribute(
                x, mesh, [Shard(d, ragged_sizes(rng, x.shape[d], n)) for d, n in zip(dims, mesh.shape)]
            )
        else:
            image = awkwardly(rng, x, mesh)
        assert_same_as_one_process(
            random_window_op(rng), [x, w], [image, ash.distribute(w, mesh, [Replicate()] * mesh.ndim)]
        )


@on(3)
def test_a_convolution_sends_only_its_halo():
    mesh, x, w = ash.init(), torch.ones(1, 4, 90, 10), torch.ones(4, 4, 3, 3)
    x, w = ash.distribute(x, mesh, [Shard(2, (40, 0, 50))]), ash.distribute(w, mesh, [Replicate()])
    with ash.trace() as log:
        y = F.max_pool2d(F.conv2d(x, w, padding=1), 2)
    assert y.placements == (Shard(2, (20, 0, 25)),)
    assert [each.bytes_sent for each in log.collectives] == [0 if mesh.get_rank() == 1 else 4 * 10 * 4]


ORDERINGS = [
    partial(torch.sort, stable=True),
    partial(torch.sort, stable=True, descending=True),
    torch.median,
    torch.nanmedian,
    partial(torch.median, dim=-1),
    partial(torch.nanmedian, dim=-1),
    lambda x: x.detach().nanquantile(0.3, dim=-1),  # torch does not say which of equal values gets the gradient
    lambda x: (x.nan_to_num(0, 0, 0) + torch.ones_like(x).cumsum(-1) / 64).quantile(0.8, dim=-1),
    lambda x: x.detach().nan_to_num().unique(return_inverse=True, return_counts=True),
    lambda x: x.detach().unique_consecutive(return_inverse=True, return_counts=True),
    lambda x: x.detach().topk(3).values,
    lambda x: x.detach().topk(30, largest=False).values,
    lambda x: x.detach().nan_to_num(0, 0, 0).histc(7),
    lambda x: x.detach().nan_to_num(0, 0, 0).histogram(5, density=True),
    lambda x: x.detach().nan_to_num(0, 0, 0).abs().long().flatten().bincount(minlength=2),
]


@pytest.mark.parametrize("mesh_shape", [(4,), (2, 2)])
@on(4)
def test_orderings_with_ties_and_extreme_values(mesh_shape):
    mesh, rng = ash.init(mesh_shape), random.Random(0)
    for shape in [(41,), (2, 41), (1, 41)]:
        torch.manual_seed(0)
        x = torch.randn(shape, dtype=torch.float64).mul(3).round()
        if len(shape) > 1:
            x[0, [3, 9, 20, 31]] = torch.tensor([torch.nan, -torch.inf, torch.nan, torch.inf], dtype=x.dtype)
        for function in ORDERINGS:
            assert_same_as_one_process(function, [x.requires_grad_()], [awkwardly(rng, x, mesh)])


@on(4)
def test_no_rank_holds_the_whole_line():
    torch.manual_seed(0)
    plain = torch.randperm(8000).float()
    x = ash.distribute(plain, ash.init(), [Shard(0, (2500, 0, 3000, 2500))])
    for function in (torch.sort, torch.median, lambda x: x.quantile(0.25), lambda x: x.unique(return_inverse=True)):
        with LargestTensor() as largest:
            function(x)
        assert largest.size <= 3001
    for function in (partial(torch.topk, k=5), partial(torch.histc, bins=5), lambda x: (x.long() % 5).bincount()):
        assert assert_same_as_one_process(function, [plain], [x]).bytes_sent < 100
    with pytest.raises(RuntimeError, match="non-negative"):
        (x.long() - 1).bincount()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on(3)
def test_attention_over_a_sharded_sequence(dtype):
    mesh, rng = ash.init(), random.Random(0)
    torch.manual_seed(0)
    is_seen = torch.ones(2, 1, 11, 11, dtype=torch.bool).tril()
    is_seen[1, ..., :4] = False  # left padding, whose rows see no key
    masks = [None, is_seen, torch.where(is_seen, 0, torch.finfo(dtype).min).to(dtype), torch.randn(1, 11).to(dtype)]
    for mask, is_causal in [(None, True), (None, True), *((mask, False) for mask in masks)]:
        inputs = [torch.randn(2, heads, 11, 8).to(dtype).requires_grad_() for heads in (4, 2, 2)]
        runs = [awkward_runs(rng, 11, 3) for _ in range(2)]
        layouts = [(ResolvedShard(2, each),) for each in (runs[0], runs[rng.random() < 0.5], runs[1])]
        sharded = [ash.distribute(x, mesh, as_placements(layout, (3,))) for x, layout in zip(inputs, layouts)]
        attend = partial(F.scaled_dot_product_attention, attn_mask=mask, is_causal=is_causal, enable_gqa=True)
        tolerance = {"rtol": 0.03, "atol": 0.06} if dtype is torch.bfloat16 else {"rtol": 1e-4, "atol": 1e-4}
        with ash.implicit_replication():
            assert_same_as_one_process(attend, inputs, sharded, **tolerance)


@on(3)
def test_no_rank_holds_all_keys():
    x = ash.distribute(torch.ones(1, 1, 300, 16, requires_grad=True), ash.init(), [Shard(2)])
    with LargestTensor() as largest:
        F.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()
    assert largest.size == 2 * 100 * 16  # one rank's keys and values


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@on(3)
def test_recurrent_layers_keep_a_sharded_batch(kind):
    mesh = ash.init()
    dense, layer = (
        (torch.manual_seed(0), kind(3, 4, 2, batch_first=True, bidirectional=True, dropout=0.3))[1] for _ in range(2)
    )
    x = torch.randn(5, 3, 3, requires_grad=True)
    sharded = ash.distribute(x, mesh, [Shard(0, (2, 0, 3))])
    log = assert_same_as_one_process(dense, [x], [sharded], ash.replicate(layer, mesh))
    assert {each.kind for each in log.collectives} == {"all_reduce"}
    assert_close([p.grad.full_tensor() for p in layer.parameters()], [p.grad for p in dense.parameters()])
    assert layer(sharded)[0].placements == sharded.placements


@on(3)
def test_an_embeddings_gradient_has_only_its_own_rows():
    mesh = ash.init()
    torch.manual_seed(0)
    table, ids = leaf(300, 4), torch.tensor([[7, 299, 7], [150, 0, 120]])
    for placement in (Replicate(), Shard(1)):
        sharded = [ash.distribute(ids, mesh, [placement]), ash.distribute(table, mesh, [Shard(0, (100, 0, 200))])]
        assert_same_as_one_process(partial(F.embedding, padding_idx=-1), [ids, table], sharded)
        with LargestTensor() as largest:
            F.embedding(*sharded).sum().backward()
        assert largest.size <= 201 * 4


@on(2)
def test_interleaved_layouts_stay_periodic(tmp_path):
    mesh, plain = ash.init(), torch.arange(40_000.0).view(-1, 4)
    flat = ash.distribute(plain, mesh, [Shard(1, (3, 1))]).view(-1)
    steps = torch.cat([flat[1:] - flat[:-1], flat.flip(0)])
    expected = torch.cat([plain.view(-1).diff(), plain.view(-1).flip(0)])
    assert sum(len(each.period) for each in get_spec(steps).layout[0].runs.stretches) < 20
    ash.save_sharded(steps, tmp_path)
    assert (tmp_path / "anyshard.manifest").stat().st_size < 2000 and ash.load_sharded(tmp_path).equal(expected)
    for into in (torch.zeros_like(steps), torch.zeros_like(steps.roll(1)), steps.redistribute([Shard(0)]) * 0):
        assert ash.load_sharded(tmp_path, into=into).full_tensor().equal(expected)


@on(3)
def test_a_slice_with_a_step_sends_nothing_and_is_a_view():
    def program(x):
        joined = torch.cat([x, x.flip(0)])
        every_third = joined[1::3]
        every_third.mul_(2)
        joined.add_(1)
        return every_third[::2], joined

    x = torch.arange(20.0).view(10, 2).requires_grad_()
    sharded = ash.distribute(x, ash.init(), [Shard(0, (4, 1, 5))])
    assert_same_as_one_process(program, [x], [sharded])
    with ash.trace() as log:
        program(sharded)
    assert not log.collectives
