"""Quantizes a model that is already in memory."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from anyshard._torch import has_hooks, has_own_forward
from anyshard.convert.calibration.examples import measure_examples
from anyshard.hf.parameters import count_packed_parameters, keep_dtype_known
from anyshard.hf.passes.earlier_states import accept_any_output_width, accept_earlier_states
from anyshard.hf.passes.replacing import replace_layers
from anyshard.models.inventory import warn_of_floats
from anyshard.models.matrices import Matrix, all_matrices
from anyshard.models.survey import Survey, parent_of
from anyshard.parallel.tensor import is_split
from anyshard.quant import (
    QuantFormat,
    QuantizedEmbedding,
    QuantizedLinear,
    QuantizedStack,
    is_linear,
    is_plain_embedding,
    keep_embedding_scale,
    linear_from_packed,
    packed_weight,
    quantize_linear,
    quantize_weights,
    tie,
)
from anyshard.spec.widths import GroupSize, bits_by_pattern, check_layer_bits, check_method, format_for

Model = TypeVar("Model", bound=nn.Module)

# These read their linear layers' float weights directly.
_READS_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


def quantize(
    model: Model,
    bits: int = 4,
    group_size: GroupSize = "auto",
    zero_point: bool = False,
    *,
    method: str | None = None,
    filter: Callable[[str, nn.Module], bool] | None = None,
    layer_bits: Mapping[str, int] | None = None,
    example_inputs: Any = None,
) -> Model:
    """Quantizes the model's linear layers and transformers' stacked experts in place, and returns the model.

    `filter(name, layer)` picks the layers; a stack of experts is shown to it as one expert's `nn.Linear`.
    `layer_bits` gives other widths by name, as in `{"*.down_proj": 8}`; the first pattern that fits counts. A tied
    embedding stays tied. A warning names what has to stay in floats. After an error the model is unchanged.

    `method="trellis"` loses less for its bytes than the default groups of 32, and reads prompts faster. It has 2 to 5
    bits, and `"uniform"` has the same wide groups at 2 to 8.

    With `example_inputs` it loses less, as the inputs that are large get more precision. They are a tensor, a tuple
    of arguments or a dict of keyword arguments to call the model with, or a list or another iterable of those.
    """
    layer_bits = layer_bits or {}
    check_layer_bits(layer_bits)
    check_method(method, bits, group_size, zero_point)
    modules, matrices = dict(model.named_modules(remove_duplicate=False)), all_matrices(model, every_name=True)
    chosen = _choose_layers(model, modules, matrices, filter)
    widths = dict.fromkeys(chosen, bits) | bits_by_pattern(chosen, layer_bits)
    asked = {name: format_for(method, width, group_size, bool(zero_point)) for name, width in widths.items()}
    fixed = _fixed_layers(model)
    skipped = [name for name in chosen if name not in matrices or _needs_floats(modules, name, fixed)]
    formats = {name: asked[name] for name in chosen if name not in skipped}
    input_squares = {}
    if example_inputs is not None:
        input_squares = _measure(model, {name: matrices[name] for name in formats}, example_inputs)

    layers: dict[str, nn.Module] = {}
    by_weight: dict[Tensor, QuantizedLinear] = {}
    converted: set[nn.Module] = set()  # one module may have several names
    for name, quant_format in formats.items():
        squares = input_squares.get(name)
        try:
            if name not in modules:
                layers[name] = _convert_stack(model.get_parameter(name), matrices[name], quant_format, squares)
            elif modules[name] not in converted:
                converted.add(modules[name])
                layers[name] = _convert(cast(nn.Linear, modules[name]), by_weight, quant_format, squares)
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
    accept_any_output_width(model, {name: matrices[name] for name in formats}, layers)
    replace_layers(model, layers)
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


def _measure(model: nn.Module, matrices: dict[str, Matrix], example_inputs: Any) -> dict[str, Tensor]:
    """The mean squares of the inputs of each matrix that the examples reach."""
    statistics = measure_examples(model, matrices, example_inputs)
    found = {name: squares for name in matrices if (squares := statistics.mean_squares(name)) is not None}
    if missed := [name for name in matrices if name not in found]:
        warnings.warn(
            f"example_inputs never reach {len(missed)} layer(s), such as {missed[0]}, which will lose more",
            stacklevel=3,
        )
    return found


def _convert_stack(
    weights: Tensor, matrix: Matrix, quant_format: QuantFormat, input_squares: Tensor | None
) -> QuantizedStack:
    if weights.is_meta:
        raise TypeError("a weight on the meta device cannot be quantized")
    packed = quantize_weights(weights.mT if matrix.is_transposed else weights, quant_format, input_squares)
    return QuantizedStack(packed).to(weights.device)


def _convert(
    linear: nn.Linear, by_weight: dict[Tensor, QuantizedLinear], quant_format: QuantFormat, input_squares: Tensor | None
) -> QuantizedLinear:
    """Layers that share a float weight go on sharing the quantized one, through `by_weight`."""
    bits = quant_format.bits
    if twin := by_weight.get(linear.weight):
        if twin.bits != bits:
            raise ValueError(f"it shares its weight with a layer of {twin.bits} bits, so it cannot have {bits}")
        layer = linear_from_packed(packed_weight(twin), linear.weight.dtype)
        tie(layer, twin)
    else:
        layer = quantize_linear(linear, quant_format, input_squares)
        if isinstance(linear.weight, nn.Parameter):  # a parametrized weight is made anew on each access
            by_weight[linear.weight] = layer
    layer.bias = linear.bias
    return layer.train(linear.training)
