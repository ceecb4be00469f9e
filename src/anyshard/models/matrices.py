"""The weights of a model that can be quantized: linear layers, stacks of experts, and embeddings' tables."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import nn

from anyshard.models.experts import experts_spec
from anyshard.models.survey import Survey, join
from anyshard.parallel.tensor import is_split
from anyshard.quant import is_linear, is_transposed, linear_shape
from anyshard.spec.quant_format import QuantFormat
from anyshard.spec.widths import Widths, bits_by_pattern

# The output layer's errors go straight into the logits. With this many more bits they are a few percent of the loss.
_OUTPUT_EXTRA_BITS = 2


class Matrix(NamedTuple):
    """A linear layer's weight, a stack of them, or a table with an output for each id."""

    parameter: str  # its full name
    outputs: int
    inputs: int
    is_transposed: bool
    experts: int | None = None  # for a stack

    @property
    def size(self) -> int:
        return (self.experts or 1) * self.outputs * self.inputs

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return () if self.experts is None else (self.experts,)

    @property
    def expert_indices(self) -> Sequence[int | None]:
        """Just None, if it is no stack."""
        return [None] if self.experts is None else range(self.experts)


def all_matrices(model: nn.Module, *, every_name: bool = False) -> dict[str, Matrix]:
    """Each of a float model's, by the name of the quantized module that would take its place."""
    matrices = {}
    for name, module in model.named_modules(remove_duplicate=not every_name):
        if is_linear(module) and not is_split(module):
            matrices[name] = Matrix(join(name, "weight"), *linear_shape(module), is_transposed(module))
        elif spec := experts_spec(module):
            for stack in spec.stacks:
                full_name = join(name, stack.name)
                matrices[full_name] = Matrix(full_name, stack.outputs, stack.inputs, stack.is_transposed, stack.experts)
    return matrices


def matrices_to_quantize(model: nn.Module) -> dict[str, Matrix]:
    """Those that need not stay in floats."""
    fixed = Survey(model).fixed
    return {name: matrix for name, matrix in all_matrices(model).items() if name not in fixed}


def all_tables(model: nn.Module) -> dict[str, Matrix]:
    """Each embedding's. anyshard quantizes one only as a tied output layer, but other tools' files may hold any so."""
    tables = {
        name: module.weight
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) and not is_split(module)
    }
    return {name: Matrix(join(name, "weight"), len(each), each.shape[1], False) for name, each in tables.items()}


def free_tables(model: nn.Module) -> dict[str, Matrix]:
    """Those that need not stay in floats."""
    fixed = Survey(model).fixed
    return {name: table for name, table in all_tables(model).items() if name not in fixed}


def first_users(model: nn.Module, matrices: Mapping[str, Matrix]) -> dict[str, str]:
    """For each matrix, the first that has the same weight. That is itself, unless it is tied."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    first: dict[object, str] = {}
    # A parametrized weight is no parameter, so its module stands for it.
    weights = {name: parameters.get(each.parameter) for name, each in matrices.items()}
    return {
        name: first.setdefault(model.get_submodule(name) if weight is None else weight, name)
        for name, weight in weights.items()
    }


def output_layers(model: nn.Module, matrices: Mapping[str, Matrix]) -> list[str]:
    """The matrices that give the logits, and any that share their weights."""
    users = first_users(model, matrices)
    outputs = {users[name] for name in Survey(model).vocabulary & matrices.keys()}
    return [name for name in matrices if users[name] in outputs]


def named_bits(widths: Widths, model: nn.Module, matrices: Mapping[str, Matrix]) -> dict[str, int]:
    """The widths that `layer_bits` sets. One that it sets for a tied weight holds for all the weight's layers."""
    users, by_user = first_users(model, matrices), dict[str, int]()
    for name, bits in bits_by_pattern(matrices, widths.layer_bits).items():
        if (earlier := by_user.setdefault(users[name], bits)) != bits:
            raise ValueError(f"{name} shares its weight with a layer of {earlier} bits, so it cannot have {bits}")
    return {name: by_user[users[name]] for name in matrices if users[name] in by_user}


def requested_formats(widths: Widths, model: nn.Module, matrices: Mapping[str, Matrix]) -> dict[str, QuantFormat]:
    """The unsized format of each of a float model's matrices, for a request that has `bits`."""
    assert widths.bits is not None
    wider = dict.fromkeys(output_layers(model, matrices), min(8, widths.bits + _OUTPUT_EXTRA_BITS))
    chosen = dict.fromkeys(matrices, widths.bits) | wider | named_bits(widths, model, matrices)
    return {name: widths.format_at(bits, matrices[name].inputs) for name, bits in chosen.items()}
