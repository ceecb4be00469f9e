"""Gives the native decoder the weights of a loaded model, which are quantized and split already."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from anyshard import _native
from anyshard.decoder import DecoderPart
from anyshard.layout import Ranges, total
from anyshard.models.moe_forward import ExpertsForward, GatheringExpertsForward
from anyshard.parallel.tensor import ColumnForward, Split, is_split
from anyshard.quant import QuantizedEmbedding, QuantizedLinear, QuantizedStack, is_plain_embedding, packed_weight
from anyshard.spec.components import Embedding, Floats, Linear, Unsupported
from anyshard.spec.model_spec import Rope
from anyshard.spec.quant_format import QuantFormat, native_format
from anyshard.tensor import ShardedTensor, get_local, get_spec


def formats_in(model: nn.Module) -> dict[str, QuantFormat]:
    """Of its quantized layers, stacks and embeddings."""
    kernels = {name: _kernel_of(module) for name, module in model.named_modules()}
    return {name: replace(packed_weight(kernel).format, lead=0) for name, kernel in kernels.items() if kernel}


def _kernel_of(module: Any) -> Any:
    """The module that holds this rank's packed weight for it, if any does."""
    kernel = getattr(module, "kernel", None) if is_split(module) else module
    if type(kernel) is QuantizedEmbedding:
        return kernel.table
    return kernel if type(kernel) in (QuantizedLinear, QuantizedStack) else None


class ModuleWeights(DecoderPart):
    """It shares the modules' memory, and raises Unsupported for what is not held as the decoder needs it."""

    def __init__(self, model: nn.Module, rank: int, shares: Sequence[float]) -> None:
        super().__init__(rank, shares)
        self._model = model

    def _floats(self, name: str, split: Split | None = None, dim: int = 0) -> Tensor:
        """This rank's shard, if `split` shards it along `dim`."""
        owner, _, member = name.rpartition(".")
        tensor = getattr(self._model.get_submodule(owner), member)
        if split and isinstance(tensor, ShardedTensor) and get_spec(tensor).layout == (split.placement(dim),):
            tensor = get_local(tensor)
        is_plain = not isinstance(tensor, ShardedTensor) and tensor.is_cpu and tensor.is_contiguous()
        if not (is_plain and tensor.dtype is torch.float32):
            raise Unsupported(f"{name} is not a plain float32 tensor on the CPU")
        return tensor

    def floats(self, weight: Floats | None) -> Tensor | None:
        return self._floats(weight.name) if weight else None

    def frequencies(self, rope: Rope) -> Tensor:
        return self._floats(rope.name)

    def channels(self, linear: Linear, ranges: Ranges) -> list[_native.Linear]:
        module = self._model.get_submodule(linear.name)
        weight = packed_weight(kernel := _kernel_of(module))
        if (weight.format.n, weight.format.k) != (total(ranges), linear.format.k):
            raise Unsupported(f"{linear.name} was not split for it, as the model was not loaded in float32 on the CPU")
        if is_split(module) and getattr(kernel, "bias", None) is not None:
            raise Unsupported(f"{linear.name} has a second bias, in its kernel")
        forward: Any = (self._model.get_submodule(linear.name.rpartition(".")[0]) if linear.experts else module).forward
        if linear.experts and type(forward) not in (ExpertsForward, GatheringExpertsForward):
            raise Unsupported(f"{linear.name} was not split for it")
        return [self._linear(kernel, linear, self._bias(linear, forward, ranges))]

    def _bias(self, linear: Linear, forward: Any, ranges: Ranges) -> list[Tensor]:
        if linear.bias is None:
            return []
        split = forward.split if isinstance(forward, ColumnForward) else None
        if isinstance(forward, GatheringExpertsForward):
            split = forward.spec.up_split(forward.inner)
        bias = self._floats(linear.bias.name, split, dim=len(linear.bias.shape) - 1)
        own = ranges if bias.shape[-1] == linear.format.n and ranges else [(0, total(ranges))]
        return [row[start:stop] for row in (bias if linear.experts else [bias]) for start, stop in own]

    def _linear(self, kernel: Any, linear: Linear, bias: list[Tensor]) -> _native.Linear:
        weight = packed_weight(kernel)
        if not all(tensor.is_cpu for tensor in weight.tensors):
            raise Unsupported(f"{linear.name} is not on the CPU")
        weight.check((linear.experts,) if linear.experts else ())
        tensors: dict[str, Any] = weight.named_tensors
        return _native.Linear(format=native_format(weight.format), **tensors, bias=bias, stacked=linear.experts or 1)

    def embedding(self, embedding: Embedding) -> _native.Embedding:
        module: Any = self._model.get_submodule(name := embedding.weight.name.removesuffix(".weight"))
        split = module.forward.split if is_split(module) else None
        table: Any
        if embedding.packed:
            table = self._linear(_kernel_of(module), embedding.packed, [])
        elif (split or is_plain_embedding(module)) and module.max_norm is None:
            table = self._floats(embedding.weight.name, split)
        else:
            raise Unsupported(f"{name} is not a plain embedding")
        rows = list(map(total, split.used)) if split else [embedding.weight.shape[0]]
        return _native.Embedding(table=table, rows=rows, scale=embedding.scale)
