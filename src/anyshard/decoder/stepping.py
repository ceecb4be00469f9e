"""Runs a step of the native decoder, on one rank or on all of a mesh's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard._kernels import kernel_set
from anyshard._native import Cache, Model, Segment, finish, step
from anyshard.distributed import MeshContext

PAGE_TOKENS = Cache.PAGE_TOKENS
# A key's features share one scale. Beside a larger bias, as Qwen2 has, 8 bits would leave too few for the others.
_LARGEST_BIAS_IN_8_BITS = 4


def count_pages(tokens: int) -> int:
    return (tokens + PAGE_TOKENS - 1) // PAGE_TOKENS


class DecoderSizes(NamedTuple):
    layers: int
    kv_heads: int  # of this rank
    head_dim: int
    hidden_size: int
    vocabulary: int | None  # None without an output layer

    def new_cache(self, bits: int, wide_layers: Sequence[int] = ()) -> Cache:
        """`wide_layers` have 16 bits in any case."""
        return Cache(
            layers=self.layers, kv_heads=self.kv_heads, head_dim=self.head_dim, bits=bits, wide_layers=wide_layers
        )


@dataclass(frozen=True)
class Decoder:
    """This rank's part of a model. It shares the weights of the modules that it was made from."""

    model: Model
    sizes: DecoderSizes
    windows: list[int | None]  # of each layer
    largest_key_biases: list[float]  # of each layer, in this rank's heads
    context: MeshContext | None
    has_first_layer: bool = True
    has_last_layer: bool = True

    def new_cache(self, bits: int) -> Cache:
        """Every rank calls this. A layer whose keys need 16 bits has them on all ranks."""
        is_wide = torch.tensor(self.largest_key_biases, device="cpu") > _LARGEST_BIAS_IN_8_BITS
        if self.context and bits < 16:
            self.context.all_reduce(is_wide, "max")
        return self.sizes.new_cache(bits, is_wide.nonzero().flatten().tolist())

    def step(
        self,
        cache: Cache,
        segments: Sequence[Segment],
        inputs: list[int] | Tensor,
        positions: Sequence[int],
        outputs: int,
        threads: int,
    ) -> Tensor:
        """Adds ids or embeddings to the cache, and returns a row for each of the segments' outputs.

        Those are logits, or the last hidden states if the model has no output layer. Every rank gets all of them.
        A stage returns the residual stream instead, which is the next one's `inputs`, or else goes to `finish`.
        """
        is_whole = self.has_first_layer and self.has_last_layer
        width = self._result_width if is_whole else self.sizes.hidden_size
        run = partial(step, kernel_set(), self.model, cache, segments=segments, inputs=inputs, positions=positions)
        return self._run(run, outputs if self.has_last_layer else len(positions), width, threads)

    def finish(self, residual: Tensor, threads: int) -> Tensor:
        """The first stage turns the last one's result into what a step of the whole model returns."""
        run = partial(finish, kernel_set(), self.model, residual=residual)
        return self._run(run, len(residual), self._result_width, threads)

    @property
    def _result_width(self) -> int:
        return self.sizes.vocabulary or self.sizes.hidden_size

    def _run(self, run: Callable[..., list[int]], rows: int, width: int, threads: int) -> Tensor:
        out = torch.empty(rows, width, dtype=torch.float32, device="cpu")
        if self.context is None or self.context.size == 1:
            run(out=out, threads=threads, peers=None)
        else:
            self.context.groups[0].run_native(lambda peers: run(out=out, threads=threads, peers=peers))
        return out
