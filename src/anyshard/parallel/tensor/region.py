"""The part of a forward pass, from some column layers to a row layer, in which each rank has other values."""

from functools import partial

import torch
from torch import Tensor

from anyshard.parallel.tensor.calls import Calls
from anyshard.parallel.tensor.gradients import require_summed_gradients
from anyshard.parallel.tensor.mappings import copy_to_region, reduce_from_region
from anyshard.parallel.tensor.randomness import States


class Region:
    """The state that one sublayer's column and row layers share during a forward pass."""

    def __init__(self, calls: Calls, name: str) -> None:
        """`name` is that of the layer that ends it."""
        self.context, self._calls, self._name = calls.context, calls, name
        self._is_open = False
        self._last_input: Tensor | None = None
        self._last_copy: Tensor | None = None
        self._shared_random_states: States | None = None

    def enter(self, x: Tensor, gradient_dtype: torch.dtype) -> Tensor:
        """Takes a column layer's input. If that needs a gradient, it comes back in the dtype in which that is summed.

        Layers that read the same tensor share one all-reduce of its gradient.
        """
        if not self._is_open:
            self._open(x)
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x
        if self._last_copy is None or x is not self._last_input or self._last_copy.dtype is not gradient_dtype:
            self._last_input, self._last_copy = x, copy_to_region(x.to(gradient_dtype), self.context)
        return self._last_copy

    def _open(self, x: Tensor) -> None:
        if self.context.size > 1:
            self._calls.check_layer_input(x)
        self._is_open = True
        self._calls.region_closers.append(self.close)

    def fork_generators(self) -> None:
        """From here to the region's end, each rank draws random numbers of its own."""
        if self._shared_random_states is None and self.context.size > 1:
            self._shared_random_states = self._calls.randomness.fork()

    def reduce(self, x: Tensor) -> Tensor:
        """Takes the row layer's output, and returns its sum over the ranks."""
        self.close()
        total = reduce_from_region(x, self.context)
        if total.grad_fn is not None and self.context.size > 1:
            total.grad_fn.register_prehook(partial(require_summed_gradients, x.grad_fn, self._name, self._calls.model))
        return total

    def close(self, *_: object) -> None:
        """Ends the region. It also serves as a forward hook, for a pass that raises halfway."""
        if self._shared_random_states is not None:
            self._calls.randomness.join(self._shared_random_states)
        if self._is_open:
            self._calls.region_closers.remove(self.close)
        self._last_input = self._last_copy = self._shared_random_states = None
        self._is_open = False

    def require_outside(self, name: str, *_: object) -> None:
        """A hook for a module that the plan leaves out. Inside, it would see only this rank's features."""
        if self._is_open:
            raise RuntimeError(
                f"{name} runs between a sublayer's column and row layers, so its plan must give it a style"
            )
