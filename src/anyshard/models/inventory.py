"""Says how each of a model's weights is held, with the same weight of all its layers taken together."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from anyshard.models.matrices import all_matrices, all_tables
from anyshard.models.survey import Survey, parent_of
from anyshard.quant import QuantFormat

_MOST_NAMED = 8


class Weight(NamedTuple):
    """A parameter, under the first of its names."""

    name: str
    parameter: Tensor
    quant_format: QuantFormat | None  # sized, for each expert if it is a stack
    experts: int  # 1 if it is no stack

    @property
    def nbytes(self) -> int:
        return self.experts * self.quant_format.nbytes if self.quant_format else self.parameter.nbytes

    @property
    def block(self) -> str:
        """Its name with a * for each layer's number."""
        return re.sub(r"(?<![^.])\d+(?=\.)", "*", self.name.removesuffix(".weight"))


def list_weights(model: nn.Module, formats: Mapping[str, QuantFormat]) -> list[Weight]:
    """The parameters of a float model, as they will be held. `formats` are those of the matrices to quantize."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    packed = {
        parameters[matrix.parameter]: (formats[name].sized(matrix.outputs, matrix.inputs), matrix.experts or 1)
        for name, matrix in (all_matrices(model) | all_tables(model)).items()
        if name in formats and matrix.parameter in parameters
    }
    return [Weight(name, each, *packed.get(each, (None, 1))) for name, each in model.named_parameters()]


def warn_of_floats(
    model: nn.Module,
    formats: Mapping[str, QuantFormat],
    stacklevel: int,
    *,
    by_choice: Collection[str] = (),
    skipped: Sequence[str] = (),
) -> None:
    """Names the matrices that stay in floats, unless they are just the tables that do in any model.

    `by_choice` are parameters that the user has left out, and `skipped` are layers that were asked for in vain.
    """
    survey, weights = Survey(model), list_weights(model, formats)
    in_floats = [each for each in weights if each.quant_format is None and each.parameter.ndim > 1]
    in_floats = [each for each in in_floats if not any(name in by_choice for name in survey.names[each.parameter])]
    if not skipped and all(survey.is_usual_table(parent_of(each.name)) for each in in_floats):
        return
    sizes: Counter[str] = Counter()
    members = Counter(weight.block for weight in in_floats)
    for weight in in_floats:
        sizes[weight.block if members[weight.block] > 1 else weight.name.removesuffix(".weight")] += weight.nbytes
    whole = sum(weight.nbytes for weight in weights)
    named = [f"{block} ({nbytes / whole:.1%})" for block, nbytes in sizes.most_common(_MOST_NAMED)]
    more = f", and {len(sizes) - _MOST_NAMED} smaller" if len(sizes) > _MOST_NAMED else ""
    warnings.warn(
        f"left in floats, with {sizes.total() / whole:.1%} of the weights' bytes: {', '.join(named)}{more}",
        stacklevel=stacklevel + 1,
    )
