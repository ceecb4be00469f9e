"""Means get their counts, and losses that compare rows see all of them, with no argument."""

import copy
from contextlib import nullcontext
from functools import partial
from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import anyshard as ash
from tests.marks import slow_cases
from tests.parallel.data.helpers import assert_same_gradients, pair
from tests.ranks import on
from tests.tiny import tiny_mixture, tiny_model


def linear():
    return nn.Linear(4, 4).double()


def compare(loss_of, make=linear, sizes=(6, 2), **options):
    """`loss_of` takes the model, some rows and their numbers."""
    (model, dense, rank), x = pair(make, **options), torch.randn(sum(sizes), 4).double()
    numbers = torch.arange(len(x))
    total = model.backward(loss_of(model, x.split(sizes)[rank], numbers.split(sizes)[rank]))
    (expected := loss_of(dense, x, numbers)).backward()
    assert_close(total, expected.detach())
    assert_same_gradients(model, dense)


def signs(y):
    return y.detach().sign()


TORCHS_LOSSES = [
    lambda y, n: functional.smooth_l1_loss(y, signs(y)),
    lambda y, n: functional.huber_loss(y, signs(y)),
    lambda y, n: functional.soft_margin_loss(y, signs(y)),
    lambda y, n: functional.binary_cross_entropy(y.sigmoid(), signs(y).relu()),
    lambda y, n: functional.multi_margin_loss(y, n % 4),
    lambda y, n: functional.multilabel_margin_loss(y, (n[:, None] + torch.arange(4)) % 5 - 1),
    lambda y, n: functional.multilabel_soft_margin_loss(y, signs(y).relu()),
    lambda y, n: functional.poisson_nll_loss(y, signs(y).relu()),
    lambda y, n: functional.gaussian_nll_loss(y, signs(y), y.exp()),
    lambda y, n: functional.hinge_embedding_loss(y, signs(y)),
    lambda y, n: functional.cosine_embedding_loss(y, y.cos(), signs(y)[:, 0]),
    lambda y, n: functional.margin_ranking_loss(y[:, 0], y[:, 1], signs(y)[:, 2]),
    lambda y, n: functional.triplet_margin_loss(y, y.cos(), y.sin()),
    lambda y, n: functional.mse_loss(y, signs(y), weight=n[:, None].expand_as(y).double()),
    lambda y, n: functional.ctc_loss(y.log_softmax(1).expand(3, -1, -1), n[:, None] % 3 + 1, n * 0 + 3, n * 0 + 1),
    lambda y, n: functional.cross_entropy(y, n % 4, torch.tensor([1.0, 0, 5, 0]).double()),
    lambda y, n: functional.cross_entropy(y, n // 6, torch.tensor([1.0, 0, 5, 0]).double()),
    lambda y, n: functional.mse_loss(y, signs(y), reduction="sum") - 0.5 * y.cos().sum(),
    lambda y, n: (y.sin() / len(y)).sum() / 4,
    lambda y, n: y.sin().sum() * (1 / len(y)) / 4,
    lambda y, n: sum(part.sin().sum() for part in y.split(2)) / len(y),
    lambda y, n: y[:, 0].sin().mean(0),
    lambda y, n: (y.sin().sum(0) / len(y)).mean(),
    lambda y, n: y.view(-1, 2, 2).sin().mean(0).sum(-1).mean(),
    lambda y, n: y.T.sin().sum(0).mean(),
    lambda y, n: y.masked_fill(y > 0, torch.nan).nanmean(),
    lambda y, n: functional.l1_loss(y, signs(y), reduction="sum"),
    lambda y, n: functional.cross_entropy(y, y.detach().cos().softmax(1), reduction="sum"),
    lambda y, n: functional.cross_entropy(y, n % 4, reduction="sum", label_smoothing=0.1),
    lambda y, n: functional.cross_entropy(y, n % 4).mean() + functional.mse_loss(y, signs(y)).sum(),
    lambda y, n: torch.zeros(1, dtype=y.dtype).add_(y.sin().mean()).add_(y[n > 2].cos().mean())[0],
    lambda y, n: (y.sin().mean() + y[n > 2].cos().mean()).nan_to_num(),
    lambda y, n: (y.sin().mean(0) * torch.arange(4)).mean(),
    lambda y, n: y[n < 3].sin().sum() / (n < 3).sum().clamp(min=1),
]


@on(2)
def test_each_of_torchs_losses_is_weighted_by_its_own_count():
    for loss in TORCHS_LOSSES:
        # Some rows are left out, so that the counts are not the ranks' rows.
        compare(lambda model, x, n, loss=loss: loss(model(x)[n % 5 > 0], n[n % 5 > 0]))


class Uncertain(nn.Module):
    """It computes its own loss, with a learned weight and a penalty on its parameters."""

    def __init__(self):
        super().__init__()
        self.layer, self.log_variance = linear(), nn.Parameter(torch.tensor(0.3).double())

    def forward(self, x, n):
        loss = (-self.log_variance).exp() * self.layer(x)[n > 3].square().mean()
        loss = loss / self.layer.bias.exp().sum().sqrt()
        loss += self.log_variance + 0.1 * self.layer.weight.square().sum()
        return loss


def with_a_term_that_a_rank_lacks(model, x, n):
    y = model(x)
    loss = 0.5 * y[n < 3].square().mean() if (n < 3).any() else 0
    return loss + y[n % 2 == 0].sin().mean()


def by_sample(model, x, n):
    return torch.stack([row[: 1 + number % 4].square().mean() for row, number in zip(model(x), n)]).mean()


def by_sample_written_out(model, x, n):
    return sum(row[: 1 + number % 4].square().sum() / (1 + number % 4) for row, number in zip(model(x), n)) / len(x)


def by_call(model, x, n):
    return sum(model(row[None])[0, : 1 + number % 4].square().mean() for row, number in zip(x, n)) / len(x)


@on(2)
def test_learned_weights_penalties_missing_terms_and_loops_over_samples():
    for shard in (False, True):
        compare(lambda model, x, n: model(x, n), Uncertain, shard=shard)
    compare(lambda model, x, n: model(x)[n > 3].square().mean() + sum(p.norm() for p in model.parameters()))
    compare(with_a_term_that_a_rank_lacks)
    compare(lambda model, x, n: sum(model(x)[n > 0, i].square().mean() for i in range(4) for _ in range(400)))
    for sizes in ((6, 2), (4, 4), (1, 3)):
        for loss in (by_sample, by_sample_written_out, by_call):
            compare(loss, sizes=sizes)


def test_means_that_cannot_be_weighted_apart_raise_unless_their_counts_are_in_proportion(on_ranks):
    def weighted(least):
        def loss_of(model, x, n):
            y, weights = model(x), next(model.parameters())[0, :2].exp()
            return (torch.stack([y[n > 0].sin().mean(), y[n > least, 0].cos().mean()]) * weights).sum()

        compare(loss_of)

    on_ranks(2, weighted, 0)
    with pytest.raises(ValueError, match="not a sum of its means"):
        on_ranks(2, weighted, 3)


NOT_LINEAR = [
    lambda y: functional.mse_loss(y, signs(y)).sqrt(),
    lambda y: y.sin().mean() + 10 * (y.square().mean() + 1e-8).log10(),
    lambda y: y.sin().mean() * y.cos().mean(),
    lambda y: y.sin().mean() / y.exp().mean(),
    lambda y: torch.stack([y.sin().mean(), y.cos().mean()]).logsumexp(0),
    lambda y: 1 - 2 * (y.sigmoid() * signs(y).relu()).sum() / (y.sigmoid().sum() + signs(y).relu().sum()),
]


@on(2)
def test_a_loss_that_is_not_linear_in_its_means_raises_until_its_rows_are_gathered():
    def gathered(model, x):
        return ash.all_gather(model(x), ash.init()) if isinstance(model, ash.DataParallel) else model(x)

    for loss in NOT_LINEAR:
        with pytest.raises(ValueError, match="not linear in its means"):
            compare(lambda model, x, n, loss=loss: loss(model(x)), sizes=(4, 4))
        compare(lambda model, x, n, loss=loss: loss(gathered(model, x)))
        compare(lambda model, x, n, loss=loss: loss(model(x)), sizes=(0, 8))
    for loss, sizes in product((NOT_LINEAR[0], NOT_LINEAR[-1]), ((6, 2), (1, 1))):
        compare(lambda model, x, n, loss=loss: sum(map(loss, model(x))) / len(x), sizes=sizes)
    for total in (torch.sum, torch.mean):  # of parameters, and so the same on all ranks
        compare(lambda model, x, n, f=total: model(x).mean() / f(next(model.parameters()).exp()), sizes=(4, 4))


@on(2)
def test_one_row_on_a_rank_and_sums_that_are_the_same_on_all():
    def two_passes(model, x, n):
        chosen = torch.arange(4) <= 2 * n[:, None]
        return model(x)[chosen].square().mean() + model(x.cos())[chosen].sin().mean()

    compare(two_passes, sizes=(1, 1))
    compare(lambda model, x, n: model(x).squeeze().sum(-1).mean(), sizes=(1, 3))
    compare(
        lambda model, x, n: (
            model(x).mean() + functional.mse_loss(next(model.parameters()), torch.eye(4).double(), reduction="sum")
        )
    )
    mesh, (model, dense, rank), x = ash.init(), pair(linear), torch.randn(5, 4).double()
    functional.mse_loss(ash.all_gather(model(x.split((1, 4))[rank]), mesh), x, reduction="sum").backward()
    functional.mse_loss(dense(x), x, reduction="sum").backward()
    assert_same_gradients(model, dense)


@on(2)
def test_a_given_weight_may_follow_micro_batches_that_were_counted():
    (model, dense, rank), x = pair(linear), torch.randn(2, 5, 4).double()
    dense(x).square().mean().backward()
    model(x[rank]).square().mean().backward()
    with model.no_sync():
        model.backward(model(x[0].split((1, 4))[rank]).square().mean())
    mine = x[1].split((3, 2))[rank]
    total = model.backward(model(mine).square().mean(), weight=len(mine))
    (expected := dense(x).square().mean()).backward()
    assert_close(total, expected.detach())
    assert_same_gradients(model, dense)


@pytest.mark.parametrize("shard", [False, True])
@on(2)
def test_zero_grad_drops_the_micro_batches_of_a_rank_that_had_none_too(shard):
    (model, dense, rank), x = pair(linear, shard=shard), torch.randn(5, 4).double()
    dense(x).square().mean().backward()
    for set_to_none in (True, False):
        model.zero_grad()
        with model.no_sync():
            model.backward(None if rank else model(x).mean() + model(x[:2]).sin().mean())
        model.zero_grad(set_to_none)
        model.backward(model(x.split((1, 4))[rank]).square().mean())
        assert_same_gradients(model, dense)


@on(2)
def test_tensors_that_no_wrapper_holds_get_the_gradient_of_the_ranks_own_loss():
    (body, dense_body, rank), (head, dense_head, _) = pair(linear), pair(linear)
    x = torch.randn(8, 4).double()
    hidden = body(x.split((6, 2))[rank])
    head(cut := hidden.detach().requires_grad_()).square().mean().backward()
    hidden.backward(cut.grad)
    dense_head(dense_body(x)).square().mean().backward()
    assert_same_gradients(nn.ModuleList([body, head]), nn.ModuleList([dense_body, dense_head]))


def text(rank=None):
    """Two rows, with 4 and 30 labels that count."""
    ids = torch.randint(3, 100, (2, 31), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(31) < torch.tensor([[5], [31]])
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    return batch if rank is None else {name: each[rank, None, : (5, 31)[rank]] for name, each in batch.items()}


@pytest.mark.parametrize("family", ["llama", "mixtral", *slow_cases("qwen3_moe", "granitemoe")])
@pytest.mark.parametrize("shard", [False, True])
@on(2)
def test_a_transformers_model_with_padding_and_a_router_loss(family, shard):
    mesh, dense = ash.init(), tiny_model() if family == "llama" else tiny_mixture(family)
    model = ash.DataParallel(copy.deepcopy(dense), mesh, shard=shard)
    with model.no_sync():
        (model(**text(mesh.get_rank())).loss / 2).backward()
    total = model.backward(None if mesh.get_rank() else model(**text()).loss / 2)
    (expected := dense(**text()).loss).backward()
    assert_close(total * 2, expected.detach())
    assert_same_gradients(model, dense)
    if not shard and mesh.get_rank():
        with torch.no_grad():
            assert_close(model(**text()).loss, expected.detach())


@pytest.mark.parametrize("is_around", [False, *slow_cases(True)])
@on(2)
def test_a_compiled_model_is_weighted_by_its_labels_and_merges_its_router_loss(is_around):
    torch.compiler.reset()
    mesh, dense = ash.init(), tiny_mixture()
    dense.set_experts_implementation("batched_mm")
    compiled, module = partial(torch.compile, backend="aot_eager"), copy.deepcopy(dense)
    model = compiled(ash.DataParallel(module, mesh)) if is_around else ash.DataParallel(compiled(module), mesh)
    model(**text(mesh.get_rank()), use_cache=False).loss.backward()
    dense(**text()).loss.backward()
    assert_same_gradients(model, dense)


@on(2)
def test_a_compiled_step_with_batch_norm():
    def loss_of(model, x, n):
        return functional.cross_entropy(model(x), n % 4)

    def make():
        return nn.Sequential(linear(), nn.BatchNorm1d(4).double())

    with pytest.warns(UserWarning, match="taken for a mean over the rows"):
        compare(torch.compile(loss_of, backend="aot_eager"), make)
    compare(lambda model, x, n: loss_of(torch.compile(model, backend="aot_eager"), x, n), make)


def in_batch_negatives(queries, keys, first=0):
    return functional.cross_entropy(queries @ keys.sin().T, first + torch.arange(len(queries)))


@pytest.mark.parametrize("shard", [False, True])
@on(2, both_transports=True)
def test_in_batch_negatives_by_each_way_to_gather(shard):
    mesh = ash.init()

    def sharded(y):
        return ash.ShardedTensor.from_local(y, mesh, [ash.Shard(0)])

    ways = [
        lambda y: ash.all_gather(y, mesh),
        lambda y: checkpoint(ash.all_gather, y, mesh, use_reentrant=True),
        lambda y: sharded(y).full_tensor(grad_placements=[ash.Partial()]),
        lambda y: sharded(y).full_tensor(),
    ]
    for sizes in ((6, 2), (0, 8)):
        (model, dense, rank), x = pair(linear, shard=shard), torch.randn(8, 4).double()
        mine, first = x.split(sizes)[rank], sum(sizes[:rank])
        in_batch_negatives(dense(x), dense(x)).backward()
        steps = [
            lambda y: functional.cross_entropy(
                sharded(y) @ sharded(y).sin().T, ash.distribute(torch.arange(8), mesh, [ash.Replicate()])
            ).backward()
        ]
        for gather in ways:
            steps += [
                lambda y, gather=gather, first=first: in_batch_negatives(y, gather(y), first).backward(),
                lambda y, gather=gather: in_batch_negatives(*[gather(y)] * 2).backward(),
                lambda y, gather=gather, model=model, rank=rank: model.backward(
                    in_batch_negatives(*[gather(y)] * 2), 5 * rank
                ),
            ]
        for step in steps:
            model.zero_grad()
            step(model(mine))
            assert_same_gradients(model, dense)


@on(3)
def test_rows_count_in_the_other_ranks_losses_though_their_own_rank_has_none():
    mesh, (model, dense, rank) = ash.init(), pair(lambda: nn.Sequential(linear(), nn.BatchNorm1d(4).double()))
    x = torch.randn(5, 4).double()
    for _ in range(2):
        with nullcontext() if _ else model.no_sync():
            whole = None if rank == 2 else ash.all_gather(model(x.split((3, 2))[rank]), mesh)
            loss, whole = None if rank else in_batch_negatives(whole, whole), None
            model.backward(loss)
    in_batch_negatives(*[dense(x)] * 2).backward()
    assert_same_gradients(model, dense)


@on(2)
def test_all_gather_alone_and_its_errors():
    mesh = ash.init()
    rank = mesh.get_rank()
    assert ash.all_gather(torch.arange(1 + 2 * rank), mesh).tolist() == [0, 0, 1, 2]
    assert ash.all_gather(torch.ones(2, 3, dtype=torch.bool) if rank else torch.empty(0), mesh).shape == (2, 3)
    x = torch.ones(1 + rank, 2, requires_grad=True)
    (ash.all_gather(x, mesh) * (1 + rank)).sum().backward()
    assert x.grad.eq(3).all()
    for bad, message in (
        (torch.ones(2, 1 + rank), r"rank 0 has \(1,\) of torch.float32, rank 1 has \(2,\)"),
        (torch.ones([2] * rank), "rank 0 gave one of no dims"),
        ([1] if rank else x, "rank 1 gave a list"),
    ):
        with pytest.raises(ValueError, match=message):
            ash.all_gather(bad, mesh)


@on(2)
def test_a_rank_that_skips_a_backward_pass_is_named_as_the_cause():
    mesh, (model, _, rank) = ash.init(), pair(linear)
    with pytest.raises(RuntimeError, match=r"must call model.backward\(None\)"):
        for x in ash.lockstep([torch.ones(1, 4).double()] * rank, mesh):
            if x is not None:
                model(x).mean().backward()
