"""Compares a function of sharded tensors with one process's, and watches what a rank holds meanwhile."""

import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import anyshard as ash
from tests.tiny import whole


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if ash.ShardedTensor in types:
            return NotImplemented
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.size = max(self.size, result.untyped_storage().nbytes() // result.element_size())
        return result


def results_and_gradients(function, inputs):
    torch.default_generator.manual_seed(1)
    results = tree_leaves(function(*inputs))
    losses = [(each * each.detach().cos().nan_to_num(1)).sum() for each in results if each.requires_grad]
    if losses:
        sum(losses).backward()
    return results + [x.grad for x in inputs if x.grad is not None]


def assert_same_as_one_process(function, plain, sharded, sharded_function=None, **tolerance):
    """Returns the trace of the sharded forward and backward pass."""
    expected = results_and_gradients(function, [x.detach().clone().requires_grad_(x.requires_grad) for x in plain])
    with ash.strict(), ash.trace() as log:
        found = results_and_gradients(sharded_function or function, sharded)
    assert_close(list(map(whole, found)), expected, equal_nan=True, **tolerance)
    return log
