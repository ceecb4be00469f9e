"""What is known of one call of a wrapped module, while it runs and for as long as its graph lives."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.autograd.graph import Node

from anyshard.distributed import MeshContext
from anyshard.parallel.data import interop
from anyshard.tensor import tensors_in

_KEY = "anyshard.forward_pass"
_running = threading.local()


@dataclass(eq=False)
class ForwardPass:
    replica: Any  # held, so that a backward pass can reach a wrapper that nothing else holds
    rows: float  # NaN if the inputs do not tell
    labels: object = None
    weight: float | None = None  # if a trainer knows better than `rows` what an uncounted term is a mean of

    def mark(self, outputs: object) -> None:
        """Lets a backward pass that reaches these tensors find this object."""
        for tensor in tensors_in(outputs):
            if tensor.grad_fn is not None:
                tensor.grad_fn.metadata[_KEY] = self  # type: ignore[index]

    def count_labels(self) -> int | None:
        return interop.count_labels(self.replica.module, self.labels)


def forward_pass_of(node: Node) -> ForwardPass | None:
    """The pass whose output `node` has made, if any."""
    return node.metadata.get(_KEY)  # type: ignore[attr-defined]


def rows_come_second(module: nn.Module) -> bool:
    return any(getattr(each, "batch_first", True) is False for each in module.modules())


def count_rows(inputs: object) -> float:
    """The first dim of the input tensors, or NaN if they disagree."""
    sizes = {len(tensor) for tensor in tensors_in(inputs) if tensor.ndim}
    return sizes.pop() if len(sizes) == 1 else math.nan


@contextmanager
def running_on(context: MeshContext | None) -> Iterator[None]:
    """Inside, this thread works on its part of a batch that these ranks divide."""
    outer, _running.context = running_batch_context(), context
    try:
        yield
    finally:
        _running.context = outer


def running_batch_context() -> MeshContext | None:
    """That of the ranks which divide the batch of this thread's forward pass, unless it may be running alone."""
    return getattr(_running, "context", None)
