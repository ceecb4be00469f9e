"""Sends every product with a model's matrices through one function, whatever code surrounds them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from anyshard._torch import has_own_forward
from anyshard.models.experts import ExpertsSpec, Stack, experts_spec
from anyshard.models.matrices import Matrix
from anyshard.models.moe_forward import ExpertsForward
from anyshard.models.survey import join

# Takes a matrix's name, the index of an expert or None, and an input. Returns `input @ weight.T`, with no bias.
Product = Callable[[str, int | None, Tensor], Tensor]


@contextmanager
def products_through(product: Product, model: nn.Module, matrices: Mapping[str, Matrix]) -> Iterator[None]:
    """Within it, these matrices' modules call `product`. An expert's is called only for the rows that choose it."""
    with ExitStack() as restore:
        for name, module in model.named_modules(remove_duplicate=False):
            if has_own_forward(module):  # which it has been given under another name
                continue
            if name in matrices:
                forward: Any = partial(_linear_forward, partial(product, name, None), module)
            elif (spec := experts_spec(module)) and (stacks := _stack_products(product, name, spec, matrices)):
                forward = _ExpertsForward(module, spec, stacks)
            else:
                continue
            restore.enter_context(forward_replaced(module, forward))
        yield


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """For a module that runs its class's `forward`."""
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


def _linear_forward(multiply: Callable[[Tensor], Tensor], layer: Any, input: Tensor) -> Tensor:
    output = multiply(input)
    return output if layer.bias is None else output + layer.bias.to(output.dtype)


class _StackProduct(nn.Module):
    """Is called like a `QuantizedStack`."""

    def __init__(self, product: Product, name: str, outputs: int) -> None:
        super().__init__()
        self._multiply, self._outputs = partial(product, name), outputs

    def forward(self, input: Tensor, rows: Tensor, experts: Tensor) -> Tensor:
        chosen, counts = (each.tolist() for each in experts.unique_consecutive(return_counts=True))
        outputs = [self._multiply(expert, input[own]) for expert, own in zip(chosen, rows.split(counts))]
        return torch.cat(outputs) if outputs else input.new_zeros(0, self._outputs)


def _stack_products(
    product: Product, owner: str, spec: ExpertsSpec, matrices: Mapping[str, Matrix]
) -> dict[str, _StackProduct]:
    names = {stack: join(owner, stack.name) for stack in spec.stacks}
    return {
        stack.name: _StackProduct(product, name, stack.outputs) for stack, name in names.items() if name in matrices
    }


class _ExpertsForward(ExpertsForward):
    def __init__(self, module: nn.Module, spec: ExpertsSpec, stacks: Mapping[str, _StackProduct]) -> None:
        super().__init__(module, spec)
        self._stacks = stacks

    def _own(self, stack: Stack, name: str, dim: int) -> Any:
        return self._stacks[name] if name in self._stacks else super()._own(stack, name, dim)
