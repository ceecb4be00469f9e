"""Random ops. Those that only make a new tensor are reduced to filling one in place, as torch's kernels do it."""

from typing import Any

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.tensor.rules.call import Call
from anyshard.tensor.rules.ops.pointwise import pointwise
from anyshard.tensor.rules.registry import decomposed, rule, text_rule
from anyshard.tensor.rules.sharding import Decomposition, Rule

aten = torch.ops.aten


def _contiguous_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


@rule("uniform normal_ normal_functional exponential cauchy geometric log_normal random bernoulli")
def _fill(call: Call) -> Rule | Decomposition:
    if call.written:
        return pointwise(call)
    if call.op is aten.bernoulli.default:
        return Decomposition(lambda p, generator: _contiguous_like(p).bernoulli_(p, generator=generator))
    if call.op is aten.bernoulli.p:
        return Decomposition(lambda x, p, generator: _contiguous_like(x).bernoulli_(p, generator=generator))
    in_place = _torch.twin(call.op, f"{call.signature.name.removesuffix('_functional')}_")
    assert in_place is not None
    return Decomposition(lambda x, *args, **kwargs: in_place(torch.empty_like(x), *args, **kwargs))


@rule("rand_like randn_like randint_like")
def _like(call: Call) -> Decomposition:
    def draw(x: Tensor, *bounds: Any, generator: torch.Generator | None = None, **options: Any) -> Tensor:
        result = torch.empty_like(x, **options)
        if bounds:
            return result.random_(*[0, *map(int, bounds)][-2:], generator=generator)
        return result.uniform_(generator=generator) if call.name == "rand_like" else result.normal_(generator=generator)

    return Decomposition(draw)


@decomposed("normal")
def _normal(mean: Tensor | float, std: Tensor | float, *, generator: torch.Generator | None) -> Tensor:
    if not isinstance(std, Tensor):
        assert isinstance(mean, Tensor)
        return _contiguous_like(mean).normal_(0, std, generator=generator).add_(mean)
    if std.is_complex() or not (std >= 0).all():
        raise RuntimeError("normal expects all elements of std >= 0.0")
    like = (mean + std).to(mean.dtype) if isinstance(mean, Tensor) else std
    return _contiguous_like(like).normal_(generator=generator).mul_(std).add_(mean)


@decomposed("native_dropout")
def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    is_kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return (x * is_kept).mul_(0 if p == 1 else 1 / (1 - p)), is_kept


@rule("poisson binomial _standard_gamma rrelu_with_noise")
def _from_parameters(call: Call) -> Rule:
    sampling = pointwise(call)
    sampling.order = None
    return sampling


text_rule("multinomial _sample_dirichlet", "... _ -> ...", stand_in_value=1)
