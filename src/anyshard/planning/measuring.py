"""Measures each rank's speed, each host's free memory and each link, in a few seconds."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from anyshard import _native
from anyshard.planning.costs import STAGED_STEP_TOKENS
from anyshard.planning.hardware import Hardware, Host, Link, RankSpeed
from anyshard.planning.trial_weights import TrialWeights
from anyshard.planning.workload import FLOAT_BYTES, Workload
from anyshard.system.resources import free_memory
from anyshard.transport.groups import RankGroup
from anyshard.transport.hosts import ranks_by_host

# Each figure is the median of several means. A mean counts the time that other programs take, and a median leaves out
# a passing disturbance.
_SPEED_ROUNDS, _SPEED_SECONDS = 7, 0.15
_LINK_ROUNDS, _LINK_SECONDS = 5, 0.04
_NOISE = 0.08
_SMALL_FLOATS, _MOST_FLOATS = 1 << 10, 1 << 21


def measure(workload: Workload, world: RankGroup, threads: int) -> Hardware:
    """Every rank calls this, and gets the same result."""
    memory, locations = free_memory(), world.locations
    hosts = ranks_by_host(locations)
    with world.shared_errors():  # which also lets the ranks start together, and compete as they will later
        weights = TrialWeights(workload, next(len(host) for host in hosts if world.rank in host), memory, threads)
    reads, computes = zip(*world.all_gather_json(_speed(weights)))
    speeds = list(map(RankSpeed, _evened(reads), _evened(computes)))
    links = [Link()]
    for host in hosts[1:]:
        pair = world.subgroup([0, host.start])
        own = pair and _measure_link(pair, workload, weights, [speeds[0], speeds[host.start]], len(hosts))
        links.append(Link(*world.all_gather_json(own)[0]))
    memories = world.all_gather_json(memory)
    return Hardware(
        [
            Host(locations[host.start].host_label, speeds[host.start : host.stop], memories[host.start], link)
            for host, link in zip(hosts, links)
        ]
    )


def _speed(weights: TrialWeights) -> RankSpeed:
    read, compute = weights.product(rows=1), weights.product(STAGED_STEP_TOKENS)
    rounds = [[_mean_seconds(each.run, _SPEED_SECONDS) for each in (read, compute)] for _ in range(_SPEED_ROUNDS)]
    reading, computing = map(statistics.median, zip(*rounds))
    return RankSpeed(read.nbytes / reading, compute.multiply_adds / computing)


def _evened(speeds: Sequence[float]) -> list[float]:
    """Like machines get like shares, whatever the noise."""
    usual = statistics.median(speeds)
    return [usual if abs(speed / usual - 1) < _NOISE else speed for speed in speeds]


def _mean_seconds(work: Callable[[], object], duration: float) -> float:
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < duration or count == 0:
        work()
        count += 1
    return elapsed / count


def _measure_link(
    pair: RankGroup, workload: Workload, weights: TrialWeights, speeds: list[RankSpeed], hosts: int
) -> Link:
    """Rehearses tensor-parallel decoding. So the latency includes waiting for a host that other programs hold up."""
    own_part = speeds[pair.rank].read / sum(speed.read for speed in speeds) * 2 / hosts
    compute = weights.product(rows=1, most_bytes=own_part * workload.layer.bytes_read(1) / 4).run
    gather = _gatherer(pair, _SMALL_FLOATS)

    def compute_and_gather() -> None:
        compute()
        gather()

    waits = []
    for _ in range(_LINK_ROUNDS):
        alone = max(pair.all_gather_json(_mean_seconds(compute, _LINK_SECONDS)))
        waits.append(_seconds_together(pair, compute_and_gather) - alone)
    least = _seconds_together(pair, gather)

    count, seconds = _SMALL_FLOATS, least
    while seconds < least + _LINK_SECONDS / 2 and count < _MOST_FLOATS:
        count *= 8
        seconds = _seconds_together(pair, _gatherer(pair, count))
    return Link(max(least, statistics.median(waits)), count * FLOAT_BYTES / max(seconds - least, seconds / 2))


def _gatherer(pair: RankGroup, count: int) -> Callable[[], object]:
    """Returns a function that gathers this many floats from each rank, in the way that the native decoder does."""
    own, both = bytearray(count * FLOAT_BYTES), bytearray(2 * count * FLOAT_BYTES)

    def gather(peers: Any) -> list[int]:
        if callable(peers):
            peers(own, [count] * 2)
        elif isinstance(peers, _native.Network):
            peers.all_gather("a measurement", own, both, [len(own)] * 2)
        else:
            peers.all_to_all("a measurement", own, both, [_native.Route(start=0, sent=len(own), received=len(own))] * 2)
        return []

    return partial(pair.run_native, gather)


def _seconds_together(pair: RankGroup, collective: Callable[[], object]) -> float:
    """The mean time of a collective. Both ranks go by the first one's clock, and so make the same calls."""

    def mean_of(calls: int) -> float:
        collective()  # after which the ranks are level
        start = time.perf_counter()
        for _ in range(calls):
            collective()
        return pair.all_gather_json((time.perf_counter() - start) / calls)[0]

    return mean_of(math.ceil(_LINK_SECONDS / mean_of(2)))
