"""Adds the hooks and patches that let a model's own code run on split or quantized layers."""

from functools import partial

from torch import nn

from anyshard.comm import MeshContext
from anyshard.models.families import family_of
from anyshard.models.hf.attention import use_local_heads
from anyshard.models.hf.decoding import install_fast_path
from anyshard.models.hf.generation import generate_in_step
from anyshard.models.hf.saving import forbid_save_pretrained, replace_save_pretrained
from anyshard.models.io.save_float import save_pretrained
from anyshard.models.plan import ModelPlan, SublayerPlan
from anyshard.parallel.tensor import (
    LayerGuard,
    RowParallelLinear,
    has_dropout,
    require_same_inputs,
    share_dropout,
    sum_gradients,
)


def adapt_to_split(model: nn.Module, plan: ModelPlan, context: MeshContext) -> None:
    for sublayer in plan.sublayers:
        _hook_sublayer(model, sublayer, context)
        if sublayer.heads:
            use_local_heads(model.get_submodule(sublayer.name), family_of(model).attention, sublayer.heads, context)
    if has_dropout(model):
        share_dropout(model, context)
    if context.size > 1:
        require_same_inputs(dict.fromkeys([model, getattr(model, "base_model", model)]), context)
        generate_in_step(model, context)
    replace_save_pretrained(model, partial(save_pretrained, model, context))


def adapt_to_quantization(model: nn.Module, plan: ModelPlan, context: MeshContext | None) -> None:
    forbid_save_pretrained(model)
    install_fast_path(model, plan, context)


def _hook_sublayer(model: nn.Module, sublayer: SublayerPlan, context: MeshContext) -> None:
    module, row = model.get_submodule(sublayer.name), model.get_submodule(sublayer.row_layer)
    assert isinstance(row, RowParallelLinear)
    module.register_forward_hook(row.region.close, always_call=True)
    if context.size > 1:
        module.register_forward_pre_hook(LayerGuard(module, sublayer.split_layers))
    for name in sublayer.replicated:
        sum_gradients(model.get_submodule(name), context)
    for child_name, child in module.named_children():
        name = f"{sublayer.name}.{child_name}" if sublayer.name else child_name
        has_style = name in (*sublayer.split_layers, *sublayer.replicated)
        if not has_style and list(child.parameters(recurse=False)):
            child.register_forward_pre_hook(partial(row.region.require_outside, name))
