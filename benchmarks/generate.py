"""Prefill and decoding at 4 bits through `model.generate`, beside llama.cpp and transformers, on 2 cores.

llama.cpp runs with and without flash attention, and gets the better of the two figures. Converted models
are kept in build/models.
"""

import functools
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import anyshard as ash
from anyshard.comm.launch import Workers
from anyshard.models.io.save_quantized import write_quantized
from anyshard.quant import QuantFormat
from benchmarks.timing import print_table

MODELS = Path("build/models")
TOKENS = 32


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
        write_quantized(f"HuggingFaceTB/SmolLM2-{size}-Instruct", QuantFormat.unsized(4, 32), folder, lambda *_: None)
    return folder


@functools.cache
def split_model(size: str) -> Any:
    return ash.from_pretrained(quantized_folder(size), ash.init())


def split_rates(size: str, prompt: torch.Tensor, tokens: int) -> tuple[float, float]:
    return rates(split_model(size), prompt, tokens)


def compare(size: str) -> list[list[object]]:
    from benchmarks.llama_cpp_peer import LlamaCpp, write_gguf

    name, folder, table = f"HuggingFaceTB/SmolLM2-{size}-Instruct", quantized_folder(size), []
    if not (path := MODELS / f"{size}.gguf").exists():
        write_gguf(name, path)
    with Workers(2) as workers:
        stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        contenders = [
            functools.partial(rates, ash.from_pretrained(folder)),
            *(LlamaCpp(path, flash).rates for flash in (False, True)),
            lambda prompt, tokens: workers.run(split_rates, size, prompt, tokens, timeout=300)[0],
            lambda prompt, tokens: rates(stock, prompt, 8),
        ]
        for length, rounds, count in ((256, 5, 5), (2048, 3, 3)):
            prompt, results = torch.arange(100, 100 + length), []
            for _ in range(rounds + (length == 256)):
                results.append([(time.sleep(0.1), run(prompt, TOKENS))[1] for run in contenders[:count]])
            for phase, title in enumerate(("prefill", "decode")):
                ours, *others = (statistics.median(each[phase] for each in runs) for runs in zip(*results[-rounds:]))
                peer, rest = max(others[:2]), [f"{rate:.1f} ({rate / ours:.2f})" for rate in others[2:]] or ["", ""]
                table.append(
                    [f"{size}, {title} at {length}", f"{ours:.1f}", f"{peer:.1f}", f"{ours / peer:.2f}", *rest]
                )
    return table


if __name__ == "__main__":
    from benchmarks import generate  # so that the ranks import these functions, and keep their model

    torch.set_num_threads(2)
    rows = [row for size in sys.argv[1:] or ("1.7B", "135M") for row in generate.compare(size)]
    print_table(
        ["Tokens per second", "anyshard", "llama.cpp", "Ratio", "anyshard, 2 ranks", "transformers, bf16"], rows
    )
