"""Makes the ranks drop the same elements of the values that they all hold."""

from torch import nn

from anyshard.comm import MeshContext
from anyshard.comm.randomness import adopt_first_state, default_generator


def has_dropout(model: nn.Module) -> bool:
    """Whether any module has a dropout rate above 0, judging by the names of its class and attributes."""
    for module in model.modules():
        rates = [value for name, value in vars(module).items() if "drop" in name and isinstance(value, float)]
        if any(rates) or (type(module).__name__.startswith("Dropout") and vars(module).get("p")):
            return True
    return False


def share_dropout(model: nn.Module, context: MeshContext) -> None:
    """Gives every rank the first one's random state before each forward pass in training."""
    model.register_forward_pre_hook(_SharedDropout(context))


class _SharedDropout:
    def __init__(self, context: MeshContext) -> None:
        self.context = context

    def __call__(self, module: nn.Module, args: object) -> None:
        if module.training:
            adopt_first_state(default_generator(self.context.device), self.context)
