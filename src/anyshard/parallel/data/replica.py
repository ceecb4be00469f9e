"""One rank's copy of a wrapped module, with what lasts from one backward pass to the next."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from anyshard import _torch
from anyshard.distributed import MeshContext
from anyshard.parallel.data import interop
from anyshard.parallel.data.buckets import accumulator_of
from anyshard.parallel.data.drift import DriftWatch
from anyshard.parallel.data.dropout import Dropout
from anyshard.parallel.data.forward_pass import ForwardPass, count_rows, rows_come_second, running_on
from anyshard.parallel.data.gathered_rows import Collectives
from anyshard.parallel.data.micro_batches import MicroBatchMean
from anyshard.parallel.data.reducer import Reducer
from anyshard.parallel.data.requests import Numbered
from anyshard.parallel.data.sharding import ShardedParameters, is_data_shard
from anyshard.tensor import ShardedTensor, get_local

# By a parameter's id, the replica that takes its gradient: that of its latest wrapper.
_owners: weakref.WeakValueDictionary[int, "Replica"] = weakref.WeakValueDictionary()
_ages = itertools.count()


def owner_of(tensor: Tensor) -> "Replica | None":
    return _owners.get(id(tensor))


class Replica(Numbered):
    def __init__(
        self, module: nn.Module, context: MeshContext, averages: bool, sharded: ShardedParameters | None
    ) -> None:
        super().__init__(context)
        self.module, self.averages, self.sharded = module, averages, sharded
        self.reduces = True  # False under `no_sync`
        self._age, self._rows_come_second = next(_ages), rows_come_second(module)
        self.dropout = Dropout(module, context, self._rows_come_second)
        Collectives.of(context).may_be_recomputed = False  # until this module shows otherwise
        self._start_idle()
        self.refresh()

    @staticmethod
    def any_exists() -> bool:
        return bool(_owners)

    def _start_idle(self) -> None:
        self.parameters: list[Tensor] = []  # whose gradients it takes
        self.reducer = Reducer([], self.context)
        self.drift = DriftWatch(self.context, {}, set())
        self.micro_batches: MicroBatchMean | None = None  # those of `model.backward` that await a reduction
        self.on_gradient: Callable[[Tensor, Tensor], None] | None = None  # the running backward pass's
        self.latest_rows = math.nan  # of the last forward pass, until a backward pass
        self._keys: list[object] = []  # if these change, the reducer is made anew
        self._unhook: Callable[[], object] = lambda: None

    def __getstate__(self) -> dict[str, Any]:
        transient = ("parameters", "reducer", "drift", "micro_batches", "on_gradient", "_keys", "_unhook")
        return {name: value for name, value in super().__getstate__().items() if name not in transient}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_idle()

    def refresh(self) -> None:
        """Follows parameters that have been thawed, cast or replaced."""
        # A parameter that is frozen for a while keeps its slot, and any gradient that is waiting there.
        known, ignored = set(self.parameters), interop.ignored_tensors(self.module)
        named = {
            name: each
            for name, each in self.module.named_parameters()
            if (each in known or each.requires_grad or self._is_sharded(each)) and each not in ignored
            if self._may_take(each)
        }
        replicated = {name: each for name, each in named.items() if not self._is_sharded(each)}
        if any(map(is_data_shard, replicated.values())):
            raise RuntimeError("a sharded parameter has been replaced or copied: wrap the module in a new DataParallel")
        keys: list[object] = [(id(each), each.dtype, each.device) for each in named.values()]
        if keys == self._keys and all(owner_of(each) is self for each in self.parameters):
            return

        for parameter in self.parameters:
            if owner_of(parameter) is self:
                del _owners[id(parameter)]
        self.parameters, self._keys = list(named.values()), keys
        _owners.update((id(each), self) for each in self.parameters)
        self.reducer = Reducer(list(replicated.values()), self.context, self.reducer)
        self.drift = DriftWatch(self.context, replicated, set(self.parameters).difference(replicated.values()))
        self._unhook()
        # An accumulator lives, and keeps its hooks, only while something holds it.
        nodes = [accumulator_of(each) for each in replicated.values()]
        hooks = [
            node.register_prehook(partial(_take_gradient, weakref.ref(self), parameter))
            for node, parameter in zip(nodes, replicated.values())
        ]
        self._unhook = weakref.finalize(self, _remove_hooks, hooks, nodes)

    def _is_sharded(self, parameter: Tensor) -> bool:
        return self.sharded is not None and parameter in self.sharded

    def _may_take(self, parameter: Tensor) -> bool:
        owner = owner_of(parameter)
        return owner is None or owner.module is self.module or owner._age < self._age

    @contextmanager
    def forward_pass(self, inputs: object, is_on_all_ranks: bool = False) -> Iterator[ForwardPass]:
        """Surrounds a call of the module. In `eval()` and under `no_grad` it may be one rank's alone."""
        rows = math.nan if self._rows_come_second else count_rows(inputs)
        is_first_run = _torch.backward_id() < 0
        if torch.is_grad_enabled() and is_first_run:
            self.refresh()
            self.latest_rows = rows
            Collectives.of(self.context).begin_forward()
        is_training = any(each.training for each in self.module.modules())
        with ExitStack() as stack:
            is_on_all_ranks = is_on_all_ranks or is_training or torch.is_grad_enabled()
            stack.enter_context(running_on(self.context if is_on_all_ranks else None))
            if is_training and is_first_run:
                stack.enter_context(self.dropout.forward_pass(inputs))
            yield ForwardPass(self, rows)

    def call(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs the module. The steps around that are functions of their own, which torch.compile leaves alone."""
        stack, forward = self._enter(args, kwargs)
        outputs = None
        try:
            outputs = self.module(*args, **kwargs)
        finally:
            self._leave(stack, forward, outputs)
        return outputs

    @_torch.never_compiled
    def _enter(self, args: Any, kwargs: dict[str, Any]) -> tuple[ExitStack, ForwardPass]:
        stack = ExitStack()
        forward = stack.enter_context(self.forward_pass((args, kwargs)))
        forward.labels = kwargs.get("labels")
        return stack, forward

    @_torch.never_compiled
    def _leave(self, stack: ExitStack, forward: ForwardPass, outputs: object) -> None:
        stack.close()
        forward.mark(outputs)

    def begin_pass(self, on_gradient: Callable[[Tensor, Tensor], None], sends_gradients: bool) -> None:
        self.on_gradient = on_gradient
        if self.sharded:
            self.sharded.begin_pass(sends_gradients)

    def end_pass(self, has_reduced: bool) -> None:
        self.on_gradient, self.latest_rows = None, math.nan
        self.dropout.end_pass(has_reduced)
        if self.sharded:
            self.sharded.end_pass()
        if has_reduced:
            self.micro_batches = None
        elif self.micro_batches:
            self.micro_batches.remember_gradients(self.parameters)

    def addends(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Within a backward pass, each parameter that has a gradient, with this rank's part or addend of it."""
        yield from self.reducer.own_addends()
        for parameter in self.parameters if self.sharded else ():
            if self._is_sharded(parameter) and isinstance(parameter.grad, ShardedTensor):
                yield parameter, get_local(parameter.grad)

    def drop_gradients(self) -> None:
        """For when they can no longer be right."""
        self.micro_batches = None
        if self.sharded:
            self.sharded.end_pass()  # or one that is under way would arrive afterwards
        for parameter in self.parameters:
            parameter.grad = None
        self.reducer.reset()


def _remove_hooks(hooks: list[RemovableHandle], nodes: object) -> None:
    for hook in hooks:
        hook.remove()


def _take_gradient(
    reference: "weakref.ref[Replica]", parameter: Tensor, grads: tuple[Tensor | None, ...]
) -> tuple[None] | None:
    """Hands a gradient to the running pass and hides it from autograd's own accumulation, which saves a copy."""
    replica = reference()
    if replica is None or grads[0] is None or owner_of(parameter) is not replica:
        return None
    if replica.on_gradient is None:
        raise RuntimeError(
            "a reentrant checkpoint hides a DataParallel from this backward pass: call model.backward(loss), or pass "
            "use_reentrant=False"
        )
    replica.on_gradient(parameter, grads[0])
    return (None,)
