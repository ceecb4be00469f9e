"""From a model's name to its back end. torch and transformers are imported only if it has not been converted."""

from functools import cached_property
from typing import TYPE_CHECKING

from anyshard._progress import Progress
from anyshard.backends.native import NativeBackend
from anyshard.backends.protocol import Backend
from anyshard.chat.prompts import PromptEncoder
from anyshard.chat.tokenizer import Tokenizer
from anyshard.spec.components import Unsupported
from anyshard.spec.widths import DEFAULT_BITS, Widths
from anyshard.store.conversion_cache import CacheSlot, verify_once
from anyshard.store.converted import Converted, open_quantized_folder
from anyshard.store.model_files import ModelFiles, Source
from anyshard.transport.groups import RankGroup

if TYPE_CHECKING:
    from anyshard.convert.converting import Unconverted


class FoundModel:
    """Its text can be encoded, and so refused, before any weight is converted."""

    def __init__(self, source: Source, widths: Widths, dtype: str = "float32") -> None:
        self._source, self._widths, self._dtype = source, widths, dtype
        self._slot = CacheSlot(source, widths, dtype)

    @cached_property
    def _converted(self) -> Converted | None:
        """From the conversion cache, or from a folder of `anyshard quantize`, which needs no copy there."""
        converted, (files, adapter) = self._slot.find(), self._source
        if not converted and isinstance(files, ModelFiles) and not adapter and self._dtype == "float32":
            converted = open_quantized_folder(files, self._widths)
            verify_once(converted.files if converted else [])
        return converted

    @cached_property
    def _unconverted(self) -> "Unconverted":
        from anyshard.convert.converting import Unconverted

        return Unconverted(self._source, self._widths, self._dtype)

    @cached_property
    def encoder(self) -> PromptEncoder:
        known = self._converted or self._unconverted
        settings = known.text.tokenizer
        in_python = self._unconverted.tokenizer if settings and settings.is_in_python else None
        tokenizer = Tokenizer(settings, known.tokenizer_json, in_python) if settings else None
        return PromptEncoder(self._source.files.name, known.text, tokenizer)

    def backend(self, world: RankGroup, progress: Progress, needs_native: str | None = None) -> Backend:
        """Converts the model if it must. All ranks that have found it for themselves call this, and get one model.

        `needs_native` names an option that rules out the transformers back end.
        """
        with world.shared_errors():
            converted = self._converted
        digests = world.all_gather_json(converted and converted.digest)
        if converted and len(set(digests)) == 1:
            return NativeBackend(converted)
        with world.shared_errors():
            if converted:  # hosts that have converted it alone may have rounded otherwise
                self._slot.remove()
            unconverted = self._unconverted
        try:
            converted = unconverted.convert(self._slot, world, progress)
        except Unsupported as reason:
            if needs_native:
                raise ValueError(
                    f"{needs_native} needs the native decoder, which cannot run the model: {reason}"
                ) from None
            from anyshard.backends.transformers import TransformersBackend

            return TransformersBackend(unconverted)
        world.require_same("the converted model", converted.digest)
        return NativeBackend(converted)

    @staticmethod
    def draft(source: Source, bits: int | None) -> "FoundModel":
        """A draft model is quantized like the model, unless it is stored quantized."""
        as_stored, quantized = FoundModel(source, Widths()), FoundModel(source, Widths(bits or DEFAULT_BITS))
        is_float = quantized._converted or not (as_stored._converted or as_stored._unconverted.outline.formats)
        return quantized if is_float else as_stored
