"""Gathers a block when a forward pass reads one of its parameters, and lets go of it when its module returns.

Outside a forward pass, `module.weight` is the sharded parameter. Nothing is freed by force: a gathered block is an
ordinary tensor, which lives for as long as any code holds it.
"""

import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from anyshard import _torch
from anyshard.distributed import MeshContext
from anyshard.parallel.data.buckets import accumulator_of
from anyshard.parallel.data.requests import Kind, serve_others
from anyshard.parallel.data.sharding.blocks import Block
from anyshard.parallel.data.sharding.layouts import batch_norm_parameters, grid_of, parts_of
from anyshard.parallel.data.sharding.prefetching import Prefetcher
from anyshard.parallel.data.sharding.saving import Saver
from anyshard.parallel.data.sharding.transfers import Transfers


def is_sharded(module: nn.Module) -> bool:
    """Whether the module's own parameters are gathered for each forward pass."""
    return isinstance(_torch.parameter_table(module), _GatheringTable)


@dataclass
class _Call:
    """A module's running forward pass, which holds the blocks that were gathered for it."""

    module: nn.Module
    blocks: list[int] = field(default_factory=list)


class _Gathered:
    """A block's values, for as long as a forward pass uses them."""

    def __init__(self, flat: Tensor) -> None:
        self.flat = flat
        self.tensors: dict[bool, tuple[Tensor, ...]] = {}  # each parameter's, by whether autograd tracks them
        self._version = None if flat.is_inference() else _torch.version(flat)

    def was_written(self) -> bool:
        return self._version is not None and self._version != _torch.version(self.flat)


class ShardedParameters:
    """Lets a module whose parameters `shard_parameters` has replaced run its own code."""

    def __init__(self, root: nn.Module, context: MeshContext, compute_dtype: torch.dtype | None) -> None:
        self._context, grid = context, grid_of(root.parameters(), context)
        self._blocks: list[Block] = []
        self._owners: list[nn.Module] = []  # of each block
        self._hooks = []
        tables = map(_torch.parameter_table, root.modules())
        for earlier in {table.owner for table in tables if isinstance(table, _GatheringTable)}:
            earlier._detach()
        of_batch_norms = batch_norm_parameters(root)
        for part in parts_of(root):
            self._blocks += [
                Block(each, grid, None if each[0] in of_batch_norms else compute_dtype) for each in part.blocks
            ]
            self._owners += [part.module] * len(part.blocks)
            if next(part.module.parameters(), None) is not None:
                self._hooks.append(part.module.register_forward_pre_hook(self._enter, prepend=True))
                self._hooks.append(part.module.register_forward_hook(self._leave, always_call=True))
        self._places: dict[Tensor, tuple[int, int]] = {
            parameter: (index, position)
            for index, block in enumerate(self._blocks)
            for position, parameter in enumerate(block.parameters)
        }
        self._modules = list(root.modules())
        for module in self._modules:
            _torch.set_parameter_table(module, _GatheringTable(self, module))
        self._transfers = Transfers(context, self._blocks)
        self._start_idle()

    def _start_idle(self) -> None:
        self._prefetcher = Prefetcher(self._transfers, self._owners)
        self._calls: list[_Call] = []
        self._gathered: dict[int, _Gathered] = {}
        self._saving = ExitStack()
        self._sends_gradients: bool | None = None  # None outside DataParallel's backward pass
        self._watched_backward = -1
        self._accumulators: dict[Tensor, Node] = {}

    def __getstate__(self) -> dict[str, Any]:
        transient = ("_prefetcher", "_calls", "_gathered", "_saving", "_sends_gradients", "_accumulators")
        return {name: value for name, value in vars(self).items() if name not in transient}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_idle()

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._places

    def _detach(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for module in self._modules:
            _torch.set_parameter_table(module, dict(_torch.parameter_table(module).items()))

    def begin_pass(self, sends_gradients: bool) -> None:
        self._sends_gradients = sends_gradients

    def end_pass(self) -> None:
        """Drops what was gathered for a backward pass, since the optimizer is about to change it."""
        self._sends_gradients = None
        self._prefetcher.clear()
        self._transfers.settle()

    # The forward pass

    def _enter(self, module: nn.Module, args: object) -> None:
        is_outermost = not self._calls or self._calls[0].module is module
        if is_outermost and _torch.backward_id() < 0:
            self._drop_calls()  # Ctrl-C skips even a hook that is always called
            self._prefetcher.clear()
            if torch.is_grad_enabled():
                self._saving.enter_context(Saver(self._block_in, self._version_of, self._gather_again).hooks())
        self._calls.append(_Call(module))

    def _leave(self, module: nn.Module, args: object, output: object) -> None:
        if not self._calls or self._calls[-1].module is not module:  # an earlier hook has raised
            return
        written = [index for index in self._calls.pop().blocks if self._gathered.pop(index).was_written()]
        if not self._calls and _torch.backward_id() < 0:
            self._drop_calls()
            self._prefetcher.clear()
            if sys.exception() is None:
                serve_others(self._context, Kind.END_OF_FORWARD)
        if written:
            raise RuntimeError(
                f"the forward pass of a {type(self._owners[written[0]]).__name__} has written to a parameter, of which "
                "it had only a gathered copy. Write to sharded parameters between steps"
            )

    def _drop_calls(self) -> None:
        self._calls.clear()
        self._gathered.clear()
        self._saving.close()

    def value_of(self, parameter: Tensor) -> Tensor:
        """What the module's code gets for one of its parameters."""
        is_recomputing = torch.is_grad_enabled() and _torch.backward_id() >= 0
        if not (self._calls or is_recomputing) or parameter not in self._places:
            return parameter
        index, position = self._places[parameter]
        block, gathered = self._blocks[index], self._gathered.get(index) or self._gather(index)
        is_tracked = torch.is_grad_enabled() and parameter.requires_grad
        if is_tracked not in gathered.tensors:
            gathered.tensors[is_tracked] = (
                self._track(index, gathered.flat) if is_tracked else block.views_of(gathered.flat)
            )
        return block.restore_tp_sharding(position, gathered.tensors[is_tracked][position])

    def _gather(self, index: int) -> _Gathered:
        gathered = _Gathered(
            self._gather_again(index) if _torch.backward_id() >= 0 else self._prefetcher.forward(index)
        )
        if self._calls:
            owner = next((call for call in self._calls if call.module is self._owners[index]), self._calls[-1])
            owner.blocks.append(index)
            self._gathered[index] = gathered
        return gathered

    def _track(self, index: int, flat: Tensor) -> tuple[Tensor, ...]:
        block = self._blocks[index]
        for parameter in block.parameters:
            if parameter.requires_grad and parameter not in self._accumulators:
                self._accumulators[parameter] = accumulator_of(parameter)
                self._accumulators[parameter].register_prehook(_refuse_gradient)
        return _Track.apply(self, index, flat, *block.parameters)

    def _block_in(self, tensor: Tensor) -> int | None:
        address = tensor.untyped_storage().data_ptr()
        if not address:  # which all empty tensors have
            return None
        for index, gathered in self._gathered.items():
            if gathered.flat.untyped_storage().data_ptr() == address and gathered.flat.dtype is tensor.dtype:
                return index
        return None

    def _version_of(self, index: int) -> int:
        return self._blocks[index].version()

    # The backward pass

    def _gather_again(self, index: int) -> Tensor:
        running = _torch.backward_id()
        if running >= 0 and running != self._watched_backward and self._sends_gradients is None:
            self._watched_backward = running
            _torch.after_backward(self._end_other_backward)
        return self._prefetcher.backward(index)

    def _end_other_backward(self) -> None:
        """Ends one that fills no `.grad`, such as `autograd.grad` with respect to an input."""
        self._prefetcher.clear()
        serve_others(self._context, Kind.END_OF_FORWARD)

    def _send_gradients(self, index: int, grads: tuple[Tensor | None, ...]) -> None:
        wanted: list[Tensor | None] = []
        for parameter, grad in zip(self._blocks[index].parameters, grads):
            accumulator = self._accumulators.get(parameter)
            if accumulator is not None and _torch.is_asked_for(accumulator):
                raise RuntimeError("autograd.grad cannot give the gradient of a sharded parameter: call backward")
            wanted.append(grad if accumulator is not None and _torch.backward_needs(accumulator) else None)
        if self._sends_gradients is None:
            raise RuntimeError(
                "a sharded module needs its DataParallel for a backward pass. That has been deleted, or a reentrant "
                "checkpoint hides it: then call model.backward(loss)"
            )
        self._prefetcher.release(index)
        if self._sends_gradients:
            self._transfers.send_gradients(index, wanted)


class _GatheringTable(dict[str, Any]):
    """Takes the place of a module's table of parameters."""

    def __init__(self, owner: ShardedParameters, module: nn.Module) -> None:
        super().__init__(_torch.parameter_table(module).items())
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        parameter = super().__getitem__(name)
        return parameter if parameter is None else self.owner.value_of(parameter)


class _Track(torch.autograd.Function):
    """Gives a gathered block's parameters. Its backward runs once all of them have their gradients."""

    @staticmethod
    def forward(
        ctx: Any, owner: ShardedParameters, index: int, flat: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.owner, ctx.index = owner, index
        ctx.set_materialize_grads(False)
        return owner._blocks[index].views_of(flat)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        ctx.owner._send_gradients(ctx.index, grads)
        return (None,) * (3 + len(grads))


def _refuse_gradient(grads: tuple[Tensor | None, ...]) -> None:
    if grads[0] is not None:
        raise RuntimeError(
            "the loss uses a sharded parameter outside the module's forward pass, or through parameters(), where each "
            "rank would find only a part of its gradient. Compute that term in a forward method, as from self.weight"
        )
