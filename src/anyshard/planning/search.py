"""Finds the fastest arrangement that fits."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, permutations
from typing import NamedTuple

from anyshard.planning.arrangement import Arrangement, Stage, stage_ranks, with_layers
from anyshard.planning.costs import STAGED_STEP_TOKENS, CostModel, Speeds, Step
from anyshard.planning.hardware import RankSpeed

# Shares follow the speed of reading, that of computing, or something between. This is the weight of the latter.
_BLENDS = (0.0, 0.5, 1.0)


class Choice(NamedTuple):
    arrangement: Arrangement
    speeds: Speeds
    missing_bytes: dict[int, int]  # for each host that has too little memory

    @property
    def merit(self) -> tuple[int, float]:
        """Fitting comes first, and then speed."""
        return -sum(self.missing_bytes.values()), self.speeds.overall


def judge(model: CostModel, arrangement: Arrangement) -> Choice:
    return Choice(arrangement, model.speeds(arrangement), model.missing_bytes(arrangement))


def best_of(choices: Sequence[Choice]) -> Choice:
    return max(choices, key=lambda choice: choice.merit)


def fastest(model: CostModel, split: str) -> Choice:
    """Starts with all ranks, leaves out the least useful until one is left, and keeps the best that it has seen."""
    arrange = _by_layers if split == "layers" else _by_tensors
    ranks = list(range(len(model.hardware.speeds)))
    seen = [arrange(model, ranks)]
    while len(ranks) > 1:
        smaller = [(arrange(model, fewer), fewer) for fewer in _without_the_weakest(model, ranks)]
        choice, ranks = max(smaller, key=lambda each: each[0].merit)
        seen.append(choice)
    return _improved(model, best_of(seen))


def _blended(speed: RankSpeed, blend: float = 0.5) -> float:
    return speed.read ** (1 - blend) * speed.compute**blend


def _by_host(model: CostModel, ranks: Sequence[int]) -> list[list[int]]:
    return [list(own) for _, own in groupby(ranks, model.hardware.host_of.__getitem__)]


def _without_the_weakest(model: CostModel, ranks: list[int]) -> Iterator[list[int]]:
    """These ranks without the slowest one, or without the host that is worst in some way. Rank 0 stays."""
    hardware = model.hardware
    weakest: set[tuple[int, ...]] = {(min(ranks[1:], key=lambda rank: _blended(hardware.speeds[rank])),)}
    if others := _by_host(model, ranks)[1:]:
        weakest |= {
            tuple(min(others, key=lambda own: sum(_blended(hardware.speeds[rank]) for rank in own))),
            tuple(max(others, key=lambda own: hardware.link([0, *own]).seconds(model.workload.gathered_bytes))),
            tuple(min(others, key=model.room)),
        }
    for dropped in sorted(weakest):
        yield [rank for rank in ranks if rank not in dropped]


def _by_tensors(model: CostModel, ranks: list[int]) -> Choice:
    return best_of([judge(model, [_tensor_stage(model, ranks, blend)]) for blend in _BLENDS])


def _tensor_stage(model: CostModel, ranks: list[int], blend: float) -> Stage:
    """Shares follow speed, but a host gets no more than it has room for, as long as another has room left."""
    hosts, speeds = _by_host(model, ranks), [_blended(each, blend) for each in model.hardware.speeds]
    left_bytes = model.divided_bytes(Stage(ranks, []))
    left_speed = sum(speeds[rank] for rank in ranks)
    shares: dict[int, float] = {}
    hosts.sort(key=lambda own: model.room(own) / sum(speeds[rank] for rank in own))
    for own in hosts:
        speed = sum(speeds[rank] for rank in own)
        nbytes = left_bytes if own is hosts[-1] else max(0, min(model.room(own), left_bytes * speed / left_speed))
        shares |= {rank: nbytes * speeds[rank] / speed for rank in own}
        left_bytes, left_speed = left_bytes - nbytes, left_speed - speed
    whole = sum(shares.values())
    return Stage(ranks, [shares[rank] / whole for rank in ranks])


def _by_layers(model: CostModel, ranks: list[int]) -> Choice:
    """Deals out the layers one at a time, each to the stage with room for it that will then be done soonest."""
    work, hardware = model.workload, model.hardware
    stages = [
        Stage(own, [_blended(hardware.speeds[rank]) for rank in own], range(1))
        for members in stage_ranks(hardware.ranks_by_host)
        if (own := [rank for rank in ranks if rank in members])
    ][: work.layers]
    step = Step.reading(STAGED_STEP_TOKENS)._replace(outputs=STAGED_STEP_TOKENS / 2)
    fixed = [model.stage_seconds(stage._replace(layers=range(0)), step) for stage in stages]
    each = [model.stage_seconds(stage, step) - seconds for stage, seconds in zip(stages, fixed)]
    layer_bytes = max(work.layer_bytes) + model.cache_bytes / work.layers
    room = [model.room(stage.ranks) - model.divided_bytes(stage._replace(layers=range(0))) for stage in stages]
    counts = [1] * len(stages)

    def burden(index: int) -> tuple[float, float]:
        count = counts[index] + 1
        return max(0, math.ceil(count * layer_bytes - room[index])), fixed[index] + count * each[index]

    for _ in range(work.layers - len(stages)):
        counts[min(range(len(stages)), key=burden)] += 1
    return judge(model, with_layers(stages, counts))


def _improved(model: CostModel, choice: Choice) -> Choice:
    """Moves single layers from stage to stage for as long as that helps."""
    stages = choice.arrangement
    while True:
        counts = [len(stage.layers or ()) for stage in choice.arrangement]
        for giver, taker in permutations(range(len(stages)), 2):
            moved = [count - (index == giver) + (index == taker) for index, count in enumerate(counts)]
            if moved[giver] > 0 and (other := judge(model, with_layers(stages, moved))).merit > choice.merit:
                choice = other
                break
        else:
            return choice
