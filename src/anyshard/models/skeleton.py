"""Builds a transformers model that has no weights yet."""

import copy
import re
from collections import defaultdict
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from anyshard.models.isolation import building

FLOAT_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
# `AutoModelForCausalLM` builds these from their multimodal configs, but does not know their own.
_UNLISTED_TEXT_MODELS = {"emu3_text_model": "Emu3ForCausalLM", "mllama_text_model": "MllamaForCausalLM"}
_HUGE_ELEMENTS = 1 << 28  # only a weight has this many


def has_causal_model(config: PreTrainedConfig) -> bool:
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or config.model_type in _UNLISTED_TEXT_MODELS


def build_skeleton(
    config: PreTrainedConfig, dtype: torch.dtype, attn_implementation: str | None = None
) -> PreTrainedModel:
    """The model on the meta device. It allocates nothing, whatever sizes the config claims."""
    # Some of torch's constructors, such as `torch.normal`, ignore the default device.
    with torch.device("meta"), building():
        return _build(config, dtype, attn_implementation)


def build_twin(
    skeleton: PreTrainedModel, dtype: torch.dtype, attn_implementation: str | None = None
) -> PreTrainedModel:
    """Another skeleton of the same model, whose buffers have their values."""
    config = copy.deepcopy(skeleton.config)
    config._attn_implementation = attn_implementation
    with _HugeTensorsOnMeta(), building():
        return _build(config, dtype, attn_implementation)


class _HugeTensorsOnMeta(TorchFunctionMode):
    """A weight is allocated before it is registered, and a stack of experts may be larger than the host's memory."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros):
            on_meta = func(*args, **kwargs | {"device": "meta"})
            if on_meta.numel() >= _HUGE_ELEMENTS:
                return on_meta
        return func(*args, **kwargs)


def compute_buffers(skeleton: Any) -> None:
    """Gives a skeleton the tensors that a model makes itself and files leave out, such as the rotary tables."""
    twin = build_twin(skeleton, skeleton.config.dtype, skeleton.config._attn_implementation)
    for module, source in zip(skeleton.modules(), twin.modules(), strict=True):
        for name, value in (*source.named_buffers(recurse=False), *vars(source).items()):
            if type(value) is torch.Tensor:
                setattr(module, name, value)


def _build(config: PreTrainedConfig, dtype: torch.dtype, attn_implementation: str | None) -> PreTrainedModel:
    options: dict[str, Any] = {"dtype": dtype, "attn_implementation": attn_implementation}
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        model = AutoModelForCausalLM.from_config(config, **options)
    else:
        model = getattr(transformers, _UNLISTED_TEXT_MODELS[config.model_type])._from_config(config, **options)
    # Some families have parts that must not be rounded to 16 bits.
    for pattern, wider in model._get_dtype_plan(dtype).items():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if re.search(pattern.replace("*", ".*"), name) and tensor.is_floating_point():
                tensor.data = tensor.data.to(wider)
    model.name_or_path = model.config.name_or_path = config.name_or_path
    return model.eval()


def mark_as_initialized(model: PreTrainedModel) -> None:
    """Keeps transformers' `init_weights` from replacing loaded weights, as it does for the models that it loads."""
    for module in model.modules():
        vars(module)["_is_hf_initialized"] = True


def assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Sets the parameter or buffer of this full name."""
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def tied_names(model: nn.Module) -> list[list[str]]:
    """The names of each such parameter."""
    names_of = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_of[parameter].append(name)
    return [names for names in names_of.values() if len(names) > 1]


def untie(skeleton: PreTrainedModel, name: str) -> None:
    """Gives this name a parameter of its own."""
    owner, _, attribute = name.rpartition(".")
    setattr(skeleton.get_submodule(owner), attribute, nn.Parameter(torch.empty_like(skeleton.get_parameter(name))))
    skeleton.config.tie_word_embeddings = False
