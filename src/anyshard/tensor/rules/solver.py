"""Picks, for each mesh axis, the strategy that moves the fewest bytes."""

from collections.abc import Iterator, Sequence

from anyshard.layout import Partial, Replicate, ResolvedPlacement, ResolvedShard, Shape
from anyshard.tensor.rules.call import Call
from anyshard.tensor.rules.sharding import Sharding, Strategy
from anyshard.tensor.rules.solution import Solution


def solve(call: Call, sharding: Sharding, mesh_shape: Shape) -> Solution:
    """Chooses the layouts in which a call runs. Of strategies that cost the same, the first wins."""
    chosen: list[Strategy] = []
    for axis, ranks in enumerate(mesh_shape):
        placements = [operand.layout[axis] for operand in call.operands.values()]
        least_cost = float("inf")
        for strategy in allowed(call, sharding, placements, ranks):
            if strategy.exchange is not None and any(strategy.exchange == each.exchange for each in chosen):
                continue
            # On an axis of one rank nothing is sent, so price it as two to tell its strategies apart.
            cost = _cost(call, placements, strategy, max(ranks, 2))
            if cost < least_cost:
                best = strategy
                least_cost = cost
            if least_cost == 0:
                break
        chosen.append(best)
    return join_strategies(call, chosen)


def allowed(call: Call, sharding: Sharding, placements: Sequence[ResolvedPlacement], ranks: int) -> Iterator[Strategy]:
    """Yields the strategies that place each overwritten argument as the output, since it is the op's result too."""
    for strategy in sharding.strategies(call, placements, ranks):
        if all(p == strategy.outputs[0] for slot, p in zip(call.operands, strategy.inputs) if slot in call.written):
            yield strategy


def join_strategies(call: Call, strategies: Sequence[Strategy]) -> Solution:
    """Combines one strategy for each mesh axis into layouts. Axes are independent, so any strategies fit together."""
    input_layouts = zip(*(strategy.inputs for strategy in strategies))
    output_layouts = []
    for index in range(max(len(strategy.outputs) for strategy in strategies)):
        output_layouts.append(tuple(each.outputs[min(index, len(each.outputs) - 1)] for each in strategies))
    exchanges = {each.exchange: axis for axis, each in enumerate(strategies) if each.exchange is not None}
    return Solution(dict(zip(call.operands, input_layouts)), output_layouts, exchanges)


def _cost(call: Call, placements: Sequence[ResolvedPlacement], strategy: Strategy, ranks: int) -> float:
    """The bytes that are sent to place the operands as the strategy needs, and to write results back."""
    cost = 0.0
    for (slot, operand), have, want in zip(call.operands.items(), placements, strategy.inputs):
        if have != want:
            # Writing back also costs a copy, which breaks ties in favour of leaving the destination alone.
            back = _traffic(want, have, ranks) + 0.01 if slot in call.written else 0
            cost += operand.nbytes * (_traffic(have, want, ranks) + back)
    return cost


def _traffic(have: ResolvedPlacement, want: ResolvedPlacement, ranks: int) -> float:
    """What all ranks together send to change a placement, in copies of the tensor."""
    if isinstance(have, Partial):
        if isinstance(want, ResolvedShard):
            return ranks - 1  # reduce-scatter
        return 2 * (ranks - 1)  # all-reduce
    if isinstance(have, Replicate) or isinstance(want, Partial):
        return 0
    if isinstance(want, ResolvedShard):
        return (ranks - 1) / ranks  # all-to-all
    return ranks - 1  # all-gather
