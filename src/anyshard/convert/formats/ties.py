"""Parameters that a model has under several names, as an embedding and an output layer often are."""

from collections import defaultdict

import torch
from torch import nn
from transformers import PreTrainedModel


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
