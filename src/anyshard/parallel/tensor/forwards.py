"""The `forward` of a linear or embedding layer that holds a rank's part of its weight, and computes on plain tensors.

A split layer stays the module that it was, so code that looks for an `nn.Linear` finds it. It has either a sharded
`weight`, or a `kernel`: a submodule that applies this rank's part, such as a quantized one.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from anyshard.distributed import MeshContext
from anyshard.parallel.tensor.calls import Calls
from anyshard.parallel.tensor.gradients import require_equal_gradients
from anyshard.parallel.tensor.half_precision import linear_from_float32, linear_to_float32, narrow_dtype
from anyshard.parallel.tensor.mappings import copy_to_region, gather_from_region, reduce_from_region
from anyshard.parallel.tensor.parts import OwnFeatures, install_kernel
from anyshard.parallel.tensor.region import Region
from anyshard.parallel.tensor.split import Split
from anyshard.tensor import check_in_graph, take


def is_split(layer: nn.Module) -> bool:
    return isinstance(vars(layer).get("forward"), SplitForward)


class SplitForward(OwnFeatures):
    def __init__(self, layer: nn.Module, context: MeshContext, split: Split) -> None:
        super().__init__(context, split)
        self.layer: Any = layer

    def install(self, weight: Tensor | nn.Module) -> None:
        """Turns the layer into a split one, with this weight or kernel."""
        if isinstance(weight, nn.Module):
            self.layer.weight = None
            install_kernel(self.layer, "kernel", weight)
        else:
            self.layer.weight, self.layer.kernel = weight, None
        self.layer.forward = self


class _LinearForward(SplitForward):
    def __init__(self, layer: nn.Module, region: Region, split: Split, *, transposed: bool) -> None:
        """A `transposed` weight has the shape (inputs, outputs)."""
        super().__init__(layer, region.context, split)
        self.region, self.transposed = region, transposed

    def _own_weight(self, dim: int) -> Tensor | None:
        """This rank's part along a dim of (outputs, inputs), in that order. It is None where there is a kernel."""
        if self.layer.kernel is not None:
            return None
        if self.transposed:
            return self.part_of(self.layer.weight, 1 - dim).T
        return self.part_of(self.layer.weight, dim)

    def kernel_part_of(self, whole: Tensor) -> Tensor:
        """The part of a matrix of (outputs, inputs) that this rank's kernel stands for."""
        return take(whole, 0, self.used)

    def _narrow_dtype(self, x: Tensor, weight: Tensor | None) -> torch.dtype | None:
        return narrow_dtype(x, weight) if self.context.size > 1 else None


class ColumnForward(_LinearForward):
    """Computes this rank's output features."""

    def __init__(
        self, layer: nn.Module, region: Region, split: Split, *, transposed: bool, reads_region: bool = False
    ) -> None:
        """With `reads_region`, the input is within the region already, so its gradient is summed further back."""
        super().__init__(layer, region, split, transposed=transposed)
        self.reads_region = reads_region

    def __call__(self, input: Tensor) -> Tensor:
        y = self._apply_own_part(input)
        self.region.continue_after_column()
        return self.region.follow(self.pad(y, -1) if self.is_padded else y)

    def _apply_own_part(self, input: Tensor) -> Tensor:
        weight = self._own_weight(dim=0)
        bias = None if self.layer.bias is None else self.part_of(self.layer.bias, dim=0)
        narrow = self._narrow_dtype(input, weight) if input.requires_grad and torch.is_grad_enabled() else None
        x = input if self.reads_region else self.region.enter(input, torch.float32 if narrow else input.dtype)
        if weight is None:
            y = self.layer.kernel(x).to(input.dtype)
            return y if bias is None else y + bias
        if narrow:
            return linear_from_float32(x, weight.to(narrow), None if bias is None else bias.to(narrow))
        return functional.linear(x, weight, bias)


class GatheringForward(ColumnForward):
    """Computes this rank's output features, and gives every rank all of them. It is a region of its own."""

    def __call__(self, input: Tensor) -> Tensor:
        assert self.split.runs is not None
        try:
            y = self._apply_own_part(input)
        finally:
            self.region.close()
        whole = gather_from_region(y, self.context, -1, self.split.runs)
        require_equal_gradients(whole, self.context)
        return whole


class RowForward(_LinearForward):
    """Takes this rank's input features, and returns the whole output. The bias is a plain parameter."""

    def kernel_part_of(self, whole: Tensor) -> Tensor:
        return take(whole, 1, self.used)

    def __call__(self, input: Tensor) -> Tensor:
        self.region.check_row_input(input)
        x = self.without_padding(input)
        weight, bias = self._own_weight(dim=1), self.layer.bias
        narrow = self._narrow_dtype(x, weight)
        if weight is None:
            addend = self.layer.kernel(x.float() if narrow else x)
        elif narrow:
            addend = linear_to_float32(x.to(narrow), weight.to(narrow))
        else:
            addend = functional.linear(x, weight)
        y = self.region.reduce(addend)
        if bias is not None:
            y = y + bias.to(narrow or y.dtype)
        return y.to(narrow) if narrow else y


class GatheringRowForward(RowForward):
    """A row layer whose kernel has all the inputs of some outputs. It gathers both, so no sum crosses ranks."""

    def __init__(self, layer: nn.Module, region: Region, split: Split, outputs: Split) -> None:
        super().__init__(layer, region, split, transposed=False)
        self.outputs = outputs

    def kernel_part_of(self, whole: Tensor) -> Tensor:
        return take(whole, 0, self.outputs.used[self.context.rank])

    def __call__(self, input: Tensor) -> Tensor:
        assert self.split.runs is not None and self.outputs.runs is not None
        x = self.without_padding(input)
        whole = self.region.gather(x.float(), self.split.runs)
        own = self.layer.kernel(copy_to_region(whole, self.context))
        y = gather_from_region(own, self.context, -1, self.outputs.runs)
        require_equal_gradients(y, self.context)
        return (y if self.layer.bias is None else y + self.layer.bias).to(input.dtype)


class EmbeddingForward(SplitForward):
    """Looks up the ids whose rows this rank holds, and adds the ranks' results."""

    def __init__(self, layer: nn.Module, calls: Calls, split: Split, name: str) -> None:
        super().__init__(layer, calls.context, split)
        self._calls, self._name = calls, name

    def __call__(self, input: Tensor) -> Tensor:
        layer = self.layer
        self._calls.check_layer_input(self._name, input)
        if layer.max_norm is not None or layer.scale_grad_by_freq or layer.sparse:
            raise NotImplementedError("a split embedding has no max_norm, scale_grad_by_freq or sparse gradient")
        check_in_graph(_check_ids, input, self.split.size)
        start, stop = self.used[0] if self.used else (0, 0)
        ids = input.flatten()
        # Other ranks' ids look up some row too, so that no shape depends on the values.
        local_ids = (ids - start).clamp(0, stop - start - 1) if self.used else ids[:0]
        if layer.kernel is not None:
            rows = layer.kernel(local_ids)
        else:
            has_padding = layer.padding_idx is not None and start <= layer.padding_idx < stop
            padding_idx = layer.padding_idx - start if has_padding else None
            rows = functional.embedding(local_ids, self.part_of(layer.weight, dim=0), padding_idx)
        is_local = (ids >= start) & (ids < stop)
        addend = torch.where(is_local[:, None], rows if self.used else rows.sum(0), 0)
        whole = reduce_from_region(addend.view(*input.shape, rows.shape[-1]), self.context)
        require_equal_gradients(whole, self.context)
        if type(layer) is not nn.Embedding and hasattr(layer, "embed_scale"):
            return whole * torch.as_tensor(layer.embed_scale).to(whole.dtype)
        return whole


def _check_ids(ids: Tensor, size: int) -> None:
    outside = (ids < 0) | (ids >= size)
    if outside.any():
        raise IndexError(f"id {int(ids[outside][0])} is outside the vocabulary of {size}")
