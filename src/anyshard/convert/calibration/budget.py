"""Chooses the widths that lose least within a number of bytes.

Rounding adds noise to a layer's outputs, and the KL divergence that follows is, to second order, that noise's
variance times the Fisher information of those outputs. Each further bit takes three quarters of it away.
"""

import heapq
from collections import defaultdict
from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from anyshard._progress import Progress
from anyshard.convert.calibration.streaming import StreamedModel
from anyshard.models.language_model import window_length
from anyshard.models.matrices import Matrix
from anyshard.quant import QuantFormat, as_floats

LEAST_BITS = 2  # below it, the errors are too large for the estimate to hold
_MOST_BITS = 8
_WINDOW_TOKENS = 128  # the backward pass holds every layer's activations for this many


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
        return torch.cat([(slab / scales).square().mean(1) for slab in streamed.slabs(name, expert)])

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
        with torch.enable_grad():
            logits = streamed.logits(ids[None], product)[0]
            # With labels that the model itself draws, the squared gradients estimate the Fisher information.
            labels = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator).flatten()
            functional.cross_entropy(logits, labels, reduction="sum").backward()
        progress("choosing widths", done, len(windows))
    return found


def spend(
    spare: int, matrices: Mapping[str, Matrix], first_users: Mapping[str, str], losses: Mapping[str, float]
) -> dict[str, int]:
    """Starts each weight at the least width, and adds the bit that gains most for its bytes while any still fits."""
    weight_losses: defaultdict[str, float] = defaultdict(float)  # tied matrices count as one
    for name in matrices:
        weight_losses[first_users[name]] += losses[name]
    costs = {name: _bytes_of_a_bit(matrices[name]) for name in weight_losses}
    bits = dict.fromkeys(weight_losses, LEAST_BITS)
    queue = [(-loss / max(1, costs[name]), name) for name, loss in weight_losses.items()]
    heapq.heapify(queue)
    while queue:
        priority, name = heapq.heappop(queue)
        if bits[name] < _MOST_BITS and costs[name] <= spare:
            bits[name] += 1
            spare -= costs[name]
            heapq.heappush(queue, (priority / 4, name))
    return {name: bits[first_users[name]] for name in matrices}


def _bytes_of_a_bit(matrix: Matrix) -> int:
    one, two = (QuantFormat.unsized(bits, None).sized(matrix.outputs, matrix.inputs).nbytes for bits in (1, 2))
    return (matrix.experts or 1) * (two - one)
