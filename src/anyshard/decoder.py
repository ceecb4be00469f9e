"""Builds one rank's native decoder from a model spec, and runs its steps."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from anyshard import _native
from anyshard._native import Cache, KernelSet, Segment
from anyshard.layout import apportion_in_units
from anyshard.spec.components import Embedding, KvShape, Norm, RankPart
from anyshard.spec.model_spec import ModelSpec, Rope
from anyshard.spec.quant_format import PANEL

PAGE_TOKENS = Cache.PAGE_TOKENS

# Calls a function with the peers to gather through, as `RankGroup.run_native` does.
RunNative = Callable[[Callable[[Any], list[int]]], object]


def count_pages(tokens: int) -> int:
    return (tokens + PAGE_TOKENS - 1) // PAGE_TOKENS


def divide_vocabulary(tokens: int, shares: Sequence[float]) -> list[int]:
    return apportion_in_units(tokens, PANEL, shares)


class DecoderPart(RankPart):
    """Gives its weights as the native module's objects."""

    @abstractmethod
    def embedding(self, embedding: Embedding) -> _native.Embedding: ...

    def frequencies(self, rope: Rope) -> Any:
        return np.array(rope.frequencies, np.float32)

    def norm(self, norm: Norm | None) -> Any:
        if norm is None:
            return None
        return _native.Norm(
            weight=self.floats(norm.weight),
            bias=self.floats(norm.bias),
            epsilon=norm.epsilon,
            weight_offset=norm.weight_offset,
            subtracts_mean=norm.subtracts_mean,
        )


class Decoder:
    """One rank's part of a model, or of a pipeline stage. It shares the memory of the weights that it is given."""

    def __init__(
        self, spec: ModelSpec, part: DecoderPart, kernels: KernelSet, run_native: RunNative, layers: range | None = None
    ) -> None:
        layers = range(len(spec.layers)) if layers is None else layers
        self._part, self._kernels, self._run_native, self.hidden_size = part, kernels, run_native, spec.hidden_size
        self._is_first, self._is_last = layers.start == 0, layers.stop == len(spec.layers)
        self.blocks = [block for index in layers for block in spec.layers[index]]
        self._width, output = spec.hidden_size, None
        if spec.output and self._is_first:
            self._width = spec.output.linear.format.n
            counts = divide_vocabulary(self._width, part.shares)
            (linear,) = part.projection([spec.output.linear], [part.own_range(counts)])
            output = _native.OutputLayer(
                linear=linear, vocabulary=counts, divisor=spec.output.divisor, softcap=spec.output.softcap
            )
        model_with = partial(
            _native.Model,
            rank=part.rank,
            hidden=part.divide(spec.hidden_size),
            tokens=part.embedding(spec.tokens) if self._is_first else None,
            positions=part.embedding(spec.positions) if spec.positions and self._is_first else None,
            input_scale=spec.input_scale,
            blocks=[_native.Block(str(each.__struct_config__.tag), **each.fields(part)) for each in self.blocks],
            final_norm=part.norm(spec.final_norm),
            output=output,
            has_last_layer=self._is_last,
        )
        self._models = [
            model_with(ropes=[_native.Rope(frequencies=part.frequencies(each), scale=each.scale) for each in ropes])
            for ropes in ([spec.ropes, spec.long_rope.ropes] if spec.long_rope else [spec.ropes])
        ]

    def kv_shapes(self, bits: int) -> list[KvShape]:
        """What a `Cache` for this decoder takes."""
        return [shape for block in self.blocks if (shape := block.kv_shape(self._part, bits))]

    def step(
        self,
        cache: Cache,
        segments: Sequence[Segment],
        inputs: Any,
        positions: Sequence[int],
        outputs: int,
        threads: int,
        is_long: bool = False,
    ) -> np.ndarray:
        """Adds a list of ids, or embeddings, to the KV cache, and returns a row for each of the segments' outputs.

        Those are logits, or the last hidden states if the model has no output layer. Every rank gets all of them.
        A stage returns the residual stream instead, which is the next one's `inputs`, or else goes to `finish`.
        """
        width = self._width if self._is_first and self._is_last else self.hidden_size
        out = np.empty((outputs if self._is_last else len(positions), width), np.float32)
        run = partial(_native.step, self._kernels, self._models[is_long], cache, segments=segments, inputs=inputs)
        self._run_native(lambda peers: run(positions=positions, out=out, threads=threads, peers=peers))
        return out

    def finish(self, residual: np.ndarray, threads: int) -> np.ndarray:
        """The first stage turns the last one's result into what a step of the whole model returns."""
        out = np.empty((len(residual), self._width), np.float32)
        run = partial(_native.finish, self._kernels, self._models[0], residual=residual)
        self._run_native(lambda peers: run(out=out, threads=threads, peers=peers))
        return out
