"""Cases in which a local kernel alone would go wrong, or raise on only some ranks."""

import pytest
import torch
from torch.nn import functional

from tests.ranks import on
from tests.tensor.test_ops import sharded


def apart(values, dtype=None):
    return sharded(torch.tensor(values, dtype=dtype), 0, (2, 0, 1))


@on(3)
def test_large_addends_that_cancel():
    assert apart([256, 1, -256], torch.bfloat16).dot(apart([1, 1, 1], torch.bfloat16)).item() == 1
    assert (apart([6e4, 0, -6e4], torch.float16)[None] @ apart([2, 2, 2], torch.float16)[:, None]).item() == 0
    assert (apart([1e30, 0, -1e30]).sum() * 1e10).item() == 0


@on(3)
def test_an_input_may_overlap_the_destination():
    x = sharded(dense := torch.arange(1.0, 10).view(3, 3), 0, (2, 0, 1))
    x[:, :2] = x[:, 1:]
    x /= x[:, :1]
    assert x.full_tensor().equal(dense[:, [1, 2, 2]] / dense[:, 1:2])


@on(3)
def test_errors_reach_every_rank_with_one_class():
    x, matrices = apart([1.0, 2, 3]), torch.ones(3, 2, 2)
    matrices[2] = float("nan")
    for kind, message, attempt in (
        (RuntimeError, "smaller than num_classes", lambda: functional.one_hot(apart([0, 1, 5]), 3)),
        (RuntimeError, "non-negative", lambda: functional.one_hot(apart([0, 1, -1]))),
        (RuntimeError, "expanded", lambda: x[:, None].expand(3, 2).add_(1)),
        (RuntimeError, "is a view", lambda: torch.add(x, 1, out=x.clone()[:0])),
        (RuntimeError, "no memory of its own", x.share_memory_),
        (RuntimeError, "no memory of its own", lambda: x.apply_(abs)),
        (RuntimeError, "no memory of its own", lambda: torch.from_dlpack(x)),
        (torch.linalg.LinAlgError, "svd", lambda: torch.linalg.svdvals(sharded(matrices, 0, (2, 0, 1)))),
    ):
        with pytest.raises(kind, match=message):
            attempt()
    assert (x + x.new_tensor([3, 2, 1])).tolist() == [4] * 3
