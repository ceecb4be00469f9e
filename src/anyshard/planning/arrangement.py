"""Which ranks run which layers."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from anyshard.planning.workload import Workload


class Stage(NamedTuple):
    """Ranks that run some consecutive layers tensor parallel."""

    ranks: list[int]
    shares: list[float]  # one for each of them
    layers: range | None = None  # None for all


# The first stage starts with rank 0, which runs the engine. A rank that is in no stage has no work.
Arrangement = list[Stage]


def by_tensors(shares: Sequence[float]) -> Arrangement:
    return [_stage(range(len(shares)), shares)]


def by_layers(workload: Workload, hosts: Sequence[range], shares: Sequence[float]) -> Arrangement:
    """Gives each host work in proportion to its ranks' shares. The output layer counts towards the first one's."""
    stages = [stage for host in stage_ranks(hosts) if (stage := _stage(host, shares)).ranks][: workload.layers]
    due = [sum(shares[rank] for rank in stage.ranks) for stage in stages]
    work = [workload.output.multiply_adds / workload.layer.multiply_adds] + [0.0] * (len(stages) - 1)
    counts = [1] * len(stages)
    for _ in range(workload.layers - len(stages)):
        neediest = max(range(len(stages)), key=lambda index: due[index] / (work[index] + counts[index] + 0.5))
        counts[neediest] += 1
    return with_layers(stages, counts)


def stage_ranks(hosts: Sequence[range]) -> Sequence[range]:
    """The ranks that may form each stage: those of a host, or if there is only one host, each rank."""
    return hosts if len(hosts) > 1 else [range(rank, rank + 1) for rank in hosts[0]]


def with_layers(stages: Sequence[Stage], counts: Sequence[int]) -> Arrangement:
    if len(stages) == 1:
        return [stages[0]._replace(layers=None)]
    edges = pairwise(accumulate(counts, initial=0))
    return [stage._replace(layers=range(start, stop)) for stage, (start, stop) in zip(stages, edges)]


def working_ranks(arrangement: Arrangement) -> list[int]:
    return [rank for stage in arrangement for rank in stage.ranks]


def _stage(ranks: range, shares: Sequence[float]) -> Stage:
    working = [rank for rank in ranks if shares[rank] > 0 or rank == 0]
    own = [shares[rank] for rank in working]
    return Stage(working, own if any(own) else [1.0] * len(own))
