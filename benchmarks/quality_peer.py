"""What llama.cpp's types lose, from its own quantizer with an importance matrix, and run by llama.cpp itself."""

import json

import gguf
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import anyshard as ash
from anyshard.quality.evaluation import default_texts, windows
from benchmarks.divergence import TOKENS, WINDOW, Divergences, Judge
from benchmarks.llama_cpp_peer import logits_function, quantize_gguf, tensor_bytes, write_gguf


def peer_result(file_type: str, judge: Judge) -> tuple[int, Divergences]:
    """The bytes of its tensors, and its divergences."""
    floats, path, result = (judge.folder / name for name in ("F16.gguf", f"{file_type}.gguf", f"{file_type}.json"))
    if not result.exists():
        if not floats.exists():
            write_gguf(judge.model_name, floats, gguf.GGMLQuantizationType.F16)
        layers = AutoConfig.from_pretrained(judge.model_name).num_hidden_layers
        quantize_gguf(floats, path, file_type, _importance(judge), layers)
        result.write_text(json.dumps([tensor_bytes(path), vars(judge.divergences(logits_function(path, WINDOW)))]))
    nbytes, divergences = json.loads(result.read_text())
    return nbytes, Divergences(**divergences)


@torch.no_grad()
def _importance(judge: Judge) -> dict[str, torch.Tensor]:
    """The mean square of each linear layer's inputs. It favours the peer: the text is what follows the judge's."""
    model_name, path = judge.model_name, judge.folder / "importance.safetensors"
    if not path.exists():
        tokenizer = AutoTokenizer.from_pretrained(model_name)
        model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
        later = [
            windows(tokenizer, text, judge.tokens + TOKENS, WINDOW)[judge.tokens // WINDOW :]
            for text in default_texts().values()
        ]
        found = {}
        for name, layer in model.named_modules():
            if isinstance(layer, torch.nn.Linear):
                layer.register_forward_pre_hook(
                    lambda _, args, name=name: found.update({name: args[0].square().mean((0, 1))})
                )
        model(torch.stack([ids for each in later for ids in each]), use_cache=False)
        ash.save(found, path)
    return ash.load(path)
