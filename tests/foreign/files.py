"""Variants of the stored GGUF files and folders, and ways to look at a loaded model's weights."""

import json
import shutil

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file
from transformers import DynamicCache

from anyshard.quant import QuantizedEmbedding, QuantizedLinear, QuantizedStack
from tests.foreign.samples import FOLDERS, GGUF_DATA


def rewrite_gguf(name, path, types=(), changes=None, extra=None, rounds_only=False, **options):
    """Gives a file's matrices these types in turn. With `rounds_only`, it stores what those stand for, as floats.

    `changes` are to its metadata, and `extra` to its tensors. None removes one, and a pair is its bytes and their type.
    """
    reader, changes, extra = gguf.GGUFReader(GGUF_DATA / f"{name}.gguf"), changes or {}, extra or {}
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")} | changes
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    tensors = {each.name: np.array(each.data) for each in reader.tensors} | extra
    for index, (key, values) in enumerate(tensors.items()):
        if isinstance(values, np.ndarray) and types and values.dtype == np.float16:
            kind = types[index % len(types)]
            values = gguf.quantize(values.astype(np.float32), kind), kind
        if isinstance(values, tuple):
            data, kind = values
            writer.add_tensor(
                key, gguf.dequantize(data, kind) if rounds_only else data, raw_dtype=Type.F32 if rounds_only else kind
            )
        elif values is not None:
            writer.add_tensor(key, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def rewrite_folder(name, path, settings=None, change_tensors=lambda tensors: None):
    """A copy of a tool's folder with the float model's tokenizer, and with changes to its `quantization_config`."""
    shutil.copytree(FOLDERS / "float", path)
    config = json.loads((FOLDERS / name / "config.json").read_text())
    config["quantization_config"] |= settings or {}
    (path / "config.json").write_text(json.dumps(config))
    change_tensors(tensors := load_file(FOLDERS / name / "model.safetensors"))
    save_file({key: each.contiguous() for key, each in tensors.items()}, path / "model.safetensors")
    return path


def packed_weights(model):
    """What the quantized modules stand for, by the name of the float model's parameter."""
    weights = {}
    for name, module in model.named_modules():
        if isinstance(module, QuantizedStack):
            is_transposed = model.get_submodule(name.rpartition(".")[0]).is_transposed
            weights[name] = module.dequantize().mT if is_transposed else module.dequantize()
        elif isinstance(module, QuantizedEmbedding):
            weights[f"{name}.weight"] = module.table.dequantize()
        elif isinstance(module, QuantizedLinear) and not name.endswith(".table"):
            weights[f"{name}.weight"] = module.dequantize()
    return weights


@torch.no_grad()
def logits_of(model, ids):
    """With a cache, so that the native decoder runs if it can."""
    return model(ids, cache=DynamicCache(config=model.config)).logits


def usual_error(found, expected):
    """The median over the tokens, as rounding may send a few to other experts."""
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())
