"""Quantizes a loaded model again from its float files, so that a training run resumes on the weights that it had."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import nn

from anyshard.convert.formats.folder import ModelFolder
from anyshard.convert.formats.opening import skeleton_of
from anyshard.convert.opened_model import open_model
from anyshard.distributed import MeshContext
from anyshard.layout import Ranges
from anyshard.quant import PackedModule, PackedWeight, packed_weight, replace_packed_weight
from anyshard.spec.widths import AUTO, GroupSize, Widths

_ORIGIN = "_float_origin"


class Part(NamedTuple):
    """A layer that holds some output channels and input columns of a matrix."""

    layer: PackedModule
    indices: tuple[Ranges, range]


@dataclass
class _Origin:
    find_folder: Callable[[], ModelFolder]
    widths: Widths
    parts: Mapping[str, Part]
    context: MeshContext | None


def remember_origin(
    model: nn.Module,
    find_folder: Callable[[], ModelFolder],
    widths: Widths,
    parts: Mapping[str, Part],
    context: MeshContext | None,
) -> None:
    """For a model that was quantized as it was read, in a format that its caller left to us."""
    vars(model)[_ORIGIN] = _Origin(find_folder, widths, parts, context)


def group_size_of(model: nn.Module) -> GroupSize:
    """The `group_size` that gives a float model's matrices the format that these have."""
    formats = [packed_weight(each).format for each in model.modules() if isinstance(each, PackedModule)]
    return AUTO if not formats or any(each.scheme for each in formats) else formats[0].group_size


def requantize_in_groups(model: nn.Module, group_size: GroupSize) -> None:
    """All ranks call this. It changes only the models within this one whose format was not their caller's choice."""
    for origin in [vars(each)[_ORIGIN] for each in model.modules() if _ORIGIN in vars(each)]:
        if origin.widths.group_size == group_size:
            continue
        folder, widths = origin.find_folder(), replace(origin.widths, group_size=group_size)
        with open_model(folder, skeleton_of(folder, None), widths, origin.context, in_memory="none") as opened:
            for name, (layer, indices) in origin.parts.items():
                packed = opened.weights.packed(opened.matrices[name], opened.recipes[name], indices)
                tensors = {key: each.to(layer.codes.device) for key, each in packed.named_tensors.items()}
                replace_packed_weight(layer, PackedWeight(packed.format, **tensors))
        origin.widths = widths
