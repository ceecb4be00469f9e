"""Makes the balancing loss of transformers' MoE models count the tokens of all data-parallel ranks."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from anyshard.distributed import MeshContext
from anyshard.parallel.data import gather_rows, running_batch_context

_NAME = "load_balancing_loss_func"
_USUAL_ARGUMENTS = ["gate_logits", "num_experts", "top_k", "attention_mask"]


def adapt_router_losses(model: nn.Module) -> None:
    """Each family's file has its own copy of the function. Outside DataParallel it stays as it was."""
    for name in {kind.__module__ for module in model.modules() for kind in type(module).__mro__}:
        function = getattr(sys.modules[name], _NAME, None) if name.startswith("transformers.models.") else None
        if function is not None and not isinstance(function, partial):
            setattr(sys.modules[name], _NAME, partial(torch.compiler.disable(_over_all_ranks), function))


def _over_all_ranks(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    context, bound = running_batch_context(), inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    # Switch Transformers' has no such argument, and is a plain mean over rows.
    if context is None or context.size == 1 or not isinstance(bound.arguments.get("gate_logits"), tuple):
        return function(*args, **kwargs)
    if list(bound.arguments) != _USUAL_ARGUMENTS:
        raise NotImplementedError(
            f"the router loss of {function.__module__} cannot count all ranks' tokens: turn output_router_logits off"
        )
    return _balancing_loss(context, *bound.arguments.values())


def _balancing_loss(
    context: MeshContext, by_layer: tuple[Tensor, ...], experts: int, top_k: int, attention_mask: Tensor | None
) -> Tensor:
    """The sum over the experts of how often each is chosen times its mean probability, times their number."""
    own = torch.zeros(3, experts, device=by_layer[0].device)  # the choices, the probabilities and the tokens
    for logits in by_layer:
        probabilities = logits.to(own.device).softmax(-1)
        counts = own.new_ones(len(logits)) if attention_mask is None else attention_mask.flatten().to(own)
        chosen = torch.zeros_like(probabilities, dtype=own.dtype).scatter_(1, probabilities.topk(top_k).indices, 1)
        own = own + (torch.stack([chosen, probabilities.float(), torch.ones_like(chosen)]) * counts[:, None]).sum(1)
    choices, probabilities, tokens = gather_rows(own[None], context).sum(0)
    return (choices * probabilities / tokens.square()).sum() * experts
