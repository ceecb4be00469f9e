"""Convolution, pooling, padding and resampling."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from anyshard.tensor.rules.call import Arguments, Call, Slot
from anyshard.tensor.rules.exchanges import halos
from anyshard.tensor.rules.registry import rule, text_rule
from anyshard.tensor.rules.sharding import KEEP_WHOLE, Decomposition, Label, Labels, Rule, Scaled
from anyshard.tensor.rules.solution import LocalShards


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
        forward = Rule(inputs, [["n", out_channels]], reduce="sum", added_once=("bias",), arguments=arguments)
        return halos.with_halos(forward, call, x.ndim - 2)

    def backward(shards: LocalShards, args: Arguments) -> tuple[Tensor | None, ...]:
        grad_input, grad_weight, grad_bias = call.op(**args)
        # The ranks among which the input channels are sharded all find the same gradient for the bias, so only
        # the one with the first channel contributes it.
        is_duplicate = groups == 1 and shards.is_sharded("input", [1]) and shards.count_before("input", 1, 1) == 0
        if is_duplicate and grad_bias is not None:
            grad_bias = torch.zeros_like(grad_bias)
        results = (grad_input, grad_weight, grad_bias)
        return tuple(result if wanted else None for result, wanted in zip(results, call["output_mask"]))

    outputs = [["n", in_channels], weight_labels, [out_channels]]
    return halos.with_halos(Rule(inputs, outputs, reduce="sum", arguments=arguments, local=backward), call, x.ndim - 2)


def _spatial(dims: int, call: Call) -> Rule:
    """The rule of an op that works on the last `dims` dims of each of its tensors, and treats the rest as a batch."""
    batch = range(call.first.ndim - dims)

    def arguments(shards: LocalShards) -> Arguments:
        size = call.get("input_size")
        if not size:
            return {}
        local_batch = shards.shape("grad_output")[: len(batch)]
        return {"input_size": [*local_batch, *size[len(batch) :]]}

    inputs: dict[Slot, Labels] = dict.fromkeys(call.operands, batch)
    if "random_samples" in inputs and len(batch) == 1:  # which have a dim for the batch even then
        inputs["random_samples"] = [KEEP_WHOLE, *batch]
    return halos.with_halos(Rule(inputs, [batch], arguments=arguments), call, dims)


# By their number of spatial dims. Each has a backward op too.
_SPATIAL_OPS = {
    1: "upsample_nearest1d _upsample_nearest_exact1d upsample_linear1d",
    2: """
        upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d
        upsample_bicubic2d avg_pool2d max_pool2d_with_indices _adaptive_avg_pool2d adaptive_max_pool2d
        _upsample_bilinear2d_aa _upsample_bicubic2d_aa fractional_max_pool2d
    """,
    3: """
        upsample_nearest3d _upsample_nearest_exact3d upsample_trilinear3d
        avg_pool3d max_pool3d_with_indices _adaptive_avg_pool3d adaptive_max_pool3d
    """,
}
for _dims, _names in _SPATIAL_OPS.items():
    rule(" ".join(f"{name} {name}_backward" for name in _names.split()))(partial(_spatial, _dims))
rule("pixel_shuffle pixel_unshuffle im2col")(partial(_spatial, 3))
text_rule("col2im", "... _ _ -> ...")
text_rule("grid_sampler_2d grid_sampler_3d", "n c, n -> n c")
text_rule("grid_sampler_2d_backward grid_sampler_3d_backward", "n c, n c, n -> n c, n", reduce="sum")
text_rule("max_unpool2d", "... _ _, ... _ _ -> ...", may_raise_on=("indices",))
text_rule("max_unpool3d", "... _ _ _, ... _ _ _ -> ...", may_raise_on=("indices",))


def _pad_with_edges(dims: int, call: Call) -> Rule | Decomposition:
    """Along a sharded dim, the rank that holds an index also holds its copies in the padding."""
    x, padding = call["self"], call["padding"]
    if not x.is_sharded(range(x.ndim - dims, x.ndim)) or min(padding) < 0:
        return _spatial(dims, call)
    call.check_arguments()
    reflects = call.name.startswith("reflection")
    widths = {x.ndim - 1 - i: (padding[2 * i], padding[2 * i + 1]) for i in range(dims)}

    def sources(x: Tensor, dim: int, before: int, after: int) -> tuple[Tensor, Tensor]:
        """Views of what is copied to each end."""
        size = x.shape[dim]
        if reflects:
            return x.narrow(dim, 1, before), x.narrow(dim, size - 1 - after, after)
        return x.narrow(dim, 0, 1), x.narrow(dim, size - 1, 1)

    def spread(source: Tensor, dim: int, width: int) -> Tensor:
        return source.flip(dim) if reflects else source.expand(*source.shape[:dim], width, *source.shape[dim + 1 :])

    def forward(x: Tensor, _: Sequence[int]) -> Tensor:
        for dim, (before, after) in widths.items():
            first, last = sources(x, dim, before, after)
            x = torch.cat([spread(first, dim, before), x, spread(last, dim, after)], dim)
        return x

    def backward(grad: Tensor, *_: object) -> Tensor:
        for dim, (before, after) in widths.items():
            head, middle, tail = grad.split_with_sizes([before, x.shape[dim], after], dim)
            grad = middle.clone()
            for source, end in zip(sources(grad, dim, before, after), (head, tail)):
                source += end.flip(dim) if reflects else end.sum(dim, keepdim=True)
        return grad

    return Decomposition(backward if "backward" in call.name else forward)


for _dims in (1, 2, 3):
    for _name in (f"reflection_pad{_dims}d", f"replication_pad{_dims}d"):
        rule(f"{_name} {_name}_backward")(partial(_pad_with_edges, _dims))
