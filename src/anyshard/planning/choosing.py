"""From what a user asks for to an arrangement."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from anyshard._sizes import size_text
from anyshard.planning.arrangement import Arrangement, Stage, by_layers, by_tensors
from anyshard.planning.costs import CostModel, Speeds
from anyshard.planning.hardware import Hardware
from anyshard.planning.measuring import measure
from anyshard.planning.search import Choice, best_of, fastest, judge
from anyshard.planning.sizes import ModelSizes
from anyshard.planning.workload import Workload
from anyshard.transport.groups import RankGroup
from anyshard.transport.hosts import ranks_by_host


class SplitRequest(NamedTuple):
    split: str
    shares: Sequence[float] | None  # None to find the best
    cache_bytes: int
    cache_bits: int


@dataclass
class Planner:
    sizes: ModelSizes
    request: SplitRequest

    @cached_property
    def workload(self) -> Workload:
        return self.sizes.workload(self.request.cache_bits)

    def splits(self, hosts: int) -> list[str]:
        """Those to choose from. Within one host, gathers cost too little for a pipeline to win."""
        if self.request.split == "tensor" or (self.request.split == "auto" and hosts == 1):
            return ["tensor"]
        try:
            self.sizes.require_pipeline()
        except ValueError:
            if self.request.split == "layers":
                raise
            return ["tensor"]
        return ["layers"] if self.request.split == "layers" else ["tensor", "layers"]

    def as_given(self, split: str, hosts: Sequence[range]) -> Arrangement:
        assert self.request.shares is not None
        if split == "layers":
            return by_layers(self.workload, hosts, self.request.shares)
        return by_tensors(self.request.shares)

    def choices(self, hardware: Hardware) -> dict[str, Choice]:
        """The best arrangement by each of the splits."""
        model, splits = CostModel(self.workload, hardware, self.request.cache_bytes), self.splits(len(hardware.hosts))
        if self.request.shares is None:
            return {split: fastest(model, split) for split in splits}
        return {split: judge(model, self.as_given(split, hardware.ranks_by_host)) for split in splits}

    def first_host_alone(self, hardware: Hardware) -> Choice:
        return fastest(CostModel(self.workload, Hardware(hardware.hosts[:1]), self.request.cache_bytes), "tensor")

    def shortage(self, choice: Choice, hardware: Hardware) -> str | None:
        """Says how much memory is missing, if any is."""
        if not choice.missing_bytes:
            return None
        where = ", ".join(hardware.hosts[host].name for host in sorted(choice.missing_bytes))
        return (
            f"the model does not fit: {size_text(sum(choice.missing_bytes.values()))} more free memory is needed, on "
            f"{where}. That counts a KV cache of {size_text(self.request.cache_bytes)}. Use a smaller cache, fewer "
            "bits or another host"
        )


class Decision(NamedTuple):
    arrangement: Arrangement
    expected: Speeds | None  # if the hosts were measured
    shortage: str | None


def decide(planner: Planner, world: RankGroup, threads: int) -> Decision:
    """Every rank calls this, and gets the same result. It measures the hosts only if there is a choice to make."""
    hosts = ranks_by_host(world.locations)
    with world.shared_errors():
        splits = planner.splits(len(hosts))
    if planner.request.shares is not None and len(splits) == 1:
        return Decision(planner.as_given(splits[0], hosts), None, None)
    hardware = measure(planner.workload, world, threads)
    choice = best_of(list(planner.choices(hardware).values()))
    decision = Decision(choice.arrangement, choice.speeds, planner.shortage(choice, hardware))
    return _first_ranks(decision, world)


def _first_ranks(own: Decision, world: RankGroup) -> Decision:
    """Another CPU's floats could tip a tie."""
    stages = [(ranks, shares, layers and (layers.start, layers.stop)) for ranks, shares, layers in own.arrangement]
    stages, speeds, shortage = world.all_gather_json([stages, own.expected, own.shortage])[0]
    arrangement = [Stage(ranks, shares, range(*edges) if edges else None) for ranks, shares, edges in stages]
    return Decision(arrangement, Speeds(*speeds), shortage)
