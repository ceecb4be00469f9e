"""Patches `generate`, so that the ranks of a split model draw the same samples and stop at the same token."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, EosTokenCriteria, MaxLengthCriteria, StoppingCriteria, StoppingCriteriaList

from anyshard.distributed import MeshContext, require_alike
from anyshard.distributed.generators import adopt_first_state, generators_of

# These depend on the tokens alone. Others may read a clock, or exist on one rank only.
_SAME_ON_ALL_RANKS = (MaxLengthCriteria, EosTokenCriteria)


def generate_in_step(model: nn.Module, context: MeshContext) -> None:
    if hasattr(model, "generate"):
        vars(model)["generate"] = partial(_generate, model, context)
        vars(model)["_get_stopping_criteria"] = partial(_get_stopping_criteria, model, context)


def is_next_token(arguments: list[Any]) -> bool:
    """Whether a forward pass with these arguments goes on from a cache."""
    return any(isinstance(value, Cache) and value.get_seq_length() > 0 for value in arguments)


def _generate(model: Any, context: MeshContext, *args: Any, **kwargs: Any) -> Any:
    """The model's own `generate`, with the first rank's random numbers on all ranks."""
    given = inspect.signature(type(model).generate).bind(model, *args, **kwargs).arguments
    config = given.get("generation_config") or model.generation_config
    settings = config.to_diff_dict() | {name: value for name, value in kwargs.items() if _is_setting(value)}
    context.require_same("the arguments of generate", repr(sorted(settings.items())))
    own_states = {generator: generator.get_state() for generator in generators_of(context)}
    for generator in own_states:
        adopt_first_state(generator, context)
    try:
        with context.reporting_failure():
            result = type(model).generate(model, *args, **kwargs)
    finally:
        if context.rank != 0:
            for generator, state in own_states.items():
                generator.set_state(state)
    tokens = getattr(result, "sequences", result)
    if isinstance(tokens, Tensor):
        require_alike(context, [tokens], "every rank must choose the same tokens")
    return result


def _is_setting(value: object) -> bool:
    """Whether it is a number, a string or a list of those, which can be compared between ranks as text."""
    if type(value) is list or type(value) is tuple:
        return len(value) > 0 and all(map(_is_setting, value))
    return isinstance(value, (int, float, str))


def _get_stopping_criteria(model: Any, context: MeshContext, *args: Any, **kwargs: Any) -> StoppingCriteriaList:
    criteria = type(model)._get_stopping_criteria(model, *args, **kwargs)
    shared = [each for each in criteria if type(each) in _SAME_ON_ALL_RANKS]
    local = [each for each in criteria if type(each) not in _SAME_ON_ALL_RANKS]
    if any(context.all_gather_json(bool(local))):
        criteria[:] = [*shared, _StopWithAnyRank(local, context)]
    return criteria


class _StopWithAnyRank(StoppingCriteria):
    """Ends a sequence on all ranks once any rank's criteria end it."""

    def __init__(self, criteria: list[StoppingCriteria], context: MeshContext) -> None:
        self._criteria, self._context = criteria, context

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        done = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
        for criterion in self._criteria:
            done |= criterion(input_ids, scores, **kwargs)
        self._context.all_reduce(done, "max")
        return done
