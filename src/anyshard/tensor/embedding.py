"""An embedding whose table is sharded by rows. torch's backward op is not told of that, and would build all of them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anyshard.layout import REPLICATE, ResolvedShard, runs_along, without_partial
from anyshard.tensor.mixing import call_with_plain
from anyshard.tensor.subclass import ShardedTensor, redistributed, wrap
from anyshard.tensor.tensor_spec import Spec


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    has_sharded_rows = isinstance(weight, ShardedTensor) and weight.ndim == 2 and runs_along(weight._spec.layout, 0)
    is_usual = options["max_norm"] is None and not (options["scale_grad_by_freq"] or options["sparse"])
    function = _lookup if has_sharded_rows and is_usual and weight.requires_grad else functional.embedding
    return call_with_plain(function, (input, weight, padding_idx), options)


def _lookup(ids: Tensor, table: Tensor, padding_idx: int | None, **_: object) -> Tensor:
    if isinstance(ids, ShardedTensor) and isinstance(table, ShardedTensor):
        return _Lookup.apply(ids, table, padding_idx)
    return functional.embedding(ids, table, padding_idx)


_lookup.__name__ = "embedding"  # for error messages


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: ShardedTensor, table: ShardedTensor, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.spec, ctx.padding_idx = table._spec, padding_idx
        return functional.embedding(ids, table, padding_idx)

    @staticmethod
    def backward(ctx: Any, grad: ShardedTensor) -> tuple[None, Tensor, None]:
        spec: Spec = ctx.spec.laid_out(without_partial(ctx.spec.layout))
        ids, grad = (_whole_where_rows_differ(each, spec) for each in (*ctx.saved_tensors, grad))
        if ctx.padding_idx is not None:
            grad = grad.masked_fill((ids == ctx.padding_idx % spec.shape[0]).unsqueeze(-1), 0)
        result = wrap(grad._local.new_zeros(spec.local_shape), spec)
        return None, result.index_add_(0, ids.reshape(-1), grad.reshape(ids.numel(), spec.shape[1])), None


def _whole_where_rows_differ(x: ShardedTensor, table: Spec) -> Any:
    """Any rank may hold a token's row. Left sharded, the tokens could be added up in a whole table instead."""
    layout = tuple(
        REPLICATE if isinstance(of_table, ResolvedShard) and of_table.dim == 0 else own
        for own, of_table in zip(x._spec.layout, table.layout)
    )
    return redistributed(x, layout)
