"""Moves blocks between the ranks in the background: parameters from their owners, and gradients to them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from anyshard._buffers import allocate
from anyshard.distributed import MeshContext, Routes
from anyshard.parallel.data.requests import Kind, Request, Service
from anyshard.parallel.data.sharding.blocks import Block, Member, counts_of
from anyshard.tensor import ShardedTensor, get_local, get_spec, wrap_local


class Transfers(Service):
    """A request's item is a block. Its detail has a bit for each gradient that the rank sends, or is 0 to gather.

    Ranks need not be at the same block: each gets what it asks for, and an owner adds up gradients as they come.
    """

    def __init__(self, context: MeshContext, blocks: Sequence[Block]) -> None:
        super().__init__(context)
        self._blocks = blocks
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
        if flats:
            self._outgoing = flats[0] if len(flats) == 1 else torch.cat(flats)
            bits = sum(1 << position for position, grad in enumerate(grads) if grad is not None)
            self.ask(self.request(Kind.TRANSFER, index, bits))

    def serve(self, requests: list[Request | None]) -> bool:
        self.settle()  # which bounds the memory that is under way
        askers: dict[tuple[int, int], list[int]] = defaultdict(list)  # the ranks, for each transfer
        for rank, request in enumerate(requests):
            if request is not None:
                askers[request.item, request.detail].append(rank)
        for (index, bits), ranks in askers.items():
            block = self._blocks[index]
            if bits:
                members = [each for position, each in enumerate(block.members) if bits >> position & 1]
                self._scatter(block, members, senders=ranks)
            else:
                self._gather(block, receivers=ranks)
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

    def _scatter(self, block: Block, members: list[Member], senders: list[int]) -> None:
        rank, size, counts = self.context.rank, self.context.size, counts_of(members)
        received = [counts[rank] if peer in senders else 0 for peer in range(size)]
        if rank in senders:
            assert self._outgoing is not None
            flat, self._outgoing = self._outgoing, None
            routes = Routes([0, *accumulate(counts)][:-1], counts, received)
        else:
            flat = torch.empty(0, dtype=block.dtype, device=self.context.device)
            routes = Routes([0] * size, [0] * size, received)
        wait = self.context.groups[0].start_exchange("reduce_scatter", flat, routes)
        self._unfinished.append(partial(self._add_up, wait, members, len(senders)))

    @torch.no_grad()
    def _add_up(self, wait: Callable[[], Tensor], members: list[Member], senders: int) -> None:
        """Every rank sees every gradient, if only as an empty part. So all agree on which parameters have one."""
        counts = [member.counts[self.context.rank] for member in members]
        for row in wait().view(senders, sum(counts)):
            for member, part in zip(members, row.split(counts)):
                _add_to_gradient(member.parameter, part)


def _add_to_gradient(parameter: ShardedTensor, part: Tensor) -> None:
    spec = get_spec(parameter)
    part = part.view(spec.local_shape)
    if isinstance(parameter.grad, ShardedTensor):
        get_local(parameter.grad).add_(part)
    else:
        values = allocate(spec.local_shape, spec.dtype, part.device).copy_(part)
        parameter.grad = wrap_local(values, spec.context, spec.shape, spec.layout, is_of_model=True)
