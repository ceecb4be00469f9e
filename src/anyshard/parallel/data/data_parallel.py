"""Data-parallel training in which the ranks' batches may have any sizes."""

import dataclasses
import inspect
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard import _torch
from anyshard.comm import MeshContext, single_axis_context
from anyshard.layout import check_shares
from anyshard.parallel.data import interop
from anyshard.parallel.data.batch_norm import MergedBatchNorm
from anyshard.parallel.data.buckets import local_part
from anyshard.parallel.data.reducer import Reducer
from anyshard.parallel.data.requests import Kind, serve_others
from anyshard.parallel.data.sharding import ShardedGradients, ShardedParameters, is_data_shard, shard_parameters
from anyshard.tensor import ShardedTensor, get_spec, map_tensors, tensors_in

# For each wrapped module, the function that unhooks its reducer. Only a module's latest wrapper may take gradients.
_close_reducer: weakref.WeakKeyDictionary[nn.Module, Callable[[], object]] = weakref.WeakKeyDictionary()
# By the calling thread, the wrapper whose `backward` method is running. On a GPU, its hooks run on another thread.
_running_backward: dict[int, nn.Module] = {}


@dataclasses.dataclass
class _Pass:
    """A backward pass that is under way."""

    weight: float
    is_explicit: bool  # started by `model.backward(loss)`, and not by `loss.backward()`
    weight_is_rows: bool  # the weight was inferred from the inputs, and not given by the caller


class _ReachedOutputs(NamedTuple):
    """The row counts of the forward passes whose outputs one backward pass has reached."""

    backward_id: int
    rows: set[float]


class DataParallel(nn.Module):
    """After each backward pass, every rank has the gradient that one process gets from all ranks' batches.

    A rank's loss is taken to be a mean over its rows, or with `reduction="sum"` a sum. With `sync_batch_norm`,
    batch norm uses the statistics of all ranks' rows. All ranks must run the same number of backward passes.

    With `shard`, a rank holds only its share of the parameters, and so of the gradients and the optimizer's state.
    The module may then be on the meta device, and may compute in a narrower `compute_dtype`.
    """

    def __init__(
        self,
        module: nn.Module,
        mesh: DeviceMesh,
        *,
        reduction: str = "mean",
        sync_batch_norm: bool = False,
        shard: bool = False,
        shares: Sequence[float] | None = None,
        compute_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.module = module
        self._context = single_axis_context(mesh, "DataParallel works")
        with self._context.shared_errors():
            shares = None if shares is None else check_shares(shares, self._context.size)
            _check_options(reduction, shard, shares, compute_dtype)
        options = [reduction, sync_batch_norm, shard, shares, str(compute_dtype)]
        self._context.require_same("the options of DataParallel", options)
        self._compute_dtype = compute_dtype
        self._averages = reduction == "mean"
        self._reduces = True  # False under `no_sync`
        self._rows_may_come_second = any(getattr(each, "batch_first", True) is False for each in module.modules())
        self._reducer: Reducer | None = None
        self._parameter_keys: Sequence[object] = []  # if these change, the reducer is made anew
        self._rows = self._unknown_rows()  # of the last forward pass
        self._has_new_forward = False  # since the last backward pass
        self._reached = _ReachedOutputs(-1, set())
        self._pass: _Pass | None = None
        self._forward_thread = threading.get_ident()
        self._check_ranks_agree(shard)
        self._sharded: ShardedParameters | None = None
        if shard:
            shard_parameters(module, self._context, shares)
            self._sharded = ShardedParameters(module, self._context, compute_dtype)
            for adapt in interop.after_sharding:
                adapt(module)
        for tensor in self._shared_tensors().values():
            if not is_data_shard(tensor):
                self._context.broadcast(local_part(tensor))
        self._batch_norm = MergedBatchNorm(module, self._context) if sync_batch_norm else None
        self._prepare()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_reducer": None, "_parameter_keys": [], "_pass": None}

    def _shared_tensors(self) -> dict[str, Tensor]:
        """Returns the parameters and buffers that are the same on all ranks."""
        ignored = interop.ignored_tensors(self.module)
        named = (*self.module.named_parameters(), *self.module.named_buffers())
        return {name: tensor for name, tensor in named if tensor not in ignored}

    def _check_ranks_agree(self, shard: bool) -> None:
        entries = {}
        with self._context.shared_errors():
            interop.refuse_ddp_inside(self.module)
            interop.refuse_dtensors(self.module)
            for name, each in self.module.named_modules():
                if isinstance(each, DataParallel) and each._context is not self._context:
                    raise ValueError(f"{name or 'the module'} is a DataParallel over other ranks: they do not nest")
            for name, tensor in self._shared_tensors().items():
                if nn.parameter.is_lazy(tensor) or (tensor.is_meta and not shard):
                    raise ValueError(f"{name} has no values yet: initialize the module first")
                if is_data_shard(tensor) and not shard:
                    raise ValueError(f"{name} is sharded for data parallelism: pass shard=True")
                if self._is_on_own_axis(tensor) and not is_data_shard(tensor):
                    raise ValueError(f"{name} is spread over the mesh axis that DataParallel was given")
                entries[name] = _describe(tensor)
        self._context.require_same_entries("the module", entries | {"the order of the tensors": [*entries]})

    def _is_on_own_axis(self, tensor: Tensor) -> bool:
        """Whether a tensor's mesh includes the axis along which this wrapper divides the batch."""
        if not isinstance(tensor, ShardedTensor) or self._context.size == 1:
            return False
        return self._context.groups[0] in get_spec(tensor).context.groups

    def _prepare(self) -> None:
        """Readies the reducer for a pass, after any failed one and after parameters are frozen, cast or replaced."""
        if self._pass is not None and _torch.backward_id() < 0:  # the last backward pass raised
            self._pass = None
            if self._sharded:
                self._sharded.end_pass()
            if self._reducer:
                self._reducer.abandon()
        # A parameter that is frozen for a while keeps its slot, and any gradient that is waiting there.
        known = self._reducer.parameters if self._reducer else set()
        ignored = interop.ignored_tensors(self.module)
        trained = [each for each in self.module.parameters() if each.requires_grad or each in known]
        parameters = [each for each in trained if each not in ignored and not self._is_sharded(each)]
        keys = [(id(parameter), parameter.dtype, parameter.device) for parameter in parameters]
        if self._reducer is not None and keys == self._parameter_keys and self._reducer.close.alive:
            return

        if any(map(is_data_shard, parameters)):
            raise RuntimeError("a sharded parameter has been replaced or copied: wrap the module in a new DataParallel")
        if close := _close_reducer.get(self.module):
            close()
        old = self._reducer
        sharded = self._sharded.report_to(self._on_gradient) if self._sharded else ShardedGradients([])
        self._reducer = Reducer(parameters, self._context, self._averages, self._on_gradient, sharded)
        self._parameter_keys = keys
        if old:
            self._reducer.take_over(old)
        _close_reducer[self.module] = self._reducer.close
        if self._batch_norm:
            self._batch_norm.weight_of_pass = partial(_weight_of_pass, weakref.ref(self))

    def _is_sharded(self, parameter: Tensor) -> bool:
        return self._sharded is not None and parameter in self._sharded

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._compute_dtype is not None:
            args, kwargs = map_tensors(self._in_compute_dtype, (args, kwargs))
        if _torch.backward_id() < 0:
            self._forward_thread = threading.get_ident()
        if not torch.is_grad_enabled():
            return self.module(*args, **kwargs)
        interop.refuse_ddp_around(self)
        self._prepare()
        if self._batch_norm:
            self._batch_norm.outputs.clear()
        self._rows = self._count_rows((args, kwargs))
        output = self.module(*args, **kwargs)
        self._has_new_forward = True
        if self._batch_norm or any(parameter.requires_grad for parameter in self.module.parameters()):
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(partial(self._on_output, self._rows))
        return output

    def _in_compute_dtype(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._compute_dtype) if tensor.is_floating_point() else tensor

    def _count_rows(self, inputs: object) -> float:
        """Returns the size of the batch, if it is clear from the first dims of the input tensors."""
        sizes = {len(tensor) for tensor in tensors_in(inputs) if tensor.ndim}
        if len(sizes) == 1 and not self._rows_may_come_second:
            return float(sizes.pop())
        return self._unknown_rows()

    def _unknown_rows(self) -> float:
        """Returns the weight of a batch of unknown size. A sum needs no size, and a mean will raise on the NaN."""
        return math.nan if self._averages else 1.0

    def backward(self, loss: Tensor | None, weight: float | Tensor | None = None) -> Tensor:
        """`loss.backward()` with a weight, such as a token count. Returns the loss of all ranks together.

        A rank with nothing to do passes None. Under `no_sync` the result covers this rank alone. If any
        other pass raises on one rank, it raises on all, and they drop their gradients.
        """
        own_weight = self._resolve_weight(loss, weight)
        self._prepare()
        # Rows that have no weight still moved the batch statistics, and so the other ranks' losses.
        norm_outputs = self._batch_norm.outputs if self._batch_norm and loss is not None and own_weight == 0 else []
        counted_loss = loss if own_weight != 0 else None
        self._reached = _ReachedOutputs(-1, set())
        self._pass = _Pass(own_weight, is_explicit=True, weight_is_rows=weight is None)
        own_loss = 0.0 if counted_loss is None else float(counted_loss.detach())
        total_loss = self._begin(own_loss, always_counts=bool(norm_outputs))
        _running_backward[threading.get_ident()] = self
        try:
            if counted_loss is not None and counted_loss.requires_grad:
                counted_loss.backward()
            elif norm_outputs:
                torch.autograd.backward([each.edge for each in norm_outputs], [each.zero_grad for each in norm_outputs])
        except Exception as error:
            self._end_pass().fail(error)
        finally:
            _running_backward.pop(threading.get_ident(), None)
        self._finish()
        dtype = torch.float32 if loss is None else torch.promote_types(loss.dtype, torch.float32)
        return torch.tensor(total_loss, dtype=dtype)

    def _resolve_weight(self, loss: Tensor | None, weight: float | Tensor | None) -> float:
        """Returns this rank's weight in a pass. A bad one becomes NaN, so that the reduction raises on every rank."""
        if loss is None:
            return 0.0
        if weight is None:
            return self._rows
        value = float(weight)
        return value if 0 <= value < math.inf else math.nan

    def no_sync(self) -> AbstractContextManager[None]:
        """Backward passes inside join the next one outside, each with its weight. Unsharded, they send nothing."""
        frame = inspect.currentframe()
        # Losses that are divided already must add up, as those of passes that each reduce do.
        return self._reducing(interop.divides_its_losses(frame and frame.f_back))

    @contextmanager
    def _reducing(self, reduces: bool) -> Iterator[None]:
        before = self._reduces
        self._reduces = before and reduces
        try:
            yield
        finally:
            self._reduces = before

    def _begin(self, loss: float, always_counts: bool = False) -> float:
        """Starts the pass that `_pass` describes, and returns the loss of all ranks together."""
        assert self._reducer is not None and self._pass is not None
        current = self._pass
        self._pass = None  # stays None if the ranks raise
        self._reducer.forget_cleared_passes()
        self._serve_others()
        overlaps = not self._batch_norm and not self._sharded
        total_loss = self._reducer.begin(
            current.weight, loss, reduces=self._reduces, overlaps=overlaps, always_counts=always_counts
        )
        self._pass = current
        return total_loss

    def _serve_others(self) -> None:
        """Takes part in the other ranks' requests until they too have come to the start or the end of a pass."""
        if self._batch_norm or self._sharded:
            serve_others(self._context, Kind.ALL_DONE if self._reduces else Kind.EDGE_OF_ACCUMULATING_PASS)

    def _forget_other_backward(self) -> None:
        """Drops the reached outputs if they belong to another backward pass than the running one."""
        if self._reached.backward_id != _torch.backward_id():
            self._reached = _ReachedOutputs(_torch.backward_id(), set())

    def _on_output(self, rows: float, grads: object) -> None:
        """Runs when a backward pass reaches an output of a forward pass that had `rows` rows."""
        if self._pass is None:
            self._forget_other_backward()
        self._reached.rows.add(rows)
        # Here, outside any reentrant checkpoint, a callback waits for the whole backward pass.
        if _torch.is_full_backward():
            self._on_gradient()

    def _on_gradient(self) -> None:
        """Starts a pass if none has begun, as happens when the caller uses `loss.backward()`."""
        if self._pass is None:
            threads = (threading.get_ident(), self._forward_thread)
            if any(_running_backward.get(thread, self) is not self for thread in threads):
                raise RuntimeError(
                    "model.backward reached a second DataParallel, which would not know its weight. Wrap both "
                    "modules in one, freeze the other, or call loss.backward()"
                )
            self._forget_other_backward()
            rows = next(iter(self._reached.rows), self._rows)
            self._pass = _Pass(rows, is_explicit=False, weight_is_rows=True)
            self._begin(0.0)
            _torch.after_backward(self._finish)
            self._context.watch_backward()

    def _finish(self) -> None:
        assert self._pass is not None
        if not self._pass.is_explicit and _torch.is_inside_a_node():
            raise RuntimeError(
                "with reentrant checkpointing, return tensors from forward, or call model.backward(loss)"
            )
        is_weight_wrong = self._averages and self._pass.weight_is_rows and not self._matches_rows(self._pass.weight)
        self._end_pass().finish(is_weight_wrong)

    def _end_pass(self) -> Reducer:
        """Waits for the other ranks' passes, and returns the reducer to finish with."""
        assert self._reducer is not None
        self._pass = None
        self._has_new_forward = False
        if self._batch_norm:
            self._batch_norm.outputs.clear()
        self._serve_others()
        if self._sharded:
            self._sharded.end_pass()
        return self._reducer

    def _matches_rows(self, weight: float) -> bool:
        """Whether `weight`, which was inferred as the pass began, was indeed the number of rows behind the loss."""
        if self._reached.rows:
            return self._reached.rows == {weight}
        # The pass reached no output, so only a forward pass that came just before it can vouch for the rows.
        return self._has_new_forward or weight == 0

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the wrapped module's state dict, with no "module." before its keys."""
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        assigns = kwargs.get("assign") or (len(args) > 2 and args[2])
        if assigns and self._sharded is not None:
            raise ValueError("assign=True would replace the sharded parameters: leave it out, and they are filled")
        return self.module.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for key in [key for key in state_dict if key.startswith(prefix)]:  # when this is part of a larger module
            state_dict[f"{prefix}module.{key.removeprefix(prefix)}"] = state_dict.pop(key)


def batch_context(model: DataParallel) -> MeshContext:
    """That of the ranks among which the batch is divided, for a wrapper that averages."""
    if not model._averages:
        raise ValueError('this needs a DataParallel with reduction="mean"')
    return model._context


def _check_options(reduction: str, shard: bool, shares: object, compute_dtype: torch.dtype | None) -> None:
    if reduction not in ("mean", "sum"):
        raise ValueError(f'reduction must be "mean" or "sum", not {reduction!r}')
    if not shard and shares is not None:
        raise ValueError("shares divide the parameters, and need shard=True. ShardSampler's divide the batch")
    if not shard and compute_dtype is not None:
        raise ValueError("compute_dtype needs shard=True. Without it, use torch.autocast")
    if compute_dtype not in (None, torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"compute_dtype must be torch.bfloat16, float16 or float32, not {compute_dtype!r}")


def _describe(tensor: Tensor) -> str:
    """Returns what the ranks must agree on about a parameter or a buffer."""
    text = f"{tuple(tensor.shape)} {tensor.dtype}"
    if isinstance(tensor, ShardedTensor):
        text += f" as {tensor.placements}"
    if tensor.is_meta:
        text += ", on the meta device"
    if not tensor.requires_grad:
        text += ", frozen"
    return text


def _weight_of_pass(owner: "weakref.ref[DataParallel]") -> float:
    """Returns the weight that the reducer will give this rank's gradients in the running pass."""
    model = owner()
    if model is None or model._pass is None or not model._averages:
        return 1.0
    return model._pass.weight or 1.0
