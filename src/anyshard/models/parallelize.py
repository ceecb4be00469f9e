"""Splits a model that is already in memory."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard.comm import single_axis_context
from anyshard.layout import check_shares
from anyshard.models.io.reader import WeightReader
from anyshard.models.io.sources.memory import MemorySource
from anyshard.models.passes.adapting import adapt_to_split
from anyshard.models.passes.reading import replace_layers
from anyshard.models.passes.splitting import read_split_layers
from anyshard.models.plan import make_plan

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model, mesh: DeviceMesh, shares: Sequence[float] | None = None, *, plan: Mapping[str, str] | None = None
) -> Model:
    """Splits a model in place over a mesh of one axis, with the first rank's weights. Returns the model.

    `shares` sets each rank's part of the work. For a module that is not from transformers, `plan` names its
    layers, as in `{"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}`.
    """
    context = single_axis_context(mesh, "a model is split")
    with context.shared_errors():
        shares = check_shares(shares, context.size)
        model_plan = make_plan(model, shares, plan)
        if any(parameter.is_meta for parameter in model.parameters()):
            raise ValueError("the model is on the meta device and has no weights: use from_pretrained")
    tensors = dict(model.to(context.device).state_dict(keep_vars=True))
    context.require_same("the shares and the plan", [shares, repr(plan)])
    described = {name: f"{tuple(x.shape)} {x.dtype} {x.requires_grad}" for name, x in tensors.items()}
    context.require_same_entries("the model", described)
    for tensor in dict.fromkeys(tensors.values()):
        context.broadcast(tensor)

    weights = WeightReader(MemorySource(tensors))
    replace_layers(model, read_split_layers(model, weights, model_plan, {}, context))
    adapt_to_split(model, model_plan, context)
    return model
