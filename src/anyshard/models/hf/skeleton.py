"""Builds a transformers model that has no weights yet."""

import re

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

FLOAT_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def build_skeleton(
    config: PreTrainedConfig, dtype: torch.dtype | str | None = None, attn_implementation: str | None = None
) -> PreTrainedModel:
    """The model with its parameters on the meta device. Buffers are real, as files leave out the rotary tables."""
    chosen = _choose_dtype(config, dtype)
    with register_module_parameter_registration_hook(_to_meta):  # type: ignore[arg-type]
        model = AutoModelForCausalLM.from_config(config, dtype=chosen, attn_implementation=attn_implementation)
    # Some families have parts that must not be rounded to 16 bits.
    for pattern, wider in model._get_dtype_plan(chosen).items():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if re.search(pattern.replace("*", ".*"), name) and tensor.is_floating_point():
                tensor.data = tensor.data.to(wider)
    model.name_or_path = model.config.name_or_path = config.name_or_path
    return model.eval()


def _choose_dtype(config: PreTrainedConfig, asked: torch.dtype | str | None) -> torch.dtype:
    named = (config.dtype if asked == "auto" else asked) or torch.float32
    dtype = getattr(torch, named, None) if isinstance(named, str) else named
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f'dtype must be float32, bfloat16, float16, float64 or "auto", not {asked!r}')
    return dtype


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
    if parameter is None or parameter.is_meta:
        return None  # a tied parameter is registered twice, and must stay one object
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)
