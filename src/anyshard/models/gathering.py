"""Writes a split model as a folder that plain transformers loads."""

import json
import re
import secrets
from pathlib import Path
from typing import Any

from torch import Tensor

from anyshard.checkpoint.staging import publish, staging_in
from anyshard.checkpoint.structure import identity_of
from anyshard.comm import MeshContext
from anyshard.tensor import ShardedTensor

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_WEIGHT_NAMES = re.compile(r"model(-[0-9a-f]{8})?(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def save_pretrained(
    model: Any,
    context: MeshContext,
    save_directory: Any,
    *,
    state_dict: dict[str, Tensor] | None = None,
    **options: Any,
) -> None:
    """All ranks call this. The first gathers the weights, and writes."""
    state: dict[str, Tensor] = {}
    wholes: dict[object, Tensor] = {}
    for name, tensor in (model.state_dict() if state_dict is None else state_dict).items():
        if (identity := identity_of(tensor)) not in wholes:
            whole = (tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor).detach()
            wholes[identity] = whole.cpu() if context.rank == 0 else whole.new_empty(0)
        state[name] = wholes[identity]
    with context.shared_errors():
        if context.rank == 0:
            _write(model, Path(save_directory), state, options)


def _write(model: Any, folder: Path, state: dict[str, Tensor], options: dict[str, Any]) -> None:
    """transformers deletes a folder's old shards before it writes new ones, so it gets a folder of its own."""
    if options.get("push_to_hub"):
        options = {"repo_id": folder.name} | options
    with staging_in(folder) as staging:
        type(model).save_pretrained(model, str(staging), state_dict=state, **options)
        if is_sharded := (staging / _INDEX).exists():
            _avoid_old_shards(staging, folder)
        weights = {path.name for path in staging.iterdir() if _WEIGHT_NAMES.fullmatch(path.name)}
        publish(staging, _INDEX if is_sharded else _SINGLE)
        for path in list(folder.iterdir()) if weights else ():
            if _WEIGHT_NAMES.fullmatch(path.name) and path.name not in weights:
                path.unlink()


def _avoid_old_shards(staging: Path, folder: Path) -> None:
    """Shards that replaced the old ones one by one would load as a mix of two models after a kill."""
    index = json.loads((staging / _INDEX).read_text())
    shards, prefix = set(index["weight_map"].values()), f"model-{secrets.token_hex(4)}"
    if any((folder / name).exists() for name in shards):
        renamed = {name: (staging / name).rename(staging / name.replace("model", prefix, 1)).name for name in shards}
        index["weight_map"] = {key: renamed[name] for key, name in index["weight_map"].items()}
        (staging / _INDEX).write_text(json.dumps(index, indent=2) + "\n")
