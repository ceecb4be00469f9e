"""Quantizes a model that is already in memory."""

import warnings
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar, cast

from torch import Tensor, nn

from anyshard._torch import has_hooks
from anyshard.models.hf.saving import forbid_save_pretrained
from anyshard.parallel.tensor import is_split
from anyshard.quant import (
    QuantFormat,
    QuantizedEmbedding,
    QuantizedLinear,
    is_linear,
    is_plain_embedding,
    keep_embedding_scale,
    linear_from_packed,
    packed_weight,
)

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
    modules = dict(model.named_modules(remove_duplicate=False))
    chosen = _choose_layers(model, modules, filter)
    for pattern in layer_bits:
        if not any(fnmatchcase(name, pattern) for name in chosen):
            raise ValueError(f"no layer to quantize is named {pattern!r}")

    replacements: dict[nn.Module, nn.Module] = {}
    by_weight: dict[Tensor, QuantizedLinear] = {}
    skipped = []
    for name, module in chosen.items():
        parent = modules[name.rpartition(".")[0]]
        if not is_linear(module) or has_hooks(module) or isinstance(parent, _READS_WEIGHTS):
            skipped.append(name)
        elif module not in replacements:
            width = next((each for pattern, each in layer_bits.items() if fnmatchcase(name, pattern)), bits)
            try:
                replacements[module] = _convert(cast(nn.Linear, module), by_weight, width, group_size, zero_point)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{name}: {error}") from None
    for name, module in modules.items():
        if isinstance(module, nn.Embedding) and module.weight in by_weight:
            if is_plain_embedding(module) and not has_hooks(module):
                embedding = QuantizedEmbedding(by_weight[module.weight], module.weight.dtype)
                replacements[module] = keep_embedding_scale(embedding, module)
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


def _choose_layers(
    model: nn.Module, modules: dict[str, nn.Module], filter: Callable[[str, nn.Module], bool] | None
) -> dict[str, nn.Module]:
    if is_linear(model):
        raise TypeError("a bare linear layer cannot be replaced in place: use QuantizedLinear.from_linear")
    linears = {name: each for name, each in modules.items() if isinstance(each, nn.Linear) or is_linear(each)}
    linears = {name: each for name, each in linears.items() if not is_split(each)}
    if not linears:
        raise ValueError(
            f"{type(model).__name__} has no linear layer to quantize. It may be quantized or split already; "
            "to do both, use from_pretrained(..., bits=...)"
        )
    chosen = {name: each for name, each in linears.items() if filter is None or filter(name, each)}
    if not chosen:
        raise ValueError(f"the filter leaves out all {len(linears)} linear layers")
    return chosen


def _convert(
    linear: nn.Linear, by_weight: dict[Tensor, QuantizedLinear], bits: int, group_size: int | None, zero_point: bool
) -> QuantizedLinear:
    """Layers that share a float weight go on sharing the quantized one, through `by_weight`."""
    if twin := by_weight.get(linear.weight):
        if twin.bits != bits:
            raise ValueError(f"it shares its weight with a layer of {twin.bits} bits, so it cannot have {bits}")
        layer = linear_from_packed(packed_weight(twin))
    else:
        layer = QuantizedLinear.from_linear(linear, bits, group_size, zero_point)
        if isinstance(linear.weight, nn.Parameter):  # a parametrized weight is made anew on each access
            by_weight[linear.weight] = layer
    layer.bias = linear.bias
    return layer.train(linear.training)
