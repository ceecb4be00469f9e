"""Refuses a plain tensor beside a sharded one, as nothing says whether it is the whole or a part."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard.tensor.nesting import tensors_in
from anyshard.tensor.subclass import ShardedTensor

# These read no more than a plain tensor's shape and dtype, or keep the entries of their lists apart.
_TAKE_PLAIN = {
    "type_as", "to", "expand_as", "view_as", "reshape_as", "is_same_size", "result_type", "grad", "__deepcopy__",
    "_has_compatible_shallow_copy_type",
}  # fmt: skip


def refuse_plain(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Raises if the call would combine a sharded tensor with a plain one that is not a scalar."""
    name = getattr(func, "__name__", "")
    if name in _TAKE_PLAIN:
        return
    values = [*args, *kwargs.values()]
    if name.startswith(("_foreach_", "_fused_")):
        # These combine only the entries at the same position of their lists, and scalars.
        lists = [value for value in values if isinstance(value, (list, tuple)) and value]
        scalars = [value for value in values if isinstance(value, Tensor) and value.ndim == 0]
        groups = [[*entries, *scalars] for entries in zip(*lists)]
    else:
        groups = [values]
    for group in groups:
        tensors = list(tensors_in(group))
        sharded = [x for x in tensors if isinstance(x, ShardedTensor)]
        plain = [x for x in tensors if not isinstance(x, ShardedTensor) and x.ndim]
        if not plain or not sharded:
            continue
        # A sharded scalar may update a plain tensor, as gradient clipping does to a model's plain parameters.
        updates_plain = plain[0] is tensors[0] and name.endswith("_") and not name.endswith("__")
        is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if updates_plain and not is_tracked and all(x.ndim == 0 for x in sharded):
            continue
        # Not a TypeError, which operators turn into NotImplemented: `==` would then return False.
        raise RuntimeError(
            f"{name} got a plain tensor of shape {tuple(plain[0].shape)} beside a ShardedTensor, and cannot "
            "tell if it is the whole or this rank's part. Wrap a whole with anyshard.distribute(tensor, mesh, "
            "[Replicate()]) and a part with ShardedTensor.from_local, or leave with .full_tensor()."
        )
