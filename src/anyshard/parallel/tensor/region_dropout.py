"""Gives the dropout within a region this rank's part of the mask that one process would draw."""

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from anyshard import _torch
from anyshard.distributed import MeshContext
from anyshard.distributed.generators import own_numbers
from anyshard.layout import Indices, Shape, everything
from anyshard.parallel.masks import next_mask
from anyshard.parallel.tensor.randomness import SharedRandomness
from anyshard.parallel.tensor.split import Split
from anyshard.system.environment import draws_exactly
from anyshard.tensor import Output, draw_mask, fixed, in_graph, run_or_record
from anyshard.tensor.rules import memory_order, put, widened

aten = torch.ops.aten
# The other functions that draw, in all their forms.
_NAMES = """
    rand randn randint randperm rand_like randn_like randint_like bernoulli normal uniform multinomial poisson
    exponential rrelu gumbel_softmax dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout
""".split()  # noqa: SIM905
_DRAWING = {
    getattr(owner, form)
    for owner in (torch, Tensor, functional)
    for name in _NAMES
    for form in (name, f"{name}_")
    if hasattr(owner, form)
}


class InnerSplits(NamedTuple):
    """How the tensors within a region are divided: by their last dim, or as (batch, heads, queries, keys)."""

    features: Split
    heads: Split | None = None


class RegionDropout(TorchFunctionMode):
    """It is on while a sublayer trains. It sees calls and not draws, so a rank with no features sees them too.

    A compiled call has it on `everywhere`, since the compiler may draw its seeds before the ranks have agreed on them.
    """

    def __init__(self, randomness: SharedRandomness, everywhere: bool = False) -> None:
        super().__init__()
        self._randomness, self._everywhere = randomness, everywhere

    @_torch.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        region = self._randomness.own_region
        if region is None and not (self._everywhere and torch.compiler.is_dynamo_compiling()):
            return func(*args, **kwargs)
        if func is torch.dropout and len(args) == 3:
            return _dropout(region, *args)
        if func is functional.dropout:
            return _dropout(region, *args, **kwargs)
        draws = func in _DRAWING and kwargs.get("training", True)
        if func is functional.scaled_dot_product_attention:
            draws = (args[4] if len(args) > 4 else kwargs.get("dropout_p", 0)) > 0
            if draws and (args[0] if args else kwargs["query"]).is_cpu:
                return _attention(region, *args, **kwargs)
        if not draws:
            return func(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            raise NotImplementedError(f"a compiled split model can draw random numbers for dropout alone, not {func}")
        with region.shared_numbers(), own_numbers(region.context):
            return func(*args, **kwargs)


def _dropout(region: Any, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not (training and 0 < p < 1):
        return functional.dropout(input, p, training, inplace)
    if region is None:
        mask = in_graph(_whole_mask, input.detach(), 1 - p)
    else:
        with region.shared_numbers():
            mask = in_graph(_own_mask, input.detach(), region.context, *region.inner, 1 - p)
    noise = mask.to(input.dtype) / (1 - p)
    return input.mul_(noise) if inplace else input * noise


def _attention(
    region: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """With dropout, torch too computes all the weights on the CPU, but it cannot be given the mask."""
    casts = torch.is_autocast_enabled("cpu") and query.dtype is not torch.float64
    dtype = torch.get_autocast_dtype("cpu") if casts else query.dtype
    query, key, value = (widened(x.to(dtype)) for x in (query, key, value))
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    with torch.autocast("cpu", enabled=False):
        scores = query @ key.transpose(-2, -1) * (query.shape[-1] ** -0.5 if scale is None else scale)
        if is_causal:
            scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -inf)
        if attn_mask is not None:
            scores = scores.masked_fill(~attn_mask, -inf) if attn_mask.dtype is torch.bool else scores + attn_mask
        weights = aten._safe_softmax(scores, -1)
        return (_dropout(region, weights, dropout_p) @ value).to(dtype)


def _whole_mask(x: Tensor, probability: float) -> Tensor:
    return _drawn(x, lambda mask: mask.bernoulli_(probability))


def _own_mask(x: Tensor, context: MeshContext, features: Split, heads: Split | None, probability: float) -> Tensor:
    dim, split = (1, heads) if heads and x.ndim == 4 else (x.ndim - 1, features)
    padded, can_be_exact = split.padded[context.rank], x.is_cpu and x.ndim > 0
    own_order, is_compiled = _order_of(x), _torch.is_being_traced()

    def fill(mask: Tensor) -> None:
        if not is_compiled and (of_batch := next_mask()):  # the batch is divided too
            fits = mask.ndim > 1 and mask.shape[dim] == padded.size
            if all(context.all_gather_json(fits)):
                indices = dim, _feature_indices(split, context.rank)
            else:
                indices, of_batch = None, of_batch._replace(call=(*of_batch.call, context.rank))
            mask.copy_(of_batch.draw(mask.shape, 1 - probability, mask, indices))
            return
        whole_shape = [*mask.shape[:dim], split.size, *mask.shape[dim + 1 :]]
        fits = can_be_exact and draws_exactly() and mask.shape[dim] == padded.size
        # A size can match by chance on one rank, so all must agree.
        shapes, orders = zip(*context.all_gather_json([fits and whole_shape, own_order]))
        if any(shape != whole_shape for shape in shapes):
            with own_numbers(context):
                mask.bernoulli_(probability)
            return
        # A rank with a single feature cannot tell where that dim lies in memory.
        order = orders[max(range(context.size), key=lambda rank: split.padded[rank].size)]
        selection = list(everything(whole_shape))
        selection[dim] = Indices.of(split.used[context.rank])
        own = draw_mask(tuple(whole_shape[each] for each in order), [selection[each] for each in order], probability)
        put(mask.permute(order), order.index(dim), Indices.of(padded.real), own)

    return _drawn(x, fill)


def _feature_indices(split: Split, rank: int) -> tuple[int, ...]:
    """For each of a rank's features, its index among all. Those that only pad get any."""
    indices = [0] * split.padded[rank].size
    places, features = (
        [each for span in spans for each in range(*span)] for spans in (split.padded[rank].real, split.used[rank])
    )
    for place, feature in zip(places, features):
        indices[place] = feature
    return tuple(indices)


def _order_of(x: Tensor) -> Shape:
    """The dims from outermost in memory to innermost, which is the order in which torch draws a mask."""
    return memory_order(fixed(x.shape), fixed(x.stride())) or tuple(range(x.ndim))


def _drawn(x: Tensor, fill: Callable[[Tensor], object]) -> Tensor:
    """A mask like `x`, filled now or whenever the graph that is being compiled runs."""
    shape, order, device = fixed(x.shape), _order_of(x), x.device

    def draw(_: list[Tensor]) -> list[Tensor]:
        with _torch.outside_transforms(), _torch.without_function_modes():
            mask = torch.empty_permuted(shape, order, dtype=torch.bool, device=device).zero_()
            fill(mask)
        return [mask]

    return run_or_record(draw, x.new_empty(0), [Output(shape, torch.bool)])[0]
