"""The cost model: how fast an arrangement would run on some hardware, and how much memory it would take."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anyshard.planning.arrangement import Arrangement, Stage
from anyshard.planning.hardware import Hardware, RankSpeed
from anyshard.planning.workload import Products, Workload

# The three loads that speeds are given for.
BATCH_REQUESTS = 16
CONTEXT_TOKENS = 256  # of each request that decodes
PROMPT_TOKENS = 2048

# How many tokens of prompts a step takes. Stages overlap only once the first has handed on a step, so theirs are short.
STEP_TOKENS = 512
STAGED_STEP_TOKENS = 128

# A rank's activations, logits and buffers for loading.
_WORKING_BYTES = 300 * 10**6
# These are fitted to the native decoder. The first two count in multiply-adds of weights.
_ATTENTION_COST = 3.0  # of one of attention's multiply-adds
_GATHERED_BYTE_COST = 60.0  # of norming, rounding and copying a byte of activations, which every rank does in full
_STAGE_SECONDS = 2e-4  # that Python takes in each stage
_TRANSFORMERS_LAYER_SECONDS = 3e-4  # and in each layer, outside the native decoder


class Speeds(NamedTuple):
    """In tokens a second."""

    one_request: float
    batch: float
    prompt: float

    @property
    def overall(self) -> float:
        """Their geometric mean, by which plans are compared."""
        return math.prod(self) ** (1 / len(self))


class Step(NamedTuple):
    rows: float
    context: float  # how many tokens each row attends to
    sequences: float  # how many caches are read
    outputs: float  # how many rows give logits

    @staticmethod
    def decoding(requests: float) -> "Step":
        return Step(requests, CONTEXT_TOKENS, requests, requests)

    @staticmethod
    def prefill(tokens: int) -> "Step":
        """The mean step of the prompt."""
        return Step(tokens, PROMPT_TOKENS / 2, 1, 0)


@dataclass(frozen=True)
class CostModel:
    workload: Workload
    hardware: Hardware
    cache_bytes: int  # of all ranks together

    def speeds(self, arrangement: Arrangement) -> Speeds:
        stages, is_native = len(arrangement), self.workload.is_native
        latency, _ = self._time(arrangement, Step.decoding(1))
        # There are as many steps under way as stages. Outside the native decoder a step has one request.
        requests = math.ceil(BATCH_REQUESTS / stages) if is_native else 1
        _, period = self._time(arrangement, Step.decoding(requests), min(stages, BATCH_REQUESTS / requests))
        chunk = (STEP_TOKENS if stages == 1 else STAGED_STEP_TOKENS) if is_native else PROMPT_TOKENS
        first_chunk, each_further = self._time(arrangement, Step.prefill(chunk), stages)
        prompt_seconds = first_chunk + (PROMPT_TOKENS / chunk - 1) * each_further
        return Speeds(1 / latency, requests / period, PROMPT_TOKENS / prompt_seconds)

    def _time(self, arrangement: Arrangement, step: Step, under_way: float = 1) -> tuple[float, float]:
        """The seconds from a step's start to its end, and between the ends of steps that follow each other."""
        busy = [self.stage_seconds(stage, step) for stage in arrangement]
        latency = sum(busy)
        if len(arrangement) > 1:
            for stage, following in zip(arrangement, arrangement[1:] + arrangement[:1]):
                rows = step.outputs if stage is arrangement[-1] else step.rows
                link = self.hardware.link([stage.ranks[0], following.ranks[0]])
                latency += link.seconds(rows * self.workload.hidden_bytes)
        return latency, max(*busy, latency / under_way)

    def stage_seconds(self, stage: Stage, step: Step) -> float:
        work = self.workload
        layers = len(self._layers_of(stage))
        parts = [(part, self.hardware.speeds[rank]) for rank, part in _parts(stage)]
        each_layer = max(self._layer_seconds(step, part, speed) for part, speed in parts)
        gathers = 4 if work.is_native else 2
        each_layer += gathers * self._gather_seconds(stage, step.rows * work.gathered_bytes / gathers)
        seconds = _STAGE_SECONDS + layers * each_layer
        if stage.ranks[0] == 0 and step.outputs:
            seconds += max(part * _product_seconds(work.output, step.outputs, speed) for part, speed in parts)
            seconds += self._gather_seconds(stage, step.outputs * work.logit_bytes)
        return seconds

    def _layer_seconds(self, step: Step, part: float, speed: RankSpeed) -> float:
        work = self.workload
        attention = step.sequences * step.context * work.cached_bytes / speed.read
        multiply_adds = step.rows * step.context * 2 * work.heads.query_heads * work.heads.head_dim
        attention += multiply_adds * _ATTENTION_COST / speed.compute
        undivided = step.rows * work.gathered_bytes * _GATHERED_BYTE_COST / speed.compute
        if not work.is_native:
            undivided = _TRANSFORMERS_LAYER_SECONDS
        return part * (_product_seconds(work.layer, step.rows, speed) + attention) + undivided

    def _gather_seconds(self, stage: Stage, nbytes: float) -> float:
        """Each host sends its part to every other, and receives the rest."""
        parts = self._parts_by_host(stage).values()
        busiest = max(max(part * (len(parts) - 1), 1 - part) for part in parts)
        return self.hardware.link(stage.ranks).seconds(busiest * nbytes)

    def _parts_by_host(self, stage: Stage) -> dict[int, float]:
        parts: dict[int, float] = defaultdict(float)
        for rank, part in _parts(stage):
            parts[self.hardware.host_of[rank]] += part
        return parts

    def _layers_of(self, stage: Stage) -> range:
        return range(self.workload.layers) if stage.layers is None else stage.layers

    def weight_bytes(self, stage: Stage) -> int:
        """Those that a stage's ranks divide."""
        work, layers = self.workload, self._layers_of(stage)
        return sum(work.layer_bytes[layers.start : layers.stop]) + (work.vocabulary_bytes if stage.ranks[0] == 0 else 0)

    def room(self, ranks: Sequence[int]) -> float:
        """The bytes that these ranks of one host have for their parts of the weights and of the cache."""
        host = self.hardware.hosts[self.hardware.host_of[ranks[0]]]
        return host.memory - len(ranks) * (_WORKING_BYTES + self.workload.other_bytes)

    def missing_bytes(self, arrangement: Arrangement) -> dict[int, int]:
        """For each host that has too little memory."""
        needed: dict[int, float] = defaultdict(float)
        cached_heads: dict[int, int] = defaultdict(int)  # in all of a host's layers
        for stage in arrangement:
            weight_bytes = self.weight_bytes(stage)
            for (rank, part), heads in zip(_parts(stage), self.workload.kv_heads_by_rank(stage.shares)):
                needed[self.hardware.host_of[rank]] += part * weight_bytes
                cached_heads[self.hardware.host_of[rank]] += heads * len(self._layers_of(stage))
        head_bytes = self.cache_bytes / sum(cached_heads.values())
        for host, heads in cached_heads.items():
            needed[host] += heads * head_bytes
        working = {rank for stage in arrangement for rank in stage.ranks}
        missing = {
            host: round(nbytes - self.room([rank for rank in self.hardware.ranks_by_host[host] if rank in working]))
            for host, nbytes in needed.items()
        }
        return {host: nbytes for host, nbytes in missing.items() if nbytes > 0}


def _parts(stage: Stage) -> list[tuple[int, float]]:
    """Each rank, with its fraction of the stage's work."""
    whole = sum(stage.shares)
    return [(rank, share / whole) for rank, share in zip(stage.ranks, stage.shares)]


def _product_seconds(products: Products, rows: float, speed: RankSpeed) -> float:
    """The speed of reading is that for one row, so it includes that row's multiply-adds."""
    return products.bytes_read(rows) / speed.read + (rows - 1) * products.multiply_adds / speed.compute
