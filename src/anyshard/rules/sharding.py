"""The forms in which an op says how it may be sharded. None names a mesh or a rank."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anyshard.layout import REPLICATE, Partial, Replicate, ResolvedPlacement, ResolvedShard, Runs, Shape
from anyshard.rules.call import Arguments, Call, Slot, name_of
from anyshard.rules.solution import LocalShards


class Scaled(NamedTuple):
    """A dim with `factor` neighbours for each index of the label, as query heads are to KV heads."""

    label: Hashable
    factor: int


# One label for each leading dim. None, or no label, keeps a dim whole.
Labels = Sequence[Hashable]


class Strategy(NamedTuple):
    """One way to run a call along one mesh axis. The last output stands for any further ones."""

    inputs: Sequence[ResolvedPlacement]
    outputs: Sequence[ResolvedPlacement]


@dataclass(kw_only=True)
class Sharding:
    """On its own: the op runs on whole tensors."""

    # Arguments that may all be pending at once, with the reductions that the op commutes with.
    linear: Sequence[str] = ()
    commutes_with: Sequence[str] = ("sum",)
    # Replacements for arguments that depend on the rank, such as sizes.
    arguments: Callable[[LocalShards], Arguments] | None = None
    # Runs in place of the op.
    local: Callable[[LocalShards, Arguments], Any] | None = None
    # Arguments whose values can make the kernel raise. Where one is cut, the ranks must compare outcomes.
    may_raise_on: Sequence[str] = ()
    # The memory order of the outputs, if it is not contiguous.
    order: Shape | None = None

    def strategies(self, call: Call, axes: Sequence[ResolvedPlacement], ranks: int) -> Iterator[Strategy]:
        """The ways to run on inputs placed as `axes`, the most promising first."""
        pending = {axis for slot, axis in zip(call.operands, axes) if name_of(slot) in self.linear}
        if len(pending) == 1 and isinstance(kept := pending.pop(), Partial) and kept.reduce_op in self.commutes_with:
            yield Strategy([kept if name_of(slot) in self.linear else REPLICATE for slot in call.operands], [kept])
        yield from self.cut_strategies(call, axes, ranks)
        yield Strategy([REPLICATE] * len(axes), [REPLICATE])

    def cut_strategies(self, call: Call, axes: Sequence[ResolvedPlacement], ranks: int) -> Iterator[Strategy]:
        return iter(())


@dataclass
class Rule(Sharding):
    """Dims with equal labels are cut alike. A label that an output lacks is reduced, or else stays whole."""

    inputs: dict[Slot, Labels]
    # None is for an output that only the same rank reads again, such as a kernel's random seed.
    outputs: Sequence[Labels | None]
    reduce: str | None = None
    # Arguments that enter a reduced sum once, as a bias does.
    added_once: Sequence[str] = ()
    # What stands in for the values of an empty shard, whose real kernel might raise.
    stand_in_value: int = 0

    def cut_strategies(self, call: Call, axes: Sequence[ResolvedPlacement], ranks: int) -> Iterator[Strategy]:
        cuts = [(slot, axis) for slot, axis in zip(call.operands, axes) if isinstance(axis, ResolvedShard)]
        if not cuts:
            return
        for slot, cut in cuts:
            label, factor = self.label_at(self.inputs.get(slot), cut.dim)
            size = self._size(call, label)
            if size is not None and (runs := cut.runs.factor(1, size, factor)) is not None:
                yield self._cutting(call, label, runs)
        for label in dict.fromkeys(_split(each)[0] for labels in self.inputs.values() for each in labels):
            if (size := self._size(call, label)) is not None and size > 1:
                yield self._cutting(call, label, Runs.balanced(size, ranks))

    @staticmethod
    def label_at(labels: Labels | None, dim: int) -> tuple[Hashable, int]:
        return _split(labels[dim]) if labels and dim < len(labels) else (None, 1)

    def _size(self, call: Call, label: Hashable) -> int | None:
        """The label's size, if it can be cut. Dims that disagree stay whole, and torch reports them."""
        if label is None:
            return None
        sizes = set()
        for slot, operand in call.operands.items():
            if found := _find(self.inputs.get(slot), label):
                dim, factor = found
                fits = dim < operand.ndim and factor and operand.shape[dim] % factor == 0
                sizes.add(operand.shape[dim] // factor if fits else None)
        size = sizes.pop() if len(sizes) == 1 else None
        is_reduced = any(labels is not None and not _find(labels, label) for labels in self.outputs)
        return None if is_reduced and not (self.reduce and size) else size

    def _cutting(self, call: Call, label: Hashable, runs: Runs) -> Strategy:
        def cut(labels: Labels | None) -> ResolvedShard | None:
            found = _find(labels, label)
            return ResolvedShard(found[0], runs.scale(found[1])) if found else None

        outputs: list[ResolvedPlacement] = [
            REPLICATE if labels is None else cut(labels) or Partial(self.reduce or "") for labels in self.outputs
        ]
        addend = outputs[0] if isinstance(outputs[0], Partial) else REPLICATE
        inputs = [
            cut(self.inputs.get(slot)) or (addend if name_of(slot) in self.added_once else REPLICATE)
            for slot in call.operands
        ]
        return Strategy(inputs, outputs)


def _split(label: Hashable) -> tuple[Hashable, int]:
    return label if isinstance(label, Scaled) else (label, 1)


def _find(labels: Labels | None, label: Hashable) -> tuple[int, int] | None:
    """The dim that has the label, and its factor."""
    for dim, each in enumerate(labels or ()):
        if each == label:
            return dim, 1
        if isinstance(each, Scaled) and each.label == label:
            return dim, each.factor
    return None


@dataclass
class Remap(Sharding):
    """An op that rearranges its one tensor: `follow` gives each output's cut, or None if data must move."""

    follow: Callable[[ResolvedShard], ResolvedShard | Sequence[ResolvedShard] | None]
    linear: Sequence[str] = field(default=("self", "grad_output"), kw_only=True)
    commutes_with: Sequence[str] = field(default=("sum", "prod", "max", "min"), kw_only=True)
    # Set where a view of the global tensor may not be a view of the local one.
    needs_dense_copy: bool = False

    def cut_strategies(self, call: Call, axes: Sequence[ResolvedPlacement], ranks: int) -> Iterator[Strategy]:
        if isinstance(axes[0], ResolvedShard) and (cuts := self.follow(axes[0])) is not None:
            yield Strategy(axes, [cuts] if isinstance(cuts, ResolvedShard) else cuts or [REPLICATE])


@dataclass
class Factory(Sharding):
    """An op that reads none of its tensor's values, and makes one of `shape`."""

    shape: Shape

    def strategies(self, call: Call, axes: Sequence[ResolvedPlacement], ranks: int) -> Iterator[Strategy]:
        follows = self.shape == call.first.shape and not isinstance(axes[0], (Replicate, Partial))
        yield Strategy(axes, [axes[0] if follows else REPLICATE])


class Decomposition(NamedTuple):
    """The op in terms of other ops. `define` gets all the op's arguments, defaults included."""

    define: Callable[..., Any]
