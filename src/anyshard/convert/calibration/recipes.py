"""Decides how each matrix of a model is quantized as it is read."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict

import torch
from torch import Tensor
from transformers import PreTrainedModel

from anyshard._progress import Progress
from anyshard.convert.calibration.budget import LEAST_BITS, measure_sensitivities, spend
from anyshard.convert.calibration.default import Measurements
from anyshard.convert.calibration.sample import sample_ids
from anyshard.convert.calibration.streaming import StreamedModel
from anyshard.convert.formats.folder import ModelFolder
from anyshard.convert.formats.reader import Recipe, WeightReader
from anyshard.distributed import MeshContext
from anyshard.models.inventory import list_weights
from anyshard.models.matrices import first_users, matrices_to_quantize, named_bits, requested_formats
from anyshard.quant import QuantFormat
from anyshard.spec.widths import Widths


def choose_recipes(
    folder: ModelFolder,
    model: PreTrainedModel,
    weights: WeightReader,
    widths: Widths,
    progress: Progress,
    *,
    must_run: bool = False,
) -> dict[str, Recipe]:
    """For a float model's skeleton. One that cannot be run gets a warning, unless it `must_run` or has a size."""
    matrices = matrices_to_quantize(model)
    if widths.size is None:
        formats = requested_formats(widths, model, matrices)
    else:
        named = named_bits(widths, model, matrices)
        formats = {name: widths.format_at(named.get(name, LEAST_BITS), each.inputs) for name, each in matrices.items()}
        least = stored_bytes(model, weights, formats)
        if least > widths.size:
            raise ValueError(f"{folder.name} takes at least {least:,} bytes, which is more than {widths.size:,}")

    streamed, sample = StreamedModel(model, weights), sample_ids(folder, model)
    measurements = Measurements(streamed, sample, progress)
    if failure := measurements.failure:
        problem = f"the model could not be run on a sample ({type(failure).__name__}: {failure})"
        if must_run or widths.size is not None:
            raise ValueError(f"{problem}, so it can only be quantized to given bits, with no calibration") from failure
        warnings.warn(f"{problem}, so quantizing loses more than it should", stacklevel=1)
    if widths.size is not None:
        losses = measure_sensitivities(streamed, measurements.column_scales, sample, progress)
        free = {name: matrix for name, matrix in matrices.items() if name not in named}
        chosen = spend(widths.size - least, free, first_users(model, matrices), losses, widths)
        formats |= {name: widths.format_at(bits, matrices[name].inputs) for name, bits in chosen.items()}
    return measurements.recipes(formats, widths)


def stored_bytes(model: PreTrainedModel, weights: WeightReader, formats: Mapping[str, QuantFormat]) -> int:
    """The size of a skeleton's parameters, with these matrices quantized and the rest in their stored dtypes."""
    return sum(
        each.nbytes if each.quant_format else each.parameter.numel() * weights.info(each.name).dtype.itemsize
        for each in list_weights(model, formats)
    )


def first_ranks_recipes(
    context: MeshContext,
    folder: ModelFolder,
    model: PreTrainedModel,
    weights: WeightReader,
    widths: Widths,
    progress: Progress,
) -> dict[str, Recipe]:
    """The first rank chooses for all, as unlike CPUs would not choose the same."""
    recipes: dict[str, Recipe] = {}
    is_working = torch.ones((), dtype=torch.bool, device=context.device)

    def report(stage: str, done: int, whole: int) -> None:
        context.broadcast(is_working)  # so that the others do not time out on a large model
        progress(stage, done, whole)

    with context.shared_errors():
        if context.rank == 0:
            try:
                recipes = choose_recipes(folder, model, weights, widths, report)
            finally:
                context.broadcast(is_working.fill_(False))
        while is_working:
            context.broadcast(is_working)

    settings = context.all_gather_json({name: asdict(each.format) for name, each in recipes.items()})
    matrices = matrices_to_quantize(model)
    for name, fields in settings[0].items():
        quant_format, column_scales = QuantFormat(**fields), None
        if quant_format.rotated:
            shape = matrices[name].stack_shape + quant_format.sized(0, matrices[name].inputs).column_scales_shape
            own = recipes[name].column_scales if name in recipes else None
            column_scales = _broadcast(context, torch.empty(shape, dtype=torch.int16) if own is None else own)
        recipes[name] = Recipe(quant_format, column_scales)
    return recipes


def _broadcast(context: MeshContext, tensor: Tensor) -> Tensor:
    data = tensor.view(torch.uint8).to(context.device)  # not every backend has int16
    context.broadcast(data)
    return data.cpu().view(tensor.dtype)
