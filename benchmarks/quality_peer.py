"""What llama.cpp's types lose, from its own quantizer with an importance matrix, and run by llama.cpp itself."""

import json
from pathlib import Path

import gguf
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import anyshard as ash
from anyshard.quality.evaluation import default_texts, windows
from benchmarks.divergence import TOKENS, WINDOW, Judge, work_folder
from benchmarks.llama_cpp_peer import logits_function, quantize_gguf, tensor_bytes, write_gguf


def peer_result(model_name: str, file_type: str, judge: Judge) -> tuple[int, dict[str, float]]:
    """The bytes of its tensors, and its divergences."""
    folder = work_folder(model_name)
    floats, path, result = folder / "F16.gguf", folder / f"{file_type}.gguf", folder / f"{file_type}.json"
    if not result.exists():
        if not floats.exists():
            write_gguf(model_name, floats, gguf.GGMLQuantizationType.F16)
        layers = AutoConfig.from_pretrained(model_name).num_hidden_layers
        quantize_gguf(floats, path, file_type, _importance(model_name, folder / "importance.safetensors"), layers)
        result.write_text(json.dumps([tensor_bytes(path), judge.divergences(logits_function(path, WINDOW))]))
    nbytes, divergences = json.loads(result.read_text())
    return nbytes, divergences


@torch.no_grad()
def _importance(model_name: str, path: Path) -> dict[str, torch.Tensor]:
    """The mean square of each linear layer's inputs. It favours the peer: the text is what follows the judge's."""
    if not path.exists():
        tokenizer = AutoTokenizer.from_pretrained(model_name)
        model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
        later = [windows(tokenizer, text, 2 * TOKENS, WINDOW)[TOKENS // WINDOW :] for text in default_texts().values()]
        found = {}
        for name, layer in model.named_modules():
            if isinstance(layer, torch.nn.Linear):
                layer.register_forward_pre_hook(
                    lambda _, args, name=name: found.update({name: args[0].square().mean((0, 1))})
                )
        model(torch.stack([ids for each in later for ids in each]), use_cache=False)
        ash.save(found, path)
    return ash.load(path)
