"""Picks, for each mesh axis, the strategy that moves the fewest bytes."""

from collections.abc import Iterator, Sequence

from anyshard.layout import Partial, Replicate, ResolvedPlacement, ResolvedShard, Shape
from anyshard.rules.call import Call
from anyshard.rules.sharding import Sharding, Strategy
from anyshard.rules.solution import Solution


def solve(call: Call, sharding: Sharding, mesh_shape: Shape) -> Solution:
    chosen = []
    for axis, ranks in enumerate(mesh_shape):
        axes = [operand.layout[axis] for operand in call.operands.values()]
        least = float("inf")
        for strategy in allowed(call, sharding, axes, ranks):
            if (cost := _cost(call, axes, strategy, max(ranks, 2))) < least:
                best, least = strategy, cost
            if not least:
                break
        chosen.append(best)
    return join_strategies(call, chosen)


def allowed(call: Call, sharding: Sharding, axes: Sequence[ResolvedPlacement], ranks: int) -> Iterator[Strategy]:
    for strategy in sharding.strategies(call, axes, ranks):
        # What an op overwrites is also its result.
        if all(p == strategy.outputs[0] for slot, p in zip(call.operands, strategy.inputs) if slot in call.written):
            yield strategy


def join_strategies(call: Call, strategies: Sequence[Strategy]) -> Solution:
    """Axes are independent, so any strategies, one for each, fit together."""
    count = max(len(strategy.outputs) for strategy in strategies)
    return Solution(
        dict(zip(call.operands, zip(*(strategy.inputs for strategy in strategies)))),
        [tuple(s.outputs[min(i, len(s.outputs) - 1)] for s in strategies) for i in range(count)],
    )


def _cost(call: Call, axes: Sequence[ResolvedPlacement], strategy: Strategy, ranks: int) -> float:
    cost = 0.0
    for (slot, operand), have, want in zip(call.operands.items(), axes, strategy.inputs):
        if have != want:
            # Writing back also costs a copy, which breaks ties in favour of leaving the destination alone.
            back = _traffic(want, have, ranks) + 0.01 if slot in call.written else 0
            cost += operand.nbytes * (_traffic(have, want, ranks) + back)
    return cost


def _traffic(have: ResolvedPlacement, want: ResolvedPlacement, ranks: int) -> float:
    """What all ranks together send, in copies of the tensor."""
    if isinstance(have, Partial):
        return (ranks - 1) * (1 if isinstance(want, ResolvedShard) else 2)
    if isinstance(have, Replicate) or isinstance(want, Partial):
        return 0
    return (ranks - 1) / (ranks if isinstance(want, ResolvedShard) else 1)
