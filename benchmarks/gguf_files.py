"""SmolLM2-1.7B in files from llama.cpp's quantizer, in anyshard and in llama.cpp, on 2 cores. Speculation is off.

python -m benchmarks.gguf_files [Q4_0] [Q4_K_M] [Q8_0]
"""

import sys
from collections import defaultdict
from pathlib import Path

import gguf
import torch
from llama_cpp import Llama
from transformers import AutoModelForCausalLM, DynamicCache

import anyshard as ash
from anyshard.convert.formats.opening import find_model
from anyshard.quality.evaluation import Scores, default_texts, windows
from benchmarks.contenders import CONVERTED, MODELS, Anyshard, Case, best_rates
from benchmarks.divergence import WINDOW
from benchmarks.llama_cpp_peer import LlamaCpp, logits_function, quantize_gguf, write_gguf
from benchmarks.timing import print_table

TYPES = ("Q4_0", "Q4_K_M", "Q8_0")
CASE = Case(1, 256, 3, 8)
TOKENS = 1024  # of prose, and as many of code


def file_of(file_type: str) -> Path:
    floats, path = CONVERTED / "1.7B-F16.gguf", CONVERTED / f"1.7B-quantizer-{file_type}.gguf"
    if not path.exists():
        if not floats.exists():
            CONVERTED.mkdir(parents=True, exist_ok=True)
            write_gguf(MODELS["1.7B"], floats, gguf.GGMLQuantizationType.F16)
        quantize_gguf(floats, path, file_type)
    return path


@torch.no_grad()
def agreement(path: Path) -> dict[str, str]:
    tokenizer, texts = find_model(path).tokenizer(), default_texts()
    peer = Llama(str(path), vocab_only=True, verbose=False)
    ids = {text: peer.tokenize(text.encode(), special=True) for text in texts.values()}
    is_same = all(tokenizer(text).input_ids == each for text, each in ids.items())
    found = {f"The same ids, for {sum(map(len, ids.values())):,} tokens": "yes" if is_same else "no"}
    model, peer_logits = ash.from_pretrained(path), logits_function(path, WINDOW)
    exact = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    scores = defaultdict[str, Scores](Scores)
    for kind, text in texts.items():
        for window in windows(tokenizer, text, TOKENS, WINDOW):
            own, other = model(window[None], cache=DynamicCache()).logits[0], peer_logits(window)
            unrounded = exact(window[None], use_cache=False).logits[0]
            scores[f"KL from llama.cpp, on {kind}"].add(window, own, other)
            scores["KL from float32 arithmetic: anyshard"].add(window, own, unrounded)
            scores["KL from float32 arithmetic: llama.cpp"].add(window, other, unrounded)
    found |= {title: f"{each.kl:.4f}" for title, each in sorted(scores.items(), reverse=True)}
    weight_bytes = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    return found | {"Weights in memory, to the file's size": f"{weight_bytes / path.stat().st_size:.3f}"}


def speeds(path: Path) -> dict[str, str]:
    peers = [LlamaCpp(path, flash) for flash in (False, True)]
    with ash.LLM(path, speculation=False) as llm:
        rates = best_rates({"anyshard": [Anyshard(llm)], "llama.cpp": peers}, CASE)
    return {
        f"{title} at {CASE.length}": f"{own:.1f} / {other:.1f} = {own / other:.2f}"
        for title, own, other in zip(("Prompt", "Decoding"), *rates.values())
    }


if __name__ == "__main__":
    torch.set_num_threads(2)
    columns = {}
    for name in sys.argv[1:] or TYPES:
        columns[name] = agreement(file_of(name)) | speeds(file_of(name))
        print(columns[name], file=sys.stderr)
    print_table(["", *columns], [[row, *(each[row] for each in columns.values())] for row in columns[name]])
