"""The same model in llama.cpp: converted, quantized by its own quantizer, and run."""

import ctypes
import json
import time
from collections.abc import Callable
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
from llama_cpp import Llama, llama_get_logits_ith

import anyshard as ash
from anyshard.models.io.folder import ModelFolder


def write_gguf(name: str, path: Path, kind: gguf.GGMLQuantizationType = gguf.GGMLQuantizationType.Q4_0) -> None:
    """Writes a Llama with every matrix in one type."""
    folder = ModelFolder(name)
    config, writer = folder.config(), gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    tokenizer = json.loads(folder.find("tokenizer.json").read_text())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in tokenizer["merges"]])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, tensor in ash.load(folder.find("model.safetensors")).items():
        if "q_proj" in key or "k_proj" in key:  # llama.cpp rotates neighbours, and transformers halves
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        values, target = tensor.float().numpy(), names.get_name(key, try_suffixes=[".weight"])
        writer.add_tensor(
            target,
            gguf.quantize(values, kind) if tensor.ndim == 2 else values,
            raw_dtype=kind if tensor.ndim == 2 else None,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize_gguf(source: Path, path: Path, file_type: str, importance: dict[str, torch.Tensor], layers: int) -> None:
    """Runs llama.cpp's quantizer. `importance` has the mean square of each input of transformers' layers."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    # A tied output layer is stored as the embedding, and is given its statistics.
    rows = {names.get_name(name): each.float() for name, each in importance.items()}
    rows["token_embd"] = rows.pop("output")
    entries = (llama_cpp.llama_model_imatrix_data * (len(rows) + 1))()  # the last stays empty, to mark the end
    for entry, (name, row) in zip(entries, rows.items()):
        entry.name, entry.size = f"{name}.weight".encode(), len(row)
        entry.data = ctypes.cast(row.data_ptr(), ctypes.POINTER(ctypes.c_float))
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.imatrix = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}"), entries
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not write {path}")


def tensor_bytes(path: Path) -> int:
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


def logits_function(path: Path, length: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """Gives llama.cpp's logits for each token of a window."""
    model = Llama(str(path), verbose=False, n_threads=2, n_threads_batch=2, n_ctx=length, logits_all=True)

    def logits(ids: torch.Tensor) -> torch.Tensor:
        model.reset()
        model.eval(ids.tolist())
        return torch.from_numpy(model.scores[: len(ids)])

    return logits


class LlamaCpp:
    def __init__(self, path: Path, flash_attention: bool) -> None:
        options = {"n_threads": 2, "n_threads_batch": 2, "n_ctx": 2304, "flash_attn": flash_attention}
        self._model = Llama(str(path), verbose=False, **options)

    def _next(self, ids: list[int]) -> int:
        self._model.eval(ids)
        return int(np.ctypeslib.as_array(llama_get_logits_ith(self._model.ctx, -1), [self._model.n_vocab()]).argmax())

    def rates(self, prompt: torch.Tensor, tokens: int) -> tuple[float, float]:
        self._model.reset()
        start = time.perf_counter()
        token = self._next(prompt.tolist())
        middle = time.perf_counter()
        for _ in range(tokens):
            token = self._next([token])
        return len(prompt) / (middle - start), tokens / (time.perf_counter() - middle)
