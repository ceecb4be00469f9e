"""The forms in which an op says how it may be sharded. They name no mesh and no rank."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from anyshard.layout import REDUCTIONS, REPLICATE, Partial, ResolvedPlacement, ResolvedShard, Runs, Shape
from anyshard.tensor.rules.call import Arguments, Call, Slot, name_of
from anyshard.tensor.rules.solution import LocalShards

# As the label of a dim: the dim may not be sharded.
KEEP_WHOLE: Final = None
# In place of an output's labels: only the same rank reads it again, as with a kernel's random seed. It counts as
# replicated, although the ranks' values may differ.
RANK_PRIVATE: Final = None
# As the result of `Remap.follow`: no placement of the output leaves each element on its rank.
MUST_MOVE: Final = None

# Any value may label a dim, 0 included, so compare a label with KEEP_WHOLE and never test its truth.
Label = Hashable
# One label for each leading dim of a tensor. The dims after those are kept whole.
Labels = Sequence[Label]
# Runs in place of an op's kernel, on one rank's local tensors.
LocalFunction = Callable[[LocalShards, Arguments], Any]


class Scaled(NamedTuple):
    """Labels a dim that has `factor` consecutive indices for each of `label`, as query heads do for KV heads."""

    label: Label
    factor: int


class Strategy(NamedTuple):
    """One way to run a call along one mesh axis. The last output stands for any further ones."""

    inputs: Sequence[ResolvedPlacement]
    outputs: Sequence[ResolvedPlacement]
    # Set where the kernel exchanges data among this axis's ranks. It names a dim, which only one axis may take.
    exchange: Hashable = None


# Yields strategies for operands that have these placements along an axis of so many ranks.
FurtherStrategies = Callable[[dict[Slot, ResolvedPlacement], int], Iterator[Strategy]]


@dataclass(kw_only=True)
class Sharding:
    """The ways in which a call may run. This base class shards no dim: every rank runs the op on whole tensors."""

    # The arguments that may stay partial through the op, if all of them are partial in the same way.
    linear: Sequence[str] = ()
    # The reductions for which that holds.
    commutes_with: Sequence[str] = ("sum",)
    # Gives replacements for the arguments that depend on the rank, such as sizes.
    arguments: Callable[[LocalShards], Arguments] | None = None
    # Runs in place of the op's kernel.
    local: LocalFunction | None = None
    # Whether a compiler may trace `local`. It may not if that reads values in Python, or communicates.
    is_traceable: bool = True
    # Arguments whose values can make the kernel raise. Where one is sharded, the ranks must compare outcomes.
    may_raise_on: Sequence[str] = ()
    # The memory order of the outputs, if it is not contiguous.
    order: Shape | None = None

    def strategies(self, call: Call, placements: Sequence[ResolvedPlacement], ranks: int) -> Iterator[Strategy]:
        """Yields the ways to run on operands that have these placements along one axis, the most promising first."""
        of_linear = {placement for slot, placement in zip(call.operands, placements) if name_of(slot) in self.linear}
        if len(of_linear) == 1:
            common = of_linear.pop()
            if isinstance(common, Partial) and common.reduce_op in self.commutes_with:
                inputs = [common if name_of(slot) in self.linear else REPLICATE for slot in call.operands]
                yield Strategy(inputs, [common])
        yield from self.shard_strategies(call, placements, ranks)
        yield Strategy([REPLICATE] * len(placements), [REPLICATE])

    def shard_strategies(self, call: Call, placements: Sequence[ResolvedPlacement], ranks: int) -> Iterator[Strategy]:
        """Yields the strategies that shard a dim."""
        return iter(())


@dataclass
class Rule(Sharding):
    """Describes an op by labelling dims, as einsum does. Dims with equal labels are sharded alike."""

    # The labels of each tensor argument. One that is left out is kept whole.
    inputs: dict[Slot, Labels]
    # The labels of each output, or RANK_PRIVATE. The last entry stands for any further outputs.
    outputs: Sequence[Labels | None]
    # The reduction that combines the ranks' results where a label that an output lacks is sharded.
    # Without one, such a label is kept whole.
    reduce: str | None = None
    # Arguments that enter a reduced sum once, as a bias does.
    added_once: Sequence[str] = ()
    # Fills the stand-in that the kernel gets in place of an empty shard.
    stand_in_value: int = 0
    # Strategies that shard a dim which the labels keep whole. They are tried first.
    further: FurtherStrategies | None = None

    def shard_strategies(self, call: Call, placements: Sequence[ResolvedPlacement], ranks: int) -> Iterator[Strategy]:
        if self.further:
            yield from self.further(dict(zip(call.operands, placements)), ranks)
        sharded = [(slot, p) for slot, p in zip(call.operands, placements) if isinstance(p, ResolvedShard)]
        if not sharded:
            return
        # First, shard every operand as one of them already is.
        for slot, shard in sharded:
            label, factor = self.label_at(self.inputs.get(slot, ()), shard.dim)
            size = self._shardable_size(call, label)
            if size is None:
                continue
            runs = shard.runs.factor(1, size, factor)
            if runs is not None:
                yield self._strategy_for(call, label, runs)
        # Then, shard any one label evenly.
        all_labels = dict.fromkeys(_label_and_factor(each)[0] for labels in self.inputs.values() for each in labels)
        for label in all_labels:
            size = self._shardable_size(call, label)
            if size is not None and size > 1:
                yield self._strategy_for(call, label, Runs.balanced(size, ranks))

    @staticmethod
    def label_at(labels: Labels, dim: int) -> tuple[Label, int]:
        """The label of a dim, and how many of the dim's indices there are to each of the label's."""
        return _label_and_factor(labels[dim]) if dim < len(labels) else (KEEP_WHOLE, 1)

    def _shardable_size(self, call: Call, label: Label) -> int | None:
        """The label's size, or None if it cannot be sharded. Dims that disagree stay whole, and torch reports them."""
        if label is KEEP_WHOLE:
            return None
        sizes = set()
        for slot, operand in call.operands.items():
            if found := _find(self.inputs.get(slot, ()), label):
                dim, factor = found
                if dim >= operand.ndim or factor == 0 or operand.shape[dim] % factor != 0:
                    return None
                sizes.add(operand.shape[dim] // factor)
        if len(sizes) != 1:
            return None
        size = sizes.pop()
        is_reduced = any(labels is not RANK_PRIVATE and not _find(labels, label) for labels in self.outputs)
        if is_reduced and (not self.reduce or size == 0):
            return None
        return size

    def _strategy_for(self, call: Call, label: Label, runs: Runs) -> Strategy:
        """The strategy that shards each dim with this label by `runs`."""
        outputs: list[ResolvedPlacement] = []
        for labels in self.outputs:
            if labels is RANK_PRIVATE:
                outputs.append(REPLICATE)
            elif shard := _shard_of_label(labels, label, runs):
                outputs.append(shard)
            else:
                assert self.reduce is not None
                outputs.append(Partial(self.reduce))
        inputs: list[ResolvedPlacement] = []
        for slot in call.operands:
            if shard := _shard_of_label(self.inputs.get(slot, ()), label, runs):
                inputs.append(shard)
            elif name_of(slot) in self.added_once and isinstance(outputs[0], Partial):
                inputs.append(outputs[0])
            else:
                inputs.append(REPLICATE)
        return Strategy(inputs, outputs)


def _label_and_factor(label: Label) -> tuple[Label, int]:
    return label if isinstance(label, Scaled) else (label, 1)


def _find(labels: Labels, label: Label) -> tuple[int, int] | None:
    """The dim that has the label and its factor, or None if no dim has it."""
    for dim, each in enumerate(labels):
        if each == label:
            return dim, 1
        if isinstance(each, Scaled) and each.label == label:
            return dim, each.factor
    return None


def _shard_of_label(labels: Labels, label: Label, runs: Runs) -> ResolvedShard | None:
    """A tensor's placement when `label` is sharded by `runs`, or None if the tensor lacks that label."""
    found = _find(labels, label)
    if found is None:
        return None
    dim, factor = found
    return ResolvedShard(dim, runs.scale(factor))


@dataclass
class Remap(Sharding):
    """Describes an op that rearranges the elements of its one tensor, by saying where each shard ends up."""

    # Maps the input's placement to the output's, to one for each output, or to MUST_MOVE.
    follow: Callable[[ResolvedShard], ResolvedShard | Sequence[ResolvedShard] | None]
    # As in `Sharding`. Rearranging commutes with every reduction, so by default the tensor may stay partial.
    linear: Sequence[str] = field(default=("self", "grad_output"), kw_only=True)
    commutes_with: Sequence[str] = field(default=REDUCTIONS, kw_only=True)
    # Set where a view of the global tensor may not be a view of the local one.
    needs_dense_copy: bool = False

    def shard_strategies(self, call: Call, placements: Sequence[ResolvedPlacement], ranks: int) -> Iterator[Strategy]:
        if not isinstance(placements[0], ResolvedShard):
            return
        followed = self.follow(placements[0])
        if followed is MUST_MOVE:
            return
        if isinstance(followed, ResolvedShard):
            yield Strategy(placements, [followed])
        elif followed:
            yield Strategy(placements, followed)
        else:  # the op returns an empty list, but a strategy always has an output
            yield Strategy(placements, [REPLICATE])


@dataclass
class Factory(Sharding):
    """Describes an op that makes a new tensor, and reads none of its argument's values."""

    # The shape of the result. If the argument has this shape too, the result is sharded like it.
    shape: Shape

    def strategies(self, call: Call, placements: Sequence[ResolvedPlacement], ranks: int) -> Iterator[Strategy]:
        keeps_shards = self.shape == call.first.shape and isinstance(placements[0], ResolvedShard)
        yield Strategy(placements, [placements[0] if keeps_shards else REPLICATE])


class Decomposition(NamedTuple):
    """Describes an op in terms of other ops. `define` gets all the op's arguments, defaults included."""

    define: Callable[..., Any]
