"""What all quantized layers share: their tensors, and their state dict."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from anyshard import _torch
from anyshard.quant.format import QuantFormat, check_scales

_STATE_VERSION = 1


class PackedModule(nn.Module):
    """A module that holds one quantized weight, or a stack of them."""

    _version = _STATE_VERSION
    _format: QuantFormat
    _stack_shape: tuple[int, ...] = ()
    # Integer buffers, so that `.half()` and the like leave them alone. The scales are fp16 bit patterns.
    codes: Tensor
    scales: Tensor

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the layer's state. The entries share its memory, so they can be filled in place."""
        state, prefix = super().state_dict(*args, **kwargs), kwargs.get("prefix", "")
        if not kwargs.get("keep_vars"):  # tracers ask for the buffers themselves
            state[prefix + "scales"] = self.scales.view(torch.float16)
        metadata = _torch.state_metadata(state)
        if metadata is not None:  # padding hides some differences from the tensors' shapes
            metadata[prefix[:-1]]["format"] = asdict(self._format)
        return state

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any
    ) -> None:
        if local_metadata.get("version", _STATE_VERSION) > _STATE_VERSION:
            raise ValueError(f"{prefix}codes was saved by a newer anyshard")
        if prefix + "codes" in state_dict and prefix + "scales" in state_dict:
            own = asdict(self._format)
            saved = local_metadata.get("format", own)
            if saved != own:
                raise ValueError(
                    f"{prefix}codes was saved from a layer of {_described(saved)}, and this one has {_described(own)}"
                )
            codes, scales = state_dict[prefix + "codes"], state_dict[prefix + "scales"]
            scales = scales.view(torch.int16) if scales.dtype is torch.float16 else scales
            self._format.check(codes.contiguous(), scales.contiguous(), self._stack_shape)
            check_scales(scales)
            state_dict = state_dict | {prefix + "scales": scales}
        elif prefix + "codes" in state_dict or prefix + "scales" in state_dict:
            raise ValueError(f"{prefix}codes and {prefix}scales can only be loaded together")
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)


def _described(quant_format: dict[str, Any]) -> str:
    return "{k} inputs, {n} outputs, bits={bits}, group_size={group_size}, zero_point={zero_point}".format(
        **quant_format
    )
