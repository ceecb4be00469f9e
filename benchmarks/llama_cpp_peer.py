"""The same model in llama.cpp: converted, quantized by its own quantizer, and run."""

import ctypes
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import gguf
import llama_cpp
import numpy as np
import torch
from llama_cpp import Llama, llama_get_logits_ith

import anyshard as ash
from anyshard.convert.formats.folder import ModelFolder


def write_gguf(name: str, path: Path, kind: gguf.GGMLQuantizationType = gguf.GGMLQuantizationType.Q4_0) -> None:
    """Writes a Llama or a Granite mixture, with every matrix but the routers in one type."""
    folder = ModelFolder(name)
    config = folder.config()
    writer = gguf.GGUFWriter(path, config.model_type)
    _add_config(writer, config)
    _add_tokenizer(writer, folder)
    architecture = gguf.MODEL_ARCH.LLAMA if config.model_type == "llama" else gguf.MODEL_ARCH.GRANITE_MOE
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for key, tensor in ash.load(folder.find("model.safetensors")).items():
        if "q_proj" in key or "k_proj" in key:  # llama.cpp rotates neighbours, and transformers halves
            tensor = tensor.unflatten(0, (-1, 2, _head_dim(config) // 2)).transpose(1, 2).flatten(0, 2)
        parts = {names.get_name(key, try_suffixes=[".weight"]): tensor}
        if "input_linear" in key:
            targets = (f"blk.{key.split('.')[2]}.ffn_{part}_exps.weight" for part in ("gate", "up"))
            parts = dict(zip(targets, tensor.chunk(2, dim=1)))
        for target, part in parts.items():
            values = part.float().contiguous().numpy()
            if part.ndim > 1 and "router" not in key:
                writer.add_tensor(target, gguf.quantize(values, kind), raw_dtype=kind)
            else:
                writer.add_tensor(target, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _head_dim(config: Any) -> int:
    return config.hidden_size // config.num_attention_heads


def _add_config(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(_head_dim(config))
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    if config.model_type == "granitemoe":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)


def _add_tokenizer(writer: gguf.GGUFWriter, folder: ModelFolder) -> None:
    tokenizer, merges = folder.tokenizer(), json.loads(folder.find("tokenizer.json").read_text())["model"]["merges"]
    vocabulary, added = tokenizer.get_vocab(), tokenizer.get_added_vocab()
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in added else gguf.TokenType.NORMAL for each in tokens])
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_pad_token_id(tokenizer.pad_token_id)
    writer.add_unk_token_id(tokenizer.unk_token_id)
    writer.add_chat_template(tokenizer.chat_template)


def quantize_gguf(
    source: Path,
    path: Path,
    file_type: str,
    importance: dict[str, torch.Tensor] | None = None,
    layers: int = 0,
    pure: bool = False,
) -> None:
    """Runs llama.cpp's quantizer. `importance` has the mean square of each input of transformers' layers.

    Unless the file is to be `pure`, the quantizer gives some matrices a wider type.
    """
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    rows = {names.get_name(name): each.float() for name, each in (importance or {}).items()}
    if rows:  # a tied output layer is stored as the embedding, and is given its statistics
        rows["token_embd"] = rows.pop("output")
    entries = (llama_cpp.llama_model_imatrix_data * (len(rows) + 1))()  # the last stays empty, to mark the end
    for entry, (name, row) in zip(entries, rows.items()):
        entry.name, entry.size = f"{name}.weight".encode(), len(row)
        entry.data = ctypes.cast(row.data_ptr(), ctypes.POINTER(ctypes.c_float))
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.pure = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}"), pure
    if rows:
        settings.imatrix = entries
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
    """A contender for `benchmarks.contenders`, on llama.cpp's C interface, with a sequence for each request."""

    _BATCH = 2048

    def __init__(self, path: Path, flash_attention: bool, threads: int = 2, repacks: bool = True) -> None:
        defaults = llama_cpp.llama_model_default_params()
        defaults.use_extra_bufts = repacks  # for which `Llama` has no argument
        with mock.patch.object(llama_cpp.llama_cpp, "llama_model_default_params", lambda: defaults):
            self._owner = Llama(str(path), verbose=False, n_ctx=32)
        self._flash_attention, self._threads, self._context = flash_attention, threads, None
        self._batch = llama_cpp.llama_batch_init(self._BATCH, 0, 1)

    def prepare(self, requests: int, tokens: int) -> None:
        self.release()
        settings = llama_cpp.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = self._threads
        settings.n_seq_max, settings.n_ctx = requests, requests * -(-tokens // 256) * 256
        settings.flash_attn_type = int(self._flash_attention)
        self._context = llama_cpp.llama_init_from_model(self._owner.model, settings)

    def release(self) -> None:
        if self._context:
            llama_cpp.llama_free(self._context)
        self._context = None

    def read_prompts(self, prompts: list[list[int]]) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        self._length = len(prompts[0])
        entries = [(row, *each) for row, prompt in enumerate(prompts) for each in enumerate(prompt)]
        chunks = (entries[first : first + self._BATCH] for first in range(0, len(entries), self._BATCH))
        self.last_tokens = [token for chunk in chunks for token in self._run(chunk)]

    def decode(self, steps: int) -> None:
        for _ in range(steps):
            self._length += 1
            self.last_tokens = self._run([(row, self._length - 1, token) for row, token in enumerate(self.last_tokens)])

    def _run(self, entries: list[tuple[int, int, int]]) -> list[int]:
        """Takes the sequence, the position and the id of each token. Returns what follows each sequence's last."""
        batch = self._batch
        batch.n_tokens = len(entries)
        for index, (row, position, token) in enumerate(entries):
            batch.token[index], batch.pos[index] = token, position
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, row
            batch.logits[index] = position == self._length - 1
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode")
        outputs = [llama_get_logits_ith(self._context, i) for i in range(len(entries)) if batch.logits[i]]
        return [int(np.ctypeslib.as_array(logits, [self._owner.n_vocab()]).argmax()) for logits in outputs]
