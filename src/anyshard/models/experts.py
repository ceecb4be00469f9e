"""Describes a module that holds all of a layer's experts, with their weights stacked."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import nn

from anyshard.parallel.tensor import Split


class Stack(NamedTuple):
    """A parameter with one linear layer's weight for each expert."""

    name: str  # within its module
    bias: str | None
    experts: int
    outputs: int
    inputs: int
    is_transposed: bool  # then its shape is (experts, inputs, outputs)

    @property
    def output_dim(self) -> int:
        return 2 if self.is_transposed else 1

    @property
    def input_dim(self) -> int:
        return 1 if self.is_transposed else 2


@dataclass(frozen=True)
class ExpertsSpec:
    """Each expert is an MLP: `down(activation(up(x)))`."""

    up: Stack
    down: Stack
    # Where the outputs of `up` have each inner feature's gate: in their first half, or just before the feature.
    gates: Literal["halves", "pairs"] | None
    has_output_norm: bool = False
    # Whether it is given every token once for each expert, as zeros where that was not chosen, and no routing.
    takes_all_pairs: bool = False

    @property
    def stacks(self) -> tuple[Stack, Stack]:
        return self.up, self.down

    def up_split(self, inner: Split) -> Split:
        """The split of the outputs of `up` that gives each rank these inner features."""
        if self.gates is None:
            return inner
        return inner + inner if self.gates == "halves" else inner.scaled(2)


def experts_spec(module: Any) -> ExpertsSpec | None:
    """The spec of a float module with transformers' experts interface, or of Llama 4's experts."""
    if type(module).__name__ == "Llama4TextExperts":
        stacks = _stacks(module, ("gate_up_proj", "down_proj"), has_bias=False, is_transposed=True)
        return stacks and ExpertsSpec(*stacks, gates="halves", takes_all_pairs=True)
    if not {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys():
        return None
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    gates: Any = "halves" if getattr(module, "is_concatenated", True) else "pairs"
    stacks = _stacks(module, names, module.has_bias, module.is_transposed)
    has_output_norm = getattr(module, "has_post_expert_norm", False)
    return stacks and ExpertsSpec(*stacks, gates if module.has_gate else None, has_output_norm)


def _stacks(
    module: nn.Module, names: tuple[str, str], has_bias: bool, is_transposed: bool
) -> tuple[Stack, Stack] | None:
    own, stacks = dict(module.named_parameters(recurse=False)), []
    for name in names:
        if name not in own or own[name].ndim != 3:
            return None
        experts, rows, columns = own[name].shape
        outputs, inputs = (columns, rows) if is_transposed else (rows, columns)
        stacks.append(Stack(name, f"{name}_bias" if has_bias else None, experts, outputs, inputs, is_transposed))
    return stacks[0], stacks[1]
