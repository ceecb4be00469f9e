"""Ops that no rule can describe: their result's layout depends on the data, or they change a tensor's shape."""

import functools
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.comm import on_behalf_of
from anyshard.layout import ResolvedShard, Runs, local_ranges, pieces, runs_along, without_partial
from anyshard.rules import as_indices, flat_indices
from anyshard.tensor.memory import Mirror
from anyshard.tensor.spec import in_order, spec_of
from anyshard.tensor.subclass import ShardedTensor, unwrap, wrap

aten = torch.ops.aten


def runner_for(op: _torch.Op) -> Callable[..., Any] | None:
    signature = _torch.signature(op)
    if op in _RUNNERS:
        return _RUNNERS[op]
    if signature.outs:
        return functools.partial(_into_out, op)
    if torch.Tag.inplace_view in op.tags:
        return functools.partial(_view_in_place, op)
    return None


def _into_out(op: _torch.Op, *args: Any, **kwargs: Any) -> Any:
    signature = _torch.signature(op)
    outs = [kwargs.pop(name) for name in signature.outs]
    if "dtype" in signature.defaults and kwargs.get("dtype") is None and "dtype" not in signature.positional:
        kwargs["dtype"] = outs[0].dtype
    functional = _torch.twin(op, signature.name) or op.overloadpacket
    results = functional(*args, **kwargs)
    is_listed = isinstance(outs[0], (list, tuple))
    for out, result in zip(outs[0] if is_listed else outs, [results] if isinstance(results, Tensor) else results):
        if not torch.can_cast(result.dtype, out.dtype):
            raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {out.dtype}")
        if out.shape != result.shape and isinstance(out, ShardedTensor) and isinstance(result, ShardedTensor):
            if _torch.is_view(out):
                raise RuntimeError(f"out is a view of shape {tuple(out.shape)}, not {tuple(result.shape)}")
            out._become(result.to(out.dtype))
        else:
            (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
    return None if is_listed else outs[0] if len(outs) == 1 else tuple(outs)


def _view_in_place(op: _torch.Op, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    name = _torch.signature(op).name
    view = _torch.twin(op, name.removesuffix("_"))
    if name in ("aten::resize_", "aten::resize_as_"):
        size = args[0].shape if name == "aten::resize_as_" else torch.Size(args[0])
        if size != x.shape:
            x._become(_resized(x, size))
    elif view is not None and _torch.signature(view).returns_view:
        x._become(view(x, *args, **kwargs))
    else:
        raise NotImplementedError(f"{op} does not work on a ShardedTensor")
    return x


def _resized(x: Tensor, size: torch.Size) -> Tensor:
    if x.numel() and not x.is_contiguous():
        raise NotImplementedError("only a contiguous ShardedTensor can be resized")
    if size.numel() <= x.numel():
        return x.view(-1)[: size.numel()].view(size)
    return torch.nn.functional.pad(x.view(-1), (0, size.numel() - x.numel())).view(size)


def _lazy_view(convert: Callable[[Tensor], Tensor], x: ShardedTensor) -> Tensor:
    """Local kernels would not see torch's conjugate and negative bits, so the values are worked out now."""
    base = unwrap(x, x._spec)
    spec = base.spec.laid_out(without_partial(base.spec.layout), base.spec.order)
    local = in_order(convert(base.redistributed(spec)), base.spec.order)
    with torch.inference_mode(x.is_inference()):
        return wrap(local, spec, Mirror(base, local, spec, convert))


def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    """Each rank keeps what it holds. Only the counts are exchanged."""
    if mask.dtype is not torch.bool:
        raise RuntimeError(f"masked_select: expected a bool mask, not {mask.dtype}")
    # Pointwise ops bring both to one shape and one layout.
    values = torch.where(mask, x, x).reshape(-1)
    assert isinstance(values, ShardedTensor)
    spec, context = values._spec, values._spec.context
    with on_behalf_of(aten.masked_select.default):
        flat = mask.expand(torch.broadcast_shapes(x.shape, mask.shape)).reshape(-1)
        keep = unwrap(flat, spec).redistributed(spec)
        stretches = pieces(runs_along(spec.layout, 0), spec.shape[0])
        indices = as_indices(local_ranges(spec.layout, 0, spec.shape[0], context.coordinate), keep.device)
        stops = indices.new_tensor([stop for _, stop in stretches])
        counts = torch.searchsorted(stops, indices[keep], right=True).bincount(minlength=len(stretches))
        for group, axis in zip(context.groups, spec.layout):
            if isinstance(axis, ResolvedShard):
                group.all_reduce(counts)
    kept = counts.tolist()

    def thinned(runs: Runs) -> ResolvedShard:
        spans = list(runs.spans())
        ends = [stop for _, _, stop in spans]
        return ResolvedShard(
            0, Runs.of((spans[bisect_right(ends, start)][0], n) for (start, _), n in zip(stretches, kept))
        )

    layout = tuple(thinned(axis.runs) if isinstance(axis, ResolvedShard) else axis for axis in spec.layout)
    return wrap(values._local[keep], spec_of(context, (sum(kept),), spec.dtype, layout))


def _nonzero(x: Tensor) -> Tensor:
    mask = x != 0
    flat = flat_indices(mask, list(range(x.ndim))).masked_select(mask)
    columns = [flat // max(x.shape[dim + 1 :].numel(), 1) % max(size, 1) for dim, size in enumerate(x.shape)]
    return torch.stack(columns, 1) if columns else flat.new_empty(len(flat), 0)


_RUNNERS: dict[_torch.Op, Callable[..., Any]] = {
    aten.masked_select.default: _masked_select,
    aten.nonzero.default: _nonzero,
    aten._conj.default: functools.partial(_lazy_view, torch.conj_physical),
    aten._neg_view.default: functools.partial(_lazy_view, torch.neg),
    aten.is_pinned.default: lambda x, *_: x._local.is_pinned(),
}
