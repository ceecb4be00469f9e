"""Gathers each block while the one before it is in use."""

from collections.abc import Callable, Sequence

from torch import Tensor

from anyshard.parallel.data.sharding.transfers import Transfers

_Recent = tuple[int | None, int | None]  # the last two blocks. A tied one comes twice in a pass, after different ones.


class _Order:
    """Guesses the next block: the one that came next the last time, or else a neighbour."""

    def __init__(self, count: int, direction: int) -> None:
        self._count, self._direction = count, direction
        self._recent: _Recent = (None, None)
        self._successors: dict[_Recent, int | None] = {}

    def next_after(self, index: int) -> int | None:
        self._successors[self._recent] = index
        self._recent = (self._recent[1], index)
        neighbour = index + self._direction
        return self._successors.get(self._recent, neighbour if 0 <= neighbour < self._count else None)

    def end(self) -> None:
        if self._recent != (None, None):
            self._successors[self._recent] = None
        self._recent = (None, None)


class Prefetcher:
    """Gives a pass the gathered block that it asks for, and starts to gather the one that is likely next."""

    def __init__(self, transfers: Transfers, owners: Sequence[object]) -> None:
        """Blocks that have the same owner, a module, are in use together."""
        self._transfers, self._owners = transfers, owners
        self._forward, self._backward = _Order(len(owners), 1), _Order(len(owners), -1)
        self._ahead: dict[int, Callable[[], Tensor]] = {}  # one block at most
        self._in_use: dict[int, Tensor] = {}  # by the backward pass, whose nodes each ask for theirs

    def forward(self, index: int) -> Tensor:
        return self._take(index, self._forward)

    def backward(self, index: int) -> Tensor:
        if index not in self._in_use:
            self._in_use = {
                each: flat for each, flat in self._in_use.items() if self._owners[each] is self._owners[index]
            }
            self._in_use[index] = self._take(index, self._backward)
        return self._in_use[index]

    def release(self, index: int) -> None:
        self._in_use.pop(index, None)

    def clear(self) -> None:
        self._ahead, self._in_use = {}, {}
        self._forward.end()
        self._backward.end()

    def _take(self, index: int, order: _Order) -> Tensor:
        wait, self._ahead = self._ahead.get(index), {}
        flat = (wait or self._transfers.start_gathering(index))()
        if (following := order.next_after(index)) is not None:
            self._ahead = {following: self._transfers.start_gathering(following)}
        return flat
