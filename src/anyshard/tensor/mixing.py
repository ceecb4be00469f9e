"""Decides what a plain tensor means beside a sharded one.

In general it is refused, as nothing says whether it is the whole or a part. But the ranks of a split model all run
one process's program, so beside that model's tensors a plain one is the whole. `implicit_replication` says the same
of any tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anyshard import _torch
from anyshard.distributed import MeshContext, on_behalf_of, require_alike, require_alike_later
from anyshard.tensor.compiling import check_in_graph
from anyshard.tensor.nesting import map_tensors, tensors_in
from anyshard.tensor.strictness import is_strict, replicates_implicitly
from anyshard.tensor.subclass import FromLocal, ShardedTensor, as_replicated, replicated_on, sharded_as
from anyshard.tensor.tensor_spec import Spec, fixed, replicated, spec_of

# These read no more than a plain tensor's shape and dtype, or keep the entries of their lists apart.
_TAKE_PLAIN = {
    "type_as", "to", "expand_as", "view_as", "reshape_as", "is_same_size", "result_type", "grad", "__deepcopy__",
    "_has_compatible_shallow_copy_type",
}  # fmt: skip
_WRITING_OPERATORS = {
    "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ifloordiv__", "__imod__",
    "__ipow__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__",
}  # fmt: skip


def call_with_plain(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls a function whose arguments may hold plain tensors beside the sharded ones."""
    name = getattr(func, "__name__", "")
    if name in _TAKE_PLAIN:
        return func(*args, **kwargs)
    values = [*args, *kwargs.values()]
    if name.startswith(("_foreach_", "_fused_")):
        # These combine only the entries at the same position of their lists, and scalars.
        lists = [value for value in values if isinstance(value, (list, tuple)) and value]
        scalars = [value for value in values if isinstance(value, Tensor) and value.ndim == 0]
        groups = [list(tensors_in([*entries, *scalars])) for entries in zip(*lists)]
        mixed = [tensors for tensors in groups if _is_mixed(name, tensors)]
        for tensors in mixed:
            if name.startswith("_fused_") or not (_are_of_model(tensors) or replicates_implicitly()):
                raise _refusal(name, tensors)
        return _call_for_each(func, args, kwargs, len(groups)) if mixed else func(*args, **kwargs)

    tensors = list(tensors_in(values))
    if name == "backward" and _are_of_model(tensors):  # its `inputs` name leaves, for which no copy can stand
        return func(*args, **kwargs)
    if _are_of_model(tensors):
        if _is_mixed(name, tensors):
            return _call_on_wholes(func, args, kwargs)
    elif replicates_implicitly():
        return _call_replicating(func, args, kwargs)
    elif _is_mixed(name, tensors):
        raise _refusal(name, tensors)
    plain = [x for x in tensors if not isinstance(x, ShardedTensor)]
    if 0 < len(plain) < len(tensors) and not _writes_plain(name, args, kwargs):
        _require_equal_later(name, plain, next(x._spec.context for x in tensors if isinstance(x, ShardedTensor)))
    if any(map(_is_tracked_plain, tensors)) and _are_of_model(tensors) and not _writes_first(name):
        args, kwargs = _wrap_tracked_scalars(tensors, (args, kwargs))
    return func(*args, **kwargs)


def _writes_first(name: str) -> bool:
    return name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def _is_tracked_plain(tensor: Tensor) -> bool:
    return not isinstance(tensor, ShardedTensor) and tensor.requires_grad and torch.is_grad_enabled()


def _is_mixed(name: str, tensors: list[Tensor]) -> bool:
    """Whether the call combines a sharded tensor with a plain one that is more than a constant scalar."""
    sharded = [x for x in tensors if isinstance(x, ShardedTensor)]
    if not sharded:
        return False
    is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if _writes_first(name) and not isinstance(tensors[0], ShardedTensor):
        # A sharded scalar may update a plain tensor, as gradient clipping does to a model's plain parameters.
        if not is_tracked and all(x.ndim == 0 for x in sharded):
            return False
        if _are_of_model(sharded):
            return True
    return any(x.ndim for x in tensors if not isinstance(x, ShardedTensor))


def _are_of_model(tensors: Sequence[Tensor]) -> bool:
    sharded = [x for x in tensors if isinstance(x, ShardedTensor)]
    return bool(sharded) and all(x._spec.is_of_model for x in sharded)


def _refusal(name: str, tensors: list[Tensor]) -> RuntimeError:
    """Not a TypeError, which operators turn into NotImplemented: `==` would then return False."""
    plain = next(x for x in tensors if not isinstance(x, ShardedTensor) and (x.ndim or x is tensors[0]))
    return RuntimeError(
        f"{name} got a plain tensor of shape {tuple(plain.shape)} beside a ShardedTensor, and cannot "
        "tell if it is the whole or this rank's part. Wrap a whole with anyshard.distribute(tensor, mesh, "
        "[Replicate()]) and a part with ShardedTensor.from_local, or leave with .full_tensor(). If all plain tensors "
        "are wholes, run the code inside `with anyshard.implicit_replication():`, around any compiled function."
    )


def _call_on_wholes(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Gathers the sharded tensors, so that the result is plain. If one is written to, it wraps the plain ones."""
    name = getattr(func, "__name__", "")
    if name == "__set__":  # as in `parameter.grad = plain`
        return func(args[0], sharded_as(args[1], args[0]._spec))
    target = next((x for x in _written(name, args, kwargs) if isinstance(x, ShardedTensor)), None)

    def convert(x: Tensor) -> Tensor:
        if target is None:
            return x.full_tensor() if isinstance(x, ShardedTensor) else x
        return x if isinstance(x, ShardedTensor) else replicated_on(target._spec.context, x)

    args, kwargs = map_tensors(convert, (args, kwargs))
    return func(*args, **kwargs)


def _call_replicating(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Wraps the plain tensors as replicated ones. If one is written to, the sharded ones are gathered instead."""
    name = getattr(func, "__name__", "")
    tensors = list(tensors_in((args, kwargs)))
    plain = [x for x in tensors if not isinstance(x, ShardedTensor)]
    if len(plain) in (0, len(tensors)):
        return func(*args, **kwargs)
    context = next(x._spec.context for x in tensors if isinstance(x, ShardedTensor))
    if _writes_plain(name, args, kwargs):  # which makes no replica
        return _call_on_wholes(func, args, kwargs)
    _require_equal(name, plain, context)
    if name == "__set__":
        return _call_on_wholes(func, args, kwargs)

    def convert(x: Tensor) -> Tensor:
        is_number = not x.ndim and not _is_tracked_plain(x)
        return x if isinstance(x, ShardedTensor) or is_number else FromLocal.apply(x, _as_whole(context, x))

    leaves = {"inputs": kwargs["inputs"]} if name == "backward" and "inputs" in kwargs else {}
    args, kwargs = map_tensors(convert, (args, kwargs))
    return func(*args, **kwargs | leaves)


def _as_whole(context: MeshContext, x: Tensor) -> Spec:
    """It is not marked as a split model's, or later ops would gather what is made from it."""
    return spec_of(context, fixed(x.shape), x.dtype, replicated(context), fixed(x.stride()))


def _require_equal(name: str, plain: list[Tensor], context: MeshContext) -> None:
    if not is_strict():
        _require_equal_later(name, plain, context)
        return
    for x in plain:
        if not x.is_meta:
            check_in_graph(_compare, x, context, name)


def _require_equal_later(name: str, plain: list[Tensor], context: MeshContext) -> None:
    for x in plain:
        if type(x) in (Tensor, nn.Parameter) and not x.is_meta and not _torch.is_intercepted():
            require_alike_later(context, x, name)


def _compare(x: Tensor, context: MeshContext, name: str) -> None:
    requirement = f"under implicit_replication, the plain tensors that {name} gets must be the same on all ranks"
    with on_behalf_of("strict"):
        require_alike(context, [x], requirement)


def _written(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call overwrites."""
    written = kwargs.get("out")
    if written is None and _writes_first(name):
        written = args[0] if args else next(iter(kwargs.values()))
    return list(tensors_in(written))


def _writes_plain(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return any(not isinstance(x, ShardedTensor) for x in _written(name, args, kwargs))


def _call_for_each(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], length: int) -> Any:
    """Runs a foreach function on one position of its lists at a time."""
    results: list[Tensor] = []
    for position in range(length):

        def entry(value: Any, position: int = position) -> Any:
            is_per_position = isinstance(value, (list, tuple)) or (isinstance(value, Tensor) and value.ndim == 1)
            return value[position : position + 1] if is_per_position else value

        own_args, own_kwargs = list(map(entry, args)), {name: entry(value) for name, value in kwargs.items()}
        tensors = list(tensors_in((own_args, own_kwargs)))
        if _is_mixed(func.__name__, tensors):
            call = _call_on_wholes if _are_of_model(tensors) else _call_replicating
            results += call(func, own_args, own_kwargs) or ()
        else:
            results += func(*own_args, **own_kwargs) or ()
    return args[0] if _writes_first(func.__name__) else tuple(results)


def _wrap_tracked_scalars(tensors: list[Tensor], arguments: Any) -> Any:
    """A plain loss that is added to a sharded penalty must get a plain gradient."""
    context = next(x._spec.context for x in tensors if isinstance(x, ShardedTensor))

    def convert(x: Tensor) -> Tensor:
        return as_replicated(context, x) if _is_tracked_plain(x) else x

    return map_tensors(convert, arguments)
