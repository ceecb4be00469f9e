"""How far the loaded weights are from those that each format's own code reads back, on SmolLM2's weights.

It needs the folders that tests/foreign/make_folders.py writes, and gives the command for any that are missing.
"""

import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import gguf
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import anyshard as ash
from anyshard.convert.formats.gguf.block_types import BLOCK_TYPES
from anyshard.convert.formats.listing import foreign_tensors
from anyshard.convert.formats.opening import find_model
from anyshard.quant import packed_weight
from benchmarks.contenders import CONVERTED, MODELS
from benchmarks.llama_cpp_peer import quantize_gguf, write_gguf
from benchmarks.timing import print_table

# The kind of file that has each type, where the two differ in name.
_FILE_TYPES = {"Q3_K": "Q3_K_S", "Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S", "IQ2_S": "IQ2_M", "MXFP4": "MXFP4_MOE"}
_FOLDERS = [
    CONVERTED / "foreign" / name
    for name in (
        "awq",
        "fp8",
        "fp8-block",
        "gptq-4",
        "gptq-4-act-order",
        "gptq-4-v2",
        "int4",
        "int4-asymmetric",
        "int8",
    )
]
_LAYERS = {
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def save_corner(folder: Path) -> nn.Module:
    """A model of the first rows and columns of the 1.7B model's first layer, which every type quantizes quickly."""
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_attention_heads": 4, "num_key_value_heads": 4}
    whole = AutoModelForCausalLM.from_pretrained(MODELS["1.7B"], num_hidden_layers=1, dtype=torch.float32)
    whole.config.update(sizes)
    corner = AutoModelForCausalLM.from_config(whole.config).requires_grad_(False)
    for name, parameter in corner.named_parameters():
        parameter.copy_(whole.get_parameter(name).detach()[tuple(map(slice, parameter.shape))])
    corner.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODELS["1.7B"]).save_pretrained(folder)
    return corner


def row_of(
    title: str, model: nn.Module, original: nn.Module, reference: Mapping[str, Tensor], nbytes: int
) -> list[str]:
    shares, weights, in_memory = [], 0, 0
    for name, expected in reference.items():
        layer, own_error = model.get_submodule(name), (expected - original.get_submodule(name).weight.detach()).norm()
        shares.append(float((layer.dequantize() - expected).norm() / own_error))
        weights, in_memory = weights + expected.numel(), in_memory + packed_weight(layer).format.nbytes
    worst = f"{max(shares):.4f}" if max(shares) else "0"
    return [title, f"{8 * nbytes / weights:.2f}", f"{8 * in_memory / weights:.2f}", worst]


def gguf_rows(folder: Path) -> Iterator[list[str]]:
    corner, floats, path = save_corner(folder), folder / "floats.gguf", folder / "quantized.gguf"
    write_gguf(str(folder), floats, gguf.GGMLQuantizationType.F16)
    linears = {name: each for name, each in corner.named_modules() if isinstance(each, nn.Linear)}
    importance = {name: torch.ones(each.in_features) for name, each in linears.items()}  # the smallest types need one
    for kind in BLOCK_TYPES:
        quantize_gguf(floats, path, _FILE_TYPES.get(kind.name, kind.name), importance, layers=1, pure=True)
        tensors = {each.name: each for each in gguf.GGUFReader(path).tensors}
        stored = {f"model.layers.0.{name}": tensors[f"blk.0.{key}.weight"] for name, key in _LAYERS.items()}
        assert all(each.tensor_type == kind for each in stored.values())
        reference = {name: torch.from_numpy(gguf.dequantize(each.data, kind)) for name, each in stored.items()}
        yield row_of(
            kind.name, ash.from_pretrained(path), corner, reference, sum(each.n_bytes for each in stored.values())
        )


def folder_rows() -> Iterator[list[str]]:
    original = ash.from_pretrained(MODELS["135M"])
    for folder in _FOLDERS:
        reference, listed = ash.load(folder / "reference.safetensors"), foreign_tensors(find_model(folder))
        nbytes = sum(listed[f"{name}.weight"].nbytes for name in reference)
        yield row_of(f"`{folder.name}`", ash.from_pretrained(folder), original, reference, nbytes)


def require_folders() -> None:
    missing = [folder.name for folder in _FOLDERS if not (folder / "reference.safetensors").exists()]
    if missing:
        options = f"--model {MODELS['135M']} --output {CONVERTED / 'foreign'} {' '.join(missing)}"
        sys.exit(
            "Some folders are missing. Make them in an environment with gptqmodel, llmcompressor and autoawq:\n"
            f"python -m tests.foreign.make_folders {options}"
        )


if __name__ == "__main__":
    require_folders()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        rows = [*gguf_rows(Path(scratch)), *folder_rows()]
    print_table(["Type", "Bits a weight in the file", "In memory", "Difference / own error"], rows)
