"""Differentiable collectives over the ranks that divide a batch.

DataParallel weights each loss where its backward pass begins. So the gradients that reach these are one process's
addends already, and are simply summed.
"""

import math
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.distributed.device_mesh import DeviceMesh

from anyshard import _torch
from anyshard.distributed import MeshContext, single_axis_context
from anyshard.parallel.data.requests import Kind, MeshService, Request

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_MAX_DEAD_NODES = 4096


def all_gather(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Joins the ranks' rows in rank order. Each rank may have any number of them.

    A rank's rows get the sum of all ranks' gradients, which under DataParallel gives one process's gradient. A rank
    that is waiting in `model.backward(None)` or in `lockstep` counts as having no rows.
    """
    return _torch.between_graphs(gather_rows)(tensor, single_axis_context(mesh, "all_gather works"))


def gather_rows(tensor: Tensor, context: MeshContext) -> Tensor:
    collectives = Collectives.of(context)
    whole = _AllGather.apply(tensor, context, collectives.gather(tensor))
    collectives.note(whole)
    return whole


def is_all_gather(node: Any) -> bool:
    return hasattr(node, "rows_by_rank")


def collective_of(node: Any, context: MeshContext) -> int | None:
    """The number of the collective over these ranks that `node` stands for. It is the same on all of them."""
    return node.collective if getattr(node, "batch_context", None) is context else None


class Collectives(MeshService):
    """Numbers a mesh's differentiable collectives, and serves their backward passes. It also serves `all_gather`."""

    def __init__(self, context: MeshContext) -> None:
        super().__init__(context)
        self._count = 0
        self._given: Any = None
        self._result: Any = None
        self._nodes: dict[int, weakref.ref[Any]] = {}
        # Those since a wrapper's last forward pass, held for a rank that drops its outputs and passes None as its loss.
        self._latest: list[GradientEdge] | None = None
        self.may_be_recomputed = False  # then a backward pass cannot tell from its graph which ones it will run

    def next_number(self) -> int:
        """All ranks call this for each collective, whether they have asked for it or only help."""
        self._count += 1
        return self._count

    def note(self, output: Tensor) -> None:
        """Takes the result of a function whose context has `batch_context` and `collective`."""
        if _torch.backward_id() >= 0:
            return
        self.may_be_recomputed |= _torch.may_be_under_a_checkpoint()
        if (node := output.grad_fn) is not None:
            if len(self._nodes) > _MAX_DEAD_NODES:
                self._forget_dead_nodes()
            self._nodes[node.collective] = weakref.ref(node)  # type: ignore[attr-defined]
            if self._latest is not None:
                self._latest.append(get_gradient_edge(output))

    def own_nodes(self, numbers: set[int]) -> list[Any]:
        """This rank's nodes among those collectives, whose gradients it must pass on though its loss has none."""
        nodes = [self._nodes[number]() for number in sorted(numbers) if number in self._nodes]
        if None in nodes:
            raise RuntimeError(
                "other ranks' losses depend on this rank's rows, through batch norm or all_gather, and it has dropped "
                "their graph: pass its loss to model.backward, with weight=0 if it is not to count"
            )
        return nodes

    def begin_forward(self) -> None:
        self._latest = []

    def end_pass(self) -> None:
        self._latest = None
        self._forget_dead_nodes()

    def _forget_dead_nodes(self) -> None:
        self._nodes = {number: node for number, node in self._nodes.items() if node() is not None}

    def gather(self, tensor: Tensor) -> tuple[Tensor, list[int], int]:
        """Returns all ranks' rows, how many each has given, and the collective's number."""
        return self._exchange(self.request(Kind.ALL_GATHER), tensor)

    def sum_small_gradient(self, number: int, grad: Tensor) -> Tensor:
        """Returns the sum of the ranks' float64 tensors."""
        return self._exchange(self.request(Kind.GRADIENT_SUM, number, grad.numel()), grad).view_as(grad).to(grad)

    def scatter_gradient(self, number: int, grad: Tensor, rows_by_rank: list[int]) -> Tensor:
        """Returns this rank's rows of the sum of the ranks' tensors."""
        own = self._exchange(self.request(Kind.GRADIENT_SUM, number), (grad, rows_by_rank))
        return own.view(rows_by_rank[self.context.rank], *grad.shape[1:])

    def _exchange(self, request: Request, given: Any) -> Any:
        self._given = given
        self.ask(request)
        result, self._given, self._result = self._result, None, None
        return result

    def serve(self, requests: list[Request | None]) -> bool:
        served = max((each for each in requests if each), key=lambda each: each.item)  # as autograd, the latest first
        is_own = served == requests[self.context.rank]
        given = self._given if is_own else None
        if served.kind == Kind.ALL_GATHER:
            self._result = self._serve_gather(given)
        elif served.detail:
            zeros = torch.zeros(served.detail, dtype=torch.float64, device=self.context.device)
            self._result = zeros if given is None else zeros.copy_(given.flatten())
            self.context.all_reduce(self._result)
        else:
            self._result = self._serve_scatter(given)
        return is_own

    def _serve_gather(self, tensor: Any) -> tuple[Tensor, list[int], int]:
        by_rank = self.context.all_gather_json(None if tensor is None else _describe(tensor))
        given = {rank: each for rank, each in enumerate(by_rank) if each is not None}
        for rank, (problem, *_) in given.items():
            if problem:
                raise ValueError(f"all_gather takes a plain tensor that has rows, and rank {rank} gave {problem}")
        # A rank with no rows may not know their shape.
        first, (_, dtype, (_, *row_shape)) = max(given.items(), key=lambda item: item[1][2][0] > 0)
        for rank, (_, other_dtype, shape) in given.items():
            if shape[0] and (other_dtype, shape[1:]) != (dtype, row_shape):
                raise ValueError(
                    f"all_gather needs rows of one shape and dtype: rank {first} has {tuple(row_shape)} of {dtype}, "
                    f"rank {rank} has {tuple(shape[1:])} of {other_dtype}"
                )
        rows = [0 if each is None else each[2][0] for each in by_rank]
        own = tensor.detach() if rows[self.context.rank] else torch.empty(0, dtype=_DTYPES[dtype])
        counts = [count * math.prod(row_shape) for count in rows]
        flat = self.context.groups[0].all_gather(own.to(self.context.device), counts)
        return flat.view(sum(rows), *row_shape), rows, self.next_number()

    def _serve_scatter(self, given: tuple[Tensor, list[int]] | None) -> Tensor:
        described = given and [str(given[0].dtype), [rows * math.prod(given[0].shape[1:]) for rows in given[1]]]
        dtype, counts = next(filter(None, self.context.all_gather_json(described)))
        grad = given[0] if given else torch.zeros(sum(counts), dtype=_DTYPES[dtype])
        return self.context.groups[0].reduce_scatter(grad.to(self.context.device), counts)


def _describe(tensor: Any) -> tuple[str | None, str, list[int]]:
    """What is wrong with an argument of `all_gather`, if anything, and its dtype and shape."""
    is_plain = isinstance(tensor, Tensor) and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    if not is_plain:
        return f"a {type(tensor).__name__}", "", []
    problem = "a sparse one" if tensor.layout is not torch.strided else None if tensor.ndim else "one of no dims"
    return problem, str(tensor.dtype), list(tensor.shape)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, context: MeshContext, gathered: tuple[Tensor, list[int], int]) -> Tensor:
        whole, ctx.rows_by_rank, ctx.collective = gathered
        ctx.batch_context, ctx.shape = context, tensor.shape
        return whole.to(tensor.device).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        own = Collectives.of(ctx.batch_context).scatter_gradient(ctx.collective, grad, ctx.rows_by_rank)
        return own.reshape(ctx.shape).to(grad.device), None, None
