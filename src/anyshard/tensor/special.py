"""Ops that no rule can describe: their result's layout depends on the data, or they change a tensor's shape."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.distributed import on_behalf_of
from anyshard.layout import Indices, ResolvedShard, Runs, positions_in, runs_along, without_partial
from anyshard.tensor.compiling import refusal
from anyshard.tensor.memory import CopyMirror, SelectionMirror
from anyshard.tensor.rules import Arguments, as_indices, flat_indices, piece_starts, starts_and_owners
from anyshard.tensor.subclass import ShardedTensor, unwrap, wrap
from anyshard.tensor.tensor_spec import in_order, spec_of

aten = torch.ops.aten


def runner_for(op: _torch.Op, arguments: Arguments) -> Callable[..., Any] | None:
    """The function in this module that runs the op, or None if the op is left to the rules."""
    signature = _torch.signature(op)
    if op in _RUNNERS:
        return _RUNNERS[op]
    if op is aten.slice.Tensor and arguments.get("step", 1) > 1:
        spec = arguments["self"]._spec
        if not all(runs.has_one_run_each for runs in runs_along(spec.layout, spec.dim(arguments.get("dim", 0)))):
            return _stepped_slice
    if signature.outs:
        return functools.partial(_into_out, op)
    if torch.Tag.inplace_view in op.tags:
        return functools.partial(_view_in_place, op)
    return None


def _into_out(op: _torch.Op, *args: Any, **kwargs: Any) -> Any:
    """Runs an `out=` overload as its functional form, and stores the results."""
    signature = _torch.signature(op)
    outs = [kwargs.pop(name) for name in signature.outs]
    if "dtype" in signature.defaults and kwargs.get("dtype") is None and "dtype" not in signature.positional:
        kwargs["dtype"] = outs[0].dtype
    twin = _torch.twin(op, signature.name)
    functional = op.overloadpacket if twin is None else twin
    results = functional(*args, **kwargs)
    if isinstance(results, Tensor):
        results = [results]
    out_is_list = isinstance(outs[0], (list, tuple))
    destinations = outs[0] if out_is_list else outs
    for out, result in zip(destinations, results):
        _store(result, out)
    if out_is_list:
        return None
    return outs[0] if len(outs) == 1 else tuple(outs)


def _store(result: Tensor, out: Tensor) -> None:
    """Puts `result` in `out`, which takes its shape."""
    if not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {out.dtype}")
    if out.shape == result.shape:
        out.copy_(result)
    elif isinstance(out, ShardedTensor) and isinstance(result, ShardedTensor):
        if _torch.is_view(out):
            raise RuntimeError(f"out is a view of shape {tuple(out.shape)}, not {tuple(result.shape)}")
        out._become(result.to(out.dtype))
    else:
        out.resize_(result.shape).copy_(result)


def _view_in_place(op: _torch.Op, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    """Runs an op such as `transpose_`, by making the view and turning `x` into it."""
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


def _converted_view(convert: Callable[[Tensor], Tensor], x: ShardedTensor) -> Tensor:
    """Makes a conjugate or negative view as a mirror, since local kernels would not see torch's lazy bit for it."""
    base = unwrap(x, x._spec)
    spec = base.spec.laid_out(without_partial(base.spec.layout), base.spec.order)
    local = in_order(convert(base.redistributed(spec)), base.spec.order)
    with torch.inference_mode(x.is_inference()):
        return wrap(local, spec, CopyMirror(base, local, spec, convert))


def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    """Each rank keeps the selected elements that it holds. Only the counts are exchanged."""
    if any(isinstance(each, ShardedTensor) and _torch.is_traced(each._local) for each in (x, mask)):
        raise refusal("selecting from a ShardedTensor by its values, as the shards' sizes would depend on them")
    if mask.dtype is not torch.bool:
        raise RuntimeError(f"masked_select: expected a bool mask, not {mask.dtype}")
    # Pointwise ops bring both to one shape and one layout.
    values = torch.where(mask, x, x).reshape(-1)
    assert isinstance(values, ShardedTensor)
    spec = values._spec
    context = spec.context
    with on_behalf_of(aten.masked_select.default):
        flat_mask = mask.expand(torch.broadcast_shapes(x.shape, mask.shape)).reshape(-1)
        keep = unwrap(flat_mask, spec).redistributed(spec)
        starts = piece_starts(runs_along(spec.layout, 0), keep.device)
        indices = as_indices(spec.selection[0], keep.device)
        counts = torch.searchsorted(starts[1:], indices[keep], right=True).bincount(minlength=len(starts))
        for group, placement in zip(context.groups, spec.layout):
            if isinstance(placement, ResolvedShard):
                group.all_reduce(counts)
    layout = tuple(
        ResolvedShard(0, _with_lengths(placement.runs, starts, counts))
        if isinstance(placement, ResolvedShard)
        else placement
        for placement in spec.layout
    )
    return wrap(
        values._local[keep], spec_of(context, (int(counts.sum()),), spec.dtype, layout, is_of_model=spec.is_of_model)
    )


def _with_lengths(runs: Runs, starts: Tensor, lengths: Tensor) -> Runs:
    """The runs after each piece of the dim has taken a new length and kept its owner."""
    run_starts, owners = starts_and_owners(runs, starts.device)
    if not len(owners):  # an empty dim has one empty piece, which no rank owns
        return runs
    piece_owners = owners[torch.searchsorted(run_starts, starts, right=True) - 1]
    return Runs.of(zip(piece_owners.tolist(), lengths.tolist()))


def _stepped_slice(x: ShardedTensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    """Across several runs, every step-th element is not evenly spaced in local memory. So the view is a mirror."""
    base = unwrap(x, x._spec)
    spec = base.spec
    dim = spec.dim(dim)
    wanted = Indices.of_slice(*slice(start, end, step).indices(spec.shape[dim]))
    layout = tuple(
        ResolvedShard(dim, each.runs.within(wanted)) if isinstance(each, ResolvedShard) and each.dim == dim else each
        for each in spec.layout
    )
    with _torch.without_dispatch_modes():
        meta = aten.slice(spec.on_meta(), dim, start, end, step)
    view_spec = spec_of(
        spec.context, tuple(meta.shape), spec.dtype, layout, meta.stride(), meta.storage_offset(), spec.is_of_model
    )
    mirror = SelectionMirror(base, dim, positions_in(spec.selection[dim], wanted))
    with torch.inference_mode(x.is_inference()):
        return wrap(mirror.local, view_spec, mirror)


def _nonzero(x: Tensor) -> Tensor:
    mask = x != 0
    flat = flat_indices(mask, list(range(x.ndim))).masked_select(mask)
    columns = []
    for dim, size in enumerate(x.shape):
        stride = x.shape[dim + 1 :].numel()
        columns.append(flat // max(stride, 1) % max(size, 1))  # an empty tensor must not divide by zero
    return torch.stack(columns, 1) if columns else flat.new_empty(len(flat), 0)


_RUNNERS: dict[_torch.Op, Callable[..., Any]] = {
    aten.masked_select.default: _masked_select,
    aten.nonzero.default: _nonzero,
    aten._conj.default: functools.partial(_converted_view, torch.conj_physical),
    aten._neg_view.default: functools.partial(_converted_view, torch.neg),
    aten.is_pinned.default: lambda x, *_: x._local.is_pinned(),
}
