"""The memory of a rank over 2,000 training steps on ragged batches, and over 2,000 calls of `generate`."""

import random
import tempfile
from collections.abc import Callable

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import anyshard as ash
from benchmarks.timing import print_table

MARKS = (100, 500, 1000, 1500, 2000)
SIZES = {"hidden_size": 96, "intermediate_size": 200, "num_attention_heads": 3, "num_key_value_heads": 1}


def watch(step: Callable[[], object]) -> list[float]:
    resident = []
    for count in range(1, MARKS[-1] + 1):
        step()
        if count in MARKS:
            resident.append(psutil.Process().memory_info().rss / 2**20)
    return resident


def training(folder: str) -> list[float]:
    mesh = ash.init((2, 2), names=("data", "model"))
    model = ash.DataParallel(ash.from_pretrained(folder, mesh["model"]), mesh["data"]).train()
    optimizer, rng = torch.optim.AdamW(model.parameters()), random.Random(mesh["data"].get_local_rank())
    torch.manual_seed(rng.getrandbits(32))

    def step() -> None:
        ids = torch.randint(1001, (rng.randrange(5), rng.randrange(2, 65)))
        model.backward(model(ids, labels=ids).loss if len(ids) else None, weight=ids[:, 1:].numel())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return watch(step)


def generating(folder: str) -> list[float]:
    model, rng = ash.from_pretrained(folder, ash.init(), bits=4), random.Random(0)

    def step() -> None:
        ids = torch.full((rng.randrange(1, 4), rng.randrange(1, 100)), rng.randrange(3, 1001))
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=rng.randrange(1, 9), do_sample=True)

    return watch(step)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.for_model("llama", vocab_size=1001, num_hidden_layers=2, pad_token_id=0, **SIZES)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        jobs = {"Training steps, 2x2 ranks": (training, 4), "Calls of `generate`, 2 ranks": (generating, 2)}
        rows = [
            [title, *(f"{max(each):.0f}" for each in zip(*ash.launch(job, folder, ranks=ranks, timeout=1800)))]
            for title, (job, ranks) in jobs.items()
        ]
    print_table(["MiB of the largest rank, after", *(f"{mark:,}" for mark in MARKS)], rows)
