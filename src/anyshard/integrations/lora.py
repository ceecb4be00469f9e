"""peft's LoRA layer, around a quantized or a split one."""

import warnings
from typing import Any, cast

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor, nn

from anyshard._torch import has_hooks
from anyshard.parallel.tensor import LowRankTerm, is_split, sees_own_features, split_low_rank_terms
from anyshard.quant import (
    PackedWeight,
    QuantizedLinear,
    QuantizedStack,
    packed_weight,
    replace_packed_weight,
    requantize,
)


def kernel_of(layer: nn.Module) -> QuantizedLinear | None:
    """What holds a linear layer's quantized weight, or this rank's part of it."""
    if isinstance(layer, nn.Embedding):
        return None
    kernel = layer.kernel if is_split(layer) else layer
    return kernel if isinstance(kernel, QuantizedLinear) else None


def add_to_weight(module: QuantizedLinear | QuantizedStack, delta: Tensor) -> PackedWeight:
    """Returns the weight that the module had."""
    before, values = packed_weight(module), module.dequantize() + delta
    if isinstance(module, QuantizedStack):
        experts = [requantize(before.expert(index), each) for index, each in enumerate(values)]
        tensors = {name: torch.stack([getattr(each, name) for each in experts]) for name in experts[0].named_tensors}
        after = PackedWeight(experts[0].format, **tensors)
    else:
        after = requantize(before, values)
    replace_packed_weight(module, after)
    if before.format.bits < after.format.bits:
        warnings.warn(
            f"merged layers take {after.format.bits} bits: fewer would lose most of the adapter", stacklevel=1
        )
    return before


class PlainLora(lora.Linear):
    """Around a layer that is quantized, or that sees only this rank's features."""

    def update_layer(self, adapter_name: str, r: int, lora_alpha: int, config: Any, **kwargs: Any) -> None:
        if variant := self.resolve_lora_variant(config=config):
            raise NotImplementedError(f"a split or quantized layer takes plain LoRA, and not {type(variant).__name__}")
        super().update_layer(adapter_name, r, lora_alpha, config, **kwargs)

    def _mixed_batch_forward(self, x: Tensor, *args: Any, adapter_names: list[str], **kwargs: Any) -> Tensor:
        """peft goes through the adapters in the order of a set, which differs between ranks."""
        y = self.base_layer(x)
        for name in sorted(self.lora_A.keys() & adapter_names):
            rows = torch.tensor([row for row, each in enumerate(adapter_names) if each == name], device=x.device)
            down = cast(nn.Linear, self.lora_A[name])
            term = self.lora_B[name](down(self.lora_dropout[name](x[rows].to(down.weight.dtype))))
            y = y.index_add(0, rows, term.to(y.dtype), alpha=self.scaling[name])
        return y


class QuantizedLora(PlainLora):
    """Around a quantized layer, which may be split too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fan_in_fan_out = False  # a quantized weight is (outputs, inputs), whatever kind of layer it stands for
        self._unmerged: PackedWeight | None = None

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Adds to the layer's output in place. peft makes three more tensors of that size, which scatter the heap."""
        names = [name for name in self.active_adapters if name in self.lora_A]
        if args or kwargs or self.disable_adapters or self.merged or not self._may_add_in_place(x, names):
            return super().forward(x, *args, **kwargs)
        y = self.base_layer(x)
        for name in names:
            low, up = self.lora_A[name](self.lora_dropout[name](x)), cast(nn.Linear, self.lora_B[name])
            y.view(-1, y.shape[-1]).addmm_(low.reshape(-1, low.shape[-1]), up.weight.T, alpha=self.scaling[name])
        return y

    def _may_add_in_place(self, x: Tensor, names: list[str]) -> bool:
        """A split layer counts as hooked."""
        ups: list[Any] = [self.lora_B[name] for name in names]
        is_plain = not any(map(has_hooks, [self.base_layer, *ups])) and not torch.is_autocast_enabled(x.device.type)
        return is_plain and all(up.bias is None and up.weight.dtype is x.dtype for up in ups)

    @torch.no_grad()
    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Quantizing refuses NaN, so every merge is a safe one."""
        names = [name for name in check_adapters_to_merge(self, adapter_names) if name in self.lora_A]
        if not names:
            return
        if any(self.lora_bias[name] for name in names):
            raise NotImplementedError("an adapter with lora_bias cannot be merged into a quantized layer")
        layer, kernel = self.get_base_layer(), self._kernel()
        delta = torch.stack([self.get_delta_weight(name).float() for name in names]).sum(0)
        own_delta = vars(layer)["forward"].kernel_part_of(delta) if is_split(layer) else delta
        before = add_to_weight(kernel, own_delta)
        self._unmerged = self._unmerged or before
        self.merged_adapters += names

    def unmerge(self) -> None:
        if self._unmerged is not None:
            replace_packed_weight(self._kernel(), self._unmerged)
        self._unmerged = None
        self.merged_adapters.clear()

    def _kernel(self) -> QuantizedLinear:
        kernel = kernel_of(self.get_base_layer())
        assert kernel is not None
        return kernel


def split_adapters(name: str, wrapper: lora.Linear) -> None:
    """Makes each of a wrapper's adapters work on the features that its layer does."""
    layer = wrapper.get_base_layer()
    if sees_own_features(layer):
        members: Any = wrapper.lora_dropout, wrapper.lora_A, wrapper.lora_B
        terms = [LowRankTerm(*(each[adapter] for each in members)) for adapter in wrapper.lora_A]
        split_low_rank_terms(wrapper, layer, name, terms)
