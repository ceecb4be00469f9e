"""The `forward` of a module of experts whose weights are quantized, split, or both."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from anyshard.distributed import MeshContext
from anyshard.layout import Ranges
from anyshard.models.experts import ExpertsSpec, Stack
from anyshard.parallel.tensor import (
    OwnFeatures,
    Region,
    Split,
    copy_to_region,
    gather_from_region,
    linear_from_float32,
    linear_to_float32,
    narrow_dtype,
    reduce_from_region,
)
from anyshard.quant import QuantizedStack
from anyshard.tensor import take

Linear = Callable[[Tensor, Tensor], Tensor]


class _Routes(NamedTuple):
    """Pairs of a row of the input and an expert, with each expert's together."""

    rows: Tensor
    experts: Tensor


class LowRankFactors(NamedTuple):
    """What an adapter adds to each weight of a stack: `up @ down`."""

    down: Tensor  # (experts, rank, inputs)
    up: Tensor  # (experts, outputs, rank)


class ExpertsForward:
    """Runs all of a layer's chosen experts with one grouped product for each stack."""

    def __init__(self, module: nn.Module, spec: ExpertsSpec) -> None:
        self.module: Any = module
        self.spec = spec
        self.adapters: dict[str, list[LowRankFactors]] = {}  # by the stack's name, during a call

    def __call__(self, hidden_states: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
        run: Any = self._run_all_pairs if self.spec.takes_all_pairs else self._run_chosen
        return run(hidden_states, *args, **kwargs).to(hidden_states.dtype)

    def _run_chosen(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts, order = top_k_index.flatten().sort(stable=True)
        routes = _Routes(order // top_k_index.shape[1], experts)
        addends = self._own_addends(x, routes)
        bias = getattr(self.module, self.spec.down.bias)[top_k_index] if self.spec.down.bias else None
        if self.spec.has_output_norm:  # which needs each expert's whole output
            outputs = self._sum_over_ranks(_scatter(addends, order, len(order))).to(x.dtype)
            outputs = outputs if bias is None else outputs + bias.flatten(0, 1)
            outputs = self.module._apply_post_expert_norm(outputs, top_k_index.flatten())
            return (outputs.unflatten(0, top_k_index.shape) * top_k_weights.unsqueeze(-1)).sum(1)
        weights = self._enter(top_k_weights, top_k_weights.dtype).reshape(-1, 1)[order]
        result = self._sum_over_ranks(_scatter(addends * weights, routes.rows, len(x)))
        return result if bias is None else result + (bias * top_k_weights.unsqueeze(-1)).sum(1)

    def _run_all_pairs(self, x: Tensor) -> Tensor:
        """A row of zeros gives zeros, and so does its gradient."""
        rows = x.any(-1).nonzero().flatten()
        routes = _Routes(rows, rows * self.spec.up.experts // max(1, len(x)))
        return self._sum_over_ranks(_scatter(self._own_addends(x, routes), rows, len(x)))

    def _own_addends(self, x: Tensor, routes: _Routes) -> Tensor:
        """What this rank's inner features add to each pair's output."""
        inner = self._up(x, routes)
        if self.spec.takes_all_pairs:
            gate, up = inner.chunk(2, dim=-1)
            inner = up * self.module.act_fn(gate)
        else:
            inner = self.module._apply_gate(inner) if self.spec.gates else self.module.act_fn(inner)
        return self._down(inner, _Routes(torch.arange(len(inner), device=inner.device), routes.experts))

    def _up(self, x: Tensor, routes: _Routes) -> Tensor:
        stack = self.spec.up
        weight = self._own(stack, stack.name, stack.output_dim)
        if isinstance(weight, nn.Module):
            inner = weight(self._enter(x, torch.float32), *routes).to(x.dtype)
        elif narrow := narrow_dtype(x, weight):
            inner = _multiply(self._enter(x, torch.float32), weight, stack, routes, partial(_from_float32, narrow))
        else:
            inner = _multiply(self._enter(x, x.dtype), weight, stack, routes, functional.linear)
        if self.adapters.get(stack.name):
            inner = self._with_adapters(inner, self._enter(x, torch.float32), stack, routes)
        if stack.bias is None:
            return inner
        return inner + self._own(stack, stack.bias, 1)[routes.experts].to(inner.dtype)

    def _down(self, inner: Tensor, routes: _Routes) -> Tensor:
        stack = self.spec.down
        weight = self._own(stack, stack.name, stack.input_dim)
        if isinstance(weight, nn.Module):
            addends = weight(inner, *routes)
        elif narrow := narrow_dtype(inner, weight):
            addends = _multiply(inner, weight, stack, routes, partial(_to_float32, narrow))
        else:
            addends = _multiply(inner, weight, stack, routes, functional.linear)
        return self._with_adapters(addends, inner, stack, routes)

    def _with_adapters(self, y: Tensor, x: Tensor, stack: Stack, routes: _Routes) -> Tensor:
        outputs, inputs = self.own_features(stack)
        untransposed = stack._replace(is_transposed=False)
        for down, up in self.adapters.get(stack.name, ()):
            down, up = take(self._shared(down), 2, inputs), take(self._shared(up), 1, outputs)
            low = _multiply(x.to(down.dtype), down, untransposed, routes, functional.linear)
            in_order = _Routes(torch.arange(len(low), device=low.device), routes.experts)
            y = y + _multiply(low, up, untransposed, in_order, functional.linear).to(y.dtype)
        return y

    def own_features(self, stack: Stack) -> tuple[Ranges, Ranges]:
        """The outputs and the inputs of a stack that this rank works on."""
        return [(0, stack.outputs)], [(0, stack.inputs)]

    def _shared(self, whole: Tensor) -> Tensor:
        """Takes a tensor that all ranks hold, and use for their own features."""
        return whole

    def _own(self, stack: Stack, name: str, dim: int) -> Any:
        """This rank's part of a stack or of its bias, which has the inner features along `dim`.

        A module in place of a tensor is called like a `QuantizedStack`.
        """
        return getattr(self.module, name)

    def _enter(self, x: Tensor, gradient_dtype: torch.dtype) -> Tensor:
        return x

    def _sum_over_ranks(self, addend: Tensor) -> Tensor:
        return addend


class SplitExpertsForward(ExpertsForward):
    """The same for a rank that has some inner features of every expert. The ranks' results are added once."""

    def __init__(self, module: nn.Module, spec: ExpertsSpec, region: Region, inner: Split) -> None:
        super().__init__(module, spec)
        self._region = region
        self._features = {
            spec.up: OwnFeatures(region.context, spec.up_split(inner)),
            spec.down: OwnFeatures(region.context, inner),
        }

    def __call__(self, hidden_states: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
        try:
            return super().__call__(hidden_states, *args, **kwargs)
        finally:
            self._region.close()

    def _run_chosen(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """All ranks take the first one's routing, as another CPU may break a near tie the other way."""
        routing = _first_ranks(
            torch.stack([top_k_index.double(), top_k_weights.detach().double()]), self._region.context
        )
        return super()._run_chosen(x, routing[0].long(), _with_values(top_k_weights, routing[1]))

    def _run_all_pairs(self, x: Tensor) -> Tensor:
        context, is_chosen = self._region.context, x.any(-1).float()
        differs = (reduce_from_region(is_chosen, context) % context.size).any()
        return super()._run_all_pairs(_with_values(x, _first_ranks(x.detach(), context)) if differs else x)

    def _own(self, stack: Stack, name: str, dim: int) -> Any:
        member = getattr(self.module, name)
        return member if isinstance(member, QuantizedStack) else self._features[stack].part_of(member, dim)

    def own_features(self, stack: Stack) -> tuple[Ranges, Ranges]:
        (outputs, inputs), own = super().own_features(stack), self._features[stack].used
        return (own, inputs) if stack == self.spec.up else (outputs, own)

    def _shared(self, whole: Tensor) -> Tensor:
        return copy_to_region(whole, self._region.context)

    def _enter(self, x: Tensor, gradient_dtype: torch.dtype) -> Tensor:
        return self._region.enter(x, gradient_dtype)

    def _sum_over_ranks(self, addend: Tensor) -> Tensor:
        return self._region.reduce(addend)


class GatheringExpertsForward(SplitExpertsForward):
    """The same where the last stack is quantized and divided by its outputs. A rank adds zeros to the others'."""

    def __init__(self, module: nn.Module, spec: ExpertsSpec, region: Region, inner: Split, outputs: Split) -> None:
        super().__init__(module, spec, region, inner)
        self.inner = inner
        used = outputs.used[region.context.rank]
        self.own_outputs = slice(*used[0]) if used else slice(0, 0)

    def own_features(self, stack: Stack) -> tuple[Ranges, Ranges]:
        if stack == self.spec.up:
            return super().own_features(stack)
        return [(self.own_outputs.start, self.own_outputs.stop)], [(0, stack.inputs)]

    def _down(self, inner: Tensor, routes: _Routes) -> Tensor:
        context, own = self._region.context, self.own_outputs
        assert self.inner.runs is not None
        whole = copy_to_region(gather_from_region(inner.float(), context, -1, self.inner.runs), context)
        return functional.pad(super()._down(whole, routes), (own.start, self.spec.down.outputs - own.stop))


def _first_ranks(own: Tensor, context: MeshContext) -> Tensor:
    """As a sum, which transforms and the compiler can follow."""
    return reduce_from_region(own if context.rank == 0 else torch.zeros_like(own), context)


def _with_values(x: Tensor, values: Tensor) -> Tensor:
    """These values, whose gradient goes to `x`."""
    return values.to(x.dtype) + (x - x.detach()) if x.requires_grad else values.to(x.dtype)


def _multiply(x: Tensor, weight: Tensor, stack: Stack, routes: _Routes, linear: Linear) -> Tensor:
    """The grouped product for float weights."""
    experts, counts = (each.tolist() for each in routes.experts.unique_consecutive(return_counts=True))
    weight = weight.mT if stack.is_transposed else weight
    # Indexing would make a gradient of the whole stack for each expert.
    weights: Any = weight.unbind() if weight.requires_grad and torch.is_grad_enabled() else weight
    if not experts:
        return linear(x[routes.rows], weights[0])
    return torch.cat([linear(rows, weights[expert]) for expert, rows in zip(experts, x[routes.rows].split(counts))])


def _from_float32(narrow: torch.dtype, x: Tensor, weight: Tensor) -> Tensor:
    return linear_from_float32(x, weight.to(narrow), None)


def _to_float32(narrow: torch.dtype, x: Tensor, weight: Tensor) -> Tensor:
    return linear_to_float32(x.to(narrow), weight.to(narrow))


def _scatter(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """A matrix of `count` rows, to which each row of `values` is added where `rows` says."""
    return values.new_zeros(count, values.shape[1]).index_add_(0, rows, values)
