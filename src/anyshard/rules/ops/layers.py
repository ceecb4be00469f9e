"""The layers of neural networks: normalization, attention, convolution and pooling."""

from collections.abc import Hashable
from functools import partial

import torch
from torch import Tensor

from anyshard.rules.call import Arguments, Call, Slot
from anyshard.rules.notation import broadcast_labels
from anyshard.rules.registry import as_torch_decomposes, rule
from anyshard.rules.sharding import Decomposition, Labels, Rule, Scaled, Sharding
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
    if call["dropout_p"]:  # the backward kernel must draw the same mask, so it would need the same cut
        return None
    heads, kv_heads = query.shape[1], key.shape[1]
    # A single KV head serves every rank, and its gradient is a sum.
    head = Scaled(1, heads // kv_heads) if kv_heads > 1 else 1
    per_query, per_key = [0, head], [0, 1 if kv_heads > 1 or heads == 1 else None]
    inputs: dict[Slot, Labels] = dict.fromkeys(("query", "out", "grad_out", "grad_out_", "logsumexp"), per_query)
    inputs |= {"key": per_key, "value": per_key}
    mask: Labels = ()
    for name in {"attn_mask", "attn_bias"} & call.operands.keys():
        labels = broadcast_labels(call[name].shape, query.shape)
        inputs[name] = mask = [0 if label == 0 else head if label == 1 else None for label in labels]
    if "backward" in call.name:
        return Rule(inputs, [per_query, per_key, per_key, mask], reduce="sum")
    return Rule(inputs, [per_query, per_query, None])


@rule("convolution convolution_backward")
def _convolution(call: Call) -> Rule:
    x, weight, groups, transposed = call["input"], call["weight"], call["groups"], call["transposed"]
    inner: Hashable = "in"
    outer: Hashable = "out"
    kernel: Labels = [inner, outer] if transposed else [outer, inner]
    per_group = weight.shape[1] if transposed else weight.shape[0] // max(groups, 1)
    if groups > 1:
        inner, outer = Scaled("group", x.shape[1] // groups), Scaled("group", per_group)
        kernel = [inner if transposed else outer]
    inputs: dict[Slot, Labels] = {"input": ["n", inner], "weight": kernel, "bias": [outer], "grad_output": ["n", outer]}

    def arguments(shards: LocalShards) -> Arguments:
        local = shards.shape("input")[1] * groups // x.shape[1] if groups > 1 else groups
        sizes = {"bias_sizes": [shards.shape("grad_output")[1]]} if "grad_output" in call.operands else {}
        return {"groups": local, **sizes}

    if call.name == "convolution":
        return Rule(inputs, [["n", outer]], reduce="sum", added_once=("bias",), arguments=arguments)

    def backward(shards: LocalShards, args: Arguments) -> tuple[Tensor | None, ...]:
        *grads, bias = call.op(**args)
        # The ranks among which the input channels are cut all find the same gradient for the bias.
        repeats = groups == 1 and shards.is_sharded("input", [1]) and not shards.count_before("input", 1, 1)
        results = (*grads, torch.zeros_like(bias) if repeats and bias is not None else bias)
        return tuple(result if wanted else None for result, wanted in zip(results, call["output_mask"]))

    return Rule(inputs, [["n", inner], kernel, [outer]], reduce="sum", arguments=arguments, local=backward)


def _spatial(dims: int, call: Call) -> Rule:
    """An op on the last `dims` dims of each of its tensors."""
    batch = range(call.first.ndim - dims)

    def arguments(shards: LocalShards) -> Arguments:
        size = call.get("input_size")
        return {"input_size": [*shards.shape("grad_output")[: len(batch)], *size[len(batch) :]]} if size else {}

    return Rule(dict.fromkeys(call.operands, batch), [batch], arguments=arguments)


for _dims, _names in {
    1: "reflection_pad1d replication_pad1d upsample_nearest1d _upsample_nearest_exact1d upsample_linear1d",
    2: """
        reflection_pad2d replication_pad2d upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d
        upsample_bicubic2d avg_pool2d max_pool2d_with_indices _adaptive_avg_pool2d adaptive_max_pool2d
    """,
    3: """
        reflection_pad3d replication_pad3d upsample_nearest3d _upsample_nearest_exact3d upsample_trilinear3d
        avg_pool3d max_pool3d_with_indices _adaptive_avg_pool3d adaptive_max_pool3d
    """,
}.items():
    rule(" ".join(f"{name} {name}_backward" for name in _names.split()))(partial(_spatial, _dims))
rule("pixel_shuffle pixel_unshuffle im2col")(partial(_spatial, 3))
