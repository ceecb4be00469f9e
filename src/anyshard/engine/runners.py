"""Runs one rank's part of a step: on the native decoder, or through a model's own forward."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from anyshard.decoder import Segment
from anyshard.hf.continuation import Continuation
from anyshard.hf.pipeline.stage_forward import StageForward
from anyshard.hf.serving import NativeDecoders


class Piece(NamedTuple):
    """New tokens of one request."""

    request: int
    tokens: list[int]
    start: int  # how many are cached before them
    pages: list[int]
    outputs: int  # how many of the last tokens give logits
    is_long: bool


class Runner(Protocol):
    def run(self, pieces: Sequence[Piece], hidden: Tensor | None) -> Tensor:
        """Returns a row of float32 logits for each of the pieces' outputs.

        One stage of several returns hidden states instead, and takes those of the stage before.
        """

    def finish(self, hidden: Tensor, outputs: int) -> Tensor:
        """The first stage turns the last one's hidden states into those logits."""

    def tidy(self, copies: Sequence[tuple[int, int]], dropped: Sequence[int]) -> None:
        """Copies pages, in order, and forgets requests."""


class NativeRunner:
    """Takes all pieces in one pass over the weights."""

    def __init__(self, decoders: NativeDecoders, cache_bits: int, threads: int) -> None:
        self.decoders, self._threads = decoders, threads
        self.cache = decoders.short.new_cache(cache_bits)

    def run(self, pieces: Sequence[Piece], hidden: Tensor | None) -> Tensor:
        """The pieces must all be long, or all not."""
        decoder = self.decoders.long if pieces[0].is_long else self.decoders.short
        segments = [
            Segment(pages=piece.pages, first_slot=piece.start, count=len(piece.tokens), outputs=piece.outputs)
            for piece in pieces
        ]
        tokens = [token for piece in pieces for token in piece.tokens]
        positions = [piece.start + index for piece in pieces for index in range(len(piece.tokens))]
        outputs = sum(piece.outputs for piece in pieces)
        inputs = tokens if hidden is None else hidden
        return decoder.step(self.cache, segments, inputs, positions, outputs, self._threads)

    def finish(self, hidden: Tensor, outputs: int) -> Tensor:
        return self.decoders.short.finish(hidden, self._threads)

    def tidy(self, copies: Sequence[tuple[int, int]], dropped: Sequence[int]) -> None:
        for source, target in copies:
            self.cache.copy_page(source, target)


class TransformersRunner:
    """Takes one request at a time, each with a cache of the model's own kind."""

    def __init__(self, model: Any, stage: StageForward | None) -> None:
        self._model, self._stage = model, stage
        self._continuations: dict[int, Continuation] = {}

    @torch.no_grad()
    def run(self, pieces: Sequence[Piece], hidden: Tensor | None) -> Tensor:
        (piece,) = pieces
        return self._stage.run(partial(self._logits, piece), hidden) if self._stage else self._logits(piece)

    @torch.no_grad()
    def finish(self, hidden: Tensor, outputs: int) -> Tensor:
        assert self._stage is not None
        return self._stage.finish(hidden, outputs)

    def _logits(self, piece: Piece) -> Tensor:
        if piece.start == 0:
            self._continuations[piece.request] = Continuation(self._model, piece.tokens, piece.outputs)
        else:
            self._continuations[piece.request].extend(piece.tokens, piece.outputs)
        return self._continuations[piece.request].take_logits()

    def tidy(self, copies: Sequence[tuple[int, int]], dropped: Sequence[int]) -> None:
        for request in dropped:
            self._continuations.pop(request, None)
