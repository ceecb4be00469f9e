"""The property test: any model, loss, split and accumulation gives one process's training run."""

import os
import random
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import anyshard as ash
from anyshard.parallel.data import buckets
from tests.parallel.data.drawn_models import Branching, batch_of, drawn_loss
from tests.parallel.data.helpers import assert_same_gradients, own_mesh, wholes
from tests.ranks import on
from tests.splits import ragged_sizes
from tests.tiny import whole


def summed(y, labels, gather):
    return y.square().sum()


def accumulate(model, batches, loss_of, style, rng):
    """One step's backward passes on this rank's rows. Returns the last result of `model.backward`."""
    mesh, reported = ash.init(), None
    for batch in batches:
        sizes, may_be_absent = ragged_sizes(rng, len(batch[0]), mesh.size()), rng.random() < 0.5
        x, labels = (each.split(sizes)[mesh.get_rank()] for each in batch)
        with nullcontext() if batch is batches[-1] else model.no_sync():
            if may_be_absent and not len(x):
                reported = model.backward(None)
                continue
            loss = loss_of(model(x), labels, partial(ash.all_gather, mesh=mesh))
            reported = (loss / len(batches)).backward() if style == "added" else model.backward(loss)
    return reported


def in_one_process(model, batches, loss_of, style):
    outputs = [model(x) for x, _ in batches]
    if style == "averaged":
        loss = loss_of(torch.cat(outputs), torch.cat([labels for _, labels in batches]), lambda rows: rows)
    else:
        loss = sum(loss_of(y, labels, lambda rows: rows) for y, (_, labels) in zip(outputs, batches)) / len(batches)
    loss.backward()
    return loss.detach()


def run_case(seed, shard):
    mesh, rng = ash.init(), random.Random(seed)
    has_norm, drops, gathers, sums = (rng.random() < chance for chance in (0.4, 0.4, 0.4, 0.15))
    loss_of = summed if sums else drawn_loss(rng, gathers)
    options = {"shard": True, "shares": ragged_sizes(rng, 7, mesh.size())} if shard else {}
    torch.manual_seed(seed + 1000 * mesh.get_rank())
    with mock.patch.dict(buckets._BYTES, dict.fromkeys(buckets._BYTES, rng.choice([1, 500, 1 << 22]))):
        model = ash.DataParallel(
            Branching(seed, has_norm, drops), mesh, **options | ({"reduction": "sum"} if sums else {})
        )
    torch.manual_seed(seed)
    dense = Branching(seed, has_norm, drops)
    if drops:  # torch's own masks cannot be divided
        dense = ash.DataParallel(dense, own_mesh(), reduction="sum" if sums else "mean")
    steps = [
        [[batch_of(rng.randint(1, 6)) for _ in range(rng.randint(1, 3))] for _ in range(rng.choice([1, 1, 2]))]
        for _ in range(3)
    ]

    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.01, eps=1e-4) for each in (model, dense)]
    for reductions in steps:
        for batches in reductions:  # they add up, as one process's passes do
            # A loss that compares rows has no counterpart on merged micro-batches.
            style = rng.choice(["added", "averaged"]) if not gathers or len(batches) == 1 else "added"
            for _, labels in batches:
                labels[0, 0] = 2  # or one process would get NaN
            reported = accumulate(model, batches, loss_of, style, rng)
            expected = in_one_process(dense, batches, loss_of, style)
            if style == "averaged":
                assert_close(reported.double(), expected, rtol=1e-6, atol=1e-6)
        assert_same_gradients(model, dense)
        set_to_none = rng.random() < 0.7
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    assert_close(*([whole(parameter) for parameter in each.parameters()] for each in (model, dense)))
    assert_close(*(wholes(optimizer.state_dict()["state"]) for optimizer in optimizers))
    flat = torch.cat([whole(each).detach().flatten() for each in model.parameters()])
    assert ash.all_reduce(flat.clone(), mesh, "max").equal(flat)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("shard", [False, True])
@on(3, slow=(1, 2), both_transports=True)
def test_random_models_losses_splits_and_accumulation_match_one_process(shard):
    is_slow = os.environ["ANYSHARD_SHARED_MEMORY"] == "0"  # each exchange takes several calls of gloo
    for seed in range((4 if shard else 8) if is_slow else 40):
        try:
            run_case(seed, shard)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
