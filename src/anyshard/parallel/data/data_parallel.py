"""Data-parallel training in which the ranks' batches may have any sizes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard import _torch
from anyshard.distributed import single_axis_context
from anyshard.layout import check_shares
from anyshard.parallel.data import interop
from anyshard.parallel.data.backward_pass import run_backward, watch_backward_calls
from anyshard.parallel.data.batch_norm import MergedBatchNorm, unmerge_batch_norms
from anyshard.parallel.data.buckets import local_part
from anyshard.parallel.data.dropout_ops import take_over_dropout
from anyshard.parallel.data.means import watch_reductions
from anyshard.parallel.data.replica import Replica
from anyshard.parallel.data.scaling import is_spread_over
from anyshard.parallel.data.sharding import ShardedParameters, is_data_shard, shard_parameters
from anyshard.tensor import ShardedTensor, map_tensors

_DROPOUT_KEY = "anyshard_dropout"  # in a state dict's metadata, so that its keys are the bare module's


class DataParallel(nn.Module):
    """After each backward pass, every rank has the gradient that one process gets from all ranks' batches.

    Each mean in a rank's loss is weighted by its count. With `reduction="sum"` the ranks' losses are added instead.
    Batch norm and dropout see the whole batch. Outside `no_sync`, all ranks must run the same backward passes.

    With `shard`, a rank holds only its share of the parameters, and so of the gradients and the optimizer's state.
    The module may then be on the meta device, and may compute in a narrower `compute_dtype`.
    """

    def __init__(
        self,
        module: nn.Module,
        mesh: DeviceMesh,
        *,
        reduction: str = "mean",
        sync_batch_norm: bool = True,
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
        self._check_ranks_agree(shard)
        sharded = None
        if shard:
            shard_parameters(module, self._context, shares)
            sharded = ShardedParameters(module, self._context, compute_dtype)
        _torch.patch_for_data_parallel(module, shard)
        for tensor in self._shared_tensors().values():
            if not is_data_shard(tensor):
                self._context.broadcast(local_part(tensor))
        unmerge_batch_norms(module)
        self._batch_norm = (
            MergedBatchNorm(module, self._context) if sync_batch_norm and self._context.size > 1 else None
        )
        if self._batch_norm:
            self._batch_norm.attach()
        # A module may be on a GPU though its mesh is not, or be moved to one later.
        for device_type in {
            "cpu",
            self._context.device.type,
            getattr(torch.accelerator.current_accelerator(), "type", "cpu"),
        }:
            watch_reductions(device_type)
            take_over_dropout(device_type)
        watch_backward_calls()
        self._replica = Replica(module, self._context, reduction == "mean", sharded)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._batch_norm:
            self._batch_norm.attach()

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
                if is_spread_over(tensor, self._context) and not is_data_shard(tensor):
                    raise ValueError(f"{name} is spread over the mesh axis that DataParallel was given")
                entries[name] = _describe(tensor)
        self._context.require_same_entries("the module", entries | {"the order of the tensors": [*entries]})

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._compute_dtype is not None:
            args, kwargs = map_tensors(self._in_compute_dtype, (args, kwargs))
        if torch.is_grad_enabled():
            interop.refuse_ddp_around(self)
        return _torch.between_graphs(Replica.call, recursive=False)(self._replica, args, kwargs)

    def _in_compute_dtype(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._compute_dtype) if tensor.is_floating_point() else tensor

    def backward(self, loss: Tensor | None, weight: float | Tensor | None = None) -> Tensor:
        """`loss.backward()` that returns the loss of all ranks together. A rank with nothing to do passes None.

        `weight` is the number of items that the whole loss is a mean of, in place of the counts that would be found.
        Under `no_sync`, the micro-batches of a step are averaged by their counts, and so is the result.
        """
        weight = None if weight is None else float(weight)
        total = _torch.between_graphs(run_backward)(self._replica, loss, weight, averages_micro_batches=True)
        dtype = torch.float32 if loss is None else torch.promote_types(loss.dtype, torch.float32)
        return torch.tensor(total, dtype=dtype)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside are reduced with the next one outside. Unsharded, they send no gradients."""
        before, self._replica.reduces = self._replica.reduces, False
        try:
            yield
        finally:
            self._replica.reduces = before

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the wrapped module's state dict, with no "module." before its keys."""
        state = self.module.state_dict(*args, **kwargs)
        metadata, dropout = _torch.state_metadata(state), self._replica.dropout.state()
        if metadata is not None and dropout is not None:
            metadata.setdefault(kwargs.get("prefix", "")[:-1], {})[_DROPOUT_KEY] = dropout
        return state

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        assigns = kwargs.get("assign") or (len(args) > 2 and args[2])
        if assigns and self._replica.sharded is not None:
            raise ValueError("assign=True would replace the sharded parameters: leave it out, and they are filled")
        result = self.module.load_state_dict(*args, **kwargs)
        metadata = _torch.state_metadata(args[0] if args else kwargs["state_dict"]) or {}
        self._replica.dropout.load_state(metadata.get("", {}).get(_DROPOUT_KEY))
        return result

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
        for key in [key for key in state_dict if key.startswith(prefix)]:  # when this is part of a larger module
            state_dict[f"{prefix}module.{key.removeprefix(prefix)}"] = state_dict.pop(key)
        self._replica.dropout.load_state(metadata.get(_DROPOUT_KEY))


def replica_of(model: DataParallel) -> Replica:
    """For a trainer that runs the wrapped module itself. This is a function because every attribute is public."""
    return model._replica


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
