"""Runs any causal model through its own `forward`, a request at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyshard._kernels import kernel_name
from anyshard._progress import Progress
from anyshard.backends.protocol import Abilities, RankSetup, Runner, SequenceInput
from anyshard.backends.skeleton_sizes import SkeletonSizes
from anyshard.convert.converting import Unconverted
from anyshard.convert.formats.opening import skeleton_of
from anyshard.convert.opened_model import Outline, open_model, outline_of
from anyshard.decoder import PAGE_TOKENS
from anyshard.distributed.mesh_group import context_behind
from anyshard.hf.continuation import Continuation, can_prefill_in_chunks
from anyshard.hf.pipeline.stage_forward import StageForward
from anyshard.hf.pipeline.stages import StageCut
from anyshard.hf.pretrained import Loaded, read_model
from anyshard.models.language_model import cached_bytes_per_token
from anyshard.spec.widths import describe_widths
from anyshard.tensor import ShardedTensor
from anyshard.transport.groups import RankGroup


class TransformersBackend:
    name = "transformers"

    def __init__(self, model: Unconverted) -> None:
        self.text, self.descriptors = model.text, list[int]()
        # The folder goes to the ranks, so that all files come from one commit of the hub.
        self._folder, self._widths, self._dtype = model.folder, model.widths, model.outline.skeleton.dtype

    def _new_skeleton(self) -> Any:
        with torch.inference_mode(False):
            return skeleton_of(self._folder, self._dtype)

    def sizes(self) -> SkeletonSizes:
        return SkeletonSizes(outline_of(self._folder, self._new_skeleton(), self._widths))

    @contextmanager
    def open(
        self, world: RankGroup, progress: Progress
    ) -> Iterator[tuple[SkeletonSizes, Callable[[RankSetup], Runner]]]:
        with world.shared_errors():
            skeleton = self._new_skeleton()
        with open_model(self._folder, skeleton, self._widths, context_behind(world), progress=progress) as opened:
            sizes = SkeletonSizes(Outline(skeleton, opened.formats))

            def load(setup: RankSetup) -> Runner:
                stage, group = setup.stage, setup.group
                cut = None if stage.layers is None else sizes.whole_cut._replace(layers=stage.layers)
                loaded = read_model(opened, context_behind(group), stage.shares, progress, cut)
                return TransformersRunner(loaded, cut, counts_cache=world.rank == 0)

            yield sizes, load


class TransformersRunner:
    """Each request has a KV cache of the model's own kind."""

    def __init__(self, loaded: Loaded, cut: StageCut | None, counts_cache: bool = True) -> None:
        """The size of a page is an estimate for the whole model, so one rank counts it."""
        self._model = model = loaded.model
        self._stage = cut and StageForward(model, cut)
        self._continuations: dict[int, Continuation] = {}
        self.abilities = Abilities(batches=False, pages_cache=False, chunks_prefill=can_prefill_in_chunks(model))
        self.kernel = f"torch at {str(model.dtype).removeprefix('torch.')}"
        if loaded.formats:
            self.kernel = f"{kernel_name()} at {describe_widths(loaded.formats)}"
        tensors = (*model.parameters(), *model.buffers())
        self.weight_bytes = sum((x.to_local() if isinstance(x, ShardedTensor) else x).nbytes for x in tensors)
        self.page_bytes = PAGE_TOKENS * cached_bytes_per_token(model) if counts_cache else 0

    @torch.no_grad()
    def run(self, sequences: Sequence[SequenceInput], hidden: np.ndarray | None) -> np.ndarray:
        (sequence,) = sequences
        if self._stage is None:
            return self._logits(sequence).numpy()
        result = self._stage.run(partial(self._logits, sequence), None if hidden is None else _as_tensor(hidden))
        return (result.view(torch.int16) if result.dtype is torch.bfloat16 else result).numpy()

    @torch.no_grad()
    def finish(self, hidden: np.ndarray, outputs: int) -> np.ndarray:
        assert self._stage is not None
        return self._stage.finish(_as_tensor(hidden), outputs).numpy()

    def _logits(self, sequence: SequenceInput) -> Tensor:
        if sequence.start == 0:
            self._continuations[sequence.request] = Continuation(self._model, sequence.tokens, sequence.outputs)
        else:
            self._continuations[sequence.request].extend(sequence.tokens, sequence.outputs)
        return self._continuations[sequence.request].take_logits()

    def apply_cache_updates(self, copies: Sequence[tuple[int, int]], dropped: Sequence[int]) -> None:
        for request in dropped:
            self._continuations.pop(request, None)


def _as_tensor(hidden: np.ndarray) -> Tensor:
    """NumPy has no bfloat16, so that travels as integers."""
    tensor = torch.from_numpy(hidden).clone()
    return tensor.view(torch.bfloat16) if tensor.dtype is torch.int16 else tensor
