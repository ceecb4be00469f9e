"""Refuses an optimizer that was made before its parameters were replaced by sharded tensors."""

import functools
from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

_replaced = WeakTensorKeyDictionary()  # gives each parameter's name


def refuse_optimizers_of(parameters: Iterable[tuple[str, Tensor]]) -> None:
    """Takes parameters that have been replaced. An optimizer that still has them would silently skip them."""
    _watch_optimizers()
    for name, parameter in parameters:
        _replaced[parameter] = name


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_optimizer)


def _check_optimizer(optimizer: Optimizer, *_: object) -> None:
    for group in optimizer.param_groups if _replaced else ():
        for parameter in group["params"]:
            # One that gets gradients still serves another model.
            if parameter in _replaced and parameter.requires_grad and parameter.grad is None:
                raise RuntimeError(
                    f"the optimizer holds the {_replaced[parameter]} that parallelize, replicate or DataParallel has "
                    "replaced: make the optimizer after splitting or sharding the model"
                )
