"""Recognizes the float layers that can be replaced: torch's, and transformers' variants of them."""

from typing import cast

from torch import Tensor, nn


def is_transposed(module: nn.Module) -> bool:
    """Whether it is transformers' Conv1D, a linear layer whose weight is stored transposed."""
    return _is_named(module, "Conv1D")


def _is_named(module: nn.Module, class_name: str) -> bool:
    """Recognizes one of transformers' classes without importing it."""
    return type(module).__name__ == class_name and type(module).__module__.startswith("transformers.")


def is_linear(module: nn.Module) -> bool:
    """Whether it is a plain linear layer. A subclass with a forward of its own does not count, unless it is known."""
    return type(module).forward is nn.Linear.forward or is_transposed(module) or _is_named(module, "FalconLinear")


def linear_shape(module: nn.Module) -> tuple[int, int]:
    """A linear layer's numbers of outputs and inputs."""
    rows, columns = cast(Tensor, module.weight).shape
    return (columns, rows) if is_transposed(module) else (rows, columns)


def is_plain_embedding(module: nn.Module) -> bool:
    """Whether it is a lookup, perhaps times `embed_scale`."""
    is_known = type(module) is nn.Embedding or type(module).__name__.endswith("ScaledWordEmbedding")
    return is_known and module.max_norm is None and not module.scale_grad_by_freq and not module.sparse
