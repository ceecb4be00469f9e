"""The layers of neural networks: normalization, and recurrent layers."""

from collections.abc import Iterator, Sequence

from anyshard.layout import ResolvedPlacement, ResolvedShard
from anyshard.tensor.rules.call import Call, Slot
from anyshard.tensor.rules.registry import as_torch_decomposes, rule
from anyshard.tensor.rules.sharding import KEEP_WHOLE, RANK_PRIVATE, Decomposition, Labels, Rule, Sharding, Strategy


@rule("native_layer_norm native_layer_norm_backward")
def _layer_norm(call: Call) -> Rule | Decomposition:
    x = call["input"]
    batch = range(x.ndim - len(call["normalized_shape"]))
    if x.is_sharded(range(len(batch), x.ndim)):
        return as_torch_decomposes(call)
    inputs: dict[Slot, Labels] = dict.fromkeys(("input", "grad_out", "mean", "rstd"), batch)
    return Rule(inputs, [batch, (), ()], reduce="sum") if "backward" in call.name else Rule(inputs, [batch])


@rule("native_group_norm native_group_norm_backward")
def _group_norm(call: Call) -> Rule | Decomposition:
    x = call["input"]
    if x.is_sharded(range(2, x.ndim)):
        return as_torch_decomposes(call)
    inputs: dict[Slot, Labels] = dict.fromkeys(("input", "grad_out", "mean", "rstd"), ("n",))
    outputs = [["n"], [], []] if "backward" in call.name else [["n"]]
    return Rule(inputs, outputs, reduce="sum", arguments=lambda shards: {"N": shards.shape("input")[0]})


@rule("""
    native_batch_norm native_batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward
    _native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_with_update
""")
def _batch_norm(call: Call) -> Sharding | Decomposition:
    is_sharded = any(x.is_sharded(range(x.ndim)) for x in call.operands.values())
    return as_torch_decomposes(call) if is_sharded or "cudnn" in call.name else Sharding()


class _FollowsInput(Rule):
    """Shards the batch as `input` has it, and in no other way. So both passes agree on each rank's workspace."""

    def strategies(self, call: Call, placements: Sequence[ResolvedPlacement], ranks: int) -> Iterator[Strategy]:
        shard = placements[0]
        if isinstance(shard, ResolvedShard) and self.label_at(self.inputs["input"], shard.dim)[0] == "n":
            yield self._strategy_for(call, "n", shard.runs)
        else:
            yield from Sharding().strategies(call, placements, ranks)


@rule("mkldnn_rnn_layer mkldnn_rnn_layer_backward")
def _recurrent_layer(call: Call) -> Rule:
    def batch_dim(name: str) -> Labels:
        return [*[KEEP_WHOLE] * (call[name].ndim - 2), "n"]

    per_sample = ("input", "hx_", "cx_", "cx_tmp", "output", "hy_", "cy_", "grad_output", "grad_hy", "grad_cy")
    inputs: dict[Slot, Labels] = {name: batch_dim(name) for name in per_sample if name in call.operands}
    sequence, state = batch_dim("input"), batch_dim("hx_")
    if "backward" in call.name:
        return _FollowsInput(inputs, [sequence, (), (), (), (), state], reduce="sum")
    return _FollowsInput(inputs, [sequence, state, state, RANK_PRIVATE])
