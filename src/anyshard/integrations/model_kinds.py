"""Tells what has been done to a model."""

from torch import nn

from anyshard.parallel.tensor import is_split
from anyshard.tensor import ShardedTensor


def has_adapters(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def is_split_or_sharded(model: nn.Module) -> bool:
    return any(map(is_split, model.modules())) or any(isinstance(each, ShardedTensor) for each in model.parameters())
