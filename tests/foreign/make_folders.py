"""Quantizes a model with the formats' own tools, and records the weights that each tool reads back.

    python -m tests.foreign.make_folders [--model NAME --output FOLDER] [CASE ...]

By default it writes the tiny folders in tests/data/foreign. It needs no anyshard, but an environment of its own with
gptqmodel, llmcompressor and autoawq (the last without its dependencies).
"""

import argparse
import json
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from tests.paths import ROOT

TEXT = (ROOT / "src/anyshard/convert/calibration/sample.txt").read_text()


def save_tiny_model(folder):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model("llama", vocab_size=96, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.half().save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({chr(32 + index): index for index in range(96)}, []))
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="~", eos_token='"').save_pretrained(folder)


def calibration_ids(source):
    ids = AutoTokenizer.from_pretrained(source)(TEXT)["input_ids"]
    return [ids[start : start + 128] for start in range(0, len(ids) - 128, 16)][:16]


def gptq(source, folder, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, **settings)
    model = GPTQModel.load(source, config, dtype=torch.float16)
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in calibration_ids(source)])
    model.save(str(folder))
    loaded = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model
    layers = {name: module for name, module in loaded.named_modules() if hasattr(module, "qweight")}
    for layer in layers.values():
        layer.scales = layer.scales.float()  # or it would round each weight to float16
    return {name: layer.dequantize_weight().T for name, layer in layers.items()}


def awq(source, folder, group_size):
    """AutoAWQ's search no longer runs on current transformers, so this uses just its rounding and its packing."""
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, quantizer = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16), object.__new__(AwqQuantizer)
    quantizer.group_size, quantizer.w_bit, quantizer.zero_point, reference = group_size, 4, True, {}
    for name, linear in list(model.model.named_modules(prefix="model")):
        if isinstance(linear, torch.nn.Linear):
            linear.weight.data, scales, zeros = quantizer.pseudo_quantize_tensor(linear.weight.data)
            layer = WQLinear_GEMM.from_linear(linear, 4, group_size, False, scales.T.contiguous(), zeros.T.contiguous())
            model.set_submodule(name, layer)
            reference[name] = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group_size).T
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    settings = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": "gemm"}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return reference


def compressed_tensors(source, folder, weights, input_activations=None, uses_gptq=False):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from transformers import CompressedTensorsConfig

    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": input_activations}
    modifier = (GPTQModifier if uses_gptq else QuantizationModifier)(config_groups={"all": scheme}, ignore=["lm_head"])
    model, tokenizer = AutoModelForCausalLM.from_pretrained(source, dtype="auto"), AutoTokenizer.from_pretrained(source)
    ids = calibration_ids(source)
    data = Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * len(each) for each in ids]})
    oneshot(model=model, processor=tokenizer, recipe=modifier, dataset=data, num_calibration_samples=len(ids))
    model.save_pretrained(folder, save_compressed=True)
    tokenizer.save_pretrained(folder)
    # It multiplies in the scales' dtype, so it reads a copy whose scales are float32.
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(folder, copy, dirs_exist_ok=True)
        tensors = load_file(folder / "model.safetensors")
        tensors |= {name: each.float() for name, each in tensors.items() if name.endswith("_scale")}
        save_file(tensors, Path(copy, "model.safetensors"))
        unpacking = CompressedTensorsConfig(run_compressed=False)
        loaded = AutoModelForCausalLM.from_pretrained(copy, dtype=torch.float32, quantization_config=unpacking)
    return {name: module.weight.detach() for name, module in loaded.named_modules() if name.endswith("_proj")}


def _integers(bits, group_size=None, **more):
    return {
        "type": "int",
        "num_bits": bits,
        "strategy": "group" if group_size else "channel",
        "group_size": group_size,
    } | more


_FP8 = {"type": "float", "num_bits": 8}
_ASYMMETRIC_IN_ACT_ORDER = {"sym": False, "desc_act": True, "act_group_aware": False}
CASES = {
    "gptq-4": partial(gptq, bits=4, group_size=64),
    "gptq-4-act-order": partial(gptq, bits=4, group_size=32, **_ASYMMETRIC_IN_ACT_ORDER),
    "gptq-4-v2": partial(gptq, bits=4, group_size=16, format="gptq_v2", sym=False),
    "gptq-2": partial(gptq, bits=2, group_size=32, sym=False),
    "gptq-3": partial(gptq, bits=3, group_size=32, sym=False),
    "gptq-8": partial(
        gptq, bits=8, group_size=-1, act_group_aware=False, dynamic={r".*down_proj": {"bits": 4, "group_size": 64}}
    ),
    "awq": partial(awq, group_size=32),
    "int4": partial(compressed_tensors, weights=_integers(4, 32), uses_gptq=True),
    "int4-asymmetric": partial(compressed_tensors, weights=_integers(4, 64, symmetric=False)),
    "int8": partial(
        compressed_tensors, weights=_integers(8), input_activations={"type": "int", "num_bits": 8, "strategy": "tensor"}
    ),
    "fp8": partial(
        compressed_tensors,
        weights=_FP8 | {"strategy": "channel"},
        input_activations=_FP8 | {"strategy": "token", "dynamic": True},
    ),
    "fp8-block": partial(compressed_tensors, weights=_FP8 | {"strategy": "block", "block_structure": [32, 32]}),
}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--model")
    parser.add_argument("--output", type=Path, default=ROOT / "tests/data/foreign")
    options = parser.parse_args()
    options.output = options.output.resolve()
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # with fewer it does not start
    os.chdir(tempfile.mkdtemp())  # where the tools leave their logs
    source = options.model or str(options.output / "float")
    if not options.model:
        save_tiny_model(source)
    for name in options.cases:
        shutil.rmtree(folder := options.output / name, ignore_errors=True)
        reference = CASES[name](source, folder)
        if not options.model:  # a tiny folder keeps no more than the tests read
            reference = {layer: each for layer, each in reference.items() if layer.endswith("k_proj")}
            for path in list(folder.iterdir()):
                if path.name not in ("config.json", "model.safetensors"):
                    path.unlink()
        save_file(
            {layer: each.float().contiguous() for layer, each in reference.items()}, folder / "reference.safetensors"
        )


if __name__ == "__main__":
    main()
