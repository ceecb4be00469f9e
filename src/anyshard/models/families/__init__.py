"""One file for each family of models, which sets `FAMILY`. `family.py` lists what it can say."""

import functools

from torch import nn

from anyshard.models.discovery import collect
from anyshard.models.families.block_readers import Architecture
from anyshard.models.families.family import Family


@functools.cache
def all_families() -> dict[str, Family]:
    """The families that have a file, by model type."""
    return {name: family for family in collect(__name__, "FAMILY") for name in (family.model_type, *family.relatives)}


def family_of(model: nn.Module) -> Family:
    """The model's family. One that has no file, and a module that is not from transformers, get the defaults."""
    model_type = getattr(getattr(model, "config", None), "model_type", "")
    return all_families().get(model_type) or Family(model_type=model_type)


def architecture_of(module: nn.Module) -> Architecture | None:
    """That of a base model. It goes by the class, as one family's model may contain another's."""
    known = (family.decoder for family in all_families().values())
    return next((each for each in known if each and each.base_class == type(module).__name__), None)
