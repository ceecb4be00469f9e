"""Finds the fastest arrangement that fits."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, groupby, permutations
from typing import NamedTuple

from anyshard.planning.arrangement import Arrangement, Stage, stage_ranks, with_layers
from anyshard.planning.costs import STAGED_STEP_TOKENS, CostModel, Speeds, Step
from anyshard.planning.hardware import RankSpeed

# Shares follow the speed of reading, that of computing, or something between. This is the weight of the latter.
_BLENDS = (0.0, 0.5, 1.0)
_ONE_AT_A_TIME = 16
_FITTING_ROUNDS = 4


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
    """These ranks without the slowest one, or without the host that is worst in some way. Rank 0 stays.

    Of very many, it leaves out several at a time.
    """
    hardware, other_hosts = model.hardware, _by_host(model, ranks)[1:]
    other_hosts.reverse()

    def speed(own: list[int]) -> float:
        return sum(_blended(hardware.speeds[rank]) for rank in own)

    def nearness(own: list[int]) -> float:
        return -hardware.link([0, *own]).seconds(model.workload.gathered_bytes)

    # Among equals, the last go first.
    orders = [sorted(([rank] for rank in reversed(ranks[1:])), key=speed)]
    orders += [sorted(other_hosts, key=worth) for worth in (speed, nearness, model.room) if other_hosts]
    weakest = (order[: math.ceil(len(order) / _ONE_AT_A_TIME)] for order in orders)
    for dropped in dict.fromkeys(frozenset(chain(*each)) for each in weakest):
        yield [rank for rank in ranks if rank not in dropped]


def _by_tensors(model: CostModel, ranks: list[int]) -> Choice:
    """The cache divides by whole heads, so a host may get more of it than its share. Such a host is then given less."""
    choices = []
    for blend in _BLENDS:
        rooms = {model.hardware.host_of[own[0]]: model.room(own) for own in _by_host(model, ranks)}
        for _ in range(_FITTING_ROUNDS):
            choices.append(judge(model, [_tensor_stage(model, ranks, blend, rooms)]))
            if len(choices[-1].missing_bytes) in (0, len(rooms)):
                break
            for host, nbytes in choices[-1].missing_bytes.items():
                rooms[host] -= nbytes
    return best_of(choices)


def _tensor_stage(model: CostModel, ranks: list[int], blend: float, rooms: Mapping[int, float]) -> Stage:
    """Shares follow speed, but a host gets no more bytes than it has room for, as long as another has room left."""
    speeds = {rank: _blended(model.hardware.speeds[rank], blend) for rank in ranks}
    hosts = [
        (rooms[model.hardware.host_of[own[0]]], sum(speeds[rank] for rank in own), own)
        for own in _by_host(model, ranks)
    ]
    hosts.sort(key=lambda host: host[0] / host[1])  # the tightest first
    left_bytes: float = model.weight_bytes(Stage(ranks, [])) + model.cache_bytes
    left_speed = sum(speeds.values())
    shares: dict[int, float] = {}
    for index, (room, speed, own) in enumerate(hosts):
        nbytes = left_bytes if index == len(hosts) - 1 else max(0, min(room, left_bytes * speed / left_speed))
        shares |= {rank: nbytes * speeds[rank] / speed for rank in own}
        left_bytes, left_speed = left_bytes - nbytes, left_speed - speed
    whole = sum(shares.values())
    return Stage(ranks, [shares[rank] / whole for rank in ranks])


def _by_layers(model: CostModel, ranks: list[int]) -> Choice:
    """Deals out the layers one at a time, each to the stage with room for it that will then be done soonest."""
    work, hardware = model.workload, model.hardware
    chosen = set(ranks)
    stages = [
        Stage(own, [_blended(hardware.speeds[rank]) for rank in own], range(1))
        for members in stage_ranks(hardware.ranks_by_host)
        if (own := [rank for rank in members if rank in chosen])
    ][: work.layers]
    step = Step.prefill(STAGED_STEP_TOKENS)._replace(outputs=STAGED_STEP_TOKENS / 2)
    fixed = [model.stage_seconds(stage._replace(layers=range(0)), step) for stage in stages]
    each = [model.stage_seconds(stage, step) - seconds for stage, seconds in zip(stages, fixed)]
    layer_bytes = max(work.layer_bytes) + model.cache_bytes / work.layers
    room = [model.room(stage.ranks) - model.weight_bytes(stage._replace(layers=range(0))) for stage in stages]
    counts = [1] * len(stages)

    def burden(index: int) -> tuple[float, float]:
        count = counts[index] + 1
        return max(0, math.ceil(count * layer_bytes - room[index])), fixed[index] + count * each[index]

    for _ in range(work.layers - len(stages)):
        counts[min(range(len(stages)), key=burden)] += 1
    return judge(model, with_layers(stages, counts))


def _improved(model: CostModel, choice: Choice) -> Choice:
    """Moves single layers for as long as that helps.

    Dealing them out suits a busy pipeline. The first stage has the output layer in some steps only, and a single
    request gains from each layer that the fastest stage takes. So moves are to or from those two.
    """
    stages, speeds = choice.arrangement, model.hardware.speeds
    indices = range(len(stages))
    quickest = max(indices, key=lambda index: sum(speeds[rank].read for rank in stages[index].ranks))
    moves = [(giver, taker) for giver, taker in permutations(indices, 2) if {giver, taker} & {0, quickest}]
    while True:
        before = choice
        for giver, taker in moves:
            counts = [len(stage.layers or ()) for stage in choice.arrangement]
            counts[giver] -= 1
            counts[taker] += 1
            if counts[giver] > 0:
                choice = best_of([choice, judge(model, with_layers(stages, counts))])
        if choice is before:
            return choice
