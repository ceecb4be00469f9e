"""Reductions. Over a sharded dim, the ranks exchange partial results and never the input."""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import Any

import torch
from torch import Tensor

from anyshard.tensor.rules.arithmetic import flat_indices, reduce_partial, widened
from anyshard.tensor.rules.call import Arguments, Call
from anyshard.tensor.rules.registry import decomposed, rule
from anyshard.tensor.rules.sharding import KEEP_WHOLE, Decomposition, Label, Rule
from anyshard.tensor.rules.solution import LocalShards

aten = torch.ops.aten
Dims = Sequence[int] | None
# The reduction that combines the ranks' results of each op.
_REDUCE_OPS = {"sum": "sum", "nansum": "sum", "count_nonzero": "sum", "prod": "prod", "any": "max", "all": "min"}


def _reduced_dims(call: Call) -> list[int]:
    if call.name in ("any", "all") and call.get("dim") == []:  # for these two, no dims means none
        return []
    return call.first.dims(call.get("dim"))


@rule("mode kthvalue")
def over_dims(call: Call, **options: Any) -> Rule:
    """The rule of a reduction. Its reduced dims stay whole, unless `options` has a `reduce`."""
    x = call.first
    dims = _reduced_dims(call)
    output: list[Label] = []
    for dim in range(x.ndim):
        if dim not in dims:
            output.append(dim)
        elif call.get("keepdim"):
            output.append(KEEP_WHOLE)
    return Rule({"self": range(x.ndim)}, [output], **options)


def _decomposed_if_sharded(call: Call, define: Callable[[Tensor, list[int], bool], Any]) -> Rule | Decomposition:
    """Uses `define(x, dims, keepdim)` if a reduced dim is sharded, and otherwise the op's own kernel."""
    dims = _reduced_dims(call)
    keepdim = bool(call.get("keepdim"))
    if call.first.is_sharded(dims):
        return Decomposition(lambda x, *_, **__: define(x, dims, keepdim))
    return over_dims(call)


@rule("sum nansum mean prod count_nonzero any all")
def _accumulate(call: Call) -> Rule | Decomposition:
    x = call.first
    dims = _reduced_dims(call)
    op = call.op
    dtype = call.requested_dtype
    if "dtype" in call.arguments and dtype.is_floating_point and dtype.itemsize < 4 and x.is_sharded(dims):
        # Rounding each rank's part would lose what torch's wider accumulator keeps.
        return Decomposition(lambda x, *args, **_: op(x.to(dtype), *args, dtype=torch.float32).to(dtype))
    is_inexact = dtype.is_floating_point or dtype.is_complex
    linear = ("self",) if call.name in ("sum", "mean") and is_inexact and dtype is x.dtype else ()
    if call.name != "mean":
        return over_dims(call, reduce=_REDUCE_OPS[call.name], linear=linear)

    def mean(shards: LocalShards, args: Arguments) -> Tensor:
        if not is_inexact or not shards.is_sharded("self", dims):
            return op(**args)
        return args["self"].sum(dims, bool(call.get("keepdim")), dtype=dtype) / prod(x.shape[d] for d in dims)

    return over_dims(call, reduce="sum", linear=linear, local=mean)


@rule("amax amin max.default min.default")
def _extreme(call: Call) -> Rule:
    return over_dims(call, reduce="max" if call.name in ("amax", "max") else "min")


@rule("_is_all_true _is_any_true")
def _is_true(call: Call) -> Decomposition:
    return Decomposition(torch.all if "all" in call.name else torch.any)


@decomposed("aminmax")
def _both_extremes(x: Tensor, *, dim: int | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    dims = [] if dim is None else [dim]
    return x.amin(dims, keepdim), x.amax(dims, keepdim)


@rule("argmax argmin max.dim min.dim")
def _extreme_position(call: Call) -> Rule | Decomposition:
    name = call.name
    if call.first.dtype is torch.bool and name.startswith("arg"):
        return over_dims(call)  # which raises

    def find(x: Tensor, dims: list[int], keepdim: bool) -> Tensor | tuple[Tensor, Tensor]:
        best = reduce_partial(x.amax(dims, True) if "max" in name else x.amin(dims, True))
        is_best = (x == best) | x.isnan()
        first = torch.where(is_best, flat_indices(x, dims), x.numel()).amin(dims, keepdim)
        if name.startswith("arg"):
            return first
        if not keepdim:
            best = best.squeeze(dims)
        return best, reduce_partial(first)

    return _decomposed_if_sharded(call, find)


@rule("var.correction std.correction var_mean.correction std_mean.correction")
def _variance(call: Call) -> Rule | Decomposition:
    name = call.name
    dtype = call.first.dtype
    correction = 1 if call["correction"] is None else call["correction"]
    if not (dtype.is_floating_point or dtype.is_complex):
        return over_dims(call)

    def variance(x: Tensor, dims: list[int], keepdim: bool) -> Tensor | tuple[Tensor, Tensor]:
        x = widened(x)
        count = prod(x.shape[dim] for dim in dims)
        rough_mean = reduce_partial(x.mean(dims, keepdim=True))
        # The second pass also measures the first one's rounding error, and takes it out.
        offsets = x - rough_mean
        sums = [offsets.sum(dims, True), offsets.abs().square().sum(dims, True).to(x.dtype)]
        drift, squares = reduce_partial(torch.stack(sums)).unbind()
        spread = (squares.abs() - drift.abs().square() / count).clamp(min=0) / max(count - correction, 0)
        if "std" in name:
            spread = spread.sqrt()
        spread = spread.to(dtype.to_real())
        mean = torch.where(drift.isfinite(), rough_mean + drift / count, rough_mean).to(dtype)
        if not keepdim:
            spread = spread.squeeze(dims)
            mean = mean.squeeze(dims)
        return (spread, mean) if name.endswith("mean") else spread

    return _decomposed_if_sharded(call, variance)


@rule("linalg_vector_norm")
def _norm(call: Call) -> Rule | Decomposition:
    power = call["ord"]
    dtype = call.requested_dtype
    if not (call.first.dtype.is_floating_point or call.first.dtype.is_complex):
        return over_dims(call)

    def norm(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
        magnitudes = widened(x.to(dtype)).abs()
        if abs(power) == inf:
            result = magnitudes.amax(dims, keepdim) if power > 0 else magnitudes.amin(dims, keepdim)
        elif power == 0:
            result = (magnitudes != 0).sum(dims, keepdim)
        else:
            result = magnitudes.pow_(power).sum(dims, keepdim).pow(1 / power)
        return result.to(dtype.to_real())

    return _decomposed_if_sharded(call, norm)


@decomposed("norm")
def _old_norm(x: Tensor, power: float | None, dims: Dims = None, keepdim: bool = False, **options: Any) -> Tensor:
    if power is None:
        power = 2
    if not dims:  # to this op, an empty list means all dims
        dims = None
    return torch.linalg.vector_norm(x, power, dims, keepdim, **options)


@decomposed("dist")
def _distance(a: Tensor, b: Tensor, power: float) -> Tensor:
    return torch.linalg.vector_norm(a - b, power)


@rule("logsumexp")
def _logsumexp(call: Call) -> Rule | Decomposition:
    def logsumexp(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
        dtype = torch.result_type(x, 1.0)
        x = widened(x.to(dtype))
        shift = (x.real if x.is_complex() else x).amax(dims, keepdim=True).nan_to_num(0, 0, 0)
        result = ((x - shift).exp().sum(dims, keepdim=True).log() + shift).to(dtype)
        return result if keepdim else result.squeeze(dims)

    return _decomposed_if_sharded(call, logsumexp)


@rule("trace")
def _trace(call: Call) -> Decomposition | None:
    return Decomposition(lambda x: x.triu().tril().sum()) if call.first.ndim == 2 else None
