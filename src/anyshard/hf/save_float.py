"""Writes a split model as a folder that plain transformers loads."""

import json
import os
import re
import secrets
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from anyshard.checkpoint.staging import publish, staging_in
from anyshard.checkpoint.structure import identity_of
from anyshard.convert.formats.sources.safetensors import INDEX_FILE, SINGLE_FILE
from anyshard.distributed import MeshContext
from anyshard.tensor import ShardedTensor

_WEIGHT_NAMES = re.compile(r"model(-[0-9a-f]{8})?(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def save_pretrained(
    model: nn.Module,
    context: MeshContext,
    save_directory: str | os.PathLike[str],
    *,
    state_dict: dict[str, Tensor] | None = None,
    **options: Any,
) -> None:
    """A split model's `save_pretrained`. All ranks call it; the first gathers the weights, and writes."""
    state: dict[str, Tensor] = {}
    gathered: dict[object, Tensor] = {}  # by identity, so that a tie stays one
    for name, tensor in (model.state_dict() if state_dict is None else state_dict).items():
        identity = identity_of(tensor)
        if identity not in gathered:
            whole = (tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor).detach()
            gathered[identity] = whole.cpu() if context.rank == 0 else whole.new_empty(0)
        state[name] = gathered[identity]
    with context.shared_errors():
        if context.rank == 0:
            _write(model, Path(save_directory), state, options)


def _write(model: Any, folder: Path, state: dict[str, Tensor], options: dict[str, Any]) -> None:
    if options.get("push_to_hub"):
        options = {"repo_id": folder.name} | options
    # transformers deletes a folder's old shards before it writes new ones, so it gets a folder of its own.
    with staging_in(folder) as staging:
        type(model).save_pretrained(model, str(staging), state_dict=state, **options)
        has_index = (staging / INDEX_FILE).exists()
        if has_index:
            _avoid_old_shards(staging, folder)
        written = _weight_files(staging)
        publish(staging, INDEX_FILE if has_index else SINGLE_FILE)
        if written:
            for name in _weight_files(folder) - written:
                (folder / name).unlink()


def _weight_files(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if _WEIGHT_NAMES.fullmatch(path.name)}


def _avoid_old_shards(staging: Path, folder: Path) -> None:
    """Gives the staged files new names. If they replaced old ones, a kill could leave a mix of two models."""
    index = json.loads((staging / INDEX_FILE).read_text())
    shards, prefix = set(index["weight_map"].values()), f"model-{secrets.token_hex(4)}"
    if any((folder / name).exists() for name in shards):
        renamed = {name: (staging / name).rename(staging / name.replace("model", prefix, 1)).name for name in shards}
        index["weight_map"] = {key: renamed[name] for key, name in index["weight_map"].items()}
        (staging / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n")
