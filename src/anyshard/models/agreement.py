"""Keeps the ranks of a split model in step: the same inputs, the same samples, the same last token."""

import inspect
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteria

from anyshard._buffers import fingerprint
from anyshard.comm import MeshContext
from anyshard.comm.randomness import adopt_first_state, default_generator


def keep_in_step(model: Any, context: MeshContext) -> None:
    if context.size == 1:
        return
    check = _InputCheck(context)
    for module in dict.fromkeys([model, getattr(model, "base_model", model)]):
        module.register_forward_pre_hook(check.enter, with_kwargs=True, prepend=True)
        module.register_forward_hook(check.leave, always_call=True)
    if hasattr(model, "generate"):
        model.generate = partial(_generate, model, context)
        model._get_stopping_criteria = partial(_stopping_criteria, model, context)


class _InputCheck:
    """Different inputs would be added together, with no error. The outermost call compares them."""

    def __init__(self, context: MeshContext) -> None:
        self._context, self._outermost = context, list[nn.Module]()

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._outermost:
            self._outermost.append(module)
            tensors = [x for x in (*args, *(kwargs[name] for name in sorted(kwargs))) if type(x) is Tensor]
            _require_alike(self._context, tensors, "every rank of a split model needs the same inputs")

    def leave(self, module: nn.Module, *_: Any) -> None:
        if module in self._outermost:
            self._outermost.clear()


def _require_alike(context: MeshContext, tensors: list[Tensor], rule: str) -> None:
    """Floats may differ by rounding, so they are compared by their length and one projection."""
    shapes = torch.tensor([size for x in tensors for size in x.shape])
    mine = [float(fingerprint([shapes, *(x for x in tensors if not x.is_floating_point())]) >> 11), 0.0, 0.0]
    for x in filter(Tensor.is_floating_point, tensors):
        flat = x.detach().flatten().float().nan_to_num(0, 1e4, -1e4).clamp(-1e4, 1e4)  # masks hold huge values
        mine[1] += float(flat.norm())
        mine[2] += float(flat @ torch.arange(len(flat), device=x.device).float().mul_(1.618).cos_())
    values = torch.tensor(mine, dtype=torch.float64, device=context.device)
    first, *others = context.groups[0].all_gather(values, [3] * context.size).view(-1, 3).tolist()
    for rank, each in enumerate(others, 1):
        if each[0] != first[0] or math.dist(each[1:], first[1:]) > 1e-3 * first[1]:
            raise ValueError(f"{rule}, but rank {rank}'s differ from rank 0's")


def _generate(model: Any, context: MeshContext, *args: Any, **kwargs: Any) -> Any:
    """All ranks sample with the first one's generator."""
    given = inspect.signature(type(model).generate).bind(model, *args, **kwargs).arguments
    config = given.get("generation_config") or model.generation_config
    plain = {name: value for name, value in kwargs.items() if _is_plain(value)}
    context.require_same("the arguments of generate", repr(sorted((config.to_diff_dict() | plain).items())))
    generator = default_generator(context.device)
    own = generator.get_state()
    adopt_first_state(generator, context)
    try:
        result = type(model).generate(model, *args, **kwargs)
    finally:
        if context.rank:
            generator.set_state(own)
    if isinstance(tokens := getattr(result, "sequences", result), Tensor):
        _require_alike(context, [tokens], "every rank must choose the same tokens")
    return result


def _is_plain(value: Any) -> bool:
    return (
        bool(value) and all(map(_is_plain, value))
        if type(value) in (list, tuple)
        else isinstance(value, (int, float, str))
    )


def _stopping_criteria(model: Any, context: MeshContext, *args: Any, **kwargs: Any) -> Any:
    criteria = type(model)._get_stopping_criteria(model, *args, **kwargs)
    # Others may read a clock, or exist on one rank alone.
    local = [each for each in criteria if type(each) not in (MaxLengthCriteria, EosTokenCriteria)]
    if any(context.all_gather_json(bool(local))):
        criteria[:] = [*(each for each in criteria if each not in local), _AnyRank(local, context)]
    return criteria


class _AnyRank(StoppingCriteria):
    def __init__(self, criteria: list[Any], context: MeshContext) -> None:
        self._criteria, self._context = criteria, context

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        done = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
        for criterion in self._criteria:
            done |= criterion(input_ids, scores, **kwargs)
        self._context.all_reduce(done, "max")
        return done
