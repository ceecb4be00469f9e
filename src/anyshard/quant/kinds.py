"""Recognizes float linear layers: torch's, and transformers' Conv1D, whose weight is stored transposed."""

from typing import Any

from torch import nn


def is_transposed(module: nn.Module) -> bool:
    # By name, so that transformers need not be imported.
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def is_linear(module: nn.Module) -> bool:
    """A subclass with a forward of its own is not."""
    return is_transposed(module) or type(module).forward is nn.Linear.forward


def linear_shape(module: Any) -> tuple[int, int]:
    """The numbers of outputs and inputs."""
    rows, columns = module.weight.shape
    return (columns, rows) if is_transposed(module) else (rows, columns)
