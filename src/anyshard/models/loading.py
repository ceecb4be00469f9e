"""Builds a model with no weights, and reads into it only what this rank needs."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM

from anyshard._buffers import fingerprint
from anyshard.comm import single_axis_context
from anyshard.layout import check_shares
from anyshard.models.building import Builder, Progress
from anyshard.models.decoding import speed_up_decoding
from anyshard.models.folders import Folder
from anyshard.models.matching import FLOATS, match_weights
from anyshard.models.planner import Plan, make_plan
from anyshard.models.splitting import finish
from anyshard.models.weights import WeightFiles
from anyshard.quant import QuantFormat, forbid_save_pretrained


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    mesh: DeviceMesh | None = None,
    bits: int | None = None,
    group_size: int | None = 32,
    shares: Sequence[float] | None = None,
    dtype: torch.dtype | str | None = None,
    *,
    attn_implementation: str | None = None,
) -> Any:
    """Loads a causal language model from a folder or the hub, split over `mesh` and quantized to `bits`.

    `dtype` is that of the activations and of the weights that stay in floats: float32 by default, or the
    checkpoint's with "auto". A folder from `anyshard quantize` needs no `bits`.
    Outputs are whole, plain tensors on every rank.
    """
    return load_model(name_or_path, mesh, bits, group_size, shares, dtype, attn_implementation)[0]


def load_model(
    name_or_path: str | os.PathLike[str],
    mesh: DeviceMesh | None,
    bits: int | None,
    group_size: int | None,
    shares: Sequence[float] | None,
    dtype: torch.dtype | str | None,
    attention: str | None = None,
    progress: Progress | None = None,
) -> tuple[Any, QuantFormat | None]:
    context = None if mesh is None else single_axis_context(mesh, "a model is split")
    shared_errors = context.shared_errors if context else nullcontext
    with ExitStack() as files, torch.inference_mode(False), torch.no_grad():
        with shared_errors():
            shares = check_shares(shares, context.size if context else 1)
            folder = Folder(name_or_path)
            model = skeleton(folder, dtype, attention)
            quant_format = folder.format_for(bits, group_size)
            plan = make_plan(model, shares) if context else Plan()
            weights = open_weights(folder, model, files)
            model.generation_config = folder.generation_config()
            builder = Builder(model, weights, plan, context, quant_format)
        if context:
            config = {name: repr(value) for name, value in model.config.to_diff_dict().items()}
            call = {"the format": repr(quant_format), "the shares": shares, "the dtype": str(model.dtype)}
            context.require_same_entries("the model", call | config | {"transformers_version": None})
        with shared_errors():
            builder.read(progress)
            # Norms and biases are small, and tell one fine-tuning of a model from another.
            small = [weights.read(name) for name, shape in sorted(weights.shapes.items()) if len(shape) == 1]
        if context:
            context.require_same("the checksum of the model's weights", fingerprint(small))
    finish(model, builder, context)
    if quant_format:
        forbid_save_pretrained(model)
        speed_up_decoding(model, plan, context)
    return model, quant_format


def skeleton(folder: Folder, dtype: torch.dtype | str | None = None, attention: str | None = None) -> Any:
    """The model with its parameters on the meta device. Buffers are real: files leave out the rotary tables."""
    config = folder.causal_config()
    chosen = (config.dtype if dtype == "auto" else dtype) or torch.float32
    chosen = getattr(torch, chosen, None) if isinstance(chosen, str) else chosen
    if chosen not in FLOATS:
        raise ValueError(f'dtype must be float32, bfloat16, float16, float64 or "auto", not {dtype!r}')

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        if parameter is None or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):
        model = AutoModelForCausalLM.from_config(config, dtype=chosen, attn_implementation=attention)
    for part, kept in model._get_dtype_plan(chosen).items():  # what must not be rounded to 16 bits
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if re.search(part.replace("*", ".*"), name) and tensor.is_floating_point():
                tensor.data = tensor.data.to(kept)
    model.name_or_path = model.config.name_or_path = folder.name
    return model.eval()


def open_weights(folder: Folder, model: Any, files: ExitStack) -> WeightFiles:
    weights = WeightFiles(folder.weight_files(), model.base_model_prefix, files)
    match_weights(model, weights, folder.name, folder.quantized_as())
    return weights
