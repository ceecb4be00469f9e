"""What other libraries expect of a data-parallel wrapper, and the uses that would reduce a gradient twice."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from anyshard import _torch

_IGNORED_LABEL = -100
_SHIFTING_LOSSES = ("ForCausalLM", "ForConditionalGeneration")
_TWICE = "so its gradients would be reduced twice"


def ignored_tensors(module: nn.Module) -> set[Tensor]:
    """The parameters and buffers of which each rank keeps its own, as the module has told DDP."""
    names = set(_torch.names_that_ddp_ignores(module))
    if not names:
        return set()
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    return {tensor for name, tensor in named if name in names}


def models_of_transformers(root: nn.Module) -> list[nn.Module]:
    return [each for each in root.modules() if any(kind.__name__ == "PreTrainedModel" for kind in type(each).__mro__)]


def own_initializer(module: nn.Module) -> Callable[[], object] | None:
    """torch's attention layers have theirs under the second name."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def initializers(root: nn.Module) -> dict[nn.Module, Callable[[], object]]:
    """For each module that has one, the function that gives it its first values."""
    found: dict[nn.Module, Callable[[], object]] = {}
    for module in root.modules():
        if reset := own_initializer(module):
            found[module] = reset
    for model in root.modules():  # a transformers model knows better, and an inner one best
        if hasattr(type(model), "_init_weights"):
            found |= {module: partial(getattr(model, "_init_weights"), module) for module in model.modules()}  # noqa: B009
    return found


def refuse_ddp_inside(module: nn.Module) -> None:
    for name, each in module.named_modules():
        if isinstance(each, DistributedDataParallel) and each.process_group.size() > 1:
            raise ValueError(f"{name or 'the module'} is a DistributedDataParallel, {_TWICE}: give its .module instead")


def refuse_dtensors(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if type(parameter).__name__ == "DTensor":  # whose import takes a second
            raise ValueError(f"{name} is a DTensor: leave out fully_shard and parallelize_module, and pass shard=True")


def refuse_ddp_around(wrapper: nn.Module) -> None:
    """Raises if the running forward pass is that of a DDP that holds `wrapper`."""
    ddp = _torch.running_ddp()
    if ddp is not None and ddp.process_group.size() > 1 and wrapper in ddp.modules():
        raise RuntimeError(
            f"anyshard.DataParallel is inside a DistributedDataParallel, {_TWICE}. Use one or the other: "
            "accelerator.prepare and Trainer add DDP to the model that they are given"
        )


def count_labels(module: nn.Module, labels: object) -> int | None:
    """The targets among `labels`, by transformers' conventions. None unless they are classes."""
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return None
    is_encoder_decoder = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
    is_shifted = getattr(module, "loss_type", None) in _SHIFTING_LOSSES and not is_encoder_decoder
    return int(((labels[..., 1:] if is_shifted else labels) != _IGNORED_LABEL).sum())
