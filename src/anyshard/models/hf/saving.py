"""Patches `save_pretrained`. This file does not import transformers, as `quantize` also serves other modules."""

from collections.abc import Callable
from typing import NoReturn

from torch import nn


def replace_save_pretrained(model: nn.Module, save: Callable[..., None]) -> None:
    if hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = save


def forbid_save_pretrained(model: nn.Module) -> None:
    """Makes it raise. transformers would load that folder with random weights in place of the quantized ones."""
    original = getattr(type(model), "save_pretrained", None)
    if getattr(original, "__module__", "").startswith("transformers."):
        replace_save_pretrained(model, _refuse_to_save)


def _refuse_to_save(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        "transformers cannot load quantized weights. Use anyshard.save(model, path), or for a causal language "
        "model, write a folder with `anyshard quantize`"
    )
