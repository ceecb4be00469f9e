"""Begins and ends each call of a split model, so that its ranks act as one process."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from anyshard import _torch
from anyshard.comm import MeshContext, require_alike
from anyshard.parallel.tensor.randomness import SharedRandomness
from anyshard.parallel.tensor.replicas import Replicas
from anyshard.tensor import tensors_in

_SAME_INPUTS = "every rank of a split model needs the same inputs"


class Calls:
    """What the calls of one split model share. Where its modules call each other, the outermost call counts."""

    def __init__(self, model: nn.Module, context: MeshContext) -> None:
        self.model, self.context = model, context
        self.randomness = SharedRandomness(context)
        self.replicas = Replicas(model, context)
        self.region_closers: list[Callable[[], None]] = []  # of the regions that are open
        self._is_running = False

    def start_at(self, module: nn.Module, is_next_token: Callable[[list[Any]], bool]) -> None:
        """Makes each `forward` of this module a call. `is_next_token` takes the values of its arguments."""
        module.forward = _CallingForward(self, module, is_next_token)

    def run(self, forward: Callable[[], Any], arguments: list[Any], is_next_token: bool) -> Any:
        if self._is_running:
            return forward()
        self._begin(
            [value for value in arguments if type(value) is Tensor], is_next_token and not torch.is_grad_enabled()
        )
        self._is_running = True
        try:
            with self.context.reporting_failure():
                output = forward()
                self.randomness.agree_on_draws()
        finally:
            self._is_running = False
            for close in self.region_closers[::-1]:
                close()
            self.randomness.end_call()
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(lambda _: self.context.watch_backward())
        return output

    def check_layer_input(self, x: Tensor) -> None:
        """Compares a split layer's input between the ranks, if no call of the model has made sure of it."""
        is_recomputed = _torch.backward_id() != -1
        if not (self._is_running or is_recomputed):
            require_alike(self.context, [x], f"{_SAME_INPUTS}, and for a call of a part of it the same seed")

    def _begin(self, inputs: list[Tensor], is_decoding: bool) -> None:
        # Reading the replicas would slow decoding, and they were compared with its prompt.
        hashes = [self.randomness.begin_call(is_decoding), 0 if is_decoding else self.replicas.digest()]
        same_generators, same_replicas = require_alike(self.context, inputs, _SAME_INPUTS, hashes)
        if not same_replicas:
            self.replicas.adopt_first()
        if not same_generators:
            self.randomness.adopt_first()


class _CallingForward:
    """Stands in for a module's `forward`. Hooks would miss a direct call of it, and the end of one by Ctrl-C."""

    def __init__(self, calls: Calls, module: nn.Module, is_next_token: Callable[[list[Any]], bool]) -> None:
        self._calls, self._module, self._is_next_token = calls, module, is_next_token
        self._earlier_patch = vars(module).get("forward")
        self.__name__, self.__signature__ = "forward", inspect.signature(module.forward)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = self._earlier_patch or type(self._module).forward.__get__(self._module)
        arguments = [*args, *(kwargs[name] for name in sorted(kwargs))]
        return self._calls.run(lambda: forward(*args, **kwargs), arguments, self._is_next_token(arguments))
