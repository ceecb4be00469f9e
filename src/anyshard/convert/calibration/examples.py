"""Runs a model that is in memory on its user's example inputs."""

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from anyshard.convert.calibration.intercepting import products_through
from anyshard.convert.calibration.statistics import InputStatistics
from anyshard.models.matrices import Matrix


def measure_examples(model: nn.Module, matrices: Mapping[str, Matrix], example_inputs: Any) -> InputStatistics:
    """Calls the model in eval mode, so that dropout is off and no running statistic moves."""
    statistics = InputStatistics(model, matrices)

    def product(name: str, expert: int | None, x: Tensor) -> Tensor:
        statistics.add(name, expert, x)
        matrix = matrices[name]
        weight = attrgetter(matrix.parameter)(model)
        weight = weight if expert is None else weight[expert]
        return functional.linear(x.to(weight.dtype), weight.T if matrix.is_transposed else weight)

    modes, count = {module: module.training for module in model.modules()}, 0
    try:
        with torch.no_grad(), products_through(product, model.eval(), matrices):
            for example in _examples(example_inputs):
                _call(model, example)
                count += 1
    finally:
        for module, was_training in modes.items():
            module.training = was_training
    if not count:
        raise ValueError("example_inputs is empty")
    return statistics


def _examples(example_inputs: Any) -> Iterable[Any]:
    if isinstance(example_inputs, (Tensor, tuple, Mapping)):
        return [example_inputs]
    if isinstance(example_inputs, (str, bytes)) or not isinstance(example_inputs, Iterable):
        raise TypeError(
            "example_inputs must be a tensor, a tuple of arguments, a dict of keyword arguments, or an iterable of "
            f"those, and not a {type(example_inputs).__name__}"
        )
    return example_inputs


def _call(model: nn.Module, example: Any) -> None:
    try:
        if isinstance(example, Mapping):
            model(**example)
        elif isinstance(example, (tuple, list)):  # a DataLoader makes lists of tuples
            model(*example)
        else:
            model(example)
    except Exception as error:
        error.add_note(
            "It was raised on example_inputs. Each example must hold just the arguments of one call of the model."
        )
        raise
