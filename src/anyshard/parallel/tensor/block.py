"""The stretch of a model, from some column layers to a row layer, where each rank does different work."""

from typing import Any

import torch
from torch import Tensor, nn

from anyshard.comm import MeshContext
from anyshard.comm.randomness import adopt_first_state, default_generator, draw_seed
from anyshard.parallel.tensor.crossings import enter, leave


class Block:
    def __init__(self, context: MeshContext, drops_out: bool = False) -> None:
        self.context, self._drops_out = context, drops_out
        self._entered: tuple[Tensor, Tensor] | None = None
        self._outer_state: Tensor | None = None
        self._is_open = False

    def enter(self, x: Tensor, training: bool) -> Tensor:
        """Column layers that read the same tensor share one all-reduce of its gradient."""
        self._is_open = True
        if training and self._drops_out and self._outer_state is None:
            # Ranks draw different amounts in here, and must still agree on the dropout that follows.
            generator = default_generator(self.context.device)
            seed, self._outer_state = int(draw_seed(generator)), generator.get_state()
            generator.manual_seed(seed + self.context.rank)
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x
        if self._entered is None or self._entered[0] is not x:
            self._entered = x, enter(x, self.context)
        return self._entered[1]

    def close(self, *_: Any) -> None:
        if self._outer_state is not None:
            default_generator(self.context.device).set_state(self._outer_state)
        self._entered = self._outer_state = None
        self._is_open = False

    def require_outside(self, name: str, *_: Any) -> None:
        """A hook for a module that the plan leaves out. Inside, it would get only this rank's gradient."""
        if self._is_open:
            raise RuntimeError(f"{name} runs between a block's column and row layers, so its plan must give it a style")

    def leave(self, x: Tensor) -> Tensor:
        self.close()
        return leave(x, self.context)


def share_dropout(model: nn.Module, context: MeshContext) -> None:
    """Makes the ranks drop the same elements of the values that they all hold."""
    model.register_forward_pre_hook(_SharedDropout(context))


class _SharedDropout:
    def __init__(self, context: MeshContext) -> None:
        self.context = context

    def __call__(self, module: nn.Module, args: object) -> None:
        if module.training:
            adopt_first_state(default_generator(self.context.device), self.context)


def sum_gradients(module: nn.Module, context: MeshContext) -> None:
    """For a module inside a block, such as a norm of each head, whose parameters all ranks hold."""
    hooks = _SummedGradients(context)
    module.register_forward_pre_hook(hooks.substitute)
    module.register_forward_hook(hooks.restore, always_call=True)


class _SummedGradients:
    """Instance attributes hide the parameters for one call. A hook on a parameter would not survive a copy."""

    def __init__(self, context: MeshContext) -> None:
        self.context = context

    def substitute(self, module: nn.Module, args: object) -> None:
        vars(module).update({name: enter(p, self.context) for name, p in module.named_parameters(recurse=False)})

    def restore(self, module: nn.Module, args: object, output: object) -> None:
        for name, _ in module.named_parameters(recurse=False):
            vars(module).pop(name, None)
