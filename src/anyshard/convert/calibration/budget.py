"""Chooses the widths that lose least within a number of bytes.

Rounding adds noise to a layer's outputs, and the KL divergence that follows is, to second order, that noise's
variance times the Fisher information of those outputs. Each further bit takes about three quarters of it away.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from anyshard._buffers import release_freed_memory
from anyshard._progress import Progress
from anyshard._torch import has_own_forward
from anyshard.convert.calibration.intercepting import forward_replaced
from anyshard.convert.calibration.streaming import StreamedModel
from anyshard.models.language_model import window_length
from anyshard.models.matrices import Matrix
from anyshard.models.survey import numbered_layer_of
from anyshard.quant import QuantFormat, as_floats
from anyshard.spec.schemes import TRELLIS
from anyshard.spec.widths import Widths

LEAST_BITS = 2  # below it, the errors are too large for the estimate to hold
_MOST_BITS = 8
# On Gaussian weights, each method's squared error is about this many times the least that its width allows.
_TRELLIS_EXCESS, _UNIFORM_EXCESS = 1.45, 2.4
_WINDOW_TOKENS = 128


def measure_sensitivities(
    streamed: StreamedModel, column_scales: Mapping[str, Tensor], sample: Tensor, progress: Progress
) -> dict[str, float]:
    """For each matrix, a number in proportion to the KL divergence that it would add at any one width."""
    found = dict.fromkeys(streamed.matrices, 0.0)

    def scales_of(name: str, expert: int | None) -> Tensor:
        return as_floats(column_scales[name][expert or 0]).flatten()[: streamed.matrices[name].inputs]

    @cache
    def channel_squares(name: str, expert: int | None) -> Tensor:
        """A channel's rounding errors are in proportion to its scaled weights."""
        scales = scales_of(name, expert)
        return torch.cat([slab.square_() @ scales**-2 for slab in streamed.float_slabs(name, expert)]) / len(scales)

    def product(name: str, expert: int | None, x: Tensor) -> Tensor:
        row_squares = (x.detach() * scales_of(name, expert)).square().sum(-1)

        def add_loss(grad: Tensor) -> None:
            found[name] += float(((grad.square() @ channel_squares(name, expert)) * row_squares).sum())

        output = streamed.multiply(name, expert, x if x.requires_grad else x.detach().requires_grad_())
        output.register_hook(add_loss)
        return output

    generator = torch.Generator().manual_seed(0)
    windows = sample.split(window_length(streamed.model.config, _WINDOW_TOKENS))
    for done, ids in enumerate(windows, 1):
        with torch.enable_grad(), streamed.intercepted(product), _recomputing(streamed):
            logits = streamed.forward(ids[None])[0]
            # With labels that the model itself draws, the squared gradients estimate the Fisher information.
            labels = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator).flatten()
            functional.cross_entropy(logits, labels, reduction="sum").backward()
        progress("choosing widths", done, len(windows))
    return found


@contextmanager
def _recomputing(streamed: StreamedModel) -> Iterator[None]:
    """Within it, the backward pass runs each layer again, and so holds the activations of one at a time."""
    with ExitStack() as stack:
        for name in set(filter(None, map(numbered_layer_of, streamed.matrices))) - streamed.matrices.keys():
            layer = streamed.model.get_submodule(name)
            if not has_own_forward(layer) and layer not in streamed.layers_with_weights:
                stack.enter_context(forward_replaced(layer, partial(_checkpointed, layer.forward)))
        yield


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        release_freed_memory()
        return forward(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False, **kwargs)


def spend(
    spare: int,
    matrices: Mapping[str, Matrix],
    first_users: Mapping[str, str],
    losses: Mapping[str, float],
    widths: Widths,
) -> dict[str, int]:
    """Starts each weight at the least width, and adds the bit that gains most for its bytes while any still fits."""
    weight_losses: defaultdict[str, float] = defaultdict(float)  # tied matrices count as one
    for name in matrices:
        weight_losses[first_users[name]] += losses[name]
    bits = dict.fromkeys(weight_losses, LEAST_BITS)

    def next_bit(name: str) -> tuple[float, str, int]:
        """Minus its gain for each byte, the name, and its bytes."""
        matrix = matrices[name]
        now, then = (widths.format_at(bits[name] + more, matrix.inputs) for more in (0, 1))
        sizes = [each.sized(matrix.outputs, matrix.inputs).nbytes for each in (now, then)]
        cost = (matrix.experts or 1) * (sizes[1] - sizes[0])
        return weight_losses[name] * (_noise(then) - _noise(now)) / max(1, cost), name, cost

    queue = sorted(map(next_bit, weight_losses))
    while queue:
        _, name, cost = heapq.heappop(queue)
        if cost <= spare:
            bits[name] += 1
            spare -= cost
            if bits[name] < _MOST_BITS:
                heapq.heappush(queue, next_bit(name))
    return {name: bits[first_users[name]] for name in matrices}


def _noise(quant_format: QuantFormat) -> float:
    """The squared error of rounding, over that of the weights."""
    return (_TRELLIS_EXCESS if quant_format.scheme == TRELLIS else _UNIFORM_EXCESS) / 4**quant_format.bits
