"""Native decoding beside torch.compile of the ordinary path, on SmolLM2-135M at 4 bits with 2 threads."""

import inspect
import statistics
import time

import torch
from transformers import AutoModelForCausalLM

import anyshard as ash
from benchmarks.generate import rates
from benchmarks.timing import print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def compiled_decoding() -> object:
    """With a static cache, every one-token step has the same shapes. The prompt stays uncompiled."""
    model = ash.quantize(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32))
    model.generation_config.cache_implementation = "static"
    eager, compiled = model.forward, torch.compile(model.forward, dynamic=False)
    model.forward = lambda **inputs: (compiled if inputs["input_ids"].shape[1] == 1 else eager)(**inputs)
    model.forward.__signature__ = inspect.signature(eager)
    return model


if __name__ == "__main__":
    torch.set_num_threads(2)
    models, prompt = (
        {"native": ash.from_pretrained(MODEL, bits=4), "torch.compile": compiled_decoding()},
        torch.arange(100, 356),
    )
    starts = []
    for model in models.values():
        start = time.perf_counter()
        rates(model, prompt, 32)
        starts.append(f"{time.perf_counter() - start:.1f} s")
    rounds = [[rates(model, prompt, 32)[1] for model in models.values()] for _ in range(5)]
    speeds = [f"{statistics.median(each):.0f}" for each in zip(*rounds)]
    print_table(["Decoding", "First call", "Tokens per second"], list(zip(models, starts, speeds)))
