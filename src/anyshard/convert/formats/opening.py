"""Finds the model that a name stands for, and builds its skeleton."""

import os
import warnings
from contextlib import ExitStack

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from anyshard.convert.formats.folder import ModelFolder
from anyshard.convert.formats.gguf.gguf_model import GgufModel
from anyshard.convert.formats.json_files import blaming
from anyshard.convert.formats.sources import find_source
from anyshard.models.skeleton import FLOAT_DTYPES, build_skeleton
from anyshard.store.model_files import GgufFiles, Source, find_files


def find_model(
    name_or_path: str | os.PathLike[str], revision: str | None = None, adapter: str | os.PathLike[str] | None = None
) -> ModelFolder:
    return folder_of(find_files(name_or_path, revision, adapter))


def folder_of(source: Source) -> ModelFolder:
    folder = GgufModel(source.files) if isinstance(source.files, GgufFiles) else ModelFolder(source.files)
    folder.adapter = ModelFolder(source.adapter) if source.adapter else None
    return folder


def skeleton_of(
    folder: ModelFolder,
    dtype: torch.dtype | str | None,
    attn_implementation: str | None = None,
    *,
    reads_weights: bool = True,
) -> PreTrainedModel:
    """The dtype that `dtype` stands for becomes that of the skeleton's config."""
    config = folder.config()
    named = dtype or torch.float32
    if dtype == "auto":
        named = config.dtype or _stored_dtype(folder, config, reads_weights)
    chosen = getattr(torch, named, None) if isinstance(named, str) else named
    if chosen not in FLOAT_DTYPES:
        origin = f" of {folder.config_path}" if dtype == "auto" else ""
        raise ValueError(f'dtype must be float32, bfloat16, float16, float64 or "auto", not the {named!r}{origin}')
    with blaming(f"{folder.config_path} with {attn_implementation=}" if attn_implementation else folder.config_path):
        model = build_skeleton(config, chosen, attn_implementation)
    model.config.dtype = chosen
    return model


def _stored_dtype(folder: ModelFolder, config: PreTrainedConfig, reads_weights: bool) -> torch.dtype:
    """That of the first float weight, as in transformers."""
    if not reads_weights:
        warnings.warn(f"{folder.config_path} names no dtype, so float32 is assumed", stacklevel=1)
        return torch.float32
    with blaming(folder.config_path):
        model = build_skeleton(config, torch.float32)
    source = find_source(folder)
    with ExitStack() as open_files:
        source.open(model, open_files)
    stored = [info.dtype for _, info in sorted(source.weights.items()) if not info.is_quantized]
    return next((dtype for dtype in stored if dtype in FLOAT_DTYPES), torch.float32)
