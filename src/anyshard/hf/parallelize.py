"""Splits a model that is already in memory."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard.convert.formats.reader import WeightReader
from anyshard.convert.formats.sources.in_memory import MemorySource
from anyshard.distributed import MeshContext, single_axis_context
from anyshard.hf.passes.adapting import adapt_to_split
from anyshard.hf.passes.splitting import split_layers
from anyshard.hf.tp_plan import make_plan
from anyshard.layout import check_shares
from anyshard.parallel.tensor import Calls
from anyshard.tensor import refuse_optimizers_of

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model, mesh: DeviceMesh, shares: Sequence[float] | None = None, *, plan: Mapping[str, str] | None = None
) -> Model:
    """Splits a model in place over a mesh of one axis, with the first rank's weights. Returns the model.

    `shares` sets each rank's part of the work. It takes any module. A `plan` splits just the layers that it names,
    with fewer collectives, as in `{"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}`.
    """
    context = single_axis_context(mesh, "a model is split")
    with context.shared_errors():
        shares = check_shares(shares, context.size)
        model_plan = make_plan(model, shares, plan)
        if any(parameter.is_meta for parameter in model.parameters()):
            raise ValueError("the model is on the meta device and has no weights: use from_pretrained")
    tensors = {name: x for name, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
    context.require_same("the shares and the plan", [shares, repr(plan)])
    described = {name: f"{tuple(x.shape)} {x.dtype} {x.requires_grad}" for name, x in tensors.items()}
    context.require_same_entries("the model", described)
    for tensor in dict.fromkeys(tensors.values()):
        _adopt_first(tensor, context)

    calls = Calls(context)
    with context.shared_errors():
        split_layers(model, calls, WeightReader(MemorySource(tensors)), model_plan, quantized={})
        kept = set(model.parameters())
        refuse_optimizers_of((name, x) for name, x in tensors.items() if x.requires_grad and x not in kept)
        model.to(context.device)  # only now, as the whole model may not fit there
    adapt_to_split(model, calls, model_plan)
    return model


def _adopt_first(tensor: Tensor, context: MeshContext) -> None:
    """Gives the tensor the first rank's values, wherever it lies."""
    on_device = tensor.detach().to(context.device)
    context.broadcast(on_device)
    if on_device.device != tensor.device:
        tensor.detach().copy_(on_device)
