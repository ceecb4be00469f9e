"""The part of a forward pass, from some column layers to a row layer, in which each rank has other values."""

import torch
from torch import Tensor

from anyshard.comm import MeshContext
from anyshard.comm.randomness import default_generator, draw_seed
from anyshard.parallel.tensor.mappings import copy_to_region, reduce_from_region


class Region:
    """The state that one sublayer's column and row layers share during a forward pass."""

    def __init__(self, context: MeshContext, has_dropout: bool = False) -> None:
        self.context, self._has_dropout = context, has_dropout
        self._is_open = False
        self._last_input: Tensor | None = None
        self._last_copy: Tensor | None = None
        self._outer_random_state: Tensor | None = None

    def enter(self, x: Tensor, training: bool) -> Tensor:
        """Takes a column layer's input. Layers that read the same tensor share one all-reduce of its gradient."""
        self._is_open = True
        if training and self._has_dropout and self._outer_random_state is None:
            # Ranks draw different amounts in here, and must still agree on the dropout that follows.
            generator = default_generator(self.context.device)
            seed = int(draw_seed(generator))
            self._outer_random_state = generator.get_state()
            generator.manual_seed(seed + self.context.rank)
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x
        if self._last_copy is None or x is not self._last_input:
            self._last_input, self._last_copy = x, copy_to_region(x, self.context)
        return self._last_copy

    def reduce(self, x: Tensor) -> Tensor:
        """Takes the row layer's output, and returns its sum over the ranks."""
        self.close()
        return reduce_from_region(x, self.context)

    def close(self, *_: object) -> None:
        """Ends the region. It also serves as a forward hook, for a pass that raises halfway."""
        if self._outer_random_state is not None:
            default_generator(self.context.device).set_state(self._outer_random_state)
        self._last_input = self._last_copy = self._outer_random_state = None
        self._is_open = False

    def require_outside(self, name: str, *_: object) -> None:
        """A hook for a module that the plan leaves out. Inside, it would get only this rank's gradient."""
        if self._is_open:
            raise RuntimeError(
                f"{name} runs between a sublayer's column and row layers, so its plan must give it a style"
            )
