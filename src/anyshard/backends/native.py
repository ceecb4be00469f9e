"""Runs a converted model on the native decoder, from its mapped files."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from anyshard._kernels import kernel_name, serial_kernels
from anyshard._native import Cache, Segment
from anyshard._progress import Progress
from anyshard.backends.protocol import Abilities, RankSetup, Runner, SequenceInput
from anyshard.decoder import Decoder
from anyshard.planning.sizes import SpecSizes
from anyshard.spec.components import Linear, weights_in
from anyshard.spec.model_spec import ModelSpec
from anyshard.spec.widths import describe_widths
from anyshard.store.converted import Converted
from anyshard.store.mapped import MappedWeights, WeightFile
from anyshard.transport.groups import RankGroup


class NativeBackend:
    name = "native"

    def __init__(self, converted: Converted) -> None:
        self.text, self._spec, self._files = converted.spec_file.text, converted.spec_file.model, converted.files
        self.descriptors = [file.descriptor for file in self._files]
        self.sizes = partial(SpecSizes, self._spec)  # a client keeps this, and a method would keep the files open

    @contextmanager
    def open(self, world: RankGroup, progress: Progress) -> Iterator[tuple[SpecSizes, Callable[[RankSetup], Runner]]]:
        yield self.sizes(), lambda setup: NativeRunner(self._spec, self._files, setup)


class NativeRunner:
    """Takes all sequences in one pass over the weights."""

    def __init__(self, spec: ModelSpec, files: list[WeightFile], setup: RankSetup) -> None:
        stage, group, self._threads, is_pinned, cache_bits = setup
        part, self._files = MappedWeights(files, group.rank, stage.shares, copies_all=is_pinned), files
        self._decoder = Decoder(
            spec, part, serial_kernels().with_threads(self._threads), group.run_native, stage.layers
        )
        self._cache = Cache(self._decoder.kv_shapes(cache_bits))
        self.abilities = Abilities(True, True, True, spec.long_rope.after if spec.long_rope else sys.maxsize)
        formats = {each.name: each.format for each in weights_in(spec) if isinstance(each, Linear)}
        self.kernel = f"{kernel_name()} at {describe_widths(formats)}"
        self.weight_bytes = SpecSizes(spec).summarize_rank(stage, group.rank).weight_bytes
        self.page_bytes = self._cache.page_bytes

    def run(self, sequences: Sequence[SequenceInput], hidden: np.ndarray | None) -> np.ndarray:
        """The sequences must all be long, or all not."""
        segments = [
            Segment(pages=each.pages, first_slot=each.start, count=len(each.tokens), outputs=each.outputs)
            for each in sequences
        ]
        inputs = [token for each in sequences for token in each.tokens] if hidden is None else hidden
        positions = [each.start + index for each in sequences for index in range(len(each.tokens))]
        outputs, is_long = sum(each.outputs for each in sequences), sequences[0].is_long
        with self._unchanged_files():
            return self._decoder.step(self._cache, segments, inputs, positions, outputs, self._threads, is_long)

    def finish(self, hidden: np.ndarray, outputs: int) -> np.ndarray:
        with self._unchanged_files():
            return self._decoder.finish(hidden, self._threads)

    @contextmanager
    def _unchanged_files(self) -> Iterator[None]:
        """Reading past the new end of a file would end the process, and new bytes would give wrong logits."""
        for file in self._files:
            file.require_unchanged()
        yield
        for file in self._files:
            file.require_unchanged()

    def apply_cache_updates(self, copies: Sequence[tuple[int, int]], dropped: Sequence[int]) -> None:
        for source, target in copies:
            self._cache.copy_page(source, target)
