"""Checks that the caller's `into` fits a saved structure, and notes in each leaf where its values go."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from anyshard.checkpoint.structure import Leaf, Path, identity_of, is_stateful, path_text
from anyshard.layout import Partial, Shape
from anyshard.rules import is_expanded
from anyshard.tensor import ShardedTensor

# Values in `into` that only hold a place for the saved one.
_REPLACED = (type(None), int, float, str, bytes, bytearray, list, tuple, np.ndarray)
# State of torch's own optimizers that has its parameter's shape. Other state may have any.
_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg", "sum")


class Stored(Protocol):
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def shape(self) -> Shape: ...


class DestinationMatcher:
    """It changes nothing in `into`."""

    def __init__(self, source: str, stored: Mapping[str, Stored]) -> None:
        self._source, self._stored = source, stored
        self._filled: dict[object, tuple[str, Tensor]] = {}
        self._optimizers: list[tuple[Any, Any]] = []

    def fit(self, saved: Any, into: Any) -> None:
        if not (isinstance(into, (Tensor, dict, list, tuple)) or is_stateful(into)):
            raise TypeError(f"into must hold tensors, modules or optimizers, and a {type(into).__name__} cannot")
        self._match(saved, into, ())
        for state, optimizer in self._optimizers:
            self._lay_out_state(state, optimizer)

    def _mismatch(self, path: Path, problem: str) -> ValueError:
        return ValueError(f"{self._source} does not fit `into` at {path_text(path)}: {problem}")

    def _match(self, saved: Any, into: Any, path: Path) -> None:
        owner = into
        if is_stateful(into):
            into = into.state_dict()
            if not isinstance(owner, (nn.Module, torch.optim.Optimizer)):  # it may not expect its own tensors back
                into = _with_fresh_tensors(into)
        if isinstance(into, Tensor):
            self._match_tensor(saved, into, path)
        elif isinstance(into, dict):
            if not isinstance(saved, dict):
                raise self._mismatch(path, f"it has a {_kind(saved)}, not a dict")
            if into.keys() == saved.keys() == {"state", "param_groups"}:
                self._match_optimizer(saved, into, path)
                self._optimizers.append((saved, owner))
            elif into or _holds_tensors(saved) or not path:
                if saved.keys() != into.keys():
                    only = ([key for key in a if key not in b] for a, b in ((saved, into), (into, saved)))
                    raise self._mismatch(path, "only the checkpoint has {}, and only `into` has {}".format(*only))
                for key in saved:
                    self._match(saved[key], into[key], (*path, key))
        elif isinstance(into, (list, tuple)) and (_holds_tensors(into) or _are_as_long(saved, into)):
            if not _are_as_long(saved, into):
                raise self._mismatch(path, f"it has a {_kind(saved)}, not {len(into)} items")
            for index, pair in enumerate(zip(saved, into)):
                self._match(*pair, (*path, index))
        elif _holds_tensors(saved) and not isinstance(into, _REPLACED):
            raise self._mismatch(
                path, f"a {type(into).__name__} cannot be filled. Put None there to get the saved value"
            )

    def _match_optimizer(self, saved: Any, into: Any, path: Path) -> None:
        """Its state may be missing or stale, so only the groups are compared."""
        counts = [[len(group["params"]) for group in each["param_groups"]] for each in (saved, into)]
        if counts[0] != counts[1]:
            raise self._mismatch(path, f"its optimizer has {counts[0]} parameters, not {counts[1]}")
        theirs, ours = ({key for group in each["param_groups"] for key in group} for each in (saved, into))
        if theirs - ours and ours - theirs:
            raise self._mismatch(path, f"its optimizer is of another kind, with {sorted(theirs - ours)}")

    def _match_tensor(self, saved: Any, tensor: Tensor, path: Path) -> None:
        if isinstance(saved, Leaf) and saved.tag == "quantized":
            raise self._mismatch(
                path, "torch's quantized tensors cannot be filled. Put None there to get the saved one"
            )
        if not (isinstance(saved, Leaf) and saved.is_tensor):
            raise self._mismatch(path, f"it has a {_kind(saved)}, not a tensor")
        stored = self._stored[saved.name]
        if (stored.shape, stored.dtype) != (tensor.shape, tensor.dtype):
            raise self._mismatch(
                path, f"it has {stored.dtype} {stored.shape}, not {tensor.dtype} {tuple(tensor.shape)}"
            )
        is_pending = isinstance(tensor, ShardedTensor) and any(isinstance(p, Partial) for p in tensor.placements)
        is_dense = type(tensor) in (Tensor, nn.Parameter, ShardedTensor) and tensor.layout is torch.strided
        if is_pending or not is_dense or tensor.is_meta or is_expanded(tensor.shape, tensor.stride()):
            raise self._mismatch(path, "a meta, sparse, expanded or pending tensor cannot be filled")
        first, _ = self._filled.setdefault(identity_of(tensor), (saved.name, tensor))
        if first != saved.name:
            raise self._mismatch(path, f"`into` ties {first} to {saved.name}, which were saved apart")
        saved.destination = tensor

    def _lay_out_state(self, saved: Any, optimizer: Any) -> None:
        """A moment takes its parameter's layout. With only a state dict, that is guessed from shapes and order."""
        by_shape: dict[Shape, list[Any]] = defaultdict(list)
        for _, tensor in self._filled.values():
            by_shape[tensor.shape].append(tensor)
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        known = [p for group in optimizer.param_groups for p in group["params"]] if is_stateful(optimizer) else None
        for position, index in enumerate(indices):
            state = saved["state"].get(index, {})
            leaves = [each for each in state.values() if isinstance(each, Leaf) and each.is_tensor]
            shape = max((self._stored[leaf.name].shape for leaf in leaves), key=len, default=())
            like: Any = known[position] if known else (by_shape[shape] or [None])[0]
            if len(by_shape[shape]) > 1 and not known:
                by_shape[shape].pop(0)
            moments = [state.get(key) for key in _MOMENTS]
            for leaf in leaves:
                stored = self._stored[leaf.name]
                if known and leaf in moments and stored.shape != like.shape:
                    raise self._mismatch(
                        ("state", index), f"it has {stored.shape} for a parameter of {tuple(like.shape)}"
                    )
                follows = like is not None and (stored.shape == like.shape or isinstance(like, ShardedTensor))
                if follows and stored.shape:
                    leaf.destination = like.detach().new_empty(stored.shape, dtype=stored.dtype)


def _with_fresh_tensors(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_fresh_tensors(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_with_fresh_tensors(item) for item in value]
    return torch.empty_like(value) if isinstance(value, Tensor) else value


def _are_as_long(saved: Any, into: Any) -> bool:
    return isinstance(saved, (list, tuple)) and len(saved) == len(into)


def _kind(saved: Any) -> str:
    return saved.tag if isinstance(saved, Leaf) else type(saved).__name__


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, (dict, list, tuple)):
        return any(map(_holds_tensors, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (Tensor, Leaf)) or is_stateful(value)
