"""Checks that the caller's `into` fits a saved structure, and notes in each leaf where its values go."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from anyshard._torch import has_loading_hooks, set_state_metadata, state_metadata
from anyshard.checkpoint.structure import KeyPath, Leaf, identity_of, is_stateful, path_text
from anyshard.layout import Partial, Shape
from anyshard.tensor import ShardedTensor, tensors_in
from anyshard.tensor.rules import is_expanded

# Values in `into` that only hold a place for the saved one.
_PLACEHOLDERS = (type(None), int, float, str, bytes, bytearray, list, tuple, np.ndarray)
# State of torch's own optimizers that has its parameter's shape. Other state may have any.
_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg", "sum")


class Stored(Protocol):
    """What a file's header or a directory's manifest says about a stored tensor."""

    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def shape(self) -> Shape: ...


class _Filled(NamedTuple):
    """A tensor in `into`, and the name of the stored tensor that will fill it."""

    name: str
    tensor: Tensor


class _OptimizerMatch(NamedTuple):
    """A saved optimizer state dict, and the optimizer or state dict that `into` has in its place."""

    saved: dict[str, Any]
    target: Any


class DestinationMatcher:
    """Walks a saved structure and `into` together, and sets the `destination` of the saved leaves.

    It only reads `into`, so a mismatch is raised before any of the caller's values is overwritten.
    """

    def __init__(self, source: str, stored: Mapping[str, Stored], records_ties: bool = True) -> None:
        self._records_ties = records_ties
        self._source = source
        self._stored = stored
        self._filled: dict[object, _Filled] = {}  # by the tensor's identity
        self._optimizers: list[_OptimizerMatch] = []

    def fit(self, saved: Any, into: Any) -> None:
        if not (isinstance(into, (Tensor, dict, list, tuple)) or is_stateful(into)):
            raise TypeError(f"into must hold tensors, modules or optimizers, and a {type(into).__name__} cannot")
        self._match(saved, into, ())
        # Optimizers come last, as their state may follow tensors from anywhere in `into`.
        for match in self._optimizers:
            if is_stateful(match.target):
                self._order_by_name(match.saved["param_groups"], match.target.param_groups)
            self._lay_out_state(match.saved, match.target)

    def _mismatch(self, path: KeyPath, problem: str) -> ValueError:
        return ValueError(f"{self._source} does not fit `into` at {path_text(path)}: {problem}")

    def _match(self, saved: Any, into: Any, path: KeyPath) -> None:
        owner = into
        if is_stateful(into):
            into = into.state_dict()
            if isinstance(owner, nn.Module) and isinstance(saved, dict):
                into = self._with_migrated_keys(owner, saved, into)
                into |= {key: None for key in into if key in saved and self._is_left_to(owner, key, saved, into)}
            elif not isinstance(owner, torch.optim.Optimizer):  # it may not expect its own tensors back
                into = _with_fresh_tensors(into)
        if isinstance(into, Tensor):
            self._match_tensor(saved, into, path)
        elif isinstance(into, dict):
            if not isinstance(saved, dict):
                raise self._mismatch(path, f"it has a {_kind(saved)}, not a dict")
            if _is_optimizer_state(into):
                self._match_optimizer(saved, into, path)
                self._optimizers.append(_OptimizerMatch(saved, owner))
            elif into or _holds_tensors(saved) or not path:  # an empty inner dict holds a place for plain values
                self._match_dict(saved, into, path)
        elif isinstance(into, (list, tuple)) and (_holds_tensors(into) or _has_same_length(saved, into)):
            if not _has_same_length(saved, into):
                raise self._mismatch(path, f"it has a {_kind(saved)}, not {len(into)} items")
            for index, (saved_item, into_item) in enumerate(zip(saved, into)):
                self._match(saved_item, into_item, (*path, index))
        elif _holds_tensors(saved) and not isinstance(into, _PLACEHOLDERS):
            raise self._mismatch(
                path, f"a {type(into).__name__} cannot be filled. Put None there to get the saved value"
            )

    def _with_migrated_keys(self, module: nn.Module, saved: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
        """The module's state, with a place for each saved tensor that a hook of its `load_state_dict` takes in."""
        for name, part in module.named_modules() if saved.keys() != state.keys() else ():
            prefix = f"{name}." if name else ""
            differing = {key for key in saved.keys() ^ state.keys() if str(key).startswith(prefix)}
            if differing and has_loading_hooks(part) and self._takes(part, prefix, saved):
                for key in differing:
                    if key in saved:
                        state[key] = None
                    else:
                        del state[key]
                # Its other tensors may change their shapes along with those.
                for key in saved.keys() & state.keys():
                    if str(key).startswith(prefix) and isinstance(state[key], Tensor):
                        state[key] = state[key] if state[key].shape == self._stored[saved[key].name].shape else None
        return state

    def _takes(self, module: nn.Module, prefix: str, saved: dict[str, Any]) -> bool:
        """Whether a copy of the module loads tensors like those that are saved under this prefix."""
        leaves = {str(key).removeprefix(prefix): leaf for key, leaf in saved.items() if str(key).startswith(prefix)}
        if not all(isinstance(leaf, Leaf) and leaf.is_tensor for leaf in leaves.values()):
            return False
        stored = {key: self._stored[leaf.name] for key, leaf in leaves.items()}
        stand_ins = OrderedDict(
            {key: torch.zeros((), dtype=each.dtype).expand(each.shape) for key, each in stored.items()}
        )
        if isinstance(metadata := state_metadata(saved), Mapping):
            own = {name: each for name, each in metadata.items() if f"{name}.".startswith(prefix)}
            set_state_metadata(stand_ins, {str(name)[len(prefix) :]: each for name, each in own.items()})
        try:
            copy.deepcopy(module).load_state_dict(stand_ins)
        except (AttributeError, RuntimeError, TypeError, ValueError):
            return False
        return True

    def _is_left_to(self, module: nn.Module, key: str, saved: dict[str, Any], state: dict[str, Any]) -> bool:
        """Whether an entry cannot be filled in place, and the module's `load_state_dict` will take it all the same."""
        own, leaf = state[key], saved[key]
        if is_lazy(own):
            return True
        if any(isinstance(x, ShardedTensor) for x in tensors_in(own)):
            return False
        prefix, _, name = str(key).rpartition(".")
        if name == "_extra_state":
            return not self._fits(leaf, own)
        is_tensor = isinstance(own, Tensor) and isinstance(leaf, Leaf) and leaf.is_tensor
        if not is_tensor or self._stored[leaf.name].shape == own.shape:
            return False
        # Some modules, such as a quantization observer, resize their tensors as they load. A copy shows whether.
        stored = self._stored[leaf.name]
        try:
            trial = copy.deepcopy(module.get_submodule(prefix))
            stand_in = torch.zeros((), dtype=stored.dtype).expand(stored.shape)
            trial.load_state_dict(trial.state_dict() | {name: stand_in})
        except (AttributeError, RuntimeError, TypeError, ValueError):
            return False
        return True

    def _fits(self, saved: Any, into: Any) -> bool:
        try:
            DestinationMatcher(self._source, self._stored)._match(copy.deepcopy(saved), into, ("",))
        except ValueError:
            return False
        return True

    def _match_dict(self, saved: dict[Any, Any], into: dict[Any, Any], path: KeyPath) -> None:
        if saved.keys() != into.keys():
            only_saved = [key for key in saved if key not in into]
            only_into = [key for key in into if key not in saved]
            raise self._mismatch(path, f"only the checkpoint has {only_saved}, and only `into` has {only_into}")
        for key in saved:
            self._match(saved[key], into[key], (*path, key))

    def _match_optimizer(self, saved: dict[str, Any], into: dict[str, Any], path: KeyPath) -> None:
        """Compares only the parameter groups, because the state in `into` may be missing or stale."""
        if not _is_optimizer_state(saved):
            raise self._mismatch(path, "it has no state of an optimizer")
        saved_counts, into_counts = _group_sizes(saved), _group_sizes(into)
        if saved_counts != into_counts:
            raise self._mismatch(path, f"its optimizer has {saved_counts} parameters, not {into_counts}")
        saved_options, into_options = _option_names(saved), _option_names(into)
        only_saved, only_into = saved_options - into_options, into_options - saved_options
        if only_saved and only_into:  # extra options on just one side may come from a scheduler or a newer torch
            raise self._mismatch(path, f"its optimizer is of another kind, with {sorted(only_saved)}")

    def _match_tensor(self, saved: Any, tensor: Tensor, path: KeyPath) -> None:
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
        is_partial = isinstance(tensor, ShardedTensor) and any(isinstance(p, Partial) for p in tensor.placements)
        is_dense = type(tensor) in (Tensor, nn.Parameter, ShardedTensor) and tensor.layout is torch.strided
        if is_partial or not is_dense or tensor.is_meta or is_expanded(tensor.shape, tensor.stride()):
            raise self._mismatch(path, "a meta, sparse, expanded or pending tensor cannot be filled")
        first = self._filled.setdefault(identity_of(tensor), _Filled(saved.name, tensor))
        if first.name != saved.name and self._records_ties:
            raise self._mismatch(path, f"`into` ties {first.name} to {saved.name}, which were saved apart")
        saved.destination = tensor

    def _order_by_name(self, saved_groups: list[dict[str, Any]], groups: list[dict[str, Any]]) -> None:
        """DCP's `get_state_dict` lists parameters by name, and an optimizer pairs them with its own by position."""
        for saved, group in zip(saved_groups, groups):
            names = [name for name in saved["params"] if isinstance(name, str)]
            if not names:
                continue
            ordered = []
            for parameter in group["params"]:
                filled = self._filled.get(identity_of(parameter))
                endings = (name for name in names if filled and f".{filled.name}".endswith(f".{name}"))
                ordered.append(max(endings, key=len, default=""))
            if sorted(ordered) != sorted(names):
                raise ValueError(
                    f"{self._source} names the parameters of its optimizer, such as {names[0]}: `into` needs their "
                    "module too, and an optimizer with the same groups"
                )
            saved["params"] = ordered

    def _lay_out_state(self, saved: dict[str, Any], optimizer: Any) -> None:
        """Gives the tensors of an optimizer's state empty destinations, laid out like their parameters.

        If `optimizer` is only a state dict, each parameter is guessed from the shapes and order of the tensors
        in `into`.
        """
        candidates: dict[Shape, list[Tensor]] = defaultdict(list)
        for filled in self._filled.values():
            candidates[filled.tensor.shape].append(filled.tensor)
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        parameters = []
        if is_stateful(optimizer):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

        for position, index in enumerate(indices):
            state = saved["state"].get(index, {})
            leaves = [each for each in state.values() if isinstance(each, Leaf) and each.is_tensor]
            likely_shape = max((self._stored[leaf.name].shape for leaf in leaves), key=len, default=())
            parameter = parameters[position] if parameters else _take_next(candidates[likely_shape])
            if parameter is None or is_lazy(parameter):
                continue
            moments = [state.get(key) for key in _MOMENTS]
            for leaf in leaves:
                stored = self._stored[leaf.name]
                if parameters and leaf in moments and stored.shape != parameter.shape:
                    raise self._mismatch(
                        ("state", index), f"it has {stored.shape} for a parameter of {tuple(parameter.shape)}"
                    )
                follows_parameter = stored.shape == parameter.shape or isinstance(parameter, ShardedTensor)
                if follows_parameter and stored.shape:  # a scalar, such as the step, stays plain
                    leaf.destination = parameter.detach().new_empty(stored.shape, dtype=stored.dtype)


def _take_next(candidates: list[Tensor]) -> Tensor | None:
    """Removes and returns the first candidate. The last one stays, to serve any further requests."""
    if len(candidates) > 1:
        return candidates.pop(0)
    return candidates[0] if candidates else None


def _is_optimizer_state(state: dict[Any, Any]) -> bool:
    if state.keys() != {"state", "param_groups"}:
        return False
    try:
        indices = [index for group in state["param_groups"] for index in group["params"]]
        return all(isinstance(state["state"].get(index, {}), dict) for index in indices)
    except (AttributeError, LookupError, TypeError):
        return False


def _group_sizes(optimizer_state: dict[str, Any]) -> list[int]:
    return [len(group["params"]) for group in optimizer_state["param_groups"]]


def _option_names(optimizer_state: dict[str, Any]) -> set[str]:
    return {key for group in optimizer_state["param_groups"] for key in group}


def _with_fresh_tensors(value: Any) -> Any:
    """Copies a state dict, with a new empty tensor in place of each of its own."""
    if isinstance(value, dict):
        return {key: _with_fresh_tensors(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_with_fresh_tensors(item) for item in value]
    return torch.empty_like(value) if isinstance(value, Tensor) else value


def _has_same_length(saved: object, into: Sized) -> bool:
    return isinstance(saved, (list, tuple)) and len(saved) == len(into)


def _kind(saved: object) -> str:
    return saved.tag if isinstance(saved, Leaf) else type(saved).__name__


def _holds_tensors(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_tensors, value.values()))
    if isinstance(value, (list, tuple)):
        return any(map(_holds_tensors, value))
    return isinstance(value, (Tensor, Leaf)) or is_stateful(value)
