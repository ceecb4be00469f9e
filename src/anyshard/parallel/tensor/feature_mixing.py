"""Finds code between a column and a row layer that combines features, of which each rank has only some."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from anyshard import _torch
from anyshard.tensor import tensors_in

# These name a dim, and only rearrange it, as the halves of a fused layer need.
_REARRANGING = ("cat", "stack", "glu", "split", "split_with_sizes", "unsafe_split")
_OVER_ALL_DIMS = "sum mean prod max min amax amin median norm linalg_vector_norm var std".split()  # noqa: SIM905


class MixingWatch(_torch.DispatchMode):  # type: ignore[misc]
    """Follows a column layer's output for as long as one of its dims is the features, and then what mixes those."""

    def __init__(self) -> None:
        super().__init__()
        self._of_features = WeakTensorKeyDictionary()  # their dim, counted from the end
        self._mixed_by = WeakTensorKeyDictionary()

    def follow(self, features: Tensor) -> None:
        self._of_features[features] = -1

    def has_mixed(self, x: Tensor) -> bool:
        return x in self._mixed_by

    def require_unmixed(self, x: Tensor, row_layer: str) -> None:
        if op := self._mixed_by.get(x):
            raise _unsuitable(op, row_layer)

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view:  # in inference mode, `mT` and the like arrive whole
            with self:
                if (result := op.decompose(*args, **kwargs or {})) is not NotImplemented:
                    return result
        inputs, name = list(tensors_in([*args, *(kwargs or {}).values()])), op.overloadpacket.__name__
        features = next((x for x in inputs if x in self._of_features), None)
        mixer = next((self._mixed_by[x] for x in inputs if x in self._mixed_by), None)
        if features is not None:
            dim, given = self._of_features[features], dict(zip(_torch.signature(op).positional, args)) | (kwargs or {})
            if not op.is_view and name not in _REARRANGING and _covers(name, given, dim, features.ndim):
                mixer = mixer or name.strip("_")
        try:
            result = op(*args, **kwargs or {})
        except (IndexError, RuntimeError) as error:  # as a maximum does on a rank that has no features
            if mixer:
                raise _unsuitable(mixer, "a row layer") from error
            raise
        for output in tensors_in(result):
            if mixer:
                self._mixed_by[output] = mixer
            elif features is not None and (found := _dim_in(output, op, given, features, dim)):
                self._of_features[output] = found
        return result


def _unsuitable(op: str, row_layer: str) -> ValueError:
    return ValueError(
        f"the plan does not suit the code before {row_layer}: {op} combines features, of which each rank has "
        "only some. Leave those layers out of the plan"
    )


def _covers(name: str, given: dict[str, Any], dim: int, ndim: int) -> bool:
    if window := given.get("normalized_shape") or given.get("kernel_size"):
        return -dim <= len(window) and (window[dim] > 1 or "normalized_shape" in given)
    dims = given.get("dim", given.get("dims"))
    if dims in (None, []):
        return name in _OVER_ALL_DIMS or (dim == -1 and name in ("sort", "topk"))
    return any(each in (dim, ndim + dim) for each in (dims if isinstance(dims, Sequence) else [dims]))


def _dim_in(output: Tensor, op: Any, given: dict[str, Any], features: Tensor, dim: int) -> int | None:
    """Where an op's output has the features. A view of heads, which has one more dim, is not followed."""
    name, ndim = op.overloadpacket.__name__, features.ndim
    if name in ("t", "transpose", "permute"):
        order = [each % ndim for each in given.get("dims", range(ndim))]
        if name != "permute":
            first, second = given.get("dim0", 0), given.get("dim1", -1)
            order[first], order[second] = order[second], order[first]
        return order.index(ndim + dim) - ndim
    if name == "unsqueeze":
        return dim - (given["dim"] % (ndim + 1) > ndim + dim)
    if not -dim <= output.ndim <= ndim:
        return None
    others = [[size for place, size in enumerate(x.shape, -x.ndim) if place != dim] for x in (output, features)]
    return dim if torch.Tag.pointwise in op.tags or others[0] == others[1] else None


def require_unmixed_between(layers: Sequence[nn.Module], features: int, row_layer: str) -> None:
    """Tries torch's own layers before any call. The error stands only if it does for inputs of any number of dims."""
    is_bare = (type(each).__module__.startswith("torch.nn") and not each.state_dict() for each in layers)
    if not all(is_bare) or any(_torch.has_hooks(inner) for each in layers for inner in each.modules()):
        return
    for ndim in (2, 3):
        with MixingWatch() as watch, suppress(IndexError, RuntimeError, ValueError):  # they need another shape
            watch.follow(x := torch.empty(*[2] * (ndim - 1), features, device="meta"))
            for layer in layers:
                x = layer(x)
        if not watch.has_mixed(x):
            return
    watch.require_unmixed(x, row_layer)
