"""What all quantized layers share: their tensors, and their state dict."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from anyshard import _torch
from anyshard.quant.format import PackedWeight
from anyshard.spec.quant_format import BLOCK, HALF_BLOCK, QuantFormat
from anyshard.spec.schemes import SCHEMES

_STATE_VERSION = 4
# An empty tensor whose name goes on with the scheme's. So a state says what its codes mean, even with no metadata.
SCHEME_KEY = "scheme_"
# The buffers are integers, so that `.half()` and the like leave them alone. The state dict has their true dtypes.
_STATE_DTYPES = {
    "codes": torch.int32,
    "scales": torch.float16,
    "column_scales": torch.bfloat16,
    "column_order": torch.int32,
}


def stored_scales_shape(quant_format: QuantFormat) -> tuple[int, ...]:
    """The scales of a rotated or permuted weight are stored with one more dim, and those of a scheme with two.

    A loader that fills only the keys of another kind of layer then raises, and does not mistake the codes.
    """
    panels, groups, *rest = quant_format.scales_shape
    extra = 2 if quant_format.scheme else int(quant_format.rotated or quant_format.permuted)
    return (panels, groups, *[1] * extra, *rest)


def stored_scales_dtype(quant_format: QuantFormat) -> torch.dtype:
    """Factors are no floats, and could look like NaN."""
    return torch.int16 if quant_format.has_factors else torch.float16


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
            scales = self.scales.view(stored_scales_dtype(self._format))
            state[prefix + "scales"] = scales.view(self._stack_shape + stored_scales_shape(self._format))
        metadata = _torch.state_metadata(state)
        if metadata is not None:  # padding hides some differences from the tensors' shapes
            metadata[prefix[:-1]]["format"] = asdict(self._format)
        return state

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any
    ) -> None:
        """The layer takes the state's scheme, and becomes rotated, permuted or plain to match it."""
        if local_metadata.get("version", _STATE_VERSION) > _STATE_VERSION:
            raise ValueError(f"{prefix}codes was saved by a newer anyshard")
        given = {name: state_dict[prefix + name] for name in _STATE_DTYPES if prefix + name in state_dict}
        if given:
            scheme = next((name for name in SCHEMES if prefix + SCHEME_KEY + name in state_dict), None)
            saved = self._checked_weight(given, scheme, prefix, local_metadata.get("format"))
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

    def _checked_weight(
        self, given: dict[str, Tensor], scheme: str | None, prefix: str, stated: dict[str, Any] | None
    ) -> PackedWeight:
        """The weight in a state dict, whose metadata may state its format."""
        if not {"codes", "scales"} <= given.keys():
            raise ValueError(f"{prefix}codes and {prefix}scales can only be loaded together")
        has_columns, extra_dims = len(given) > 2, given["scales"].ndim - self.scales.ndim
        missing = None
        if extra_dims == 2 and not scheme:
            missing = SCHEME_KEY + ((stated or asdict(self._format)).get("scheme") or "*")
        elif extra_dims == 1 and not has_columns:
            missing = "column_order" if (stated or asdict(self._format)).get("permuted") else "column_scales"
        if missing:
            raise ValueError(f"{prefix}codes was saved with {prefix}{missing}, which is missing")
        if extra_dims > 0:
            given = given | {"scales": given["scales"].flatten(-2 - extra_dims, -2)}
        own = asdict(self._format)
        own.update(rotated="column_scales" in given, permuted="column_order" in given)
        if given["codes"].ndim == given["scales"].ndim == self.codes.ndim:
            own |= self._settings_to_adopt(given, scheme, stated)
        # Older versions lack the last three fields.
        saved = own if stated is None else {"rotated": False, "permuted": False, "scheme": None} | stated
        if saved != own:
            raise ValueError(
                f"{prefix}codes was saved from a layer of {_described(saved)}, and this one has {_described(own)}"
            )
        quant_format = QuantFormat(**own)
        weight = PackedWeight(quant_format, **{name: _as_buffer(name, tensor) for name, tensor in given.items()})
        weight.check(self._stack_shape)
        weight.check_values()
        return weight

    def _settings_to_adopt(
        self, given: dict[str, Tensor], scheme: str | None, stated: dict[str, Any] | None
    ) -> dict[str, Any]:
        """A scheme comes with its groups. The width is the layer's own, unless a GGUF type has decided it."""
        own, (blocks, bits), (groups, fields) = self._format, given["codes"].shape[-3:-1], given["scales"].shape[-3:-1]
        settings: dict[str, Any] = {"bits": bits} if self._takes_any_width else {}
        # By default a model's narrow layers have groups of 32, and must take whatever its others take.
        takes_groups = not own.scheme and own.group_size == BLOCK and stated is not None
        if scheme == own.scheme and not takes_groups:
            return settings
        settings |= {"bits": bits} if own.scheme and not own.is_wide else {}
        if scheme:
            saved = QuantFormat.of_scheme(scheme)
            settings |= {} if saved.is_wide else {"bits": bits}
            return settings | {"scheme": scheme, "group_size": saved.group_size, "zero_point": saved.zero_point}
        if stated is None and groups not in (blocks, 2 * blocks):
            raise ValueError(
                "the state has groups of over 32 columns, and no metadata that says how many: give the model the "
                "group_size that the state was saved with"
            )
        group_size = stated.get("group_size") if stated else HALF_BLOCK if groups > blocks else BLOCK
        return settings | {"scheme": None, "group_size": group_size, "zero_point": fields == 2}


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
    if old := getattr(module, "_format", weight.format).scheme:
        module._buffers.pop(SCHEME_KEY + old, None)
    module._format = weight.format
    for name in _STATE_DTYPES:
        module.register_buffer(name, getattr(weight, name))
    if weight.format.scheme:
        module.register_buffer(SCHEME_KEY + weight.format.scheme, weight.scales.new_empty(0))


def _described(quant_format: dict[str, Any]) -> str:
    text = "{k} inputs, {n} outputs, bits={bits}, group_size={group_size}, zero_point={zero_point}"
    return (text + ", method={scheme}" * bool(quant_format["scheme"])).format(**quant_format)


def has_quantized_weights(model: nn.Module) -> bool:
    return any(isinstance(each, PackedModule) for each in model.modules())
