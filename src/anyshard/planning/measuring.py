"""Measures each rank's speed, each host's free memory and each link, in a few seconds."""

import itertools
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch.nn import functional

from anyshard.comm import MeshContext, subcontext
from anyshard.comm.cores import free_memory
from anyshard.comm.hosts import ranks_by_host
from anyshard.planning.costs import STAGED_STEP_TOKENS
from anyshard.planning.hardware import Hardware, Host, Link, RankSpeed
from anyshard.planning.workload import Workload
from anyshard.quant import PANEL, PackedWeight, multiply

_SPEED_SECONDS = 0.5  # for each of the two speeds
_LINK_SECONDS = 0.25  # for each link's latency. Its bandwidth takes about as long.
_MOST_HOST_BYTES = 1 << 29  # of weights to read, which is more than a CPU's caches hold
_MOST_BULK_BYTES = 1 << 24
_MATRIX_SHAPE = (4096, 2048)


def measure(workload: Workload, context: MeshContext | None) -> Hardware:
    """Every rank calls this, and gets the same result. With no context, it describes this process as the only rank."""
    memory = free_memory()
    if context is None:
        return Hardware([Host(socket.gethostname(), [_Products(workload, 1, memory).speed()], memory, Link())])
    locations = context.groups[0].locations
    hosts = ranks_by_host(locations)
    with context.shared_errors():  # which also lets the ranks start together, and compete as they will later
        products = _Products(workload, next(len(host) for host in hosts if context.rank in host), memory)
    speeds = list(map(RankSpeed._make, context.all_gather_json(products.speed())))
    links = [Link()]
    for host in hosts[1:]:
        pair = subcontext(context, [0, host.start])
        own = pair and _measure_link(pair, workload, products, [speeds[0], speeds[host.start]], len(hosts))
        links.append(Link(*context.all_gather_json(own)[0]))
    memories = context.all_gather_json(memory)
    return Hardware(
        [
            Host(locations[host.start].host_label, speeds[host.start : host.stop], memories[host.start], link)
            for host, link in zip(hosts, links)
        ]
    )


class _Products:
    """Multiplies by made-up weights in the model's format, a different one each time."""

    def __init__(self, workload: Workload, ranks_on_host: int, memory: int) -> None:
        self._workload = workload
        outputs, inputs = _MATRIX_SHAPE
        model_bytes = workload.layers * workload.layer.bytes_read(1)
        host_bytes = min(_MOST_HOST_BYTES, model_bytes, memory / 2)
        weights = [self._weight(outputs, inputs)]
        self._weight_bytes = weights[0].nbytes if isinstance(weights[0], torch.Tensor) else weights[0].format.nbytes
        weights += [self._weight(outputs, inputs) for _ in range(int(host_bytes / ranks_on_host / self._weight_bytes))]
        self._weights: Iterator[PackedWeight | torch.Tensor] = itertools.cycle(weights)

    def _weight(self, outputs: int, inputs: int) -> PackedWeight | torch.Tensor:
        if (quant_format := self._workload.quant_format) is None:
            return torch.ones(outputs, inputs, dtype=self._workload.dtype, device="cpu")
        weight = PackedWeight.empty(replace(quant_format, rotated=False).sized(outputs, inputs))
        for tensor in weight.tensors:
            tensor.zero_()  # or the system would give them no memory of their own
        return weight

    def runner(self, rows: int, nbytes: float) -> Callable[[], None]:
        """Returns a function that takes this many rows through about this many bytes of weights, up to one matrix."""
        outputs, inputs = _MATRIX_SHAPE
        panels = max(1, round(min(1, nbytes / self._weight_bytes) * outputs / PANEL))
        x = torch.ones(rows, inputs, dtype=self._workload.dtype, device="cpu")

        def run() -> None:
            weight = next(self._weights)
            if isinstance(weight, torch.Tensor):
                functional.linear(x, weight[: panels * PANEL])
            else:
                part = weight.format.sized(panels * PANEL, inputs)
                multiply(x, PackedWeight(part, weight.codes[:panels], weight.scales[:panels], None), None)

        return run

    def speed(self) -> RankSpeed:
        outputs, inputs = _MATRIX_SHAPE
        read = self._weight_bytes / _mean_seconds(self.runner(1, self._weight_bytes), _SPEED_SECONDS)
        seconds = _mean_seconds(self.runner(STAGED_STEP_TOKENS, self._weight_bytes), _SPEED_SECONDS)
        return RankSpeed(read, STAGED_STEP_TOKENS * outputs * inputs / seconds)


def _mean_seconds(work: Callable[[], None], duration: float) -> float:
    """The mean, and not the median, so that the time which other programs take counts."""
    work()
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < duration:
        work()
        count += 1
    return elapsed / count


def _measure_link(
    pair: MeshContext, workload: Workload, products: _Products, speeds: list[RankSpeed], hosts: int
) -> Link:
    """Rehearses decoding by tensors. So the latency includes waiting for a host that other programs hold up."""
    (group,) = pair.groups
    own_part = speeds[pair.rank].read / sum(speed.read for speed in speeds) * 2 / hosts
    compute = products.runner(1, own_part * workload.layer.bytes_read(1) / 4)
    small = torch.zeros(1024, device="cpu")

    def compute_and_gather() -> None:
        compute()
        group.all_gather(small, [len(small)] * 2)

    alone = max(pair.all_gather_json(_mean_seconds(compute, _LINK_SECONDS / 2)))
    rounds = max(8, round(_LINK_SECONDS / _seconds_together(pair, compute_and_gather, 4)))
    latency = max(0.0, _seconds_together(pair, compute_and_gather, rounds) - alone)

    nbytes, seconds = 1 << 16, 0.0
    while seconds < _LINK_SECONDS / 4 and nbytes < _MOST_BULK_BYTES:
        nbytes *= 4
        seconds = _bulk_seconds(pair, nbytes)
    return Link(latency, nbytes / max(seconds - latency, seconds / 2))


def _bulk_seconds(pair: MeshContext, nbytes: int) -> float:
    data = torch.zeros(nbytes, dtype=torch.uint8, device="cpu")
    return _seconds_together(pair, lambda: pair.groups[0].all_gather(data, [nbytes] * 2), 1)


def _seconds_together(pair: MeshContext, collective: Callable[[], object], rounds: int) -> float:
    """The mean time of a collective. Both ranks get the first one's figure, and so go on alike."""
    collective()
    start = time.perf_counter()
    for _ in range(rounds):
        collective()
    return pair.all_gather_json((time.perf_counter() - start) / rounds)[0]
