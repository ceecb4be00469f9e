"""Gives a model's layers this rank's part of their weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from anyshard.comm import MeshContext
from anyshard.layout import ResolvedShard
from anyshard.models.attention import adapt_attention
from anyshard.models.guarding import LayerGuard
from anyshard.models.planner import Plan
from anyshard.models.weights import Weights
from anyshard.parallel import Block, ColumnLinear, RowLinear, Split, VocabEmbedding, share_dropout, sum_gradients
from anyshard.quant import (
    QuantFormat,
    QuantizedEmbedding,
    QuantizedLinear,
    is_linear,
    is_plain_embedding,
    is_transposed,
    keep_embedding_scale,
    linear_shape,
)
from anyshard.tensor import sharded_like, wrap_local

Progress = Callable[[int, int], None]


class Builder:
    """The model is only changed once every part has been read. Without `ranks`, nothing is split."""

    def __init__(
        self,
        model: nn.Module,
        weights: Weights,
        plan: Plan,
        context: MeshContext | None,
        quant_format: QuantFormat | None,
    ) -> None:
        self._model, self._weights, self._plan, self._context, self._form = model, weights, plan, context, quant_format
        self._device = context.device if context else torch.device("cpu")
        self._parameters: dict[Tensor, Tensor] = {}
        self._kernels: dict[Tensor, QuantizedLinear] = {}
        self._layers: dict[str, nn.Module] = {}
        self._tensors: dict[str, Tensor] = {}
        self._drops_out = has_dropout(model)
        self._blocks = {block.name: Block(context, self._drops_out) for block in plan.blocks if context}

    def read(self, progress: Progress | None = None) -> None:
        # Embeddings come last, to find the output layer's weight if they share it.
        modules = sorted(self._model.named_modules(), key=lambda named: isinstance(named[1], nn.Embedding))
        sizes = [sum(p.numel() for p in module.parameters(recurse=False)) for _, module in modules]
        done, whole = 0, sum(sizes)
        for (name, module), size in zip(modules, sizes):
            if (layer := self._layer(name, module)) is not None:
                self._layers[name] = layer.train(module.training)
            else:
                self._read_own(name, module)
            if progress and size:
                progress(done := done + size, whole)

    def install(self) -> None:
        model, context = self._model, self._context
        for name, tensor in self._tensors.items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, tensor)
        for name, layer in self._layers.items():
            model.set_submodule(name, layer)
        if context is None:
            return
        for block in self._plan.blocks:
            module = model.get_submodule(block.name)
            module.register_forward_hook(self._blocks[block.name].close, always_call=True)
            if context.size > 1:
                module.register_forward_pre_hook(LayerGuard(module, [*block.columns, block.row]))
            for name in block.summed:
                sum_gradients(model.get_submodule(name), context)
            for name, child in module.named_children():
                path = f"{block.name}.{name}".lstrip(".")
                if path not in (*block.columns, block.row, *block.summed) and list(child.parameters(recurse=False)):
                    child.register_forward_pre_hook(partial(self._blocks[block.name].require_outside, path))
            if block.heads:
                adapt_attention(module, block.heads, context)
        if self._drops_out:
            share_dropout(model, context)

    def _read_own(self, name: str, module: nn.Module) -> None:
        for key, parameter in module.named_parameters(name, recurse=False):
            self._tensors[key] = self._whole(key, parameter)
        for key, buffer in module.named_buffers(name, recurse=False):
            stored = self._weights.read(key, buffer.dtype) if key in self._weights.shapes else buffer
            self._tensors[key] = stored.to(self._device)

    def _layer(self, name: str, module: Any) -> nn.Module | None:
        """The module that replaces this one, if any does."""
        if isinstance(module, nn.Embedding):
            return self._embedding(name, module)
        context, transposed = self._context, is_transposed(module)
        plan = next((block for block in self._plan.blocks if name == block.row or name in block.columns), None)
        if context and plan and name == plan.row:
            weight, bias = (self._weight(name, module, plan.row_split, 1), self._whole(f"{name}.bias", module.bias))
            return RowLinear(self._blocks[plan.name], plan.row_split, weight, bias, transposed=transposed)
        if context and (plan or name == self._plan.head):
            block = self._blocks[plan.name] if plan else Block(context)
            split = plan.columns[name] if plan else self._plan.vocabulary[name]
            weight, bias = (self._weight(name, module, split, 0), self._sharded(f"{name}.bias", module.bias, split, 0))
            return ColumnLinear(block, split, weight, bias, transposed=transposed, gathers=plan is None)
        if self._form and is_linear(module):
            layer = self._weight(name, module, None, 0)
            layer.bias = self._whole(f"{name}.bias", module.bias)
            return layer
        return None

    def _embedding(self, name: str, module: nn.Embedding) -> nn.Module | None:
        table = self._kernels.get(module.weight)
        if table and not is_plain_embedding(module):
            raise ValueError(f"{name} is a {type(module).__name__}, which cannot share a quantized weight")
        layer: Any = table and QuantizedEmbedding(table, module.weight.dtype)
        if self._context and name == self._plan.embedding:
            split = self._plan.vocabulary[name]
            weight = layer or self._sharded(f"{name}.weight", module.weight, split, 0)
            layer = VocabEmbedding(self._context, split, weight, module.embedding_dim, module.padding_idx)
        return layer and keep_embedding_scale(layer, module).to(self._device)

    def _weight(self, name: str, module: Any, split: Split | None, dim: int) -> Any:
        """A linear layer's weight, cut along its outputs (0) or inputs (1): a parameter, or a kernel."""
        if self._form is None:
            assert split is not None
            return self._sharded(f"{name}.weight", module.weight, split, dim ^ is_transposed(module))
        n, k = linear_shape(module)
        wanted = [[(0, n)], [(0, k)]]
        if split and self._context:
            wanted[dim] = split.used[self._context.rank]
        quant_format = replace(self._form, n=n, k=k)
        kernel = self._weights.quantized(name, quant_format, wanted[0], wanted[1], is_transposed(module))
        self._kernels[module.weight] = kernel
        return kernel.to(self._device)

    def _whole(self, name: str, old: Any) -> Any:
        if old is None or not old.is_meta:
            return old
        if old not in self._parameters:
            values = self._weights.read(name, old.dtype).to(self._device)
            self._parameters[old] = nn.Parameter(values, old.requires_grad)
        return self._parameters[old]

    def _sharded(self, name: str, old: Tensor | None, split: Split, dim: int) -> Any:
        if old is not None and old not in self._parameters:
            assert self._context is not None
            axis = split.axis(dim)
            wanted = {dim: split.used[self._context.rank]} if isinstance(axis, ResolvedShard) else {}
            local = self._weights.read(name, old.dtype, wanted).to(self._device)
            self._parameters[old] = sharded_like(wrap_local(local, self._context, tuple(old.shape), (axis,)), old)
        return None if old is None else self._parameters[old]


def has_dropout(model: nn.Module) -> bool:
    for module in model.modules():
        rates = [value for name, value in vars(module).items() if "drop" in name and isinstance(value, float)]
        if any(rates) or (type(module).__name__.startswith("Dropout") and vars(module).get("p")):
            return True
    return False
