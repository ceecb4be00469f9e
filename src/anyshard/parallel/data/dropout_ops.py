"""Applies the running forward pass's masks in aten's dropout ops, in which every form of dropout ends.

That includes the calls that torch's C++ makes, as for attention on the CPU and between recurrent layers.
"""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import xxhash
from torch import Tensor

from anyshard import _torch
from anyshard.distributed.generators import default_generator, reseeded
from anyshard.parallel.masks import Mask, next_mask
from anyshard.tensor import ShardedTensor

_SELU_FLOOR = -1.7580993408473766  # what alpha dropout sets an element to
_in_recurrent_layer = threading.local()


@functools.cache
def take_over_dropout(device_type: str) -> None:
    for name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"):
        for form in (name, f"{name}_"):
            _torch.wrap_kernel(form, device_type, functools.partial(_dropout, form))
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        _torch.wrap_kernel(f"{name}.input", device_type, _recurrent_layers)
    if device_type != "cpu":
        _torch.wrap_kernel("scaled_dot_product_attention", device_type, _fused_attention)


def _mask_for(x: Tensor) -> Mask | None:
    return None if isinstance(x, ShardedTensor) or x.is_nested or _torch.is_being_traced() else next_mask()


def _dropout(op: str, kernel: Callable[..., Tensor], x: Tensor, p: float, train: bool) -> Tensor:
    if not (train and 0 < p < 1) or (mask := _mask_for(x)) is None:
        return kernel(x, p, train)
    if getattr(_in_recurrent_layer, "is_on", False):
        mask = mask._replace(rows_come_second=True)
    kept = mask.draw(x.shape[:2] if op.startswith("feature") else x.shape, p, x)
    kept = kept.view(*kept.shape, *[1] * (x.ndim - kept.ndim)) if kept.ndim < x.ndim else kept
    multiply = x.mul_ if op.endswith("_") else x.mul
    if "alpha" not in op:
        return multiply(kept.div_(1 - p))
    # The scale and the shift that keep a mean of 0 and a variance of 1.
    scale = 1 / math.sqrt((1 - p) * (1 + p * _SELU_FLOOR**2))
    return multiply(kept * scale).add_((1 - kept - p) * (scale * _SELU_FLOOR))


def _recurrent_layers(kernel: Callable[..., Any], *args: Any) -> Any:
    """Between their layers, time comes before the rows, whatever `batch_first` says."""
    _in_recurrent_layer.is_on = True
    try:
        return kernel(*args)
    finally:
        _in_recurrent_layer.is_on = False


def _fused_attention(kernel: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """A GPU's kernel draws its own mask. It gets a seed for this rank's rows, so that ranks do not share masks."""
    if len(args) <= 4 or not args[4] or (mask := _mask_for(args[0])) is None:
        return kernel(*args, **kwargs)
    with reseeded(
        default_generator(args[0].device),
        xxhash.xxh3_64_intdigest(repr((mask.seed, mask.call, mask.first_row)).encode()),
    ):
        return kernel(*args, **kwargs)
