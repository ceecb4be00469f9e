"""Reading prompts and decoding at 4 bits on 2 cores, beside llama.cpp and OpenVINO GenAI. Speculation is off.

python -m benchmarks.generate [1.7B] [135M] [Granite]
"""

import sys

import torch

import anyshard as ash
from benchmarks.contenders import Anyshard, Case, Contender, best_rates, gguf_file, quantized_folder
from benchmarks.llama_cpp_peer import LlamaCpp
from benchmarks.openvino_peer import OpenVino
from benchmarks.timing import print_table

CASES = {
    "1.7B": [Case(1, 256, 3, 8), Case(1, 2048, 1, 8), Case(1, 7900, 1, 6), Case(8, 128, 1, 4), Case(32, 128, 1, 2)],
    "135M": [Case(1, 256, 5, 32), Case(1, 2048, 3, 32), Case(1, 7900, 1, 16), Case(8, 128, 3, 8), Case(32, 128, 1, 8)],
    "Granite": [Case(1, 256, 3, 16), Case(1, 2048, 1, 16)],
}
# OpenVINO's cache has 8 bits by default. Two more copies of the larger model and its cache would not fit in memory.
OPENVINO_SETTINGS = {"1.7B": [{}], "135M": [{}, {"KV_CACHE_PRECISION": "f16"}], "Granite": []}


def compare(model: str) -> list[list[str]]:
    path = gguf_file(model)
    ways = [LlamaCpp(path, flash, repacks=repacks) for flash in (False, True) for repacks in (False, True)]
    peers: dict[str, list[Contender]] = {"llama.cpp": ways}
    if settings := OPENVINO_SETTINGS[model]:
        peers["OpenVINO"] = [OpenVino(path, each) for each in settings]
    rows = []
    with ash.LLM(quantized_folder(model), speculation=False) as llm:
        for case in CASES[model]:
            found = best_rates({"anyshard": [Anyshard(llm)]} | peers, case)
            size = f"{case.length}" if case.requests == 1 else f"{case.requests} x {case.length}"
            for phase, title in enumerate(("prompt", "decoding")):
                ratio = found["anyshard"][phase] / max(found[name][phase] for name in peers)
                rates = [
                    f"{found[name][phase]:.1f}" if name in found else ""
                    for name in ("anyshard", "llama.cpp", "OpenVINO")
                ]
                rows.append([f"{model}, {title} at {size}", *rates, f"{ratio:.2f}"])
                print(rows[-1], file=sys.stderr)
    return rows


if __name__ == "__main__":
    torch.set_num_threads(2)
    table = [row for model in sys.argv[1:] or CASES for row in compare(model)]
    print_table(["Tokens per second", "anyshard", "llama.cpp", "OpenVINO", "To the better peer"], table)
