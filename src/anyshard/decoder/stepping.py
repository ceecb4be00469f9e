"""Runs a step of the native decoder, on one rank or on all of a mesh's."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard._kernels import kernel_set
from anyshard._native import Cache, Model, Segment, step
from anyshard.comm import MeshContext

PAGE_TOKENS = Cache.PAGE_TOKENS


def count_pages(tokens: int) -> int:
    return (tokens + PAGE_TOKENS - 1) // PAGE_TOKENS


class DecoderSizes(NamedTuple):
    layers: int
    kv_heads: int  # of this rank
    head_dim: int
    hidden_size: int
    vocabulary: int | None  # None without an output layer

    def new_cache(self, bits: int) -> Cache:
        return Cache(layers=self.layers, kv_heads=self.kv_heads, head_dim=self.head_dim, bits=bits)


@dataclass(frozen=True)
class Decoder:
    """This rank's part of a model. It shares the weights of the modules that it was made from."""

    model: Model
    sizes: DecoderSizes
    windows: list[int | None]  # of each layer
    context: MeshContext | None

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
        """
        sizes = self.sizes
        out = torch.empty(outputs, sizes.vocabulary or sizes.hidden_size, dtype=torch.float32, device="cpu")
        run = partial(
            step,
            kernel_set(),
            self.model,
            cache,
            segments=segments,
            inputs=inputs,
            positions=positions,
            out=out,
            threads=threads,
        )
        if self.context is None or self.context.size == 1:
            run(peers=None)
        else:
            self.context.groups[0].run_native(lambda peers: run(peers=peers))
        return out
