"""Converts a model from any source for the native decoder: into the conversion cache, or else into memory."""

import os
import sys
import tempfile
import warnings
from contextlib import ExitStack, nullcontext
from typing import Any, BinaryIO

import torch

from anyshard._progress import Progress
from anyshard.convert.formats.opening import folder_of, skeleton_of
from anyshard.convert.memory_check import require_memory
from anyshard.convert.opened_model import Opened, open_model, outline_of
from anyshard.convert.text_metadata import text_metadata, tokenizer_json
from anyshard.convert.writing import FolderWriter
from anyshard.distributed.mesh_group import context_behind
from anyshard.models.describing import native_spec
from anyshard.models.inventory import warn_of_floats
from anyshard.models.language_model import require_causal
from anyshard.spec.model_spec import SPEC_VERSION
from anyshard.spec.widths import AUTO, Widths, describe_widths
from anyshard.store.conversion_cache import CacheSlot, cache_folder, cache_limit
from anyshard.store.converted import Converted, SpecFile
from anyshard.store.mapped import WeightFile
from anyshard.store.model_files import Source
from anyshard.transport.groups import RankGroup


class Unconverted:
    """A causal language model of which the config and the tokenizer have been read, and no weight."""

    def __init__(self, source: Source, widths: Widths, dtype: str) -> None:
        self.folder, self.widths = folder_of(source), widths
        require_causal(config := self.folder.config(), self.folder.name)
        self.tokenizer: Any = self.folder.tokenizer() if self.folder.has_tokenizer() else None
        self.tokenizer_json = tokenizer_json(self.tokenizer)
        self.text = text_metadata(self.folder, config, self.tokenizer)
        with torch.inference_mode(False):
            self.outline = outline_of(self.folder, skeleton_of(self.folder, dtype), widths)

    def convert(self, slot: CacheSlot, world: RankGroup, progress: Progress) -> Converted:
        """Raises Unsupported unless the model is native. All ranks call this, and get one model."""
        native_spec(*self.outline)
        context = context_behind(world)
        with ExitStack() as stack:
            # Ranks must not wait for the lock while others wait for them in a collective.
            stack.enter_context(nullcontext() if context else slot.locked())
            if not context and (converted := slot.find()):
                return converted
            model = self.outline.skeleton
            opened = stack.enter_context(
                open_model(self.folder, model, self.widths, context, (), progress, in_memory="dense")
            )
            if context:  # torch's `pow` may round RoPE's frequencies otherwise on another CPU
                for buffer in model.buffers():
                    context.broadcast(buffer)
            spec_file = SpecFile(version=SPEC_VERSION, text=self.text, model=native_spec(model, opened.formats))
            if not opened.stored_format:  # there, what stays in floats was settled when the files were written
                warn_of_floats(model, opened.formats, stacklevel=1)
            with world.shared_errors(), slot.locked() if context else nullcontext():
                return slot.find() or self._write(slot, opened, spec_file, progress)

    def _write(self, slot: CacheSlot, opened: Opened, spec_file: SpecFile, progress: Progress) -> Converted:
        writer, problem = FolderWriter(opened, progress), "its entry was removed at once"
        label = [describe_widths(opened.formats), self.widths.method]
        label += [] if self.widths.group_size == AUTO else [f"in groups of {self.widths.group_size or 'a row'}"]
        try:
            with slot.writing(writer.nbytes, " ".join(filter(None, label))) as folder:
                writer.write_folder(folder, self.widths, self.tokenizer, spec_file)
            if converted := slot.find():
                return converted
        except OSError as error:  # one that comes from the source is raised again below
            problem = str(error)
        require_memory(opened.skeleton, opened.formats, None, counts_experts=True)
        with ExitStack() as files:
            written = writer.write_weights(lambda name: files.enter_context(_file_in_memory()).fileno())
            in_memory = [WeightFile(self.folder.name, os.dup(descriptor)) for descriptor in written.values()]
        if cache_limit():
            warnings.warn(
                f"the next start will be as slow, as {cache_folder()} cannot keep the model: {problem}", stacklevel=1
            )
        return Converted(spec_file, self.tokenizer_json, in_memory)


def _file_in_memory() -> BinaryIO:
    return open(os.memfd_create("anyshard-weights"), "r+b") if sys.platform == "linux" else tempfile.TemporaryFile()
