import pytest
import torch
from torch import nn

from tests.parallel.data.helpers import pair
from tests.ranks import on


def train(steps, rate_of_rank, dtype=torch.float32, after_step=lambda *_: None, **options):
    model, _, rank = pair(lambda: nn.Linear(40, 40, dtype=dtype), **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate_of_rank(rank))
    for _ in range(steps):
        model(torch.randn(2, 40, dtype=dtype)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            after_step(model.module, rank)


@pytest.mark.parametrize("shard", [False, True])
@on(2)
def test_learning_rates_that_differ_raise_within_a_few_steps(shard):
    for rate, factor, dtype in ((1e-5, 1.1, torch.float32), (1e-3, 2, torch.bfloat16)):
        with pytest.raises(RuntimeError, match="drift.* apart.*same optimizer steps"):
            train(6, lambda rank, rate=rate, factor=factor: rate * factor**rank, dtype, shard=shard)


@on(2)
def test_the_rounding_of_another_cpu_is_no_drift_and_a_write_on_one_rank_is():
    def round_otherwise(module, rank):
        if rank:
            module.weight.copy_(module.weight.nextafter(torch.randn(40, 40)))

    train(200, lambda rank: 1e-4 * (1 + rank * 1e-7), after_step=round_otherwise)
    with pytest.raises(RuntimeError, match="copies of bias have drifted"):
        train(6, lambda _: 1e-4, after_step=lambda module, rank: module.bias.mul_(1 - 0.1 * rank))
