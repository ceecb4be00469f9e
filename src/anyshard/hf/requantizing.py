"""Quantizes a loaded model again from its float files, so that a training run resumes on the weights that it had."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import nn

from anyshard._buffers import fingerprint
from anyshard.convert.formats.folder import ModelFolder
from anyshard.convert.formats.opening import skeleton_of
from anyshard.convert.opened_model import open_model
from anyshard.distributed import MeshContext
from anyshard.layout import Ranges
from anyshard.quant import PackedModule, PackedWeight, replace_packed_weight
from anyshard.spec.widths import GroupSize, Widths

_ORIGIN = "_float_origin"


class Part(NamedTuple):
    """A layer that holds some output channels and input columns of a matrix."""

    layer: PackedModule
    indices: tuple[Ranges, range]


class FormatSettings(NamedTuple):
    """Those of `from_pretrained` that decide the format."""

    group_size: GroupSize
    method: str | None


@dataclass
class _Origin:
    find_folder: Callable[[], ModelFolder]
    asked: Widths
    parts: Mapping[str, Part]
    context: MeshContext | None

    def __post_init__(self) -> None:
        self.settings, self._digest = FormatSettings(self.asked.group_size, self.asked.method), self._current_digest()

    def _current_digest(self) -> int:
        return fingerprint(each.layer.scales for each in self.parts.values())

    def is_current(self) -> bool:
        """Whether the layers still hold what the files gave, and no state that has been loaded or merged since."""
        own = self._digest == self._current_digest()
        return all(self.context.all_gather_json(own)) if self.context else own

    def requantize(self, settings: FormatSettings) -> None:
        folder, widths = self.find_folder(), replace(self.asked, group_size=settings.group_size, method=settings.method)
        with open_model(folder, skeleton_of(folder, None), widths, self.context, in_memory="none") as opened:
            for name, (layer, indices) in self.parts.items():
                packed = opened.weights.packed(opened.matrices[name], opened.recipes[name], indices)
                tensors = {key: each.to(layer.codes.device) for key, each in packed.named_tensors.items()}
                replace_packed_weight(layer, PackedWeight(packed.format, **tensors))
        self.settings, self._digest = settings, self._current_digest()


def remember_origin(
    model: nn.Module,
    find_folder: Callable[[], ModelFolder],
    widths: Widths,
    parts: Mapping[str, Part],
    context: MeshContext | None,
) -> None:
    """For a float model that was quantized as it was read."""
    vars(model)[_ORIGIN] = _Origin(find_folder, widths, parts, context)


def _origin_in(model: nn.Module) -> _Origin | None:
    origin = next((vars(each)[_ORIGIN] for each in model.modules() if _ORIGIN in vars(each)), None)
    return origin if origin and origin.is_current() else None


def settings_of(model: nn.Module) -> FormatSettings | None:
    """All ranks call this. It gives None unless the model's quantized weights come straight from float files."""
    origin = _origin_in(model)
    return origin.settings if origin else None


def restore_settings(model: nn.Module, settings: FormatSettings, is_certain: bool) -> None:
    """All ranks call this. Settings that the model's caller gave stay, with a warning if they cannot be these."""
    origin = _origin_in(model)
    if origin is None or origin.settings == settings:
        return
    if origin.asked.chooses_method:
        origin.requantize(settings)
    elif is_certain or origin.asked.method:
        warnings.warn(
            "this run began with other base weights than it now has: leave out method and group_size to get those",
            stacklevel=1,
        )
