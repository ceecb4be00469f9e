"""Begins and ends each call of a split model, so that its ranks act as one process."""

import functools
import inspect
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from anyshard import _torch
from anyshard.distributed import COMPUTED_TOLERANCE, MeshContext, Summary, require_alike
from anyshard.parallel.tensor.randomness import SharedRandomness
from anyshard.parallel.tensor.region_dropout import RegionDropout
from anyshard.parallel.tensor.replicas import Replicas
from anyshard.tensor import check_in_graph, tensors_in

_SAME_INPUTS = "every rank of a split model needs the same inputs"
_SAMPLE_SIZE = 1024
# What a graph calls is never freed, so it must not hold a model.
_by_id: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Calls:
    """What the calls of one split model share. Where its modules call each other, the outermost call counts."""

    def __init__(self, context: MeshContext) -> None:
        self.context = context
        self.randomness = SharedRandomness(context)
        # Ends what the regions have begun, in case an exception or Ctrl-C skips their own end.
        self.unfinished: dict[object, Callable[[], None]] = {}
        self.running_module: nn.Module | None = None  # of the outermost call
        self._samples: list[Tensor] | None = None  # of the split layers' inputs, unless the call decodes

    def start_at(self, module: nn.Module, is_next_token: Callable[[list[Any]], bool]) -> None:
        """Makes each `forward` of this module a call. `is_next_token` takes the values of its arguments."""
        module.forward = _CallingForward(self, Replicas(module, self.context), is_next_token)

    @property
    def is_outside_a_call(self) -> bool:
        """Whether the running code is neither in a call, nor repeats a part of one for the backward pass."""
        return self.running_module is None and (torch.compiler.is_dynamo_compiling() or _torch.backward_id() == -1)

    def run(self, replicas: Replicas, forward: Callable[[], Any], arguments: list[Any], is_next_token: bool) -> Any:
        if self.running_module is not None:
            return forward()
        inputs = [value for value in arguments if type(value) is Tensor]
        if torch.compiler.is_dynamo_compiling():
            return self._run_in_graph(replicas, forward, inputs)
        # The checks that read much would slow decoding, and they were made for its prompt.
        is_decoding = is_next_token and not torch.is_grad_enabled()
        self.running_module, self._samples = replicas.model, None if is_decoding else []
        try:
            with self.context.reporting_failure():
                self.begin(replicas, inputs, is_decoding)
                output = forward()
                with _torch.outside_transforms():
                    self.randomness.agree_on_draws()
                    self._compare_samples()
        finally:
            self.running_module = self._samples = None
            while self.unfinished:
                self.unfinished.popitem()[1]()
            self.randomness.end_call()
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(lambda _: self.context.watch_backward())
        return output

    def _run_in_graph(self, replicas: Replicas, forward: Callable[[], Any], inputs: list[Tensor]) -> Any:
        """A compiled call compares what it begins with. Samples of the values within it would have to be stored."""
        for x in inputs:
            check_in_graph(_require_same_input, x, self.context)
        check_in_graph(_begin_graph, torch.empty(0), _id_for_graph(self), _id_for_graph(replicas))
        self.running_module = replicas.model
        try:
            with RegionDropout(self.randomness, everywhere=True):
                output = forward()
        finally:
            self.running_module = None
        check_in_graph(_end_graph, torch.empty(0), _id_for_graph(self))
        return output

    @_torch.never_compiled
    def check_layer_input(self, layer: str, x: Tensor) -> None:
        """Compares a split layer's name and input between the ranks: at once, or by a sample as the running call ends.

        This stands in for comparing nested arguments, among which a cache differs by design.
        """
        if torch.compiler.is_dynamo_compiling():
            return
        with _torch.outside_transforms():
            self._check_layer_input(layer, _torch.unwrapped(x))

    def _check_layer_input(self, layer: str, x: Tensor) -> None:
        if self._samples is not None:
            flat = x.detach().flatten()
            step = len(flat) // _SAMPLE_SIZE | 1 if x.is_floating_point() else 1
            self._samples.append(flat[len(self._samples) % step :: step].clone())
            self._samples.append(_number_of(layer))
        elif self.context.size > 1 and self.is_outside_a_call:
            require_alike(
                self.context, [x, _number_of(layer)], f"{_SAME_INPUTS}, and for a call of a part of it the same seed"
            )

    @_torch.never_compiled
    def begin(self, replicas: Replicas, inputs: list[Tensor], is_decoding: bool, is_compiled: bool = False) -> None:
        with _torch.outside_transforms():
            hashes = [self.randomness.begin_call(is_decoding), 0 if is_decoding else replicas.digest()]
            summary = Summary(map(_torch.unwrapped, inputs))
            same_generators, same_replicas = summary.require_alike(self.context, _SAME_INPUTS, hashes)
            if not same_replicas:
                replicas.adopt_first(is_too_late=is_compiled)
            if not same_generators:
                self.randomness.adopt_first()

    @_torch.never_compiled
    def _compare_samples(self) -> None:
        if self._samples is None:
            return
        summary = Summary(x for x in self._samples if not x.is_floating_point())
        if floats := [x.to(self.context.device, torch.float32) for x in self._samples if x.is_floating_point()]:
            summary.add(torch.cat(floats))
        requirement = f"{_SAME_INPUTS}, hooks and settings, so that the same layers get the same values"
        summary.require_alike(self.context, requirement, tolerance=COMPUTED_TOLERANCE)


@_torch.run_while_compiling
def _id_for_graph(value: object) -> int:
    _by_id[id(value)] = value
    return id(value)


def _begin_graph(_: Tensor, calls_id: int, replicas_id: int) -> None:
    _by_id[calls_id].begin(_by_id[replicas_id], [], is_decoding=False, is_compiled=True)


def _end_graph(_: Tensor, calls_id: int) -> None:
    _by_id[calls_id].randomness.end_call()


def _require_same_input(x: Tensor, context: MeshContext) -> None:
    require_alike(context, [x], _SAME_INPUTS)


@functools.cache
def _number_of(layer: str) -> Tensor:
    return torch.tensor([zlib.crc32(layer.encode())], device="cpu")


class _CallingForward:
    """Stands in for a module's `forward`. Hooks would miss a direct call of it, and the end of one by Ctrl-C."""

    def __init__(self, calls: Calls, replicas: Replicas, is_next_token: Callable[[list[Any]], bool]) -> None:
        self._calls, self._replicas, self._is_next_token = calls, replicas, is_next_token
        self._earlier_patch = vars(replicas.model).get("forward")
        self.__name__, self.__signature__ = "forward", inspect.signature(replicas.model.forward)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._replicas.model
        forward = self._earlier_patch or functools.partial(type(module).forward, module)
        arguments = [*args, *(kwargs[name] for name in sorted(kwargs))]
        is_next_token = not torch.compiler.is_dynamo_compiling() and self._is_next_token(arguments)
        return self._calls.run(self._replicas, lambda: forward(*args, **kwargs), arguments, is_next_token)
