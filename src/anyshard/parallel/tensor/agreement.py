"""Checks that the ranks of a split model work on the same values. If not, they would add up unrelated parts."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from anyshard._buffers import fingerprint
from anyshard.comm import MeshContext

_FLOAT_LIMIT = 1e4  # masks hold huge values, which would hide all others
_FLOAT_TOLERANCE = 1e-3


def require_same_inputs(modules: Iterable[nn.Module], context: MeshContext) -> None:
    """Makes these modules compare their inputs between ranks. Where they call each other, the outermost does."""
    check = _InputCheck(context)
    for module in modules:
        module.register_forward_pre_hook(check.before_forward, with_kwargs=True, prepend=True)
        module.register_forward_hook(check.after_forward, always_call=True)


class _InputCheck:
    def __init__(self, context: MeshContext) -> None:
        self._context = context
        self._outermost: nn.Module | None = None

    def before_forward(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if self._outermost is None:
            self._outermost = module
            values = [*args, *(kwargs[name] for name in sorted(kwargs))]
            tensors = [value for value in values if type(value) is Tensor]
            require_alike(self._context, tensors, "every rank of a split model needs the same inputs")

    def after_forward(self, module: nn.Module, *_: object) -> None:
        if module is self._outermost:
            self._outermost = None


def require_alike(context: MeshContext, tensors: list[Tensor], requirement: str) -> None:
    """Raises on every rank unless all have the same tensors. Floats may differ by rounding."""
    summary = torch.tensor(_summarize(tensors), dtype=torch.float64, device=context.device)
    summaries = context.groups[0].all_gather(summary, [len(summary)] * context.size).view(context.size, -1).tolist()
    first_digest, first_norm, first_projection = summaries[0]
    for rank, (digest, norm, projection) in enumerate(summaries[1:], 1):
        distance = math.dist((norm, projection), (first_norm, first_projection))
        if digest != first_digest or distance > _FLOAT_TOLERANCE * first_norm:
            raise ValueError(f"{requirement}, but rank {rank}'s differ from rank 0's")


def _summarize(tensors: list[Tensor]) -> tuple[float, float, float]:
    """A hash of the shapes and integers, the length of the floats, and their projection on a fixed direction."""
    shapes = torch.tensor([size for x in tensors for size in x.shape])
    integers = [x for x in tensors if not x.is_floating_point()]
    digest = float(fingerprint([shapes, *integers]) >> 11)  # few enough bits for a float64
    norm = projection = 0.0
    for x in tensors:
        if x.is_floating_point():
            flat = x.detach().flatten().float().nan_to_num(0).clamp(-_FLOAT_LIMIT, _FLOAT_LIMIT)
            direction = torch.arange(len(flat), device=x.device).float().mul_(1.618).cos_()
            norm += float(flat.norm())
            projection += float(flat @ direction)
    return digest, norm, projection
