"""Replaces a model's linear layers with quantized ones."""

import warnings
from typing import TypeVar

from torch import nn

from anyshard.quant.format import Format
from anyshard.quant.layers import QuantizedEmbedding, QuantizedLinear

Model = TypeVar("Model", bound=nn.Module)

# These read their linear layers' float weights directly.
_READS_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


def quantize(model: Model, bits: int = 4, group_size: int | None = 32, zero_point: bool = False) -> Model:
    """Quantizes every `nn.Linear` of the model in place, and returns the model.

    An embedding that is tied to one of them stays tied. A warning names each layer that has to stay in floats.
    After an error the model is unchanged.
    """
    Format(0, 0, bits, group_size, zero_point)
    if isinstance(model, nn.Linear):
        raise TypeError("a bare nn.Linear cannot be replaced in place: use QuantizedLinear.from_linear")
    modules = dict(model.named_modules(remove_duplicate=False))
    replacements: dict[nn.Module, nn.Module] = {}
    by_weight: dict[int, QuantizedLinear] = {}
    skipped = []
    for name, module in modules.items():
        if not isinstance(module, nn.Linear) or module in replacements:
            continue
        parent = modules[name.rpartition(".")[0]]
        if type(module).forward is not nn.Linear.forward or isinstance(parent, _READS_WEIGHTS):
            skipped.append(name)
            continue
        if twin := by_weight.get(id(module.weight)):
            layer = QuantizedLinear._from_packed(twin._format, twin.codes, twin.scales)
        else:
            try:
                layer = QuantizedLinear.from_linear(module, bits, group_size, zero_point)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{name}: {error}") from None
            if isinstance(module.weight, nn.Parameter):  # a parametrized weight is made anew on each access
                by_weight[id(module.weight)] = layer
        layer.bias = module.bias
        replacements[module] = layer.train(module.training)
    for name, module in modules.items():
        if isinstance(module, nn.Embedding) and (table := by_weight.get(id(module.weight))):
            if type(module).forward is nn.Embedding.forward and module.max_norm is None:
                replacements[module] = QuantizedEmbedding(table, module.weight.dtype)
            else:
                skipped.append(name)

    if not replacements and not skipped:
        raise ValueError(
            f"{type(model).__name__} has no nn.Linear to quantize. It may be quantized or split already; "
            "to do both, use from_pretrained(..., bits=...)"
        )
    for name, module in modules.items():
        if module in replacements:
            model.set_submodule(name, replacements[module])
    if skipped:
        warnings.warn(
            f"left in floats, as their own code needs the weight: {', '.join(skipped)}", stacklevel=2
        )
    return model
