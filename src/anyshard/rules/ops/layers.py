"""The layers of neural networks: normalization, attention, convolution and pooling."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyshard.rules.call import Arguments, Call, Slot
from anyshard.rules.notation import broadcast_labels
from anyshard.rules.registry import as_torch_decomposes, rule
from anyshard.rules.sharding import KEEP_WHOLE, RANK_PRIVATE, Decomposition, Label, Labels, Rule, Scaled, Sharding
from anyshard.rules.solution import LocalShards


@rule("native_layer_norm native_layer_norm_backward")
def _layer_norm(call: Call) -> Rule | Decomposition:
    x = call["input"]
    batch = range(x.ndim - len(call["normalized_shape"]))
    if x.is_sharded(range(len(batch), x.ndim)):
        return as_torch_decomposes(call)
    inputs: dict[Slot, Labels] = dict.fromkeys(("input", "grad_out", "mean", "rstd"), batch)
    return Rule(inputs, [batch, (), ()], reduce="sum") if "backward" in call.name else Rule(inputs, [batch])


@rule("native_group_norm native_group_norm_backward")
def _group_norm(call: Call) -> Rule:
    inputs: dict[Slot, Labels] = dict.fromkeys(("input", "grad_out", "mean", "rstd"), ("n",))
    outputs = [["n"], [], []] if "backward" in call.name else [["n"]]
    return Rule(inputs, outputs, reduce="sum", arguments=lambda shards: {"N": shards.shape("input")[0]})


@rule("native_batch_norm native_batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward")
def _batch_norm(call: Call) -> Sharding | Decomposition:
    is_sharded = any(x.is_sharded(range(x.ndim)) for x in call.operands.values())
    return as_torch_decomposes(call) if is_sharded or "cudnn" in call.name else Sharding()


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
    if "backward" in call.name:
        return Rule(inputs, [per_query, per_key, per_key, mask], reduce="sum", local=local)
    return Rule(inputs, [per_query, per_query, RANK_PRIVATE])


def _efficient_attention_backward(shards: LocalShards, args: Arguments) -> Any:
    """The kernel does not read the strides of `out`. It assumes those of its forward pass, with tokens outermost."""
    out = args["out"].transpose(1, 2).contiguous().transpose(1, 2)
    return shards.call.op(**args | {"out": out})


@rule("convolution convolution_backward")
def _convolution(call: Call) -> Rule:
    x = call["input"]
    weight = call["weight"]
    groups = call["groups"]
    transposed = call["transposed"]
    in_channels: Label = "in"
    out_channels: Label = "out"
    weight_labels: Labels = [in_channels, out_channels] if transposed else [out_channels, in_channels]
    out_per_group = weight.shape[1] if transposed else weight.shape[0] // max(groups, 1)
    if groups > 1:
        in_channels = Scaled("group", x.shape[1] // groups)
        out_channels = Scaled("group", out_per_group)
        weight_labels = [in_channels if transposed else out_channels]
    inputs: dict[Slot, Labels] = {
        "input": ["n", in_channels],
        "weight": weight_labels,
        "bias": [out_channels],
        "grad_output": ["n", out_channels],
    }

    def arguments(shards: LocalShards) -> Arguments:
        local_groups = shards.shape("input")[1] * groups // x.shape[1] if groups > 1 else groups
        changes: Arguments = {"groups": local_groups}
        if "grad_output" in call.operands:
            changes["bias_sizes"] = [shards.shape("grad_output")[1]]
        return changes

    if call.name == "convolution":
        return Rule(inputs, [["n", out_channels]], reduce="sum", added_once=("bias",), arguments=arguments)

    def backward(shards: LocalShards, args: Arguments) -> tuple[Tensor | None, ...]:
        grad_input, grad_weight, grad_bias = call.op(**args)
        # The ranks among which the input channels are sharded all find the same gradient for the bias, so only
        # the one with the first channel contributes it.
        is_duplicate = groups == 1 and shards.is_sharded("input", [1]) and shards.count_before("input", 1, 1) == 0
        if is_duplicate and grad_bias is not None:
            grad_bias = torch.zeros_like(grad_bias)
        results = (grad_input, grad_weight, grad_bias)
        return tuple(result if wanted else None for result, wanted in zip(results, call["output_mask"]))

    return Rule(
        inputs, [["n", in_channels], weight_labels, [out_channels]], reduce="sum", arguments=arguments, local=backward
    )


def _spatial(dims: int, call: Call) -> Rule:
    """The rule of an op that works on the last `dims` dims of each of its tensors, and treats the rest as a batch."""
    batch = range(call.first.ndim - dims)

    def arguments(shards: LocalShards) -> Arguments:
        size = call.get("input_size")
        if not size:
            return {}
        local_batch = shards.shape("grad_output")[: len(batch)]
        return {"input_size": [*local_batch, *size[len(batch) :]]}

    return Rule(dict.fromkeys(call.operands, batch), [batch], arguments=arguments)


# By their number of spatial dims. Each has a backward op too.
_SPATIAL_OPS = {
    1: "reflection_pad1d replication_pad1d upsample_nearest1d _upsample_nearest_exact1d upsample_linear1d",
    2: """
        reflection_pad2d replication_pad2d upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d
        upsample_bicubic2d avg_pool2d max_pool2d_with_indices _adaptive_avg_pool2d adaptive_max_pool2d
    """,
    3: """
        reflection_pad3d replication_pad3d upsample_nearest3d _upsample_nearest_exact3d upsample_trilinear3d
        avg_pool3d max_pool3d_with_indices _adaptive_avg_pool3d adaptive_max_pool3d
    """,
}
for _dims, _names in _SPATIAL_OPS.items():
    rule(" ".join(f"{name} {name}_backward" for name in _names.split()))(partial(_spatial, _dims))
rule("pixel_shuffle pixel_unshuffle im2col")(partial(_spatial, 3))
