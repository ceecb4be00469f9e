"""Splits a model that is already in memory."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard.checkpoint.atomic import staging_folder, sync
from anyshard.comm import Ranks, one_axis
from anyshard.layout import check_shares
from anyshard.models.agreement import keep_in_step
from anyshard.models.building import Builder
from anyshard.models.planner import make_plan
from anyshard.models.weights import Weights
from anyshard.tensor import ShardedTensor

Model = TypeVar("Model", bound=nn.Module)

_WEIGHT_NAMES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def parallelize(
    model: Model, mesh: DeviceMesh, shares: Sequence[float] | None = None, *, plan: Mapping[str, str] | None = None
) -> Model:
    """Splits a model in place over a mesh of one axis, with the first rank's weights. Returns the model.

    `shares` sets each rank's part of the work. For a module that is not from transformers, `plan` names its
    layers, as in `{"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}`.
    """
    ranks = one_axis(mesh, "a model is split")
    with ranks.together():
        shares = check_shares(shares, ranks.size)
        planned = make_plan(model, shares, plan)
        if any(parameter.is_meta for parameter in model.parameters()):
            raise ValueError("the model is on the meta device and has no weights: use from_pretrained")
    tensors = dict(model.to(ranks.device).state_dict(keep_vars=True))
    ranks.require_same("the shares and the plan", [shares, repr(plan)])
    ranks.require_same_entries(
        "the model", {k: f"{tuple(x.shape)} {x.dtype} {x.requires_grad}" for k, x in tensors.items()}
    )
    for tensor in dict.fromkeys(tensors.values()):
        ranks.broadcast(tensor)
    builder = Builder(model, Weights({name: x.detach() for name, x in tensors.items()}), planned, ranks, None)
    builder.read()
    finish(model, builder, ranks)
    return model


def finish(model: Any, builder: Builder, ranks: Ranks | None) -> None:
    builder.install()
    if ranks:
        keep_in_step(model, ranks)
    if ranks and hasattr(model, "save_pretrained"):
        model.save_pretrained = partial(_save_pretrained, model, ranks)


def _save_pretrained(model: Any, ranks: Ranks, save_directory: Any, **options: Any) -> None:
    """All ranks call this. The first gathers the weights, and writes a folder that plain transformers loads."""
    state: dict[str, Tensor] = {}
    wholes: dict[Tensor, Tensor] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor not in wholes:
            whole = (tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor).detach()
            wholes[tensor] = whole.cpu() if ranks.index == 0 else whole.new_empty(0)
        state[name] = wholes[tensor]
    with ranks.together():
        if ranks.index == 0:
            _write_folder(model, Path(save_directory), state, options)


def _write_folder(model: Any, folder: Path, state: dict[str, Tensor], options: dict[str, Any]) -> None:
    """transformers deletes a folder's old shards before it writes new ones, so it gets a folder of its own."""
    if options.get("push_to_hub"):
        options = {"repo_id": folder.name} | options
    with staging_folder(folder, "model") as staging:
        type(model).save_pretrained(model, str(staging), state_dict=state, **options)
        sync(*(written := list(staging.iterdir())))
        for path in written:
            path.replace(folder / path.name)
        weights = {path.name for path in written if _WEIGHT_NAMES.fullmatch(path.name)}
        for path in folder.iterdir() if weights else ():
            if _WEIGHT_NAMES.fullmatch(path.name) and path.name not in weights:
                path.unlink()
        sync(folder)
