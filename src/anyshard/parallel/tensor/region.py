"""The part of a forward pass, from some column layers to a row layer, in which each rank has other values."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from anyshard import _torch
from anyshard.layout import Runs
from anyshard.parallel.tensor.calls import Calls
from anyshard.parallel.tensor.feature_mixing import MixingWatch
from anyshard.parallel.tensor.gradients import require_equal_gradients, require_summed_gradients
from anyshard.parallel.tensor.mappings import copy_to_region, gather_from_region, reduce_from_region
from anyshard.parallel.tensor.randomness import States
from anyshard.parallel.tensor.region_dropout import InnerSplits, RegionDropout


class Region:
    """The state that one sublayer's column and row layers share during a forward pass."""

    def __init__(self, calls: Calls, name: str, inner: InnerSplits, is_trusted: bool = True) -> None:
        """`name` is that of the layer that ends it. Unless it is trusted, its first pass is watched for mixing."""
        self._is_trusted = is_trusted or calls.context.size == 1
        self._watch: MixingWatch | None = None  # while it is on
        self.context, self._calls, self._name, self.inner = calls.context, calls, name, inner
        self._dropout: RegionDropout | None = None  # while it is on
        self.is_open = False
        self._is_in_sublayer = False
        self._last_input: Tensor | None = None
        self._last_copy: Tensor | None = None
        self._shared_random_states: States | None = None

    def enter(self, x: Tensor, gradient_dtype: torch.dtype) -> Tensor:
        """Takes a column layer's input. If that needs a gradient, it comes back in the dtype in which that is summed.

        Layers that read the same tensor share one all-reduce of its gradient.
        """
        if x is not self._last_input:
            self._calls.check_layer_input(self._name, x)
            self._last_input, self._last_copy = x, None
        self.is_open = True
        self._calls.unfinished[self, "region"] = self.close
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x
        if self._last_copy is None or self._last_copy.dtype is not gradient_dtype:
            self._last_copy = copy_to_region(x.to(gradient_dtype), self.context)
        return self._last_copy

    def follow(self, features: Tensor) -> Tensor:
        """Takes and returns a column layer's output."""
        if self._watch is not None:
            self._watch.follow(features)
        return features

    def check_row_input(self, x: Tensor) -> None:
        if self._watch is not None:
            self._watch.require_unmixed(x, self._name)
            self._is_trusted = True

    def continue_after_column(self) -> None:
        """From here to the region's end, each rank draws random numbers of its own."""
        if self.context.size == 1:
            return
        if not self._is_in_sublayer and self._calls.is_outside_a_call:  # so nothing may ever end the region
            self.close()
            warnings.warn(
                f"a column layer before {self._name} was called on its own, and returns only this rank's features",
                stacklevel=1,
            )
        else:
            self.draw_own_numbers()

    def draw_own_numbers(self) -> None:
        if self.context.size > 1:
            self._calls.randomness.own_region = self
            if self._shared_random_states is None and not torch.compiler.is_dynamo_compiling():
                self._shared_random_states = self._calls.randomness.fork(self._name)

    def draw_shared_numbers(self) -> None:
        """For code within the region that works on a whole tensor, up to the next column layer."""
        if self._calls.randomness.own_region is self:
            self._calls.randomness.own_region = None
        if self._shared_random_states is not None:
            self._calls.randomness.join(self._shared_random_states)
            self._shared_random_states = None

    @contextmanager
    def shared_numbers(self) -> Iterator[None]:
        self.draw_shared_numbers()
        try:
            yield
        finally:
            self.draw_own_numbers()

    def another(self, name: str) -> "Region":
        """A new region of the same model, with the same features."""
        return Region(self._calls, name, self.inner)

    def reduce(self, x: Tensor) -> Tensor:
        """Takes the row layer's output, and returns its sum over the ranks."""
        self.close()
        total = reduce_from_region(x, self.context)
        require_equal_gradients(total, self.context)
        self._check_gradients_of(x, total)
        return total

    def gather(self, x: Tensor, runs: Runs) -> Tensor:
        """Ends the region before its row layer: takes this rank's inner features, and returns all of them."""
        self.close()
        whole = gather_from_region(x, self.context, -1, runs)
        self._check_gradients_of(x, whole)
        return whole

    def _check_gradients_of(self, own: Tensor, joined: Tensor) -> None:
        if not torch.compiler.is_dynamo_compiling() and joined.grad_fn is not None and self.context.size > 1:
            model = self._calls.running_module
            joined.grad_fn.register_prehook(partial(require_summed_gradients, own.grad_fn, self._name, model))

    def close(self) -> None:
        self.draw_shared_numbers()
        self._calls.unfinished.pop((self, "region"), None)
        self._last_input = self._last_copy = None
        self.is_open = False

    def before_sublayer(self, sublayer: nn.Module, *_: object) -> None:
        self._is_in_sublayer = True
        if not self._is_trusted and self._watch is None and not _torch.is_intercepted():
            self._watch = MixingWatch().__enter__()
            self._calls.unfinished[self, "watch"] = self.after_sublayer
        may_draw = self.context.size > 1 and not self._calls.randomness.is_decoding
        if may_draw and self._dropout is None and any(each.training for each in sublayer.modules()):
            self._dropout = RegionDropout(self._calls.randomness)
            self._dropout.__enter__()
            self._calls.unfinished[self, "dropout"] = self.after_sublayer

    def after_sublayer(self, *_: object) -> None:
        """A forward hook, which also ends the region of a pass that raises halfway."""
        self._is_in_sublayer = False
        self.close()
        if self._watch is not None:
            self._watch.__exit__(None, None, None)
            self._watch = None
            self._calls.unfinished.pop((self, "watch"), None)
        if self._dropout is not None:
            self._dropout.__exit__(None, None, None)
            self._dropout = None
            self._calls.unfinished.pop((self, "dropout"), None)
