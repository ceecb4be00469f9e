"""The interface for moving bytes between ranks, and the reductions that are built on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from anyshard.distributed.reduce_ops import reduce_rows

# Up to this size, an all-reduce is one exchange of everything. Above it, each rank reduces a part.
_SMALL_BYTES = 1 << 14


class Routes(NamedTuple):
    """For each rank, where its part of this rank's data starts, that part's length, and how much it sends here."""

    starts: Sequence[int]
    sent: Sequence[int]
    received: Sequence[int]


class Transport(ABC):
    """One way to move data among the ranks of a group.

    Tensors are flat and contiguous, and counts are in elements. `purpose` names a call in errors.
    """

    rank: int
    size: int

    @property
    def native(self) -> Any:
        """What native code can gather through without Python, if there is such a thing."""
        return None

    @abstractmethod
    def broadcast(self, data: Tensor, source: int) -> None: ...

    @abstractmethod
    def all_gather(self, data: Tensor, counts: Sequence[int], purpose: str = "all_gather") -> Tensor: ...

    @abstractmethod
    def all_to_all(
        self, data: Tensor, sent: Sequence[int], received: Sequence[int], purpose: str = "all_to_all"
    ) -> Tensor: ...

    @abstractmethod
    def start_sum(self, data: Tensor) -> Callable[[], object]:
        """Begins an all-reduce in the background, and returns a function that waits for it."""

    @abstractmethod
    def start_exchange(self, data: Tensor, routes: Routes) -> Callable[[], Tensor]:
        """Begins an all-to-all in the background, whose parts may overlap. The function waits for its result."""

    def start_agreed_sum(self, data: Tensor) -> Callable[[], object]:
        """As `start_sum`. No rank needs this one for anything else before it begins, so this may block."""
        return self.start_sum(data)

    def all_reduce(self, data: Tensor, op: str) -> None:
        count, size = len(data), self.size
        if data.nbytes <= _SMALL_BYTES:
            rows = self.all_gather(data, [count] * size, f"all_reduce {op}").view(size, count)
            data.copy_(reduce_rows(rows, op))
        else:
            share, remainder = divmod(count, size)
            counts = [share + 1 if rank < remainder else share for rank in range(size)]
            reduced_part = self.reduce_scatter(data, counts, op)
            data.copy_(self.all_gather(reduced_part, counts))

    def reduce_scatter(self, data: Tensor, counts: Sequence[int], op: str) -> Tensor:
        own_count = counts[self.rank]
        rows = self.all_to_all(data, counts, [own_count] * self.size, f"reduce_scatter {op}")
        return reduce_rows(rows.view(self.size, own_count), op)
