"""Quantizes a model that is already in memory."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar, cast

from torch import Tensor, nn

from anyshard._torch import has_hooks, has_own_forward
from anyshard.models.blocks import warn_of_floats
from anyshard.models.hf.parameters import count_packed_parameters, keep_dtype_known
from anyshard.models.hf.saving import forbid_save_pretrained
from anyshard.models.matrices import Matrix, all_matrices
from anyshard.models.passes.earlier_states import accept_earlier_states
from anyshard.models.passes.replacing import replace_layers
from anyshard.models.survey import Survey, parent_of
from anyshard.parallel.tensor import is_split
from anyshard.quant import (
    QuantFormat,
    QuantizedEmbedding,
    QuantizedLinear,
    QuantizedStack,
    encode,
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
    """Quantizes the model's linear layers and transformers' stacked experts in place, and returns the model.

    `filter(name, layer)` picks the layers; a stack of experts is shown to it as one expert's `nn.Linear`.
    `layer_bits` gives other widths by name, as in `{"*.down_proj": 8}`; the first pattern that fits counts. A tied
    embedding stays tied. A warning names what has to stay in floats. After an error the model is unchanged.
    """
    layer_bits = layer_bits or {}
    for width in (bits, *layer_bits.values()):
        QuantFormat.unsized(width, group_size, zero_point)
    modules, matrices = dict(model.named_modules(remove_duplicate=False)), all_matrices(model, every_name=True)
    chosen = _choose_layers(model, modules, matrices, filter)
    for pattern in layer_bits:
        if not any(fnmatchcase(name, pattern) for name in chosen):
            raise ValueError(f"no layer to quantize is named {pattern!r}")

    asked = {}
    for name in chosen:
        width = next((each for pattern, each in layer_bits.items() if fnmatchcase(name, pattern)), bits)
        asked[name] = QuantFormat.unsized(width, group_size, bool(zero_point))

    fixed = _fixed_layers(model)
    layers: dict[str, nn.Module] = {}
    formats: dict[str, QuantFormat] = {}
    by_weight: dict[Tensor, QuantizedLinear] = {}
    converted: set[nn.Module] = set()  # one module may have several names
    skipped = []
    for name in chosen:
        if name not in matrices or _needs_floats(modules, name, fixed):
            skipped.append(name)
            continue
        formats[name] = asked[name]
        try:
            if name not in modules:
                layers[name] = _convert_stack(model.get_parameter(name), matrices[name], formats[name])
            elif modules[name] not in converted:
                converted.add(modules[name])
                layers[name] = _convert(cast(nn.Linear, modules[name]), by_weight, asked[name])
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}: {error}") from None
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) and module.weight in by_weight:
            if is_plain_embedding(module) and not has_hooks(module) and module not in fixed:
                embedding = QuantizedEmbedding(by_weight[module.weight], module.weight.dtype)
                layers[name] = keep_embedding_scale(embedding, module)
            else:
                skipped.append(name)

    left_out = {matrices[name].parameter for name in matrices.keys() - chosen}
    warn_of_floats(model, formats, stacklevel=2, by_choice=left_out, skipped=skipped)
    count_packed_parameters(model, {name: matrices[name] for name in formats})
    accept_earlier_states(model, layers, {name: asked[name] for name in chosen if modules.get(name) in fixed})
    replace_layers(model, layers)
    forbid_save_pretrained(model)
    keep_dtype_known(model)
    return model


def _choose_layers(
    model: nn.Module,
    modules: dict[str, nn.Module],
    matrices: dict[str, Matrix],
    filter: Callable[[str, nn.Module], bool] | None,
) -> list[str]:
    if is_linear(model):
        raise TypeError("a bare linear layer cannot be replaced in place: use QuantizedLinear.from_linear")
    linears = {name: each for name, each in modules.items() if isinstance(each, nn.Linear) or is_linear(each)}
    linears = {name: each for name, each in linears.items() if not is_split(each)}
    for name, matrix in matrices.items():
        if matrix.experts is not None and type(model.get_parameter(name).data) is Tensor:
            linears[name] = nn.Linear(matrix.inputs, matrix.outputs, bias=False, device="meta")
    if not linears:
        raise ValueError(
            f"{type(model).__name__} has no linear layer to quantize. It may be quantized or split already; "
            "to do both, use from_pretrained(..., bits=...)"
        )
    chosen = [name for name, each in linears.items() if filter is None or filter(name, each)]
    if not chosen:
        raise ValueError(f"the filter leaves out all {len(linears)} linear layers")
    return chosen


def _fixed_layers(model: nn.Module) -> set[nn.Module]:
    """The layers that transformers' code needs in floats. For code of their own, users have the filter."""
    survey = Survey(model)
    readers = {name: survey.modules[parent_of(name)] for name in survey.read_layers | survey.routers}
    return {
        survey.modules[name] for name, parent in readers.items() if type(parent).__module__.startswith("transformers.")
    }


def _needs_floats(modules: dict[str, nn.Module], name: str, fixed: set[nn.Module]) -> bool:
    parent = modules[parent_of(name)]
    if name not in modules:  # a stack, whose module gets another forward
        return has_own_forward(parent)
    return modules[name] in fixed or has_hooks(modules[name]) or isinstance(parent, _READS_WEIGHTS)


def _convert_stack(weights: Tensor, matrix: Matrix, quant_format: QuantFormat) -> QuantizedStack:
    if weights.is_meta:
        raise TypeError("a weight on the meta device cannot be quantized")
    stack = QuantizedStack(len(weights), quant_format.sized(matrix.outputs, matrix.inputs))
    for weight, packed in zip(weights.detach(), stack.weights()):
        encode(weight.T if matrix.is_transposed else weight, packed)
    return stack.to(weights.device)


def _convert(linear: nn.Linear, by_weight: dict[Tensor, QuantizedLinear], quant_format: QuantFormat) -> QuantizedLinear:
    """Layers that share a float weight go on sharing the quantized one, through `by_weight`."""
    bits, group_size, zero_point = quant_format.bits, quant_format.group_size, quant_format.zero_point
    if twin := by_weight.get(linear.weight):
        if twin.bits != bits:
            raise ValueError(f"it shares its weight with a layer of {twin.bits} bits, so it cannot have {bits}")
        layer = linear_from_packed(packed_weight(twin), linear.weight.dtype)
    else:
        layer = QuantizedLinear.from_linear(linear, bits, group_size, zero_point)
        if isinstance(linear.weight, nn.Parameter):  # a parametrized weight is made anew on each access
            by_weight[linear.weight] = layer
    layer.bias = linear.bias
    return layer.train(linear.training)
