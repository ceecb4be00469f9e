"""From what a user asks for to an arrangement."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

from anyshard._sizes import size_text
from anyshard.distributed import MeshContext
from anyshard.distributed.hosts import ranks_by_host
from anyshard.hf.pipeline.probing import NoSequence, whole_cut
from anyshard.hf.pipeline.stages import StageCut
from anyshard.planning.arrangement import Arrangement, Stage, by_layers, by_tensors
from anyshard.planning.costs import CostModel, Speeds
from anyshard.planning.hardware import Hardware
from anyshard.planning.measuring import measure
from anyshard.planning.search import Choice, best_of, fastest, judge
from anyshard.planning.wish import Wish
from anyshard.planning.workload import Workload, workload_of
from anyshard.quant import QuantFormat


class Planner:
    """Plans for one model. `formats` are those of the skeleton's matrices that will be quantized."""

    def __init__(self, skeleton: Any, formats: Mapping[str, QuantFormat], wish: Wish) -> None:
        self._skeleton, self._formats, self.wish = skeleton, formats, wish

    @cached_property
    def workload(self) -> Workload:
        return workload_of(self._skeleton, self._formats, self.wish.cache_bits)

    @cached_property
    def _whole_cut(self) -> StageCut:
        return whole_cut(self._skeleton)

    def cut(self, stage: Stage) -> StageCut | None:
        return None if stage.layers is None else self._whole_cut._replace(layers=stage.layers)

    def splits(self, hosts: int) -> list[str]:
        """Those to choose from. Within one host, gathers cost too little for a split by layers to win."""
        if self.wish.split == "tensor" or (self.wish.split == "auto" and hosts == 1):
            return ["tensor"]
        try:
            _ = self._whole_cut
        except NoSequence:
            if self.wish.split == "layers":
                raise
            return ["tensor"]
        return ["layers"] if self.wish.split == "layers" else ["tensor", "layers"]

    def as_given(self, split: str, hosts: Sequence[range]) -> Arrangement:
        assert self.wish.shares is not None
        if split == "layers":
            return by_layers(self.workload, hosts, self.wish.shares)
        return by_tensors(self.wish.shares)

    def choices(self, hardware: Hardware) -> dict[str, Choice]:
        """The best arrangement by each of the splits."""
        model, splits = CostModel(self.workload, hardware, self.wish.cache_bytes), self.splits(len(hardware.hosts))
        if self.wish.shares is None:
            return {split: fastest(model, split) for split in splits}
        return {split: judge(model, self.as_given(split, hardware.ranks_by_host)) for split in splits}

    def first_host_alone(self, hardware: Hardware) -> Choice:
        return fastest(CostModel(self.workload, Hardware(hardware.hosts[:1]), self.wish.cache_bytes), "tensor")

    def shortage(self, choice: Choice, hardware: Hardware) -> str | None:
        """Says how much memory is missing, if any is."""
        if not choice.missing_bytes:
            return None
        where = ", ".join(hardware.hosts[host].name for host in sorted(choice.missing_bytes))
        return (
            f"the model does not fit: {size_text(sum(choice.missing_bytes.values()))} more free memory is needed, on "
            f"{where}. That counts a cache of {size_text(self.wish.cache_bytes)}. Use a smaller cache, fewer bits or "
            "another host"
        )


class Decision(NamedTuple):
    arrangement: Arrangement
    expected: Speeds | None  # if the hosts were measured
    shortage: str | None


def decide(planner: Planner, context: MeshContext | None) -> Decision:
    """Every rank calls this, and gets the same result. It measures the hosts only if there is a choice to make."""
    hosts = ranks_by_host(context.groups[0].locations) if context else [range(1)]
    with context.shared_errors() if context else nullcontext():
        splits = planner.splits(len(hosts))
    if planner.wish.shares is not None and len(splits) == 1:
        return Decision(planner.as_given(splits[0], hosts), None, None)
    hardware = measure(planner.workload, context)
    choice = best_of(list(planner.choices(hardware).values()))
    decision = Decision(choice.arrangement, choice.speeds, planner.shortage(choice, hardware))
    return _first_ranks(decision, context) if context else decision


def _first_ranks(own: Decision, context: MeshContext) -> Decision:
    """Another CPU's floats could tip a tie."""
    stages = [(ranks, shares, layers and (layers.start, layers.stop)) for ranks, shares, layers in own.arrangement]
    stages, speeds, shortage = context.all_gather_json([stages, own.expected, own.shortage])[0]
    arrangement = [Stage(ranks, shares, range(*edges) if edges else None) for ranks, shares, edges in stages]
    return Decision(arrangement, Speeds(*speeds), shortage)
