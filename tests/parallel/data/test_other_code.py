"""DataParallel beside DDP, accelerate, SparseAdam, threads and errors."""

import contextlib

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import anyshard as ash
from tests.parallel.data.helpers import assert_same_gradients, pair
from tests.ranks import on, spare_mesh


@on(2)
def test_gradients_are_never_reduced_twice():
    mesh, (model, _, _) = ash.init(), pair(lambda: nn.Linear(3, 2))
    for wrapped in (model, nn.Sequential(model)):
        with pytest.raises(RuntimeError, match="inside a DistributedDataParallel"):
            DistributedDataParallel(wrapped)(torch.ones(1, 3))
    with pytest.raises(ValueError, match="0 is a DistributedDataParallel"):
        ash.DataParallel(nn.Sequential(DistributedDataParallel(nn.Linear(3, 2))), mesh)
    with pytest.raises(ValueError, match="do not nest"):
        ash.DataParallel(model, spare_mesh())


@on(2)
def test_accelerates_accumulation_gives_one_processs_gradient():
    (model, dense, rank), batches = pair(lambda: nn.Linear(3, 2)), torch.randn(2, 5, 3)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    try:
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch.split((1, 4))[rank]).square().mean())
        dense(batches).square().mean().backward()
        assert_same_gradients(model, dense)
        with pytest.raises(RuntimeError, match="accelerator.prepare"):
            accelerator.prepare(model)(batches)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


@on(2)
def test_each_rank_keeps_what_ddp_is_told_to_ignore():
    mesh = ash.init()
    rank = mesh.get_rank()
    module = nn.Linear(2, 1)
    module.expert = nn.Parameter(torch.full((1 + rank,), float(rank)))
    module.register_buffer("count", torch.tensor(rank))
    module._ddp_params_and_buffers_to_ignore = ["expert", "count"]
    model = ash.DataParallel(module, mesh)
    (model(torch.full((1, 2), float(rank))).sum() + module.expert.sum() * (2 + rank)).backward()
    assert module.expert.tolist() == [rank] * (1 + rank) and module.count == rank
    assert module.expert.grad.tolist() == [2 + rank] * (1 + rank) and module.weight.grad.tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize("set_to_none", [True, False])
@on(3)
def test_sparse_adam(set_to_none):
    model, dense, rank = pair(lambda: nn.Embedding(9, 2, sparse=True).double())
    optimizers = [torch.optim.SparseAdam(each.parameters(), lr=0.1) for each in (model, dense)]
    for _ in range(5):
        for _ in range(2):
            # A row that is looked up, and whose gradient is zero, still moves.
            ids, factors = torch.randint(9, (3,)), torch.tensor([[1.0], [0], [2]])
            mine = slice(*[(0, 1), (0, 0), (1, 3)][rank])
            model.backward((model(ids[mine]) * factors[mine]).square().mean() if rank != 1 else None)
            (dense(ids) * factors).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    assert_close(model.state_dict(), dense.state_dict())


def wide_layers():
    return nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 1024), nn.BatchNorm1d(1024), nn.Linear(1024, 1)).double()


@pytest.mark.parametrize("sync_batch_norm", [False, True])
@on(3, both_transports=True)
def test_an_error_in_one_ranks_backward_is_raised_on_all_and_they_go_on(sync_batch_norm):
    (model, dense, rank), x = pair(wide_layers, sync_batch_norm=sync_batch_norm), torch.randn(4, 4).double()
    for backward in (model.backward, torch.Tensor.backward):
        loss = model(x).square().mean()
        if rank == 1:
            loss.register_hook(lambda _: [][0])
        with pytest.raises(IndexError, match="^list index" if rank == 1 else "^rank 1 failed: list index"):
            backward(loss)
    model.backward(None)
    assert all(parameter.grad is None for parameter in model.parameters())
    model.backward(model(x).square().mean())
    dense(x).square().mean().backward()
    assert_same_gradients(model, dense)


@pytest.mark.parametrize("is_explicit", [False, True])
@on(2)
def test_an_error_under_no_sync_does_not_pair_different_steps(is_explicit):
    mesh = spare_mesh()
    model = ash.DataParallel(nn.Linear(2, 2), mesh)
    backward = model.backward if is_explicit else torch.Tensor.backward
    hidden = torch.ones(1, 2, requires_grad=True) * 1
    hidden.register_hook(lambda _: [][0] if mesh.get_rank() else None)
    with contextlib.suppress(IndexError), model.no_sync():
        backward(model(hidden).sum())
    with pytest.raises(RuntimeError, match="rank 1 failed"):
        backward(model(torch.ones(1, 2)).sum())
