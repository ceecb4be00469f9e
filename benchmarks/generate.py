"""Prefill and decoding at 4 bits through `model.generate`, beside llama.cpp and transformers, on 2 cores.

llama.cpp runs with and without flash attention, and transformers in float32 and bfloat16. Each gets the better of
its two figures. Converted models are kept in build/models.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import anyshard as ash
from anyshard.comm.launch import Workers
from anyshard.models.converting import write_quantized
from anyshard.models.io.folder import ModelFolder
from anyshard.models.widths import Widths
from benchmarks.timing import print_table

MODELS = Path("build/models")
TOKENS = 32

# Takes a prompt and a number of tokens, and returns what `rates` does.
Contender = Callable[[torch.Tensor, int], tuple[float, float]]


class Clock:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def rates(model: Any, prompt: torch.Tensor, tokens: int) -> tuple[float, float]:
    """Tokens per second of the prefill and of decoding."""
    ids, clock, start = prompt[None], Clock(), time.perf_counter()
    options = {"max_new_tokens": tokens + 1, "eos_token_id": None, "do_sample": False}
    model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)
    return len(prompt) / (clock.times[1] - start), tokens / (clock.times[-1] - clock.times[1])


def quantized_folder(size: str) -> Path:
    if not (folder := MODELS / size).exists():
        write_quantized(ModelFolder(f"HuggingFaceTB/SmolLM2-{size}-Instruct"), Widths(4, 32), folder)
    return folder


@functools.cache
def split_model(size: str) -> Any:
    return ash.from_pretrained(quantized_folder(size), ash.init())


def split_rates(size: str, prompt: torch.Tensor, tokens: int) -> tuple[float, float]:
    return rates(split_model(size), prompt, tokens)


def best_rates(
    contenders: dict[str, list[Contender]], length: int, rounds: int, warm_up: bool
) -> dict[str, list[float]]:
    """For each name, the median rates of prefill and decoding, each from the best of its settings."""
    prompt = torch.arange(100, 100 + length)
    results: dict[Contender, list[tuple[float, float]]] = {run: [] for runs in contenders.values() for run in runs}
    for _ in range(rounds + 1 if warm_up else rounds):
        for run, measured in results.items():
            time.sleep(0.1)  # until the last contender's threads have stopped spinning
            measured.append(run(prompt, TOKENS))
    medians = {run: [statistics.median(phase) for phase in zip(*each[-rounds:])] for run, each in results.items()}
    return {name: [max(phase) for phase in zip(*map(medians.get, runs))] for name, runs in contenders.items()}


def stock_transformers(name: str, dtype: torch.dtype) -> Contender:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return lambda prompt, tokens: rates(model, prompt, 8)  # it is slow, and fewer tokens give the same rate


def compare(size: str) -> list[list[str]]:
    from benchmarks.llama_cpp_peer import LlamaCpp, write_gguf

    name, gguf_path = f"HuggingFaceTB/SmolLM2-{size}-Instruct", MODELS / f"{size}.gguf"
    folder = quantized_folder(size)
    if not gguf_path.exists():
        write_gguf(name, gguf_path)
    with Workers(2) as workers:
        main: dict[str, list[Contender]] = {
            "anyshard": [functools.partial(rates, ash.from_pretrained(folder))],
            "llama.cpp": [LlamaCpp(gguf_path, flash).rates for flash in (False, True)],
        }
        others: dict[str, list[Contender]] = {
            "2 ranks": [lambda prompt, tokens: workers.run(split_rates, size, prompt, tokens, timeout=300)[0]],
            "transformers": [stock_transformers(name, dtype) for dtype in (torch.float32, torch.bfloat16)],
        }
        by_length = {
            256: best_rates(main | others, 256, rounds=5, warm_up=True),
            2048: best_rates(main, 2048, rounds=3, warm_up=False),
        }
    table = []
    for length, found in by_length.items():
        for phase, title in enumerate(("prefill", "decode")):
            ours, peer = found["anyshard"][phase], found["llama.cpp"][phase]
            row = [f"{size}, {title} at {length}", f"{ours:.1f}", f"{peer:.1f}", f"{ours / peer:.2f}"]
            for other in others:
                row.append(f"{found[other][phase]:.1f} ({found[other][phase] / ours:.2f})" if other in found else "")
            table.append(row)
    return table


if __name__ == "__main__":
    from benchmarks import generate  # so that the ranks import these functions, and keep their model

    torch.set_num_threads(2)
    rows = [row for size in sys.argv[1:] or ("1.7B", "135M") for row in generate.compare(size)]
    print_table(["Tokens per second", "anyshard", "llama.cpp", "Ratio", "anyshard, 2 ranks", "transformers"], rows)
