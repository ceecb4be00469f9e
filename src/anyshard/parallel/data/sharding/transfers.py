"""Moves blocks between the ranks in the background: parameters from their owners, and gradients to them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from anyshard.comm import MeshContext, Routes
from anyshard.parallel.data.requests import Kind, Request, Service
from anyshard.parallel.data.sharding.blocks import Block, Member, counts_of
from anyshard.parallel.data.sharding.gradients import ShardedGradients


class Transfers(Service):
    """A request's item is a block. Its detail has a bit for each gradient that the rank sends, or is 0 to gather.

    Ranks need not be at the same block: each gets what it asks for, and an owner adds up gradients as they come.
    """

    def __init__(self, context: MeshContext, blocks: Sequence[Block]) -> None:
        super().__init__(context)
        self._blocks = blocks
        self.gradients = ShardedGradients([parameter for block in blocks for parameter in block.parameters])
        self._outgoing: Tensor | None = None  # the gradients that this rank is asking to send
        self._incoming: Callable[[], Tensor] | None = None  # the block that it has asked for
        self._unfinished: list[Callable[[], object]] = []

    def start_gathering(self, index: int) -> Callable[[], Tensor]:
        """Returns a function that waits for the block's elements."""
        self.ask(self.request(Kind.TRANSFER, index))
        wait, self._incoming = self._incoming, None
        assert wait is not None
        return wait

    def send_gradients(self, index: int, grads: Sequence[Tensor | None]) -> None:
        flats = [grad.detach().to_dense().reshape(-1) for grad in grads if grad is not None]
        if flats and self.gradients.own_weight != 0:
            self._outgoing = flats[0] if len(flats) == 1 else torch.cat(flats)
            bits = sum(1 << position for position, grad in enumerate(grads) if grad is not None)
            self.ask(self.request(Kind.TRANSFER, index, bits, self.gradients.own_weight))

    def serve(self, requests: list[Request | None]) -> bool:
        self.settle()  # which bounds the memory that is under way
        askers: dict[tuple[int, int], dict[int, float]] = defaultdict(dict)  # for each transfer, their weights by rank
        for rank, request in enumerate(requests):
            if request is not None:
                askers[request.item, request.detail][rank] = request.weight
        for (index, bits), weights in askers.items():
            block = self._blocks[index]
            if bits:
                members = [each for position, each in enumerate(block.members) if bits >> position & 1]
                self._scatter(block, members, weights)
            else:
                self._gather(block, receivers=list(weights))
        return requests[self.context.rank] is not None

    def settle(self) -> None:
        while self._unfinished:
            self._unfinished.pop(0)()

    def _gather(self, block: Block, receivers: list[int]) -> None:
        rank, size = self.context.rank, self.context.size
        sent = [block.counts[rank] if peer in receivers else 0 for peer in range(size)]
        routes = Routes([0] * size, sent, block.counts if rank in receivers else [0] * size)
        wait = self.context.groups[0].start_exchange("all_gather", block.own_part(), routes)
        self._unfinished.append(wait)
        if rank in receivers:
            self._incoming = wait

    def _scatter(self, block: Block, members: list[Member], weights: dict[int, float]) -> None:
        """`weights` are those of the ranks that send."""
        rank, size, counts = self.context.rank, self.context.size, counts_of(members)
        received = [counts[rank] if peer in weights else 0 for peer in range(size)]
        if rank in weights:
            assert self._outgoing is not None
            flat, self._outgoing = self._outgoing, None
            routes = Routes([0, *accumulate(counts)][:-1], counts, received)
        else:
            flat = torch.empty(0, dtype=block.dtype, device=self.context.device)
            routes = Routes([0] * size, [0] * size, received)
        wait = self.context.groups[0].start_exchange("reduce_scatter", flat, routes)
        self._unfinished.append(partial(self._add_up, wait, members, list(weights.values())))

    def _add_up(self, wait: Callable[[], Tensor], members: list[Member], weights: list[float]) -> None:
        counts = [member.counts[self.context.rank] for member in members]
        for row, weight in zip(wait().view(len(weights), sum(counts)), weights):
            for member, part in zip(members, row.split(counts)):
                self.gradients.add(member.parameter, part, weight)
