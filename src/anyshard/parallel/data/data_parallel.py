"""Data-parallel training in which the ranks' batches may have any sizes."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard import _torch
from anyshard.comm import single_axis_context
from anyshard.parallel.data.batch_norm import MergedBatchNorm
from anyshard.parallel.data.buckets import local_part
from anyshard.parallel.data.reducer import Reducer
from anyshard.tensor import ShardedTensor, get_spec, tensors_in

_reducers: weakref.WeakKeyDictionary[nn.Module, Callable[[], object]] = weakref.WeakKeyDictionary()
_leader: ContextVar[nn.Module | None] = ContextVar("leader", default=None)  # whose `backward` is running


class DataParallel(nn.Module):
    """After each backward pass, every rank has the gradient that one process gets from all ranks' batches.

    A rank's loss is taken to be a mean over its rows, or with `reduction="sum"` a sum. With `sync_batch_norm`,
    batch norm uses the statistics of all ranks' rows. All ranks must run the same number of backward passes.
    """

    def __init__(
        self, module: nn.Module, mesh: DeviceMesh, *, reduction: str = "mean", sync_batch_norm: bool = False
    ) -> None:
        super().__init__()
        self.module, self._context = module, single_axis_context(mesh, "DataParallel works")
        self._context.require_same("the options of DataParallel", [reduction, sync_batch_norm])
        if reduction not in ("mean", "sum"):
            raise ValueError(f'reduction must be "mean" or "sum", not {reduction!r}')
        self._averages, self._reduces = reduction == "mean", True
        self._rows_may_come_second = any(getattr(each, "batch_first", True) is False for each in module.modules())
        self._reducer: Reducer | None = None
        self._trained: list[object] = []
        # The rows of the last forward pass, which is fresh until a backward pass follows it.
        self._rows, self._is_fresh = math.nan if self._averages else 1.0, False
        self._reached: tuple[int, set[float]] = (-1, set())  # a backward pass, and the rows of the outputs in it
        self._pass: _Pass | None = None
        self._check_ranks_agree()
        for tensor in (*module.parameters(), *module.buffers()):
            self._context.broadcast(local_part(tensor))
        self._batch_norm = MergedBatchNorm(module, self._context) if sync_batch_norm else None
        self._prepare()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_reducer": None, "_trained": [], "_pass": None}

    def _check_ranks_agree(self) -> None:
        entries = {}
        with self._context.shared_errors():
            for name, tensor in (*self.module.named_parameters(), *self.module.named_buffers()):
                if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                    raise ValueError(f"{name} has no values yet: initialize the module first")
                if (
                    isinstance(tensor, ShardedTensor)
                    and self._context.size > 1
                    and self._context.groups[0] in get_spec(tensor).context.groups
                ):
                    raise ValueError(f"{name} is spread over the mesh axis that DataParallel was given")
                layout = f" as {tensor.placements}" if isinstance(tensor, ShardedTensor) else ""
                entries[name] = (
                    f"{tuple(tensor.shape)} {tensor.dtype}{layout}{'' if tensor.requires_grad else ', frozen'}"
                )
        self._context.require_same_entries("the module", entries | {"the order of the tensors": [*entries]})

    def _prepare(self) -> None:
        """Follows parameters that are frozen, thawed, cast or replaced."""
        if self._pass is not None and _torch.backward_id() < 0:  # the last backward pass raised
            self._pass = None
            if self._reducer:
                self._reducer.abandon()
        # One that is frozen for a while keeps its place, and any gradient that is waiting there.
        known = self._reducer.parameters if self._reducer else set()
        parameters = [each for each in self.module.parameters() if each.requires_grad or each in known]
        trained: list[object] = [(id(parameter), parameter.dtype, parameter.device) for parameter in parameters]
        if self._reducer is None or trained != self._trained or not self._reducer.close.alive:
            if close := _reducers.get(self.module):
                close()
            old, self._reducer = self._reducer, Reducer(parameters, self._context, self._averages, self._on_gradient)
            self._trained = trained
            if old:
                self._reducer.take_over(old)
            _reducers[self.module] = self._reducer.close
            if self._batch_norm:
                self._batch_norm.weight_of_pass = partial(_weight_of_pass, weakref.ref(self))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.module(*args, **kwargs)
        self._prepare()
        if self._batch_norm:
            self._batch_norm.outputs.clear()
        sizes = {len(tensor) for tensor in tensors_in((args, kwargs)) if tensor.ndim}
        is_clear = len(sizes) == 1 and not self._rows_may_come_second
        self._rows = float(sizes.pop()) if is_clear else math.nan if self._averages else 1.0
        output = self.module(*args, **kwargs)
        self._is_fresh = True
        is_trained = self._batch_norm or any(parameter.requires_grad for parameter in self.module.parameters())
        for tensor in tensors_in(output) if is_trained else ():
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(partial(self._on_output, self._rows))
        return output

    def backward(self, loss: Tensor | None, weight: float | Tensor | None = None) -> Tensor:
        """`loss.backward()` with a weight, such as a token count. Returns the loss of all ranks together.

        A rank with nothing to do passes None. Under `no_sync` the result covers this rank alone.
        """
        given = 0.0 if loss is None else self._rows if weight is None else float(weight)
        if loss is not None and weight is not None and not 0 <= given < math.inf:
            given = math.nan  # which raises on every rank
        self._prepare()
        roots = self._batch_norm.outputs if self._batch_norm and loss is not None and not given else []
        self._reached = -1, set()
        self._pass = _Pass(given, is_explicit=True, counts_rows=weight is None)
        total = self._begin(float(loss.detach()) if loss is not None and given else 0.0, always_counts=bool(roots))
        if loss is not None and given and loss.requires_grad:
            token = _leader.set(self)
            try:
                loss.backward()
            finally:
                _leader.reset(token)
        elif roots:  # its rows still moved the statistics, and so the other ranks' losses
            torch.autograd.backward([edge for edge, _ in roots], [zeros for _, zeros in roots])
        self._finish()
        return torch.tensor(
            total, dtype=torch.promote_types(torch.float32 if loss is None else loss.dtype, torch.float32)
        )

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside send nothing. They join the next one outside, each with its weight."""
        before, self._reduces = self._reduces, False
        try:
            yield
        finally:
            self._reduces = before

    def _begin(self, loss: float, always_counts: bool = False) -> float:
        assert self._reducer is not None and self._pass is not None
        current, self._pass = self._pass, None  # stays None if the ranks raise
        if self._batch_norm:
            self._batch_norm.serve_others()
        total = self._reducer.begin(current.weight, loss, self._reduces, not self._batch_norm, always_counts)
        self._pass = current
        return total

    def _on_output(self, rows: float, grads: object) -> None:
        if self._pass is None and self._reached[0] != _torch.backward_id():
            self._reached = _torch.backward_id(), set()
        self._reached[1].add(rows)
        # Here, outside any reentrant checkpoint, a callback waits for the whole backward pass.
        if _torch.is_full_backward():
            self._on_gradient()

    def _on_gradient(self) -> None:
        if self._pass is None:
            if _leader.get() not in (None, self):
                raise RuntimeError(
                    "model.backward reached a second DataParallel, which would not know its weight. Wrap both "
                    "modules in one, freeze the other, or call loss.backward()"
                )
            if self._reached[0] != _torch.backward_id():
                self._reached = _torch.backward_id(), set()
            self._pass = _Pass(next(iter(self._reached[1]), self._rows), is_explicit=False, counts_rows=True)
            self._begin(0.0)
            _torch.after_backward(self._finish)

    def _finish(self) -> None:
        assert self._reducer is not None and self._pass is not None
        if not self._pass.is_explicit and _torch.is_inside_a_node():
            raise RuntimeError(
                "with reentrant checkpointing, return tensors from forward, or call model.backward(loss)"
            )
        finished, reached = self._pass, self._reached[1]
        is_confirmed = reached == {finished.weight} if reached else self._is_fresh or not finished.weight
        self._pass, self._is_fresh = None, False
        if self._batch_norm:
            self._batch_norm.outputs.clear()
            self._batch_norm.serve_others()
        self._reducer.finish(is_weight_wrong=self._averages and finished.counts_rows and not is_confirmed)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The bare module's, with no "module." before its keys."""
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for key in [key for key in state_dict if key.startswith(prefix)]:  # when this is part of a larger module
            state_dict[f"{prefix}module.{key.removeprefix(prefix)}"] = state_dict.pop(key)


@dataclasses.dataclass
class _Pass:
    weight: float
    is_explicit: bool
    counts_rows: bool


def _weight_of_pass(owner: "weakref.ref[DataParallel]") -> float:
    model = owner()
    if model is None or model._pass is None or not model._averages:
        return 1.0
    return model._pass.weight or 1.0
