"""A real mixture of experts, Granite 3.1 1B-A400M: speed beside transformers on 2 cores, and loading."""

import functools
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import anyshard as ash
from anyshard.comm.launch import Workers
from benchmarks.generate import Contender, best_rates, rates
from benchmarks.loading import load
from benchmarks.timing import print_table

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


@functools.cache
def split_model() -> Any:
    return ash.from_pretrained(MODEL, ash.init(), bits=4)


def split_rates(prompt: torch.Tensor, tokens: int) -> tuple[float, float]:
    return rates(split_model(), prompt, tokens)


def stock_transformers(dtype: torch.dtype) -> list[Contender]:
    """One contender for each way that it has to run experts. `batched_mm` would copy gigabytes for a prompt."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)

    def run(implementation: str, prompt: torch.Tensor, tokens: int) -> tuple[float, float]:
        model.set_experts_implementation(implementation)
        return rates(model, prompt, tokens // 2)

    return [functools.partial(run, implementation) for implementation in ("grouped_mm", "eager")]


def speed() -> None:
    with Workers(2) as workers:
        contenders: dict[str, list[Contender]] = {
            "anyshard, 4 bits": [functools.partial(rates, ash.from_pretrained(MODEL, bits=4))],
            "anyshard, 4 bits, 2 ranks": [lambda *request: workers.run(split_rates, *request, timeout=300)[0]],
            "anyshard, 8 bits": [functools.partial(rates, ash.from_pretrained(MODEL, bits=8))],
            "transformers, float32": stock_transformers(torch.float32),
            "transformers, bfloat16": stock_transformers(torch.bfloat16),
        }
        found = best_rates(contenders, 256, rounds=5, warm_up=True)
    peer = [max(found[name][phase] for name in found if name.startswith("transformers")) for phase in (0, 1)]
    rows = [[name, *(f"{rate:.1f} ({rate / best:.2f})" for rate, best in zip(found[name], peer))] for name in found]
    print_table(["Tokens per second (to transformers' best)", "Prefill at 256", "Decode at 256"], rows)


def loading() -> None:
    rows = []
    for ranks in (1, 2, 3):
        seconds, peak, target = max(ash.launch(load, MODEL, ranks=ranks, timeout=600), key=lambda run: run[1] / run[2])
        rows.append([ranks, f"{seconds:.1f} s", f"{peak:.0f} MB", f"{target:.0f} MB"])
    print_table(["Ranks, at 4 bits", "First token", "Peak of a rank", "1.3x its weights + 300 MB"], rows)


if __name__ == "__main__":
    from benchmarks import mixture  # so that the ranks import these functions, and keep their model

    torch.set_num_threads(2)
    mixture.loading()  # first, as a new process starts with its parent's peak
    mixture.speed()
