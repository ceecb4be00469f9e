"""SmolLM2-1.7B-Instruct's decoding at 4 bits on one rank of 2 threads, beside transformers in bf16."""

import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import anyshard as ash
from benchmarks.timing import print_table

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


class Clock:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def rates(model: Any, prompt: int, tokens: int) -> tuple[float, float]:
    """Tokens per second of the prefill and of decoding, through `generate`."""
    ids, clock = torch.arange(100, 100 + prompt)[None], Clock()
    options = {"min_new_tokens": tokens + 1, "max_new_tokens": tokens + 1, "do_sample": False}
    start = time.perf_counter()
    model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)
    return prompt / (clock.times[1] - start), tokens / (clock.times[-1] - clock.times[1])


def main() -> None:
    torch.set_num_threads(2)
    models = [ash.from_pretrained(MODEL, bits=4), AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)]
    rounds = [[rates(model, 32, 24)[1] for model in models] for _ in range(6)][1:]
    ours, theirs = map(statistics.median, zip(*rounds))
    print_table(
        ["anyshard", "transformers", "Ratio", "Target"],
        [[f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}x", "3x"]],
    )


if __name__ == "__main__":
    main()
