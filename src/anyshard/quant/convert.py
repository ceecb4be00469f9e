"""Replaces a model's linear layers with quantized ones."""

import warnings
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from anyshard._torch import has_hooks
from anyshard.quant.format import QuantFormat
from anyshard.quant.kinds import is_linear, is_plain_embedding
from anyshard.quant.layers import QuantizedEmbedding, QuantizedLinear, keep_embedding_scale

Model = TypeVar("Model", bound=nn.Module)

# These read their linear layers' float weights directly.
_READS_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


def quantize(
    model: Model,
    bits: int = 4,
    group_size: int | None = 32,
    zero_point: bool = False,
    *,
    filter: Callable[[str, nn.Module], bool] | None = None,
    layer_bits: Mapping[str, int] | None = None,
) -> Model:
    """Quantizes the model's `nn.Linear` and `Conv1D` layers in place, and returns the model.

    `filter(name, layer)` picks the layers. `layer_bits` gives other widths by name, as in `{"*.down_proj": 8}`;
    the first pattern that fits counts. A tied embedding stays tied. A warning names each layer that has to stay
    in floats. After an error the model is unchanged.
    """
    layer_bits = layer_bits or {}
    for width in (bits, *layer_bits.values()):
        QuantFormat.unsized(width, group_size, zero_point)
    if is_linear(model):
        raise TypeError("a bare linear layer cannot be replaced in place: use QuantizedLinear.from_linear")
    modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    linears = {name: each for name, each in modules.items() if isinstance(each, nn.Linear) or is_linear(each)}
    chosen = {name: each for name, each in linears.items() if filter is None or filter(name, each)}
    if not chosen:
        raise ValueError(
            f"the filter leaves out all {len(linears)} linear layers" if linears
            else f"{type(model).__name__} has no linear layer to quantize. It may be quantized or split already; "
            "to do both, use from_pretrained(..., bits=...)"
        )  # fmt: skip
    for pattern in layer_bits:
        if not any(fnmatchcase(name, pattern) for name in chosen):
            raise ValueError(f"no layer to quantize is named {pattern!r}")

    replacements: dict[nn.Module, nn.Module] = {}
    by_weight: dict[nn.Parameter, QuantizedLinear] = {}
    skipped = []
    for name, module in chosen.items():
        if not is_linear(module) or has_hooks(module) or isinstance(modules[name.rpartition(".")[0]], _READS_WEIGHTS):
            skipped.append(name)
        elif module not in replacements:
            width = next((each for pattern, each in layer_bits.items() if fnmatchcase(name, pattern)), bits)
            try:
                replacements[module] = _convert(module, by_weight, width, group_size, zero_point)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{name}: {error}") from None
    for name, module in modules.items():
        if isinstance(module, nn.Embedding) and (table := by_weight.get(module.weight)):  # type: ignore[call-overload]
            if is_plain_embedding(module) and not has_hooks(module):
                replacements[module] = keep_embedding_scale(QuantizedEmbedding(table, module.weight.dtype), module)
            else:
                skipped.append(name)

    for name, module in modules.items():
        if module in replacements:
            model.set_submodule(name, replacements[module])
    forbid_save_pretrained(model)
    if skipped:
        warnings.warn(
            f"left in floats, as they have hooks, or code that needs the weight: {', '.join(skipped)}", stacklevel=2
        )
    return model


def forbid_save_pretrained(model: Any) -> None:
    """transformers would load that folder with random weights in place of the quantized ones."""
    if getattr(getattr(type(model), "save_pretrained", None), "__module__", "").startswith("transformers."):
        model.save_pretrained = _refuse_to_save


def _refuse_to_save(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        "transformers cannot load quantized weights. Use anyshard.save(model, path), or for a causal language "
        "model, write a folder with `anyshard quantize`"
    )


def _convert(
    module: Any, by_weight: dict[nn.Parameter, QuantizedLinear], bits: int, group_size: int | None, zero_point: bool
) -> QuantizedLinear:
    if twin := by_weight.get(module.weight):
        if twin.bits != bits:
            raise ValueError(f"it shares its weight with a layer of {twin.bits} bits, so it cannot have {bits}")
        layer = QuantizedLinear._from_packed(twin._format, twin.codes, twin.scales)
    else:
        layer = QuantizedLinear.from_linear(module, bits, group_size, zero_point)
        if isinstance(module.weight, nn.Parameter):  # a parametrized weight is made anew on each access
            by_weight[module.weight] = layer
    layer.bias = module.bias
    return layer.train(module.training)
