"""Pairs the tensors of a source with those of a model, and checks that they fit."""

import warnings

from torch import Tensor
from transformers import PreTrainedModel

from anyshard.convert.formats.adapted import AdaptedReader
from anyshard.convert.formats.reader import WeightReader, slabs
from anyshard.convert.formats.renaming import is_expected_to_be_unused
from anyshard.convert.formats.sources import FolderSource, WeightSource
from anyshard.models.families import family_of
from anyshard.models.skeleton import FLOAT_DTYPES, tied_names, untie
from anyshard.models.survey import numbered_layer_of

_ROWS_TO_COMPARE = 1024


def match_weights(model: PreTrainedModel, source: FolderSource, source_name: str) -> WeightReader:
    """Returns a reader that has every parameter of the skeleton, under each of its names."""
    weights = WeightReader(source, _with_prefix(source, model))
    _follow_ties(model, weights)
    stored_buffers = _follow_buffers(model, weights)

    parameters = dict(model.named_parameters(remove_duplicate=False))
    if missing := [name for name in parameters if name not in weights.names]:
        if any(name.endswith((".qweight", ".weight_packed")) for name in weights.names) and not source.quant_format():
            raise ValueError(f"{source_name} holds quantized weights, but its config.json has no quantization_config")
        raise ValueError(
            f"{source_name} lacks {len(missing)} weight(s) that its config calls for, such as {missing[0]}"
        )
    for name, tensor in (parameters | stored_buffers).items():
        stored, shape = weights.info(name), tuple(tensor.shape)
        if stored.shape != shape:
            raise ValueError(f"{name} has shape {stored.shape} in {source_name}, but its config calls for {shape}")
        if name in parameters and stored.dtype not in FLOAT_DTYPES:
            raise ValueError(f"{name} is {stored.dtype} in {source_name}, which cannot be read as a weight")

    known, obsolete = {*parameters, *dict(model.named_buffers())}, family_of(model).obsolete_weights
    unknown = [name for name in weights.names if name not in known and not name.endswith(obsolete)]
    if unused := [name for name in unknown if not is_expected_to_be_unused(model, name)]:
        _refuse_parts_of_layers(model, unused, source_name)
        warnings.warn(
            f"{source_name} has {len(unused)} weight(s) that the model does not use, such as {unused[0]}", stacklevel=6
        )
    if source.quant_format():
        _warn_of_float_layers(source, model, weights, source_name)
    if widening := source.widening():
        warnings.warn(widening, stacklevel=6)
    return weights if source.folder.adapter is None else AdaptedReader(model, source, weights, source.folder.adapter)


def _refuse_parts_of_layers(model: PreTrainedModel, unused: list[str], source_name: str) -> None:
    """A further head or layer can be left out. Without a part of a layer that does run, it would be another model."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in unused:
        owner, _, member = name.rpartition(".")
        is_bias = member == "bias" and hasattr(modules.get(owner), "weight")
        if is_bias or (member == "weight" and (numbered_layer_of(name) or None) in modules):
            raise ValueError(f"{source_name} holds {name}, which its config has no place for")


def _follow_buffers(model: PreTrainedModel, weights: WeightReader) -> dict[str, Tensor]:
    """Returns the buffers to read. One that is not in the state dict follows from the config, whatever a file says."""
    buffers, state = dict(model.named_buffers(remove_duplicate=False)), model.state_dict(keep_vars=True)
    for name in buffers.keys() - state.keys():
        weights.names.pop(name, None)
    return {name: buffer for name, buffer in buffers.items() if name in weights.names}


def _with_prefix(source: WeightSource, model: PreTrainedModel) -> dict[str, str]:
    """Some checkpoints lack the base model's prefix. An output layer is outside the base model, and needs none."""
    prefix = model.base_model_prefix
    if not prefix or any(name.startswith(f"{prefix}.") for name in source.weights):
        return {name: name for name in source.weights}
    known = model.state_dict().keys()
    return {(name if name in known else f"{prefix}.{name}"): name for name in source.weights}


def _warn_of_float_layers(
    source: FolderSource, model: PreTrainedModel, weights: WeightReader, source_name: str
) -> None:
    """A loaded model has all its linear layers quantized, even if its source keeps some of them in floats."""
    matrices = source.quantized_matrices(model)
    in_floats = [name for name, matrix in matrices.items() if not weights.info(matrix.parameter).is_quantized]
    if 0 < len(in_floats) < len(matrices):
        warnings.warn(
            f"{source_name} holds {len(in_floats)} linear layer(s) in floats, such as {in_floats[0]}, "
            f"and they are quantized to {source.format_of(in_floats[0]).bits} bits",
            stacklevel=7,
        )


def _follow_ties(model: PreTrainedModel, weights: WeightReader) -> None:
    """A tied weight may be stored under any of its names. Stored copies that differ untie it, as in transformers."""
    for names in tied_names(model):
        first = next((name for name in names if name in weights.names), None)
        for name in names:
            if first is None or name == first:
                continue
            if name not in weights.names or _are_equal(weights, name, first):
                weights.names[name] = weights.names[first]
            else:
                untie(model, name)


def _are_equal(weights: WeightReader, a: str, b: str) -> bool:
    info_a, info_b = weights.info(a), weights.info(b)
    if info_a.shape != info_b.shape or info_a.is_quantized or info_b.is_quantized:
        return False
    return all(
        weights.floats(a, wanted={0: rows}).equal(weights.floats(b, info_a.dtype, wanted={0: rows}))
        for rows in slabs([(0, info_a.shape[0])], _ROWS_TO_COMPARE)
    )
