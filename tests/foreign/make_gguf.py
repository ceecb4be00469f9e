"""Writes the tiny GGUF files in tests/data/gguf with llama.cpp's converter, and records what they should give.

    python -m tests.foreign.make_gguf LLAMA_CPP_SOURCE [NAME ...]

It needs sentencepiece and llama-cpp-python, whose source distribution has that source under vendor/.
"""

import ctypes
import io
import json
import sys
import tempfile
from pathlib import Path

import llama_cpp
import numpy as np
import sentencepiece
import torch
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.foreign.samples import ARCHITECTURES, GGUF_DATA, IDS, TEXTS, VOCABULARY
from tests.paths import ROOT

CORPUS = [(ROOT / "src/anyshard/convert/calibration/sample.txt").read_text(), *["12 123 1234"] * 50]
TEMPLATE = "{% for each in messages %}<|im_start|>{{ each.content }}<|im_end|>{% endfor %}"
SPECIAL = ["<|im_start|>", "<|im_end|>"]
# The converter knows real byte-level tokenizers by a hash, so it is told how these split text.
PRE_TOKENIZERS = {"llama3": "llama-bpe", "granitemoe": "refact", "gpt_oss": "gpt-4o", "smollm3": "smaug-bpe"}
PRE_TOKENIZERS |= dict.fromkeys(["qwen2", "qwen3", "qwen3_moe"], "qwen2") | {"granite": "smollm"}
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}


def save_sentencepiece(folder):
    model, ascii_text = io.BytesIO(), [each.encode("ascii", "ignore").decode() for each in CORPUS]
    options = {"model_type": "bpe", "byte_fallback": True, "character_coverage": 0.9801, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter("\n".join(ascii_text).lower().splitlines()),
        model_writer=model,
        vocab_size=VOCABULARY,
        control_symbols=[*SPECIAL, "<|endoftext|>"],
        **options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": TEMPLATE, "tokenizer_class": "LlamaTokenizer"})
    )


def save_byte_level(folder):
    tokenizer, special = ByteLevelBPETokenizer(), ["<\N{FULLWIDTH VERTICAL LINE}pad>", "<s>", "<|endoftext|>", *SPECIAL]
    tokenizer.train_from_iterator(CORPUS, vocab_size=VOCABULARY, special_tokens=special, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    wrapped = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), chat_template=TEMPLATE)
    wrapped.save_pretrained(folder)


def save_model(name, folder):
    """Returns its logits. The weights are exact in float16."""
    model_type, changes = ARCHITECTURES[name]
    settings = SIZES | {"vocab_size": VOCABULARY, "num_hidden_layers": 1, "max_position_embeddings": 256}
    settings |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "tie_word_embeddings": True}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **settings | changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        parameter.data = (parameter.data + 0.2 * torch.randn_like(parameter)).half().float()
    model.save_pretrained(folder)
    (save_byte_level if name in PRE_TOKENIZERS else save_sentencepiece)(folder)
    with torch.no_grad():
        return model(IDS).logits[0, -1].clone()


def convert(name, folder, path):
    import gguf
    from conversion import get_model_class

    converter = get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0])
    converter.get_vocab_base_pre = lambda self, tokenizer: PRE_TOKENIZERS[name]
    converter(folder, gguf.LlamaFileType.MOSTLY_F16, path, model_name=name).write()


def write_types():
    """A few rows in each type, from the library behind llama.cpp's quantizer."""
    import gguf

    quantize = ctypes.CDLL(str(Path(llama_cpp.__file__).parent / "lib/libggml-base.so")).ggml_quantize_chunk
    quantize.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    weights = (0.02 * np.random.default_rng(0).standard_t(6, (5, 512))).astype(np.float32)
    weights[0, :256], importance = 0, np.ones(512, np.float32)
    writer = gguf.GGUFWriter(GGUF_DATA / "types.gguf", "none")
    writer.add_tensor("F32", weights)
    for kind, (block_weights, block_bytes) in gguf.GGML_QUANT_SIZES.items():
        if block_weights > 1 and kind.name not in ("Q8_1", "Q8_K") and kind <= gguf.GGMLQuantizationType.Q1_0:
            data = np.zeros((len(weights), 512 // block_weights * block_bytes), np.uint8)
            quantize(kind, weights.ctypes.data, data.ctypes.data, 0, *weights.shape, importance.ctypes.data)
            writer.add_tensor(kind.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def main(source, *names):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    GGUF_DATA.mkdir(exist_ok=True)
    write_types()
    for name in names or ARCHITECTURES:
        path = GGUF_DATA / f"{name}.gguf"
        with tempfile.TemporaryDirectory() as folder:
            expected = {"logits": save_model(name, Path(folder))}
            convert(name, Path(folder), path)
        peer = llama_cpp.Llama(str(path), logits_all=True, n_ctx=256, verbose=False)
        for index, text in enumerate(TEXTS):
            expected[f"ids {index}"] = torch.tensor(peer.tokenize(text.encode(), special=True), dtype=torch.int16)
        save_file(expected, path.with_suffix(".safetensors"))
        peer.eval(IDS[0].tolist())
        gap = np.abs(peer.scores[IDS.shape[1] - 1] - expected["logits"].numpy()).max()
        print(f"{name}: llama.cpp's logits are within {gap:.1e} of transformers'")


if __name__ == "__main__":
    main(*sys.argv[1:])
