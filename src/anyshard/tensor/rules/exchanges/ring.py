"""Ring attention: each rank keeps its queries, and sees the ranks' keys and values one block at a time.

torch's kernel attends to each block, and the results are weighted by the blocks' sums of exponentials. In the backward
pass, a block's gradient travels with it, and one more step brings it home.
"""

from collections.abc import Iterator
from math import inf
from typing import Any

import torch
from torch import Tensor

from anyshard.layout import Indices
from anyshard.tensor.rules.arithmetic import widened
from anyshard.tensor.rules.call import Arguments
from anyshard.tensor.rules.selecting import as_indices, take
from anyshard.tensor.rules.solution import LocalShards

POSITIONS = 2  # the dim
EXCHANGE = "positions"


def attend(shards: LocalShards, args: Arguments) -> Any:
    """Runs the CPU's attention kernel, forward or backward."""
    if EXCHANGE not in shards.solution.exchanges:
        return shards.call.op(**args)
    ring = _Ring(shards, shards.call.signature.defaults | args)
    return ring.backward() if "grad_out" in args else ring.forward()


class _Ring:
    def __init__(self, shards: LocalShards, args: Arguments) -> None:
        axis = shards.solution.exchanges[EXCHANGE]
        self._op, self._args, self._peers = shards.call.op, args, shards.peers[axis]
        self._keys_by_rank = shards.runs("key", axis).by_rank()
        self._queries = shards.held("query", POSITIONS)
        self._widths = [args["key"].shape[-1], args["value"].shape[-1]]

    def forward(self) -> tuple[Tensor, Tensor]:
        query, mask = self._args["query"], self._args["attn_mask"]
        wide = widened(query)
        out = wide.new_zeros(*query.shape[:-1], self._widths[1])
        log_sum = wide.new_full(query.shape[:-1], -inf)
        shift = wide.new_zeros(1)
        if mask is not None and self._queries.total:
            # A row that is masked all along has huge values, which would absorb the logarithms that weigh the blocks.
            # In one process they absorb the scores too.
            shift = widened(self._with_causality(mask, Indices.of_slice(0, mask.shape[-1]))).amax(-1, keepdim=True)
            shift = shift.nan_to_num(0, 0, 0)
            query = query.masked_fill(shift.abs() * torch.finfo(shift.dtype).eps > 32, 0)
            mask = (mask - shift).to(mask.dtype)
        for _, arguments in self._blocks(mask):
            if arguments is None:
                continue
            block_out, block_log_sum = self._op(**arguments | {"query": query})
            if arguments["attn_mask"] is not None:  # the kernel says 0 for a query that sees no key
                block_log_sum = block_log_sum.masked_fill(arguments["attn_mask"].isneginf().all(-1), -inf)
            log_sum = torch.logaddexp(log_sum, block_log_sum)
            share = (block_log_sum - log_sum).exp().masked_fill(block_log_sum.isneginf(), 0)
            out.lerp_(widened(block_out), share[..., None])
        return out.to(query.dtype), log_sum.masked_fill(log_sum.isneginf(), 0) + shift.squeeze(-1)

    def backward(self) -> tuple[Tensor, ...]:
        query = self._args["query"]
        query_grad = torch.zeros_like(widened(query))
        block_grad = torch.zeros_like(widened(self._own_block()))
        for owner, arguments in self._blocks(self._args["attn_mask"]):
            if arguments is not None:
                grads = self._op(**arguments)
                query_grad += grads[0]
                block_grad += torch.cat(grads[1:], -1)
            block_grad = self._pass_on(block_grad, owner)
        return query_grad.to(query.dtype), *block_grad.to(query.dtype).split(self._widths, -1)

    def _own_block(self) -> Tensor:
        return torch.cat([self._args["key"], self._args["value"]], -1)

    def _blocks(self, mask: Tensor | None) -> Iterator[tuple[int, Arguments | None]]:
        """Each block's owner, and the kernel's arguments. They are None if this rank's queries see none of it."""
        block = self._own_block()
        for step in range(self._peers.size):
            owner = (self._peers.rank - step) % self._peers.size
            yield owner, self._arguments_for(block, self._keys_by_rank[owner], mask)
            if step + 1 < self._peers.size:
                block = self._pass_on(block, owner)

    def _pass_on(self, block: Tensor, owner: int) -> Tensor:
        """Sends a block to the next rank, and returns the one that the previous rank had."""
        rank, ranks = self._peers.rank, self._peers.size
        shape = torch.Size([*block.shape[:POSITIONS], self._keys_by_rank[(owner - 1) % ranks].total, block.shape[-1]])
        sent, received = [0] * ranks, [0] * ranks
        sent[(rank + 1) % ranks], received[(rank - 1) % ranks] = block.numel(), shape.numel()
        return self._peers.all_to_all(block, sent, received).view(shape)

    def _arguments_for(self, block: Tensor, keys: Indices, mask: Tensor | None) -> Arguments | None:
        queries, is_causal = self._queries, self._args["is_causal"]
        if not (queries.total and keys.total) or (is_causal and keys.span.start >= queries.span.stop):
            return None
        if mask is not None and mask.shape[-1] > 1:
            mask = take(mask, -1, keys)
        is_diagonal = is_causal and mask is None and (queries & keys).total == queries.total == keys.total
        if is_causal and not is_diagonal and keys.span.stop > queries.span.start + 1:
            mask = self._with_causality(block.new_zeros(1, 1) if mask is None else mask, keys)
        key, value = (each.contiguous() for each in block.split(self._widths, -1))
        return self._args | {"key": key, "value": value, "attn_mask": mask, "is_causal": is_diagonal}

    def _with_causality(self, mask: Tensor, keys: Indices) -> Tensor:
        if not self._args["is_causal"]:
            return mask
        is_later = as_indices(keys, mask.device) > as_indices(self._queries, mask.device)[:, None]
        return torch.where(is_later, -inf, mask)
