"""Patches `save_pretrained`. This file does not import transformers, as `quantize` also serves other modules."""

import inspect
import traceback
from collections.abc import Callable
from typing import NoReturn

from torch import nn

from anyshard.quant import QuantizedLinear


def transformers_models_in(model: nn.Module) -> list[nn.Module]:
    """The modules, `model` among them, that are saved by transformers' code."""
    return [module for module in model.modules() if any(map(_has_transformers_save, type(module).__mro__))]


def _has_transformers_save(kind: type) -> bool:
    return kind.__module__.startswith("transformers.") and "save_pretrained" in vars(kind)


def replace_save_pretrained(model: nn.Module, save: Callable[..., None]) -> None:
    if hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = save


def forbid_save_pretrained(model: nn.Module) -> None:
    """Makes it raise for any model with one of these quantized layers: that would load with random weights."""
    for module in transformers_models_in(model):
        save = inspect.getattr_static(type(module), "save_pretrained")
        is_overridden = not save.__module__.startswith("transformers.")
        if not is_overridden and any(isinstance(each, QuantizedLinear) for each in module.modules()):
            replace_save_pretrained(module, _refuse_to_save)
    # A model around this one is out of sight until it asks for the state.
    for layer in model.modules():
        if isinstance(layer, QuantizedLinear):
            layer.register_state_dict_pre_hook(_refuse_inside_save_pretrained)


def _refuse_inside_save_pretrained(layer: nn.Module, prefix: str, keep_vars: bool) -> None:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "save_pretrained" and frame.f_globals["__name__"] == "transformers.modeling_utils":
            _refuse_to_save()


def _refuse_to_save(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        "transformers cannot load quantized weights. Use anyshard.save(model, path), or for a causal language "
        "model, write a folder with `anyshard quantize`"
    )
