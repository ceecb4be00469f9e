"""Splits a model that is already in memory."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard.comm import MeshContext, single_axis_context
from anyshard.layout import check_shares
from anyshard.models.agreement import keep_in_step
from anyshard.models.building import Builder
from anyshard.models.gathering import save_pretrained
from anyshard.models.planner import make_plan
from anyshard.models.weights import Weights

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
        planned = make_plan(model, shares, plan)
        if any(parameter.is_meta for parameter in model.parameters()):
            raise ValueError("the model is on the meta device and has no weights: use from_pretrained")
    tensors = dict(model.to(context.device).state_dict(keep_vars=True))
    context.require_same("the shares and the plan", [shares, repr(plan)])
    context.require_same_entries(
        "the model", {k: f"{tuple(x.shape)} {x.dtype} {x.requires_grad}" for k, x in tensors.items()}
    )
    for tensor in dict.fromkeys(tensors.values()):
        context.broadcast(tensor)
    builder = Builder(model, Weights({name: x.detach() for name, x in tensors.items()}), planned, context, None)
    builder.read()
    finish(model, builder, context)
    return model


def finish(model: Any, builder: Builder, context: MeshContext | None) -> None:
    builder.install()
    if context:
        keep_in_step(model, context)
    if context and hasattr(model, "save_pretrained"):
        model.save_pretrained = partial(save_pretrained, model, context)
