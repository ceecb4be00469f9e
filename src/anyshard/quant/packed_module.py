"""What all quantized layers share: their tensors, and their state dict."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from anyshard import _torch
from anyshard.quant.format import PackedWeight
from anyshard.spec.quant_format import QuantFormat

_STATE_VERSION = 3
# The buffers are integers, so that `.half()` and the like leave them alone. The state dict has their true dtypes.
_STATE_DTYPES = {
    "codes": torch.int32,
    "scales": torch.float16,
    "column_scales": torch.bfloat16,
    "column_order": torch.int32,
}


def stored_scales_shape(quant_format: QuantFormat) -> tuple[int, ...]:
    """A rotated or permuted weight's scales are stored with one more dim.

    A loader that fills only the keys of a plain layer then raises, and does not take such codes for plain ones.
    """
    panels, groups, *rest = quant_format.scales_shape
    is_plain = not quant_format.rotated and not quant_format.permuted
    return quant_format.scales_shape if is_plain else (panels, groups, 1, *rest)


class PackedModule(nn.Module):
    """A module that holds one quantized weight, or a stack of them."""

    _version = _STATE_VERSION
    _format: QuantFormat
    _stack_shape: tuple[int, ...] = ()
    _takes_any_width = False
    _twins: Sequence["PackedModule"] = ()  # all the modules that share its weight, if any other does
    codes: Tensor
    scales: Tensor

    def __init__(self) -> None:
        super().__init__()
        _torch.patch_for_quantized_layers()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _torch.patch_for_quantized_layers()

    def _packed_weight(self) -> PackedWeight:
        buffers: dict[str, Any] = self._buffers  # Module's own attribute lookup is slow beside a small layer's product
        return PackedWeight(
            self._format, buffers["codes"], buffers["scales"], buffers.get("column_scales"), buffers.get("column_order")
        )

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the layer's state. The entries share its memory, so they can be filled in place."""
        state, prefix = super().state_dict(*args, **kwargs), kwargs.get("prefix", "")
        if not kwargs.get("keep_vars"):  # tracers ask for the buffers themselves
            for name, tensor in self._packed_weight().named_tensors.items():
                state[prefix + name] = tensor.view(_STATE_DTYPES[name])
            state[prefix + "scales"] = state[prefix + "scales"].view(
                self._stack_shape + stored_scales_shape(self._format)
            )
        metadata = _torch.state_metadata(state)
        if metadata is not None:  # padding hides some differences from the tensors' shapes
            metadata[prefix[:-1]]["format"] = asdict(self._format)
        return state

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any
    ) -> None:
        """The layer becomes rotated, permuted or plain to match the state."""
        if local_metadata.get("version", _STATE_VERSION) > _STATE_VERSION:
            raise ValueError(f"{prefix}codes was saved by a newer anyshard")
        given = {name: state_dict[prefix + name] for name in _STATE_DTYPES if prefix + name in state_dict}
        if given:
            saved = self._checked_weight(given, prefix, local_metadata.get("format"))
            if saved.format != self._format:
                self._make_room_for(saved)
            state_dict = state_dict | {prefix + name: tensor for name, tensor in saved.named_tensors.items()}
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)

    def _make_room_for(self, saved: PackedWeight) -> None:
        """A tensor that still fits is kept, as a caller may have filled it in place."""
        own, tensors = self._packed_weight().named_tensors, {}
        with torch.inference_mode(False):  # or no gradient could pass the layer afterwards
            for name, tensor in saved.named_tensors.items():
                fits = name in own and own[name].shape == tensor.shape
                tensors[name] = own[name] if fits else self.codes.new_empty(tensor.shape, dtype=tensor.dtype)
        replace_packed_weight(self, PackedWeight(saved.format, **tensors))

    def _checked_weight(self, given: dict[str, Tensor], prefix: str, stated: dict[str, Any] | None) -> PackedWeight:
        """The weight in a state dict, whose metadata may state its format."""
        if not {"codes", "scales"} <= given.keys():
            raise ValueError(f"{prefix}codes and {prefix}scales can only be loaded together")
        quant_format = replace(self._format, rotated="column_scales" in given, permuted="column_order" in given)
        if given["scales"].shape == self._stack_shape + stored_scales_shape(replace(quant_format, rotated=True)):
            if not quant_format.rotated and not quant_format.permuted:
                missing = "column_order" if (stated or asdict(self._format)).get("permuted") else "column_scales"
                raise ValueError(f"{prefix}codes was saved with {prefix}{missing}, which is missing")
            given = given | {"scales": given["scales"].squeeze(-3)}
        if self._takes_any_width and given["codes"].ndim == self.codes.ndim:
            quant_format = replace(quant_format, bits=given["codes"].shape[-2])
        own = asdict(quant_format)
        saved = own if stated is None else {"rotated": False, "permuted": False} | stated  # older versions lack these
        if saved != own:
            raise ValueError(
                f"{prefix}codes was saved from a layer of {_described(saved)}, and this one has {_described(own)}"
            )
        weight = PackedWeight(quant_format, **{name: _as_buffer(name, tensor) for name, tensor in given.items()})
        weight.check(self._stack_shape)
        weight.check_values()
        return weight


def _as_buffer(name: str, tensor: Tensor) -> Tensor:
    is_float = tensor.is_floating_point() and tensor.dtype is _STATE_DTYPES[name]
    return (tensor.view(torch.int16) if is_float else tensor).contiguous()


def packed_weight(module: PackedModule) -> PackedWeight:
    """The module's own tensors, and their format."""
    return module._packed_weight()


def accept_any_width(layer: PackedModule) -> None:
    """Lets a layer load a state of another width, which it then takes."""
    layer._takes_any_width = True


def tie(layer: PackedModule, twin: PackedModule) -> None:
    """Makes a layer share another's weight, also after either has loaded a state of another format."""
    set_packed_weight(layer, twin._packed_weight())
    twins = [*(twin._twins or [twin]), layer]
    for each in twins:
        each._twins = twins


def replace_packed_weight(module: PackedModule, weight: PackedWeight) -> None:
    """The same as `set_packed_weight`, for all the modules that are tied to this one."""
    for each in module._twins or [module]:
        set_packed_weight(each, weight)


def set_packed_weight(module: PackedModule, weight: PackedWeight) -> None:
    """Makes the module share this weight's memory."""
    module._format = weight.format
    for name in _STATE_DTYPES:
        module.register_buffer(name, getattr(weight, name))


def _described(quant_format: dict[str, Any]) -> str:
    return "{k} inputs, {n} outputs, bits={bits}, group_size={group_size}, zero_point={zero_point}".format(
        **quant_format
    )


def has_quantized_weights(model: nn.Module) -> bool:
    return any(isinstance(each, PackedModule) for each in model.modules())
