"""Patches `save_pretrained`. This file does not import transformers, as `quantize` also serves other modules."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt
from torch import nn

from anyshard.quant import has_quantized_weights


def transformers_models_in(model: nn.Module) -> list[nn.Module]:
    """The modules, `model` among them, that are saved by transformers' code."""
    return [module for module in model.modules() if any(map(_has_transformers_save, type(module).__mro__))]


def _has_transformers_save(kind: type) -> bool:
    return kind.__module__.startswith("transformers.") and "save_pretrained" in vars(kind)


def replace_save_pretrained(model: nn.Module, save: Callable[..., None]) -> None:
    if hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = save


def patch_transformers(modeling_utils: ModuleType) -> None:
    """A quantized layer cannot see the models around it, so the check is on their base class."""
    wrapt.wrap_function_wrapper(modeling_utils.PreTrainedModel, "save_pretrained", _refuse_quantized)


def _refuse_quantized(original: Callable[..., None], model: nn.Module, args: Any, kwargs: Any) -> None:
    if has_quantized_weights(model):  # the folder would load with random weights
        raise NotImplementedError(
            "transformers cannot load quantized weights. Use anyshard.save(model, path), or for a causal language "
            "model, write a folder with `anyshard quantize`"
        )
    return original(*args, **kwargs)
