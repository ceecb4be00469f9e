"""Replacements for the torch functions that would go wrong on a sharded tensor before they dispatch any op."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from anyshard import _torch
from anyshard.layout import REPLICATE, Partial, ResolvedShard
from anyshard.tensor.embedding import embedding
from anyshard.tensor.mixing import call_with_plain
from anyshard.tensor.nesting import map_tensors
from anyshard.tensor.subclass import ShardedTensor, wrap
from anyshard.tensor.tensor_spec import replicated, spec_of


def _tensor_split(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Gathers a sharded tensor of indices first, because torch reads its memory directly."""

    def plain(value: Any) -> Any:
        return value.full_tensor().cpu() if isinstance(value, ShardedTensor) else value

    return torch.tensor_split(input, *map(plain, args), **{name: plain(value) for name, value in kwargs.items()})


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Checks the classes first, because torch leaves that check out for a subclass."""
    is_invalid = input < 0
    if num_classes >= 0:
        is_invalid = is_invalid | (input >= num_classes)
    if is_invalid.any():
        raise RuntimeError("one_hot: class values must be non-negative and smaller than num_classes")
    return torch.nn.functional.one_hot(input, num_classes)


def _new_tensor(like: ShardedTensor, data: Any, *, requires_grad: bool = False, **options: Any) -> Tensor:
    """Makes a replicated tensor on the mesh of `like`."""
    context = like._spec.context
    if isinstance(data, ShardedTensor):
        data = data.tolist()
    local = like._local.new_tensor(data, **options).contiguous()
    spec = spec_of(context, tuple(local.shape), local.dtype, replicated(context), is_of_model=like._spec.is_of_model)
    return wrap(local, spec).requires_grad_(requires_grad)


def _unscale(gradients: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    """A step of `GradScaler`. All ranks must skip the update if one finds an infinity."""
    sharded = [x for x in gradients if isinstance(x, ShardedTensor)]
    if any(isinstance(placement, Partial) for x in sharded for placement in x._spec.layout):
        raise NotImplementedError("a gradient that is a pending sum cannot be unscaled: redistribute it first")
    parts = [x.to_local() if isinstance(x, ShardedTensor) else x for x in gradients]
    _torch.unscale_gradients(parts, found_inf, inv_scale)
    for x in sharded:
        x._memory.written()
    for context in dict.fromkeys(x._spec.context for x in sharded):
        context.all_reduce(found_inf, "max")


def _change_shape(name: str, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    """Runs a method such as `t_`, where `name` is "t".

    Autograd finds a view of a subclass by replaying its op on the base, so a base must never change shape. The
    object `x` becomes a new view of its old self instead.
    """
    if not x.requires_grad or (torch.is_grad_enabled() and not x.is_leaf):
        if _torch.is_view(x) or _torch.count_users(x) > 1:
            with torch.enable_grad():
                x._exchange_with(getattr(x, name)(*args, **kwargs))
            return x
    elif not torch.is_grad_enabled() and _torch.count_users(x) > 1:
        accumulator = get_gradient_edge(x) if x.is_leaf else None  # which is one more user, and a harmless one
        if _torch.count_users(x) > (2 if accumulator else 1):
            raise RuntimeError(f"{name}_ under no_grad cannot change a ShardedTensor that has views or awaits backward")
    return getattr(x, f"{name}_")(*args, **kwargs)


def _write_scalar(write: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Takes a float scalar that is written to integers as a number. Autograd would try to replay a view of them."""
    value = args[-1] if args else None
    is_float_scalar = isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()
    if is_float_scalar and not (x.is_floating_point() or x.is_complex()):
        args = (*args[:-1], args[-1].item())
    return call_with_plain(write, (x, *args), kwargs)


def _recurrent(layer: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Accepts the plain zeros that torch's modules make for a first state, and shards them like the batch."""
    if not isinstance(x, ShardedTensor) or not args:
        return call_with_plain(layer, (x, *args), kwargs)

    if isinstance(args[0], Tensor) and not args[0].is_floating_point():
        raise NotImplementedError("a recurrent layer cannot take a packed sequence of a ShardedTensor: pass it padded")
    spec = x._spec
    is_cell = layer.__name__.endswith("_cell")
    batch_dim = 0 if is_cell or kwargs.get("batch_first", args[-1] is True) else 1

    def convert(state: Tensor) -> Tensor:
        if isinstance(state, ShardedTensor) or state.requires_grad or state.ndim < 2 or state.any():
            return state
        if state.shape[-2] != spec.shape[batch_dim]:
            return state
        layout = tuple(
            ResolvedShard(state.ndim - 2, each.runs)
            if isinstance(each, ResolvedShard) and each.dim == batch_dim
            else REPLICATE
            for each in spec.layout
        )
        state_spec = spec_of(spec.context, tuple(state.shape), state.dtype, layout)
        return wrap(state.new_zeros(state_spec.local_shape), state_spec)

    return call_with_plain(layer, (x, map_tensors(convert, args[0]), *args[1:]), kwargs)


def _needs_memory(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError("a ShardedTensor has no memory of its own: use its to_local() or full_tensor()")


_NEED_MEMORY = (Tensor.share_memory_, Tensor.apply_, Tensor.map_, Tensor.map2_, Tensor.__dlpack__)
_RECURRENT = [getattr(torch, kind + form) for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("", "_cell")]
_CHANGE_SHAPE = ("t", "transpose", "swapdims", "swapaxes", "squeeze", "unsqueeze")
OVERRIDES: dict[object, Callable[..., Any]] = {
    torch.tensor_split: _tensor_split,
    Tensor.tensor_split: _tensor_split,
    torch.nn.functional.one_hot: _one_hot,
    torch.nn.functional.embedding: embedding,
    **{layer: partial(_recurrent, layer) for layer in _RECURRENT},
    Tensor.new_tensor: _new_tensor,
    **{write: partial(_write_scalar, write) for write in (Tensor.__setitem__, Tensor.fill_)},
    _torch.unscale_gradients: _unscale,
    **{getattr(Tensor, f"{name}_"): partial(_change_shape, name) for name in _CHANGE_SHAPE},
    **dict.fromkeys(_NEED_MEMORY, _needs_memory),
}
