"""Keeps the ranks of a split model in step: the same inputs, the same samples, the same last token."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteria

from anyshard.checkpoint.buffers import fingerprint
from anyshard.comm import Ranks
from anyshard.comm.randomness import adopt_first_state, default_generator


def keep_in_step(model: Any, ranks: Ranks) -> None:
    if ranks.size == 1:
        return
    model.register_forward_pre_hook(partial(_compare_inputs, ranks), with_kwargs=True, prepend=True)
    if hasattr(model, "generate"):
        model.generate = partial(_generate, model, ranks)
        model._get_stopping_criteria = partial(_stopping_criteria, model, ranks)


def _compare_inputs(ranks: Ranks, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Different inputs would be added together, with no error. Floats may differ by rounding, so are let be."""
    tensors = [x for x in (*args, *(kwargs[name] for name in sorted(kwargs))) if type(x) is Tensor]
    shapes = torch.tensor([size for x in tensors for size in x.shape])
    mine = fingerprint([shapes, *(x for x in tensors if not x.is_floating_point())])
    everyone = ranks.groups[0].all_gather(torch.tensor([mine], device=ranks.device), [1] * ranks.size).tolist()
    if odd := [rank for rank, each in enumerate(everyone) if each != everyone[0]]:
        raise ValueError(f"every rank of a split model needs the same inputs, but rank {odd[0]}'s differ from rank 0's")


def _generate(model: Any, ranks: Ranks, *args: Any, **kwargs: Any) -> Any:
    """All ranks sample with the first one's generator."""
    config = kwargs.get("generation_config") or model.generation_config
    plain = {name: value for name, value in kwargs.items() if isinstance(value, (bool, int, float, str))}
    ranks.require_same("the arguments of generate", repr(sorted((config.to_diff_dict() | plain).items())))
    generator = default_generator(ranks.device)
    own = generator.get_state()
    adopt_first_state(generator, ranks)
    try:
        return type(model).generate(model, *args, **kwargs)
    finally:
        if ranks.index:
            generator.set_state(own)


def _stopping_criteria(model: Any, ranks: Ranks, *args: Any, **kwargs: Any) -> Any:
    criteria = type(model)._get_stopping_criteria(model, *args, **kwargs)
    # Others may read a clock, or exist on one rank alone.
    local = [each for each in criteria if type(each) not in (MaxLengthCriteria, EosTokenCriteria)]
    if any(ranks.exchange(bool(local))):
        criteria[:] = [*(each for each in criteria if each not in local), _AnyRank(local, ranks)]
    return criteria


class _AnyRank(StoppingCriteria):
    def __init__(self, criteria: list[Any], ranks: Ranks) -> None:
        self._criteria, self._ranks = criteria, ranks

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        done = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
        for criterion in self._criteria:
            done |= criterion(input_ids, scores, **kwargs)
        self._ranks.all_reduce(done, "max")
        return done
