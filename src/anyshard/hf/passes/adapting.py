"""Adds the hooks and patches that let a model's own code run on split or quantized layers."""

from functools import partial

from torch import nn

from anyshard.hf.generation import generate_in_step, is_next_token
from anyshard.hf.local_heads import use_local_heads
from anyshard.hf.parameters import keep_dtype_known
from anyshard.hf.save_float import save_pretrained
from anyshard.hf.save_pretrained import replace_save_pretrained, transformers_models_in
from anyshard.hf.tp_plan import ModelPlan
from anyshard.parallel.data import is_data_shard
from anyshard.parallel.tensor import Calls, is_split
from anyshard.quant import has_quantized_weights
from anyshard.tensor import ShardedTensor, get_spec


def adapt_to_split(model: nn.Module, calls: Calls, plan: ModelPlan) -> None:
    context = calls.context
    for sublayer in plan.sublayers:
        if sublayer.heads:
            use_local_heads(model.get_submodule(sublayer.name), sublayer.attributes, sublayer.heads, context)
    # A transformers model within it may be called or saved on its own. One with no split layer needs no other rank.
    inner_models = [each for each in transformers_models_in(model) if any(map(is_split, each.modules()))]
    for module in dict.fromkeys([model, *inner_models]):
        if context.size > 1:
            calls.start_at(module, is_next_token)
            generate_in_step(module, context)
        replace_save_pretrained(module, partial(save_pretrained, module, context))


def adapt_to_sharding(model: nn.Module) -> None:
    """For a model whose parameters are sharded for data parallelism."""
    for module in transformers_models_in(model):
        shard = next((each for each in module.parameters() if is_data_shard(each)), None)
        if isinstance(shard, ShardedTensor) and not has_quantized_weights(module):
            replace_save_pretrained(module, partial(save_pretrained, module, get_spec(shard).context))


def adapt_to_quantization(model: nn.Module) -> None:
    keep_dtype_known(model)
    for module in transformers_models_in(model):
        # peft's prepare_model_for_kbit_training turns on activation checkpointing only for the kinds of quantized
        # models that it knows. This is the one mark of those that nothing else reads.
        vars(module)["hqq_quantized"] = True
