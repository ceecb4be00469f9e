"""What a way of moving bytes between ranks provides, and the collectives that follow from that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor

from anyshard.comm.reductions import reduce_rows

_SMALL_BYTES = 1 << 14


class Transport(ABC):
    """Tensors are flat and contiguous, and counts are in elements. `purpose` names a call in errors."""

    rank: int
    size: int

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

    def all_reduce(self, data: Tensor, op: str) -> None:
        count, size = len(data), self.size
        if data.nbytes <= _SMALL_BYTES:
            data.copy_(reduce_rows(self.all_gather(data, [count] * size, f"all_reduce {op}").view(size, count), op))
        else:
            counts = [count // size + (rank < count % size) for rank in range(size)]
            data.copy_(self.all_gather(self.reduce_scatter(data, counts, op), counts))

    def reduce_scatter(self, data: Tensor, counts: Sequence[int], op: str) -> Tensor:
        mine = counts[self.rank]
        rows = self.all_to_all(data, counts, [mine] * self.size, f"reduce_scatter {op}")
        return reduce_rows(rows.view(self.size, mine), op)
