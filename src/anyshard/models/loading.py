"""Builds a model with no weights, and reads into it only what this rank needs."""

import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM, GenerationConfig

from anyshard.comm import one_axis
from anyshard.layout import check_shares
from anyshard.models.agreement import fingerprint
from anyshard.models.building import Builder, Progress
from anyshard.models.folders import Folder
from anyshard.models.planner import Plan, make_plan
from anyshard.models.splitting import finish
from anyshard.models.weights import WeightFiles
from anyshard.quant import Format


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
    checkpoint's with "auto". Outputs are whole, plain tensors on every rank.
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
) -> tuple[Any, Format | None]:
    ranks = None if mesh is None else one_axis(mesh, "a model is split")
    together = ranks.together if ranks else nullcontext
    with together():
        form = None if bits is None else Format(0, 0, bits, group_size, False)
        shares = check_shares(shares, ranks.size if ranks else 1)
        folder = Folder(name_or_path)
        model = skeleton(folder, dtype, attention)
        plan = make_plan(model, shares) if ranks else Plan()
        weights = WeightFiles(folder.weight_files(), model.base_model_prefix)
        match_weights(model, weights, folder.name)
        if path := folder.find("generation_config.json"):
            model.generation_config = GenerationConfig.from_pretrained(path.parent)
    if ranks:
        # Norms and biases are small, and tell one fine-tuning of a model from another.
        small = [weights.read(name, torch.float32) for name, shape in sorted(weights.shapes.items()) if len(shape) == 1]
        config = {name: repr(value) for name, value in model.config.to_diff_dict().items()}
        call = {"bits": repr(form), "shares": shares, "dtype": str(model.dtype), "the weights": fingerprint(small)}
        ranks.require_same_entries("the model", call | config | {"transformers_version": None})
    builder = Builder(model, weights, plan, ranks, form)
    with together(), torch.inference_mode(False), torch.no_grad():
        builder.read(progress)
    finish(model, builder, ranks)
    return model, form


def skeleton(folder: Folder, dtype: torch.dtype | str | None = None, attention: str | None = None) -> Any:
    """The model with its parameters on the meta device. Buffers are real: files leave out the rotary tables."""
    config = folder.causal_config()
    chosen = (config.dtype if dtype == "auto" else dtype) or torch.float32
    chosen = getattr(torch, chosen, None) if isinstance(chosen, str) else chosen
    if chosen not in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f'dtype must be float32, bfloat16, float16, float64 or "auto", not {dtype!r}')

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        return (
            None
            if parameter is None or parameter.is_meta
            else nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        )

    with register_module_parameter_registration_hook(to_meta):
        model = AutoModelForCausalLM.from_config(config, dtype=chosen, attn_implementation=attention)
    model.name_or_path = model.config.name_or_path = folder.name
    return model.eval()


def match_weights(model: nn.Module, weights: WeightFiles, source: str) -> None:
    """Checks the files against the model. A tied weight may be stored under any one of its names."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    missing = []
    for parameter, aliases in names.items():
        stored = [name for name in aliases if name in weights.shapes]
        missing += aliases[: not stored]
        for name in stored:
            if weights.shapes[name] != parameter.shape:
                raise ValueError(
                    f"{name} has shape {weights.shapes[name]} in {source}, but its config calls for "
                    f"{tuple(parameter.shape)}"
                )
        for name in aliases if stored else ():
            if name not in stored:
                weights.alias(name, stored[0])
            elif name != stored[0] and not weights.are_equal(name, stored[0]):  # transformers unties these too
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, nn.Parameter(torch.empty_like(parameter)))
                model.config.tie_word_embeddings = False  # type: ignore[union-attr]
    if missing:
        raise ValueError(f"{source} lacks {len(missing)} weight(s) that its config calls for, such as {missing[0]}")
    known = {*model.state_dict(), *dict(model.named_buffers())}
    # Old checkpoints hold attention masks and rotary tables.
    if unused := [
        n for n in weights.shapes if n not in known and not n.endswith((".attn.bias", "masked_bias", "inv_freq"))
    ]:
        warnings.warn(
            f"{source} has {len(unused)} weight(s) that the model does not use, such as {unused[0]}", stacklevel=4
        )
