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
_OVER_ALL_DIMS = "sum mean prod max min amax amin median norm linalg_vector_norm var std sort topk".split()  # noqa: SIM905


class MixingWatch(_torch.DispatchMode):  # type: ignore[misc]
    """Follows a column layer's output for as long as its last dim stays the features, and then what mixes those."""

    def __init__(self) -> None:
        super().__init__()
        self._of_features = WeakTensorKeyDictionary()
        self._mixed_by = WeakTensorKeyDictionary()

    def follow(self, features: Tensor) -> None:
        self._of_features[features] = True

    def has_mixed(self, x: Tensor) -> bool:
        return x in self._mixed_by

    def require_unmixed(self, x: Tensor, row_layer: str) -> None:
        if op := self._mixed_by.get(x):
            raise _unsuitable(op, row_layer)

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        inputs, name = list(tensors_in([*args, *(kwargs or {}).values()])), op.overloadpacket.__name__
        features = next((x for x in inputs if x in self._of_features), None)
        mixer = next((self._mixed_by[x] for x in inputs if x in self._mixed_by), None)
        if features is not None and not op.is_view and name not in _REARRANGING:
            given = dict(zip(_torch.signature(op).positional, args)) | (kwargs or {})
            mixer = mixer or (name.strip("_") if _covers_last_dim(name, given, features.ndim) else None)
        try:
            result = op(*args, **kwargs or {})
        except (IndexError, RuntimeError) as error:  # as a maximum does on a rank that has no features
            if mixer:
                raise _unsuitable(mixer, "a row layer") from error
            raise
        for output in tensors_in(result):
            if mixer:
                self._mixed_by[output] = mixer
            elif features is not None and _keeps_last_dim(op, features, output):
                self.follow(output)
        return result


def _unsuitable(op: str, row_layer: str) -> ValueError:
    return ValueError(
        f"the plan does not suit the code before {row_layer}: {op} combines features, of which each rank has "
        "only some. Leave those layers out of the plan"
    )


def _covers_last_dim(name: str, given: dict[str, Any], ndim: int) -> bool:
    dims = given.get("dim", given.get("dims"))
    if dims in (None, []):
        return "normalized_shape" in given or name in _OVER_ALL_DIMS
    return any(dim in (-1, ndim - 1) for dim in (dims if isinstance(dims, Sequence) else [dims]))


def _keeps_last_dim(op: Any, features: Tensor, output: Tensor) -> bool:
    """A view of heads, which has one more dim, is not followed."""
    if not output.ndim or output.ndim > features.ndim:
        return False
    return torch.Tag.pointwise in op.tags or (output.shape[:-1] == features.shape[:-1] and not _is_transposing(op))


def _is_transposing(op: Any) -> bool:
    return op.overloadpacket.__name__ in ("t", "transpose", "permute")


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
