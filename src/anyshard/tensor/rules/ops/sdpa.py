"""Attention, sharded by batch, by heads, or by the positions of the sequence."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from anyshard.layout import REPLICATE, ResolvedPlacement, ResolvedShard, Runs
from anyshard.tensor.rules.call import Arguments, Call, Slot
from anyshard.tensor.rules.exchanges import ring
from anyshard.tensor.rules.notation import broadcast_labels
from anyshard.tensor.rules.registry import rule
from anyshard.tensor.rules.sharding import KEEP_WHOLE, RANK_PRIVATE, Label, Labels, Rule, Scaled, Strategy
from anyshard.tensor.rules.solution import LocalShards


@rule("""
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
""")
def _attention(call: Call) -> Rule | None:
    query, key = call["query"], call["key"]
    local = _efficient_attention_backward if call.name.endswith("efficient_attention_backward") else None
    if call["dropout_p"]:  # the backward kernel must draw the same mask, so it would need the same shards
        return Rule({}, [()], local=local) if local else None
    heads, kv_heads = query.shape[1], key.shape[1]
    # The labels are the dims' positions, as `broadcast_labels` gives them for the mask.
    batch, head = 0, 1
    query_head = Scaled(head, heads // kv_heads) if kv_heads > 1 else head
    # A single KV head serves every rank, and its gradient is a sum.
    kv_head = head if kv_heads > 1 or heads == 1 else KEEP_WHOLE
    per_query: Labels = [batch, query_head]
    per_key: Labels = [batch, kv_head]
    inputs: dict[Slot, Labels] = dict.fromkeys(("query", "out", "grad_out", "grad_out_", "logsumexp"), per_query)
    inputs |= {"key": per_key, "value": per_key}
    mask: Labels = ()
    for name in {"attn_mask", "attn_bias"} & call.operands.keys():
        shardable: dict[Label, Label] = {batch: batch, head: query_head}
        mask = [shardable.get(dim, KEEP_WHOLE) for dim in broadcast_labels(call[name].shape, query.shape)]
        inputs[name] = mask
    options: dict[str, Any] = {"local": local}
    if "for_cpu" in call.name:
        options = {"local": ring.attend, "further": partial(_by_positions, call)}
    if "backward" in call.name:
        return Rule(inputs, [per_query, per_key, per_key, mask], reduce="sum", **options)
    return Rule(inputs, [per_query, per_query, RANK_PRIVATE], **options)


def _efficient_attention_backward(shards: LocalShards, args: Arguments) -> Any:
    """The kernel does not read the strides of `out`. It assumes those of its forward pass, with tokens outermost."""
    out = args["out"].transpose(1, 2).contiguous().transpose(1, 2)
    return shards.call.op(**args | {"out": out})


def _by_positions(call: Call, placements: dict[Slot, ResolvedPlacement], ranks: int) -> Iterator[Strategy]:
    """Each rank keeps its queries, and the keys and values go round."""

    def runs_of(name: str) -> Runs | None:
        placement = placements[name]
        return placement.runs if isinstance(placement, ResolvedShard) and placement.dim == ring.POSITIONS else None

    query_runs, key_runs = runs_of("query"), runs_of("key")
    if not (query_runs or key_runs) or 0 in (*call["query"].shape, *call["key"].shape):
        return
    queries = ResolvedShard(ring.POSITIONS, query_runs or Runs.balanced(call["query"].shape[ring.POSITIONS], ranks))
    keys = ResolvedShard(ring.POSITIONS, key_runs or Runs.balanced(call["key"].shape[ring.POSITIONS], ranks))
    wanted: dict[Slot, ResolvedPlacement] = dict.fromkeys(placements, queries)
    wanted |= {"key": keys, "value": keys}
    if mask := call["attn_mask"]:
        wanted["attn_mask"] = ResolvedShard(mask.ndim - 2, queries.runs) if mask.shape[-2] > 1 else REPLICATE
    outputs = [queries, keys, keys] if "backward" in call.name else [queries]
    yield Strategy(list(wanted.values()), outputs, ring.EXCHANGE)
